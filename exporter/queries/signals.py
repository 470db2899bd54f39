"""Which signals a run records, and how far they have been filled in."""

from exporter.detect.shift import STEP_TIME
from exporter.ledger.records import Step
from exporter.queries.context import QueryContext
from exporter.queries.filling import is_due
from exporter.queries.parameters import RunQuery
from exporter.queries.rows import Rows, SignalRow, all_of
from exporter.signals.registry import Signals
from exporter.signals.signal import Signal
from exporter.signals.summary import Summary


def signals(context: QueryContext, asked: RunQuery) -> Rows[SignalRow]:
    """The most telling first. Those that the run does not record have a row too."""
    if asked.run is None:
        return all_of([])
    view = context.snapshot(asked.run)
    declared = (view.config if view else context.config).declared
    steps = context.steps(asked.run, asked.split, superseded=False)
    whole, faults = context.pools.of(steps), dict(view.signal_faults if view else ())
    unread, rows = _to_read_again(context, steps), []
    for name in sorted({*declared.among(whole.sums), *_named(declared)}, key=declared.order):
        signal = declared[name].as_recorded(whole.sums.get(name, ()))
        samples = whole.recording(name)
        pending = unread * (signal.read is not None or "." in name)
        if signal.fill and signal.fill.function:
            pending = sum(is_due(step, signal) for step in steps)
        # The sums of `flat_groups` count groups.
        if signal.sparse or (name == "flat_groups" and samples):
            samples = whole.samples
        rows.append(
            SignalRow(
                name=name,
                kind=signal.kind,
                source=signal.source,
                description=description(declared, name, signal),
                unit=signal.unit or None,
                bad=signal.bad,
                severity=signal.severity,
                above=signal.above,
                below=signal.below,
                samples=samples,
                recorded=samples / whole.samples if samples else 0.0,
                mean=mean_of(signal, name, whole),
                is_estimate=signal.is_estimate and 0 < samples < whole.samples,
                steps=len(steps),
                pending_steps=pending,
                fault=faults.get(name),
            )
        )
    return all_of(rows)


def progress(context: QueryContext, asked: RunQuery) -> tuple[dict[str, int], int]:
    """How many steps wait for each function, or under "" to be read again; and how many in all."""
    with context.catalog.lock:
        run = context.catalog.run_named(asked.run or "")
        steps = list(run.current_steps(asked.split)) if run else []
    waiting = {"": _to_read_again(context, steps)} | {
        # The newest steps always wait for a moment.
        signal.name: sum(is_due(step, signal) for step in steps[:-1])
        for signal in context.config.declared
        if signal.fill and signal.fill.function
    }
    return {name: count for name, count in waiting.items() if count}, len(steps)


def mean_of(signal: Signal, name: str, stats: Summary) -> float | None:
    is_zero = signal.sparse and stats.samples and name not in stats.sums
    return 0.0 if is_zero else stats.mean(name)


def description(declared: Signals, name: str, signal: Signal) -> str:
    return signal.subject if signal.name == name else declared.subject(name)


def _named(declared: Signals) -> list[str]:
    return [signal.name for signal in declared if not signal.family and signal.name != STEP_TIME]


def _to_read_again(context: QueryContext, steps: list[Step]) -> int:
    """A step whose dumps are gone stays as it was read."""
    catalog = context.catalog
    old = [step for step in steps if step.reading != catalog.reading and not step.dropped]
    with catalog.lock:
        return sum(not all(map(catalog.runs[step.run].is_lost, step.sources)) for step in old)
