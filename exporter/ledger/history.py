"""Derives a run's attempts, and what is current in each step, from the sketches of its steps.

Everything here is a pure function, so a wrong guess needs no undoing: once more is known, it is
no longer made. docs/concepts.md states the rules.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile, takewhile, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from exporter.config import RepeatedRows
from exporter.ledger.records import (
    MIGRATED,
    Cut,
    Moment,
    Repeats,
    Restart,
    Resume,
    Sign,
    Step,
)
from exporter.ledger.restarts import SHORTEST_RESTART_SECONDS, Mask, Written
from exporter.trainers.places import Split

# After a restart, an asynchronous trainer finishes its first steps in any order.
OUT_OF_ORDER_STEPS = 4
STEPS_OF_A_YOUNG_ATTEMPT = 2
# A step is compared with so many of its neighbours.
USUAL_STEPS = 2
# File times that are out of order at more of the steps than this are those of a copy.
DISORDER_OF_A_COPY = 0.1
SHORTEST_STEP_SECONDS = 1

# How far a run may go on without redoing a step before its resume is taken for none.
_PATIENCE = {Sign.FILE_TIMES: 0, Sign.EMPTIED_FOLDER: 0, Sign.RETURN: STEPS_OF_A_YOUNG_ATTEMPT}
_OVERRIDE = "set `repeated_rows: resume` in the config file"
_NUMBER = attrgetter("step")


@dataclass
class Launch:
    """A return to `step`, with the restarts that show where it lies in each writer's files."""

    step: int
    sign: Sign
    cut: Cut
    redone: set[int] = field(default_factory=set)
    writers: set[object] = field(default_factory=set, compare=False)
    steps_back: set[int] = field(default_factory=set, compare=False)
    has_passed_all: bool = False
    """It has written the run's highest step."""


class History(NamedTuple):
    """What has happened to a run."""

    attempts: Sequence[Launch] = ()
    """Those that began after the ones that `RunRecord.opening` holds."""
    redone: Mapping[tuple[Split, int], Sequence[Cut]] = {}
    """For the steps that were begun again although the run did not go back."""
    notes: Sequence[str] = ()
    """What was assumed where the files cannot decide."""

    def resumes(self, attempts_before: int) -> list[Resume]:
        numbered = enumerate(self.attempts, attempts_before + 1)
        return [Resume(number, each.step, each.sign) for number, each in numbered]

    def lowest_difference(self, other: "History") -> float:
        """The lowest step whose place can differ between the two."""
        pairs = zip_longest(self.attempts, other.attempts)
        differing = dropwhile(lambda pair: pair[0] == pair[1], pairs)
        steps = [launch.step for pair in differing for launch in pair if launch]
        addresses = self.redone.keys() | other.redone.keys()
        steps += [each[1] for each in addresses if self.redone.get(each) != other.redone.get(each)]
        return min(steps, default=np.inf)


class Place(NamedTuple):
    """Where a step stands in its run's history."""

    attempt: int
    superseded: bool
    cuts: list[Cut]
    """Its rows from before any of these were replaced."""


def derive(
    steps: Mapping[Split, Sequence[Step]], suspects: Collection[Step], setting: RepeatedRows
) -> History:
    """`steps` are in ascending order. `suspects` must hold those for which `is_suspect` is true."""
    train, evals = (
        _Deriver(steps[split], [each for each in suspects if each.split == split], setting)
        for split in ("train", "eval")
    )
    redone: dict[tuple[Split, int], list[Cut]] = {}
    lone: tuple[tuple[Split, list[Launch]], ...] = (("train", train.lone), ("eval", evals.launches))
    for split, launches in lone:
        for launch in launches:
            redone.setdefault((split, launch.step), []).append(launch.cut)
    for launch in train.launches:
        launch.has_passed_all = _has_rows_after(steps["train"][-1], launch.cut)
    return History(train.launches, redone, [*train.notes.values(), *evals.notes.values()])


