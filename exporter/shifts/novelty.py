"""Tells an ending that the run has never shown from the run's usual supply of one-off texts."""

import copy
from statistics import median
from typing import Self

from exporter.shifts.evidence import Tally

REMEMBERED_NAMES = 512
REMEMBERED_STEPS = 30

# A name is new only once, so it can be held to a lower standard of proof than the others. It must
# still be more than one awkward prompt or a handful of samples.
LEAST_GROUPS = 2
LEAST_SAMPLES = 5
LEAST_SHIFTS = 2


class Novelty:
    def __init__(self, least_shift: float) -> None:
        self._least_shift = least_shift
        self._seen: dict[str, None] = {}  # The least recently seen name comes first.
        self._largest_new_shares: tuple[float, ...] = ()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._seen = dict(self._seen)
        return twin

    def sift(self, tallies: dict[str, Tally], samples: int) -> list[tuple[str, bool]]:
        """The names worth testing, commonest first, and whether each is news as it stands."""
        new = {name: tally for name, tally in tallies.items() if name not in self._seen}
        # Where texts carry a step number or a host name, every step brings a large new one.
        routine = 2 * median(self._largest_new_shares) if new and self._largest_new_shares else 0
        self._remember(tallies, max([t.count for t in new.values()], default=0) / samples)

        least = self._least_shift * samples
        suspects = [
            name
            for name, tally in tallies.items()
            if tally.count >= least / 2 + (routine * samples if name in new else 0)
        ]
        suspects.sort(key=lambda name: (-tallies[name].count, name))
        return [(name, name in new and _is_substantial(new[name], least)) for name in suspects]

    def _remember(self, tallies: dict[str, Tally], largest_new_share: float) -> None:
        if self._seen:  # In the first step every name is new.
            self._largest_new_shares = (
                *self._largest_new_shares[1 - REMEMBERED_STEPS :],
                largest_new_share,
            )
        for name in sorted(tallies):
            self._seen.pop(name, None)
            self._seen[name] = None
        if len(self._seen) > 2 * REMEMBERED_NAMES:
            self._seen = dict.fromkeys(list(self._seen)[-REMEMBERED_NAMES:])


def _is_substantial(tally: Tally, least_shift_samples: float) -> bool:
    least_count = max(LEAST_SAMPLES, LEAST_SHIFTS * least_shift_samples)
    return tally.groups >= LEAST_GROUPS and tally.count >= least_count
