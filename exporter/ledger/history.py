"""Derives a run's attempts, and what is current in each step, from the sketches of its steps.

Everything here is a pure function, so a wrong guess needs no undoing: once more is known, it is
no longer made. docs/concepts.md states the rules.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from exporter.config import RepeatedRows
from exporter.ledger.file_times import is_newer_than, restarts_by_file_times
from exporter.ledger.habits import OVERRIDE, Habits
from exporter.ledger.records import MIGRATED, Cut, Moment, Restart, Resume, Sign, Step
from exporter.ledger.restarts import Mask, Written
from exporter.trainers.places import Split

# After a restart, an asynchronous trainer finishes its first steps in any order.
OUT_OF_ORDER = 4
STEPS_OF_A_YOUNG_ATTEMPT = 2

# How far a run may go on without redoing a step before its resume is taken for none.
_PATIENCE = {Sign.FILE_TIMES: 0, Sign.EMPTIED_FOLDER: 0, Sign.RETURN: STEPS_OF_A_YOUNG_ATTEMPT}
_NUMBER = attrgetter("step")


@dataclass
class Launch:
    """A return to `step`, with the restarts that show where it lies in each writer's files."""

    step: int
    sign: Sign
    cut: Cut
    redone: set[int] = field(default_factory=set)
    highest: int = 0
    """Of the steps that it has redone."""
    files: set[object] = field(default_factory=set, compare=False)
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
    return bool(step.sketch.restarts or step.follows or (above and is_newer_than(step, above)))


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
    has_gone_on = launch.has_passed_all or launch.highest > step.step
    return step.seen_at >= launch.cut.time and bool(step.sketch.first_whole_at) and has_gone_on


