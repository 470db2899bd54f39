"""Tells a restart from a habit: leaves, stragglers and second writers repeat rows in every step."""

from collections.abc import Iterable, Sequence

from exporter.config import RepeatedRows
from exporter.ledger.records import Repeats, Restart, Sign, Step

# A step is compared with so many of its neighbours.
USUAL_STEPS = 2
OVERRIDE = "set `repeated_rows: resume` in the config file"


class Habits:
    """What is usual in the steps of one split. It is told of the restarts in order of time."""

    def __init__(
        self, steps: Sequence[Step], setting: RepeatedRows, notes: dict[Sign, str]
    ) -> None:
        self._steps, self._setting, self._notes = steps, setting, notes
        self._repeats: dict[int, Repeats] = {}
        self._taken_from: dict[tuple[int, str], int] = {}
        """By step and writer, the position at which the latest take began."""
        self._first_size: dict[int, int] = {}
        singles = (at for at, step in enumerate(steps) if not _repeats_slots(step))
        self._first_single = next(singles, len(steps))

    def note_take(self, restart: Restart, step: Step) -> None:
        if restart.position:
            self._taken_from[step.step, restart.writer] = restart.position
            self._first_size.setdefault(step.step, restart.position)

    def note_second_writer(self, steps: Iterable[int]) -> None:
        self._repeats |= dict.fromkeys(steps, Repeats.IN_A_FILE)

    def is_credible(self, restart: Restart, at: int, is_explained: bool) -> bool:
        """For the step at this position. `is_explained` says that a known resume fits it."""
        if not restart.position or self._setting == RepeatedRows.ADD:
            return not restart.position
        below = self._steps[max(at - USUAL_STEPS, 0) : at]
        ahead = sum(s.sketch.first.is_before(restart.at) for s in self._steps[at + 1 : at + 3])
        is_eager, step = self._setting == RepeatedRows.RESUME, self._steps[at]
        if restart.sign == Sign.REPEATED_INDICES:
            return is_eager or self._is_unusual(restart, at, below, ahead, is_explained)

        # The step just above may be redone as well, and the newest ones may be unfinished.
        usual = below or self._steps[at + 2 : min(at + 2 + USUAL_STEPS, len(self._steps) - 2)]
        size = max((self._first_size.get(s.step, s.sketch.size) for s in usual), default=0)
        before = restart.position - self._taken_from.get((step.step, restart.writer), 0)
        size = size or before * is_eager
        # Half as many rows again as a whole step has.
        if not (before and size and min(restart.rows, before + restart.rows - size) >= size / 2):
            return False
        if restart.sign != Sign.ADDED_FILES:
            return restart.sign == Sign.COUNTED_ANEW or bool(ahead or restart.steps_back)
        if ahead == 2 and not (is_eager or is_explained):
            self._notes.setdefault(
                restart.sign,
                f"{step.split} step {step.step} has gained many rows after it was complete, and "
                f"nothing shows whether it was redone; its rows are added up. If the trainer was "
                f"restarted, {OVERRIDE}",
            )
        return is_eager and ahead == 2

    def _is_unusual(
        self, restart: Restart, at: int, below: Sequence[Step], ahead: int, is_explained: bool
    ) -> bool:
        step, in_one_file = self._steps[at], restart.before.version == restart.at.version
        scope = Repeats.IN_A_FILE if in_one_file else Repeats.ACROSS_FILES
        if max((self._repeats.get(s.step, s.sketch.repeats) for s in below), default=0) < scope:
            # With no step below to go by, it takes a complete one above, or a long way back.
            single = self._first_single
            has_contrast = single < at or at + 1 < single < len(self._steps) - 1
            is_amid_resume = any(each.step in self._first_size for each in below)
            if has_contrast or is_amid_resume or max(ahead, restart.steps_back) > 1:
                return True
            if in_one_file and not below and len(self._steps) <= USUAL_STEPS + 1:
                self._notes[restart.sign] = (
                    f"{step.split} step {step.step} repeats its indices, and no other step showed "
                    f"whether that is usual; its rows are added up. If it was redone, {OVERRIDE}"
                )
        if not is_explained:
            self._repeats[step.step] = max(scope, self._repeats.get(step.step, scope))
        return False


def _repeats_slots(step: Step) -> bool:
    signs = (restart.sign for restart in step.sketch.restarts)
    return bool(step.sketch.repeats) or Sign.REPEATED_INDICES in signs
