"""Which stop reasons and statuses get a label of their own.

A label is for life, because a counter's past must not move. So the fuller a run's set of labels,
the more a newcomer has to show, and one-off texts never take the last places.
"""

from collections.abc import Container, Mapping

from exporter.shifts.evidence import Tally

OTHER = "__other__"

FREQUENT = 0.05
OPEN_TO_ALL = 5 / 8
OPEN_TO_RECURRING = 7 / 8
MOST_REMEMBERED = 2000


def admit(
    labels: list[str],
    limit: int,
    counts: Mapping[str, int],
    tallies: Mapping[str, Tally],
    seen_before: Container[str],
    always: Container[str],
) -> list[str]:
    """Adds to `labels` from one step's `counts`, commonest first, and returns the refused names."""
    samples, known = sum(counts.values()), {*labels, OTHER}
    newcomers = [name for name in counts if name not in known]
    flood = len(newcomers) > limit - len(labels)
    refused = []
    for name in newcomers:
        groups = tallies[name].groups if name in tallies else 1
        share, recurs = counts[name] / samples, name in seen_before
        # A text that names one prompt's sandbox fills a whole group, and is still a one-off.
        if name in always or (share >= FREQUENT and (groups > 1 or (recurs and counts[name] > 1))):
            open_places: float = limit
        elif counts[name] == 1 and flood:
            open_places = 0
        else:
            open_places = limit * (OPEN_TO_RECURRING if recurs else OPEN_TO_ALL)
        if len(labels) < open_places:
            labels.append(name)
        else:
            refused.append(name)
    return refused


def folded(counts: Mapping[str, int], labels: Container[str]) -> dict[str, int]:
    result: dict[str, int] = {}
    for name, count in counts.items():
        label = name if name in labels else OTHER
        result[label] = result.get(label, 0) + count
    return result
