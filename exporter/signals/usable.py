"""Names a value that a dump has but that cannot be used, so that it is not taken for absent."""

import json

import numpy as np

from exporter.formats.torch.values import plain
from exporter.signals import values
from exporter.signals.columns import Columns
from exporter.signals.table import MISSING, SampleTable
from exporter.text import printable, shortened
from exporter.trainers.layout import Layout

_SHOWN_CHARACTERS = 40


def unusable(columns: Columns, table: SampleTable, layout: Layout) -> str | None:
    """A note on the first such value, if these rows have one."""
    numbers, coded = table.numbers, table.coded
    fields = (
        (layout.reward, np.isnan(numbers["reward"]), "a number"),
        (("rollout_turns", *layout.turns), numbers["turns"] == MISSING, "a count"),
        (layout.response_length, numbers["response_length"] == MISSING, "a count"),
        (("stop_reason",), coded["stop_reason"].is_none, "a name"),
        (layout.status, coded["status"].is_none, "a name"),
    )
    for sources, lacking, kind in fields:
        for path in sources if np.count_nonzero(lacking) else ():
            if not isinstance(path, str) or not (written := columns.raw(path)):
                continue
            for value in map(written.__getitem__, np.flatnonzero(lacking).tolist()):
                # Which keys of a reward count is the user's choice, and the pages explain it.
                if not (values.is_blank(value) or (kind == "a number" and isinstance(value, dict))):
                    shown = printable(shortened(json.dumps(plain(value)), _SHOWN_CHARACTERS))
                    return f"some values of `{path}`, such as {shown}, are not {kind} and go unused"
    return None
