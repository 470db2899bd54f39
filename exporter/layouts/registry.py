"""Chooses the layout of a file from its path and its first rows."""

import copyreg
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from exporter.errors import NotADump
from exporter.formats.format import Row
from exporter.layouts.custom import CustomLayout
from exporter.layouts.layout import Layout, first_present
from exporter.layouts.miles import MILES
from exporter.layouts.places import last_number_in_name, stem_of, usual_place
from exporter.layouts.plain import AMBIGUOUS_FIELDS, PLAIN
from exporter.layouts.prime_rl import PRIME_RL_ROLLOUTS, PRIME_RL_TRACES
from exporter.layouts.relax import RELAX, RELAX_RESULTS
from exporter.layouts.skyrl import SKYRL
from exporter.layouts.slime import SLIME
from exporter.layouts.verifiers import VERIFIERS
from exporter.layouts.verifiers_traces import VERIFIERS_TRACES, is_trace_or_episode
from exporter.layouts.verl import VERL

TORCH_LAYOUTS = (RELAX, SLIME, MILES)
_KNOWN_BY_PATH = (PRIME_RL_TRACES, PRIME_RL_ROLLOUTS, SKYRL)
JSONL_LAYOUTS = (*_KNOWN_BY_PATH, VERIFIERS, VERIFIERS_TRACES, RELAX_RESULTS, VERL, PLAIN)

_SIDECAR_FIELDS = frozenset(
    {"sample_index", "sample_occurrence", "group_index", "status", "reward", "prompt", "messages"}
)
_METRICS = frozenset(("loss", "lr", "learning_rate", "grad_norm"))
_SEE_LAYOUTS = "if it is a dump, describe it under `layouts` in the config file"


class LooksLikeADump(NotADump):
    """The file is not read, and its owner may have expected it to be."""


class Layouts:
    def __init__(self, custom: Iterable[CustomLayout] = ()) -> None:
        self._custom = [described.layout() for described in custom]
        everything = (*TORCH_LAYOUTS, *JSONL_LAYOUTS, *self._custom)
        self._by_name = {layout.name: layout for layout in everything}

    @property
    def of_torch(self) -> tuple[Layout, ...]:
        return (*self._custom, *TORCH_LAYOUTS)

    def named(self, name: str) -> Layout:
        """A custom layout that has left the config file is read as plain JSONL."""
        return self._by_name.get(name, PLAIN)

    def by_path(self, path: PurePath) -> Layout | None:
        return next((each for each in (*self._custom, *_KNOWN_BY_PATH) if each.locate(path)), None)

    def for_torch(self, path: PurePath, rows: Sequence[Row]) -> Layout:
        known = (each for each in TORCH_LAYOUTS if any(map(each.recognises, rows)))
        return next((each for each in self._custom if each.locate(path)), None) or next(
            known, MILES
        )

    def for_jsonl(self, path: PurePath, rows: Iterable[Row]) -> Layout:
        """Takes no more of `rows` than it needs."""
        seen = []
        for row in rows:
            if (
                path.parent.name == "trajectory"
                and "messages" in row
                and row.keys() <= _SIDECAR_FIELDS
            ):
                raise NotADump("the conversations of a miles dump")
            for layout in (*self._custom, *JSONL_LAYOUTS):
                if layout.recognises(row) and layout.locate(path):
                    return layout
            seen.append(row)
        return self._by_weaker_signs(path, seen)

    def _by_weaker_signs(self, path: PurePath, rows: list[Row]) -> Layout:
        if stem_of(path.name) == "aggregated_results":
            raise NotADump("the summary of a SkyRL eval")
        named_as_step = usual_place(path).step is not None or self.by_path(path) is not None
        hints = [row for row in rows if not AMBIGUOUS_FIELDS.isdisjoint(row)]
        steps = [str(step) for row in hints if (step := first_present(row, PLAIN.step)) is not None]
        with_text = any("response" in row for row in hints)
        scored_text = any({"response", "reward"} <= row.keys() for row in hints)
        # Data sets are often shards of prompts and responses, named like `train_0.jsonl`.
        only_text = all(AMBIGUOUS_FIELDS.intersection(row) == {"response"} for row in hints)
        may_be_shard = only_text and stem_of(path.name).lower().startswith(("train", "data", "val"))
        if hints and usual_place(path).step is not None and not may_be_shard:
            return PLAIN
        logs_metrics = any(key in _METRICS or "/" in key for row in hints for key in row)
        if steps and (with_text or (2 * len(set(steps)) <= len(steps) and not logs_metrics)):
            return PLAIN
        if scored_text and last_number_in_name(path.name) is not None:
            return PLAIN
        if steps:
            raise LooksLikeADump(f"it has rewards, but is taken for a metrics log; {_SEE_LAYOUTS}")
        if named_as_step or scored_text or any(_has_known_rows(row) for row in rows):
            raise LooksLikeADump(f"its path and fields fit no known layout; {_SEE_LAYOUTS}")
        raise NotADump("its rows hold no sample field")


def _has_known_rows(row: Row) -> bool:
    return VERIFIERS.recognises(row) or SKYRL.recognises(row) or is_trace_or_episode(row)


def _unpickle(name: str, described: CustomLayout | None) -> Layout:
    return described.layout() if described else Layouts().named(name)


# Layouts hold lambdas, so they reach a worker process by name.
copyreg.pickle(Layout, lambda layout: (_unpickle, (layout.name, layout.described)))
