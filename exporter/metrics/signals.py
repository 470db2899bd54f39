"""The series of the signals that have no metric of their own."""

from collections.abc import Iterable, Sequence

from exporter.detect.shift import CORE_SIGNALS
from exporter.metrics.families import Series
from exporter.signals.registry import BUILT_IN
from exporter.signals.summary import MEAN, MISSING_SHARE, SHARE, Summary

SignalKey = tuple[str, str]
"""A signal's name, and the value of a category or else ""."""

MOST_VALUES = 8


def most_telling(steps: Sequence[Summary]) -> list[SignalKey]:
    """The user's own come first. Those that are always 0, and large families, come last."""
    totals: dict[str, dict[str, float]] = {}
    for step in steps:
        for signal, by_name in step.sums.items():
            if signal not in CORE_SIGNALS:
                own = totals.setdefault(signal, {})
                for name, sums in by_name.items():
                    own[name] = own.get(name, 0) + abs(sums.total)

    def rank(signal: str) -> tuple[object, ...]:
        declared = BUILT_IN.get(signal)
        is_minor = bool(declared and declared.family and declared.family != "reward")
        return (
            declared is not None,
            is_minor,
            not any(totals[signal].values()),
            BUILT_IN.order(signal),
        )

    keys: list[SignalKey] = []
    for signal in sorted(totals, key=rank):
        own = totals[signal]
        if own.keys() <= {MEAN, SHARE, MISSING_SHARE}:
            keys.append((signal, ""))
        else:
            keys += (
                (signal, name) for name in sorted(own, key=lambda n: (-own[n], n))[:MOST_VALUES]
            )
    return keys


def add_signals(
    series: Series, prefix: str, summary: Summary, keys: Iterable[SignalKey], **labels: str
) -> None:
    for signal, value in keys:
        if value and signal in summary.sums:
            ratio = sums.mean if (sums := summary.of(signal, value)) else 0
            series.add(f"{prefix}_signal_ratio", ratio, "", signal=signal, value=value, **labels)
        elif not value:
            series.add(f"{prefix}_signal_mean", summary.mean(signal), "", signal=signal, **labels)
