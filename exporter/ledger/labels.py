"""Which stop reasons, statuses and datasets get a metric label of their own.

A label is never taken away, because a counter's past must not move. So the fuller a run's set of
labels is, the more common a new name has to be, and one-off texts never take the last places.
"""

from collections.abc import Callable, Container, Mapping

OTHER = "__other__"

FREQUENT = 0.05
OPEN_TO_ALL = 5 / 8
OPEN_TO_RECURRING = 7 / 8
MOST_REMEMBERED = 2000


def admit(
    labels: list[str],
    limit: int,
    counts: Mapping[str, int],
    spans_groups: Callable[[str], bool],
    seen_before: Container[str],
    always: Container[str],
) -> list[str]:
    """Adds to `labels` from one step's `counts`, commonest first, and returns the refused names."""
    samples, known = sum(counts.values()), {*labels, OTHER}
    newcomers = [name for name in counts if name not in known]
    flood = len(newcomers) > limit - len(labels)
    refused = []
    for name in newcomers:
        share, recurs = counts[name] / samples, name in seen_before
        is_lone = counts[name] == 1
        open_places = limit * (OPEN_TO_RECURRING if recurs else OPEN_TO_ALL)
        has_room = len(labels) < open_places and not (is_lone and flood)
        # A text that names one prompt's sandbox fills a whole group, and is still a one-off.
        if not has_room and len(labels) < limit:
            has_room = name in always or (
                share >= FREQUENT and ((recurs and not is_lone) or spans_groups(name))
            )
        if has_room:
            labels.append(name)
        else:
            refused.append(name)
    return refused


def label_of(name: str, labels: Container[str]) -> str:
    return name if name in labels else OTHER


def folded(counts: Mapping[str, int], labels: Container[str]) -> dict[str, int]:
    """The counts by label: names that have none are added together."""
    result: dict[str, int] = {}
    for name, count in counts.items():
        label = label_of(name, labels)
        result[label] = result.get(label, 0) + count
    return result