def is_suspect(step: Step, above: Step | None) -> bool:
    """Whether a step can show a restart. In most runs none does."""
    return bool(step.sketch.restarts or step.follows or (above and _is_newer_than(step, above)))


def place(step: Step, history: History, attempts_before: int) -> Place:
    sketch, attempt, superseded = step.sketch, attempts_before, False
    cuts: list[Cut] = []
    if sketch.first.time < 0:
        # An older format has concluded this much. A superseded step's next rows replace its own.
        cuts += MIGRATED
        superseded = not _has_rows_after(step, MIGRATED[-1])
        if all(last.time < 0 for last in sketch.lasts):
            attempt = step.migrated_attempt
    for number, launch in enumerate(history.attempts, attempts_before + 1):
        if launch.step > step.step:
            continue
        if _has_rows_after(step, launch.cut) or _was_redone_alike(step, launch):
            attempt, superseded = number, False
            cuts.append(launch.cut)
        elif launch.step < step.step:
            superseded = True
    cuts += history.redone.get((step.split, step.step), ())
    own = {last.version for last in sketch.lasts}
    cuts = [Cut(c.time, {v: c.offsets[v] for v in own & c.offsets.keys()}) for c in cuts]
    splitting = (
        c
        for c in cuts
        if _has_rows_after(step, c) and (len(own) > 1 or not c.precedes(sketch.first))
    )
    return Place(attempt, superseded, list(splitting))


def current_rows(written: Written, cuts: Sequence[Cut]) -> Mask:
    current = written.standing
    for cut in cuts:
        after = written.times >= cut.time
        for version, offset in cut.offsets.items():
            after = np.where(written.versions == version, written.offsets >= offset, after)
        current = current & after if (current & after).any() else current
    return current


def _has_rows_after(step: Step, cut: Cut) -> bool:
    return any(map(cut.precedes, step.sketch.lasts))


def _was_redone_alike(step: Step, launch: Launch) -> bool:
    """Its file was written again with the very same rows, and the attempt has gone on from it."""
    has_gone_on = launch.has_passed_all or max(launch.redone) > step.step
    return step.seen_at >= launch.cut.time and bool(step.sketch.first_whole_at) and has_gone_on


def _is_newer_than(step: Step, above: Step) -> bool:
    """A step that was seen to come after the one above it is merely late."""
    ours, theirs = step.sketch.first_whole_at, above.sketch.first_whole_at
    was_unwatched = step.found_at <= above.found_at or ours < above.found_at
    return theirs > 0 and ours - theirs >= SHORTEST_RESTART_SECONDS and was_unwatched


def _is_before(moment: Moment, other: Moment) -> bool:
    return moment.offset < other.offset if moment.version == other.version else moment < other


