"""prime-rl: `rollouts/step_<step>/`, with verifiers' rows or, from v0.7, traces or episodes."""

import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from exporter.formats.format import Row
from exporter.layouts.layout import first_present
from exporter.layouts.places import Place
from exporter.layouts.verifiers import VERIFIERS
from exporter.layouts.verifiers_traces import VERIFIERS_TRACES

_STEP = r"(?P<run>.*?)(/rollouts)?/step_(?P<step>[0-9]{1,15})/(?P<split>train|eval)"
_ROLLOUTS = re.compile(_STEP + r"_rollouts[^/]*", re.IGNORECASE | re.DOTALL)
_TRACES = re.compile(_STEP + r"/all/traces\.[^/]*", re.IGNORECASE | re.DOTALL)


def _place(pattern: re.Pattern[str], path: PurePath) -> Place | None:
    if match := pattern.fullmatch(str(path)):
        split = match["split"].lower()
        return Place(
            PurePath(match["run"] or "/"),
            "eval" if split == "eval" else "train",
            int(match["step"]),
        )
    return None


def _group_in_environment(row: Row) -> Any:
    """Example ids start over in each environment."""
    example = first_present(row, ("example_id", "id"))
    return example if example is None or "env_name" not in row else f"{row['env_name']}/{example}"


PRIME_RL_ROLLOUTS = replace(
    VERIFIERS,
    name="prime-rl-rollouts",
    trainer="prime-rl",
    recognises=lambda row: {"completion", "reward"} <= row.keys(),
    locate=lambda path: _place(_ROLLOUTS, path),
    shares_steps=True,
    also_reads=(*VERIFIERS.also_reads, "example_id", "id"),
    group=("group_id", _group_in_environment),
)

PRIME_RL_TRACES = replace(
    VERIFIERS_TRACES,
    name="prime-rl-traces",
    trainer="prime-rl",
    recognises=lambda row: "nodes" in row or "traces" in row,
    locate=lambda path: _place(_TRACES, path),
    group=("group_id", "info.group_id", "group.id"),
    dataset=("env.name", "env_name", "info.env_name"),
)
