"""What several pages show of a run: its findings, its incidents, and the colours of its endings."""

from collections.abc import Iterable

from exporter.colours import Palette
from exporter.detect.shift import Shift
from exporter.queries import runs
from exporter.queries.context import QueryContext
from exporter.status.finding import Finding
from exporter.status.state import RunState, by_incident, precedence


def palette_of(context: QueryContext, run: str | None) -> Palette:
    """The run's counters have its endings in a fixed order, so all its pages colour them alike."""
    view = context.snapshots.named(run or "")
    if view is None:
        return Palette()
    counters = (counts for split in view.splits.values() for counts in split.counters.values())
    return Palette(
        [name for counts in counters for name in counts], runs.normal_endings(context, run)
    )


def happened(state: RunState) -> list[Finding]:
    """The findings worth a line: of an incident, only the shift that speaks for it."""
    return [f for f in state.findings if f.leads or not f.shift or f.shift.retroactive]


def incidents(shifts: Iterable[Shift], dataset: str | None) -> list[list[Shift]]:
    """The shifts of each incident that bear on this dataset, the most telling first."""
    own = (shift for shift in shifts if dataset in (None, shift.dataset or dataset))
    return by_incident(sorted(own, key=precedence))