class _Deriver:
    """Goes through the restarts of one split in the order in which they were written."""

    def __init__(self, steps: Sequence[Step], suspects: list[Step], setting: RepeatedRows) -> None:
        self._steps, self._setting = steps, setting
        self.launches: list[Launch] = []
        self.lone: list[Launch] = []
        """Those after which the run went on as if they had not been."""
        self.notes: dict[Sign, str] = {}
        self._habits: dict[int, Repeats] = {}
        self._taken_from: dict[tuple[int, str], int] = {}
        """By step and writer, the position at which the latest take began."""
        self._first_size: dict[int, int] = {}
        singles = (at for at, step in enumerate(steps) if not _repeats_slots(step))
        self._first_single = next(singles, len(steps))
        found = [(restart, step) for step in suspects for restart in step.sketch.restarts]
        if suspects and suspects[0].split == "train":
            found += self._other_signs(suspects)
        signs = list(Sign)
        found.sort(key=lambda each: (each[0].at, signs.index(each[0].sign), each[1].step))
        for restart, step in found:
            self._retire_last(restart.at)
            self._weigh(restart, step)
        self._retire_last(Moment(np.inf, 0, 0))
        if self.launches or self.lone:
            self.notes.pop(Sign.FILE_TIMES, None)

    def _at(self, number: int) -> int:
        return bisect_left(self._steps, number, key=_NUMBER)

    def _upwards(self, start: int) -> Iterator[Step]:
        return map(self._steps.__getitem__, range(start, len(self._steps)))

    def _other_signs(self, suspects: list[Step]) -> Iterator[tuple[Restart, Step]]:
        """Signs that lie not in a step's rows, but in how its files were found."""
        for step in suspects:
            if step.follows:
                (sign, time), first = step.follows, step.sketch.first
                yield Restart(sign, "", Moment(time), first, first.time), step
        places = [self._at(step.step) for step in suspects]
        pairs = ((at, self._steps[at : at + 2]) for at in places)
        drops = [at for at, pair in pairs if len(pair) == 2 and _is_newer_than(*pair)]
        if len(drops) <= max(USUAL_STEPS, DISORDER_OF_A_COPY * len(self._steps)):
            yield from filter(None, map(self._by_file_times, drops))

    def _by_file_times(self, at: int) -> tuple[Restart, Step] | None:
        """The steps up to this one were written after a pause, and over those of a longer run."""
        steps, time_of = self._steps, attrgetter("sketch.first_whole_at")
        left_over = list(takewhile(partial(_is_newer_than, steps[at]), self._upwards(at + 1)))
        end = max(map(time_of, left_over))
        downwards = map(steps.__getitem__, range(at, -1, -1))
        since = end + SHORTEST_RESTART_SECONDS
        redone = list(takewhile(lambda step: time_of(step) >= since, downwards))
        # A writer that appended to some of these steps has not overwritten the others.
        if len(set(map(_was_found_redone, redone))) > 1:
            return None
        times = list(map(time_of, redone))
        # All old files may have been packed by a script.
        is_too_quick = max(times) - min(times) < SHORTEST_STEP_SECONDS * (len(redone) - 1)
        if len(redone) == at + 1 and is_too_quick:
            return None
        if len(str(steps[at].step)) < len(str(steps[at + 1].step)):
            by_name = list(map(time_of, sorted(steps, key=lambda step: str(step.step))))
            if by_name == sorted(by_name):
                return None
        if len(redone) == 1:
            if len(left_over) == len(steps) - at - 1 > 1 and not steps[at].sketch.restarts:
                self.notes[Sign.FILE_TIMES] = (
                    f"the file of train step {steps[at].step} is newer than those above it; that "
                    "is taken for a resume once the next step is written again too"
                )
            return None
        first = Moment(min(times), 1 << 62, 0)
        return Restart(Sign.FILE_TIMES, "", Moment(end, 0, 0), first, since), redone[-1]

    def _weigh(self, restart: Restart, step: Step) -> None:
        writer = restart.writer if restart.in_log else (restart.writer, step.step)
        reach = [each for each in self.launches if self._reaches(each, step)]
        launch = next((each for each in reach if _lies_at(each.cut, restart)), None)
        was_hidden = MIGRATED[0].precedes(restart.before) > MIGRATED[-1].precedes(restart.before)
        is_credible = not was_hidden and self._is_credible(restart, step, launch is not None)
        if (is_credible or launch or was_hidden) and restart.position:
            self._taken_from[step.step, restart.writer] = restart.position
            self._first_size.setdefault(step.step, restart.position)
        if not is_credible:
            return
        if launch is None and restart.before.time == restart.at.time:
            launch = self._launch_in_one_read(
                restart, step, [e for e in reach if writer not in e.writers]
            )
        launch = launch or self._young_launch_above(restart, step, writer)
        if launch is None and self._is_second_writer(restart, step):
            return
        if launch is None:
            self.launches.append(launch := Launch(step.step, restart.sign, Cut(restart.since, {})))
        launch.step = min(launch.step, step.step)
        launch.redone.add(step.step)
        if writer not in launch.writers:
            launch.cut.offsets.setdefault(restart.at.version, restart.at.offset)
        launch.writers.add(writer)
        launch.steps_back.add(restart.steps_back)

    def _launch_in_one_read(
        self, restart: Restart, step: Step, launches: list[Launch]
    ) -> Launch | None:
        """Both takes came in one read, so only the steps around can say which resume parts them."""
        at = self._at(step.step)
        follows_on = at and self._steps[at - 1].sketch.restarts
        fitting = (each for each in launches if each.step == step.step or follows_on)
        if not (launches := sorted(fitting, key=_NUMBER)):
            return None
        own = (each for each in step.sketch.restarts if each.writer == restart.writer)
        if later_takes := sum(each.position > restart.position for each in own):
            return launches[-later_takes - 1 :][0]
        # The last take is as new as its file. An attempt that had gone two steps further by then
        # cannot have come back to write it.
        firsts = (each.sketch.first for each in self._steps[at + 2 : at + 3] if not restart.in_log)
        launch = max(launches, key=_NUMBER)
        has_gone_on = any(launch.cut.precedes(first) and first < restart.at for first in firsts)
        return None if has_gone_on else launch

    @staticmethod
    def _reaches(launch: Launch, step: Step) -> bool:
        return launch.step == step.step or (launch.step < step.step and step.split == "train")

    def _is_credible(self, restart: Restart, step: Step, is_explained: bool) -> bool:
        """Leaves, stragglers and second writers repeat rows too, but they do so in every step."""
        if not restart.position:
            return True
        if self._setting == RepeatedRows.ADD:
            return False
        is_eager, at = self._setting == RepeatedRows.RESUME, self._at(step.step)
        below = self._steps[max(at - USUAL_STEPS, 0) : at]
        ahead = sum(_is_before(s.sketch.first, restart.at) for s in self._steps[at + 1 : at + 3])
        if restart.sign == Sign.REPEATED_INDICES:
            return is_eager or self._is_unusual(restart, step, below, ahead, is_explained)

        # The step just above may be redone as well, and the newest ones may be unfinished.
        usual = below or self._steps[at + 2 : min(at + 2 + USUAL_STEPS, len(self._steps) - 2)]
        size = max((self._first_size.get(s.step, s.sketch.size) for s in usual), default=0)
        before = restart.position - self._taken_from.get((step.step, restart.writer), 0)
        size = size or before * is_eager
        # Half as many rows again as a whole step has.
        if not (before and size and min(restart.rows, before + restart.rows - size) >= size / 2):
            return False
        if restart.sign == Sign.ADDED_FILES and ahead == 2 and not (is_eager or is_explained):
            self.notes.setdefault(
                restart.sign,
                f"{step.split} step {step.step} has gained many rows after it was complete, and "
                f"nothing shows whether it was redone; its rows are added up. If the trainer was "
                f"restarted, {_OVERRIDE}",
            )
        if restart.sign == Sign.ADDED_FILES:
            return is_eager and ahead == 2
        return restart.sign == Sign.COUNTED_ANEW or bool(ahead or restart.steps_back)

    def _is_unusual(
        self, restart: Restart, step: Step, below: Sequence[Step], ahead: int, is_explained: bool
    ) -> bool:
        in_one_file = restart.before.version == restart.at.version
        scope = Repeats.IN_A_FILE if in_one_file else Repeats.ACROSS_FILES
        habit = max((self._habits.get(s.step, s.sketch.repeats) for s in below), default=0)
        if habit < scope:
            at, single = self._at(step.step), self._first_single
            # With no step below to go by, it takes a complete one above, or a long way back.
            has_contrast = single < at or at + 1 < single < len(self._steps) - 1
            is_amid_resume = any(each.step in self._first_size for each in below)
            if has_contrast or is_amid_resume or max(ahead, restart.steps_back) > 1:
                return True
            if in_one_file and not below and len(self._steps) <= USUAL_STEPS + 1:
                self.notes[restart.sign] = (
                    f"{step.split} step {step.step} repeats its indices, and no other step showed "
                    f"whether that is usual; its rows are added up. If it was redone, {_OVERRIDE}"
                )
        if not is_explained:
            self._habits[step.step] = max(scope, self._habits.get(step.step, scope))
        return False

    def _young_launch_above(self, restart: Restart, step: Step, writer: object) -> Launch | None:
        """The latest attempt, if this lower step has only arrived out of order."""
        last = self.launches[-1] if self.launches and step.split == "train" else None
        if last is None or not 0 < last.step - step.step <= OUT_OF_ORDER_STEPS:
            return None
        at = self._at(last.step) + STEPS_OF_A_YOUNG_ATTEMPT
        is_old = any(
            each.step in last.redone
            or (last.cut.precedes(each.sketch.first) and _is_before(each.sketch.first, restart.at))
            for each in self._steps[at : at + 1]
        )
        is_unknown = restart.before.time == restart.at.time and writer not in last.writers
        return last if not is_old and (is_unknown or _lies_at(last.cut, restart)) else None

    def _is_second_writer(self, restart: Restart, step: Step) -> bool:
        """It seems to redo each step in just the same way. Then the last resume was none either."""
        last = self.launches[-1] if self.launches and step.split == "train" else None
        far = self._at(step.step) + restart.steps_back + 1
        if (
            last is None
            or self._setting == RepeatedRows.RESUME
            or not restart.sign == last.sign == Sign.REPEATED_INDICES
            or last.steps_back != {restart.steps_back}
            or self._at(step.step) != self._at(max(last.redone)) + 1
            or len(last.redone) != restart.steps_back + 1
            or not last.cut.precedes(step.sketch.first)
            or any(_is_before(each.sketch.first, restart.at) for each in self._steps[far : far + 1])
        ):
            return False
        self.launches.pop()
        self._habits |= dict.fromkeys([*last.redone, step.step], Repeats.IN_A_FILE)
        self.notes[restart.sign] = (
            f"steps {last.step} and {step.step} both repeat their indices, which is taken for a "
            f"second writer; their rows are added up. If each was redone, {_OVERRIDE}"
        )
        return True

    def _retire_last(self, now: Moment) -> None:
        """A run that goes on above the steps that it would have had to redo has not resumed."""
        last = self.launches[-1] if self.launches and self._steps[0].split == "train" else None
        if last is None or len(last.redone) > 1:
            return
        start = self._at(last.step) + 1
        began_after = (last.cut.precedes(step.sketch.first) for step in self._upwards(start))
        # An attempt that was found by file times has written its first steps unseen.
        start += sum(takewhile(bool, began_after)) if last.sign in _PATIENCE else 0
        left = list(
            takewhile(lambda s: not last.cut.precedes(s.sketch.first), self._upwards(start))
        )
        ends = (moment for step in left for moment in step.sketch.lasts)
        if not left or any(last.cut.precedes(end) and _is_before(end, now) for end in ends):
            return
        patience = _PATIENCE.get(last.sign, OUT_OF_ORDER_STEPS)
        beyond = max(start + len(left), self._at(last.step + patience + 1))
        has_gone_on = any(_is_before(s.sketch.first, now) for s in self._steps[beyond : beyond + 1])
        is_back = last.sign == Sign.EMPTIED_FOLDER and any(s.seen_at >= last.cut.time for s in left)
        if has_gone_on or is_back:
            self.launches.pop()
            self.lone += [] if last.sign in _PATIENCE else [last]


def _lies_at(cut: Cut, restart: Restart) -> bool:
    return cut.precedes(restart.at) and not cut.precedes(restart.before)


def _was_found_redone(step: Step) -> bool:
    """Whether its files held a second take when they were first read."""
    sketch = step.sketch
    return any(each.position and each.at.time <= sketch.first_whole_at for each in sketch.restarts)


def _repeats_slots(step: Step) -> bool:
    signs = (restart.sign for restart in step.sketch.restarts)
    return bool(step.sketch.repeats) or Sign.REPEATED_INDICES in signs