class _Deriver:
    """Goes through the restarts of one split in the order in which they were written."""

    def __init__(self, steps: Sequence[Step], suspects: list[Step], setting: RepeatedRows) -> None:
        self._steps, self._setting = steps, setting
        self._is_train = bool(steps) and steps[0].split == "train"
        self.launches: list[Launch] = []
        self.lone: list[Launch] = []
        """Those after which the run went on as if they had not been."""
        self.notes: dict[Sign, str] = {}
        self._habits = Habits(steps, setting, self.notes)
        found = [(restart, step) for step in suspects for restart in step.sketch.restarts]
        if self._is_train:
            found += self._signs_in_files(suspects)
        signs = list(Sign)
        found.sort(key=lambda each: (each[0].at, signs.index(each[0].sign), each[1].step))
        self._unweighed = Counter(step.step for _, step in found)
        for restart, step in found:
            self._unweighed[step.step] -= 1
            self._retire_last(restart.at)
            self._weigh(restart, step)
        self._retire_last(Moment(np.inf))
        if self.launches or self.lone:
            self.notes.pop(Sign.FILE_TIMES, None)

    def _at(self, number: int) -> int:
        return bisect_left(self._steps, number, key=_NUMBER)

    def _between(self, start: int, stop: int | None = None) -> Iterator[Step]:
        """By position, and without the copy that a slice would make."""
        return map(self._steps.__getitem__, range(len(self._steps))[start:stop])

    def _signs_in_files(self, suspects: list[Step]) -> Iterator[tuple[Restart, Step]]:
        """Those that lie not in a step's rows, but in how its files were found."""
        for step in suspects:
            if step.follows:
                (sign, time), first = step.follows, step.sketch.first
                yield Restart(sign, "", Moment(time), first, first.time), step
        places = (self._at(step.step) for step in suspects)
        yield from restarts_by_file_times(self._steps, places, self.notes)

    def _weigh(self, restart: Restart, step: Step) -> None:
        """Gives the take to an attempt, unless it is a habit."""
        file = restart.writer if restart.in_log else (restart.writer, step.step)
        launch = next((e for e in self.launches if self._has_written(e, restart, step, file)), None)
        is_explained = launch is not None and _lies_at(launch.cut, restart)
        # An older format has weighed this one already.
        was_hidden = MIGRATED[0].precedes(restart.before) > MIGRATED[-1].precedes(restart.before)
        at = self._at(step.step)
        is_credible = not was_hidden and self._habits.is_credible(restart, at, is_explained)
        if is_credible or is_explained or was_hidden:
            self._habits.note_take(restart, step)
        if not is_credible or (launch is None and self._is_second_writer(restart, step)):
            return
        if launch is None:
            self.launches.append(launch := Launch(step.step, restart.sign, Cut(restart.since, {})))
        launch.step, launch.highest = min(launch.step, step.step), max(launch.highest, step.step)
        launch.redone.add(step.step)
        if file not in launch.files:
            launch.cut.offsets.setdefault(restart.at.version, restart.at.offset)
        launch.files.add(file)
        launch.steps_back.add(restart.steps_back)

    def _has_written(self, launch: Launch, restart: Restart, step: Step, file: object) -> bool:
        """Whether the attempt can have written this take, and not the one before it.

        Mostly the times or offsets of the two show that. But rows that came in one read all have
        their file's time, and then the attempt must have been on its way to this step.
        """
        if not (self._is_train or launch.step == step.step):
            return False
        if restart.before.time < restart.at.time or file in launch.files:
            fits, is_sure = _lies_at(launch.cut, restart), launch.step <= step.step
        else:
            fits, is_sure = self._adjoins(launch, step), not _has_its_files_time(restart, step)
        is_running = launch is self.launches[-1]
        return fits and (is_sure or (is_running and self._is_near(launch, step, restart.at)))

    def _adjoins(self, launch: Launch, step: Step) -> bool:
        """Whether each step on its way to this one has a take left for it."""
        nearest = min(max(step.step, launch.step), launch.highest)
        lower, upper = map(self._at, sorted((nearest, step.step)))
        return all(self._unweighed[each.step] for each in self._between(lower + 1, upper))

    def _is_near(self, launch: Launch, step: Step, now: Moment) -> bool:
        """Whether it is at this step, or can have come back as an asynchronous trainer does."""
        at = self._at(max(launch.step, step.step)) + STEPS_OF_A_YOUNG_ATTEMPT
        has_gone_on = any(
            each.step in launch.redone
            or (launch.cut.precedes(each.sketch.first) and each.sketch.first.is_before(now))
            for each in self._between(at, at + OUT_OF_ORDER)
        )
        is_young = launch.step - step.step <= OUT_OF_ORDER and not has_gone_on
        return is_young or step.step in launch.redone

    def _is_second_writer(self, restart: Restart, step: Step) -> bool:
        """It seems to redo each step in just the same way. Then the last resume was none either."""
        last = self.launches[-1] if self.launches and self._is_train else None
        far = self._at(step.step) + restart.steps_back + 1
        if (
            last is None
            or self._setting == RepeatedRows.RESUME
            or not restart.sign == last.sign == Sign.REPEATED_INDICES
            or last.steps_back != {restart.steps_back}
            or self._at(step.step) != self._at(last.highest) + 1
            or len(last.redone) != restart.steps_back + 1
            or not last.cut.precedes(step.sketch.first)
            or any(each.sketch.first.is_before(restart.at) for each in self._between(far, far + 1))
        ):
            return False
        self.launches.pop()
        self._habits.note_second_writer([*last.redone, step.step])
        self.notes[restart.sign] = (
            f"steps {last.step} and {step.step} both repeat their indices, which is taken for a "
            f"second writer; their rows are added up. If each was redone, {OVERRIDE}"
        )
        return True

    def _retire_last(self, now: Moment) -> None:
        """A run that goes on above the steps that it would have had to redo has not resumed."""
        last = self.launches[-1] if self.launches and self._is_train else None
        if last is None or len(last.redone) > 1:
            return
        start = self._at(last.step) + 1
        began_after = (last.cut.precedes(step.sketch.first) for step in self._between(start))
        # An attempt that was found by file times has written its first steps unseen.
        start += sum(takewhile(bool, began_after)) if last.sign in _PATIENCE else 0
        left = list(
            takewhile(lambda s: not last.cut.precedes(s.sketch.first), self._between(start))
        )
        ends = (moment for step in left for moment in step.sketch.lasts)
        if not left or any(last.cut.precedes(end) and end.is_before(now) for end in ends):
            return
        patience = _PATIENCE.get(last.sign, OUT_OF_ORDER)
        beyond = max(start + len(left), self._at(last.step + patience + 1))
        has_gone_on = any(s.sketch.first.is_before(now) for s in self._between(beyond, beyond + 1))
        is_back = last.sign == Sign.EMPTIED_FOLDER and any(s.seen_at >= last.cut.time for s in left)
        if has_gone_on or is_back:
            self.launches.pop()
            self.lone += [] if last.sign in _PATIENCE else [last]


def _lies_at(cut: Cut, restart: Restart) -> bool:
    return cut.precedes(restart.at) and not cut.precedes(restart.before)


def _has_its_files_time(restart: Restart, step: Step) -> bool:
    """Only the last take that a read finds in a step's own file was written at that time."""
    own = (each for each in step.sketch.restarts if each.writer == restart.writer)
    later = (each for each in own if each.position > restart.position)
    return not (restart.in_log or any(each.at.time == restart.at.time for each in later))
