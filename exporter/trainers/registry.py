"""Lists the layouts. A new trainer is one new file, and a name here."""

import copyreg
from collections.abc import Iterable
from pathlib import PurePath

from exporter.trainers.areal import AREAL
from exporter.trainers.art import ART
from exporter.trainers.custom import CustomLayout
from exporter.trainers.harbor import HARBOR, TERMINAL_BENCH
from exporter.trainers.inspect_ai import INSPECT, INSPECT_JSON
from exporter.trainers.layout import Layout
from exporter.trainers.miles import MILES
from exporter.trainers.nemo_gym import NEMO_GYM
from exporter.trainers.nemo_rl import NEMO_RL
from exporter.trainers.plain import PLAIN
from exporter.trainers.prime_rl import PRIME_RL_ROLLOUTS, PRIME_RL_STREAM, PRIME_RL_TRACES
from exporter.trainers.relax import RELAX, RELAX_RESULTS
from exporter.trainers.rllm import RLLM
from exporter.trainers.roll import ROLL
from exporter.trainers.skyrl import SKYRL
from exporter.trainers.slime import SLIME, SLIME_INDEX
from exporter.trainers.swift import SWIFT, SWIFT_MEGATRON, SWIFT_RAY
from exporter.trainers.tinker import TINKER
from exporter.trainers.trl import TRL
from exporter.trainers.verifiers import VERIFIERS, VERIFIERS_TRACES
from exporter.trainers.verl import VERL

# In each list, the first layout that fits a file reads it.
TORCH_LAYOUTS = (RELAX, SLIME, MILES)
ROW_LAYOUTS = (
    *(HARBOR, TERMINAL_BENCH, INSPECT, INSPECT_JSON, NEMO_GYM, ROLL, ART),
    *(SWIFT, SWIFT_MEGATRON, SWIFT_RAY, SLIME_INDEX),
    *(
        PRIME_RL_STREAM,
        PRIME_RL_TRACES,
        PRIME_RL_ROLLOUTS,
        SKYRL,
        TRL,
        TINKER,
        NEMO_RL,
        AREAL,
        RLLM,
    ),
    *(VERIFIERS, VERIFIERS_TRACES, RELAX_RESULTS, VERL, PLAIN),
)
BUILT_IN = (*TORCH_LAYOUTS, *ROW_LAYOUTS)


class Layouts:
    """The built-in layouts and those of the config file, which come first."""

    def __init__(self, custom: Iterable[CustomLayout] = ()) -> None:
        self._custom = [described.layout() for described in custom]
        self._by_name = {layout.name: layout for layout in (*BUILT_IN, *self._custom)}
        self._known_by_path = [each for each in (*self._custom, *BUILT_IN) if each.known_by_path]

    @property
    def of_torch(self) -> tuple[Layout, ...]:
        return (*self._custom, *TORCH_LAYOUTS)

    def named(self, name: str) -> Layout:
        """A custom layout that has left the config file is read as plain JSONL."""
        return self._by_name.get(name, PLAIN)

    def by_path(self, path: PurePath) -> Layout | None:
        return next((each for each in self._known_by_path if each.locate(path)), None)


def _unpickle(name: str, described: CustomLayout | None) -> Layout:
    return described.layout() if described else Layouts().named(name)


# Layouts hold lambdas, so they reach a worker process by name.
copyreg.pickle(Layout, lambda layout: (_unpickle, (layout.name, layout.described)))
