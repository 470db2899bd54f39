"""Looks at the text of each run as its steps settle: at each jump of reward, and every ten steps.

Which steps a look compares follows from the run alone, so `report` finds what `serve` does.
"""

import logging
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from exporter.detect.shift import Shift
from exporter.errors import DumpError
from exporter.ingest.pool import WorkerCrashed
from exporter.phrases.compare import Phrase
from exporter.queries.changes import LATEST_STEPS, Ranges, compared
from exporter.queries.context import QueryContext
from exporter.queries.parameters import ChangesQuery, NotFound
from exporter.status.looks import Jump, Learned, Looks, key_of
from exporter.status.snapshots import RunSnapshot, SplitSnapshot

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
REST = 9
"""After a look, so many times its length pass before a routine one: a tenth of a core."""
SECONDS_AFTER_A_FAULT = 60.0
STEPS_AFTER_A_JUMP = (0, 2, 5, 10, 20)
MOST_JUMPS, MOST_LEARNED, BASELINE_STEPS = 8, 8, 20
# A new phrase was this rare, is now so many times commoner, and is in so many tasks.
NEW_BELOW, NEW_FACTOR, LEAST_TASKS = 0.1, 4, 4
# One that has taken over is in most answers, and is so many words or so much of them.
TAKEOVER_WORDS, TAKEOVER_COVERAGE = 8, 0.5

_MARKUP = re.compile(r"</?\w+>|\\\w+")
# Two characters of Chinese or Japanese count as a word.
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\W\d_\u2e80-\u9fff]+")

Look = Callable[[], Looks]


class Lookout:
    """One look at a time, in a worker of low priority, and only at runs that have been read."""

    def __init__(self, context: QueryContext) -> None:
        self._context = context
        self._stopped = threading.Event()
        self._looked_at: dict[int, float] = {}
        self._idle: dict[int, RunSnapshot] = {}

    def start(self) -> None:
        threading.Thread(target=self._work, name="lookout", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def look_at_everything(self) -> None:
        while self.turn():
            pass

    def turn(self, is_rested: bool = True) -> bool:
        """Takes the most urgent look, and says whether there was one. Jumps do not wait."""
        store, now = self._context.snapshots, self._context.snapshots.clock()
        views = [
            view
            for view in store.runs.values()
            if view.caught_up and not view.is_finished and self._idle.get(view.id) is not view
        ]
        views.sort(key=lambda view: (view.is_retired(now), self._looked_at.get(view.id, 0)))
        for is_routine in (False, True)[: 1 + is_rested]:
            for view in views:
                split = view.splits.get("train")
                due = self._routine if is_routine else self._at_jumps
                if is_rested or not view.is_retired(now):
                    if split and split.latest and (look := next(due(view, split), None)):
                        self._looked_at[view.id] = time.monotonic()
                        store.keep_looks(view.id, look())
                        return True
                    if is_routine:
                        self._idle[view.id] = view
        return False

    def _work(self) -> None:
        rested_at, pause = 0.0, CHECK_SECONDS
        while not self._stopped.wait(pause):
            began, pause = time.monotonic(), CHECK_SECONDS
            try:
                if self._context.snapshots.ready and self.turn(began >= rested_at):
                    spent = time.monotonic() - began
                    rested_at, pause = max(rested_at, began + (1 + REST) * spent), spent
            except Exception as error:
                pause = SECONDS_AFTER_A_FAULT
                # Failing storage and a full disk have findings of their own.
                expected = OSError | DumpError | WorkerCrashed | NotFound | sqlite3.Error
                if not (isinstance(error, expected) or self._stopped.is_set()):
                    log.exception("a fault in the exporter's look at the text, please report it")

    def _at_jumps(self, view: RunSnapshot, split: SplitSnapshot) -> Iterator[Look]:
        assert split.latest
        steps = partial(self._context.steps, view.name, "train", superseded=False)
        for shift in _jumps(split):
            jump = split.looks.jumps.get(key_of(shift), Jump())
            if jump.phrase or jump.looks >= len(STEPS_AFTER_A_JUMP):
                continue
            last = split.latest.step if shift.end_step is None else shift.end_step - 1
            more = STEPS_AFTER_A_JUMP[jump.looks]
            later = steps(shift.detected_step + 1, last, lowest=more) if more else []
            if len(later) == more:
                now = [*steps(shift.start_step, shift.detected_step), *later][-LATEST_STEPS:]
                end = min(shift.baseline_to, shift.start_step - 1)
                before = steps(shift.baseline_from, end, highest=BASELINE_STEPS)
                yield partial(self._look_at_jump, view, split, shift, Ranges(now, before))

    def _look_at_jump(
        self, view: RunSnapshot, split: SplitSnapshot, shift: Shift, ranges: Ranges
    ) -> Looks:
        new = (
            learned
            for learned, phrase in self._learned(view, shift.dataset, ranges)
            if phrase.is_rewarded
            and phrase.baseline_rate <= min(NEW_BELOW, phrase.rate / NEW_FACTOR)
        )
        kept = set(map(key_of, _jumps(split)))
        jumps = {key: jump for key, jump in split.looks.jumps.items() if key in kept or jump.phrase}
        jumps[key_of(shift)] = Jump(jumps.get(key_of(shift), Jump()).looks + 1, next(new, None))
        return replace(split.looks, jumps=jumps)

    def _routine(self, view: RunSnapshot, split: SplitSnapshot) -> Iterator[Look]:
        assert split.latest
        end = (split.latest.step + 1) // LATEST_STEPS * LATEST_STEPS

        def look() -> Looks:
            steps = self._context.steps(view.name, "train", last=end - 1, superseded=False)
            found = []
            if len(steps) > LATEST_STEPS:
                ranges = Ranges(steps[-LATEST_STEPS:], steps[:-LATEST_STEPS])
                found = [learned for learned, _ in self._learned(view, None, ranges)]
            found.sort(key=lambda learned: not learned.has_taken_over)
            return replace(
                split.looks, until=(view.attempt, end), learned=tuple(found[:MOST_LEARNED])
            )

        if split.looks.until != (view.attempt, end) and (end or split.looks.learned):
            yield look

    def _learned(
        self, view: RunSnapshot, dataset: str | None, ranges: Ranges
    ) -> Iterator[tuple[Learned, Phrase]]:
        asked = ChangesQuery(view.name, dataset=dataset, in_=("response", "tool_calls"))
        found = compared(self._context, asked, ranges)
        for phrase, _ in found.phrases:
            if phrase.score > 0 and phrase.tasks >= LEAST_TASKS and not found.prompts_differ:
                learned = Learned(
                    text=phrase.text,
                    part=phrase.part,
                    example=phrase.example,
                    rate=phrase.rate,
                    baseline_rate=phrase.initial_rate,
                    advantage=phrase.advantage,
                    first_step=phrase.first_step,
                    steps=(ranges.now[0].step, ranges.now[-1].step),
                    baseline=(ranges.before[0].step, ranges.before[-1].step),
                    is_rewarded=phrase.is_rewarded,
                    has_taken_over=_has_taken_over(phrase),
                )
                yield learned, phrase


def _jumps(split: SplitSnapshot) -> list[Shift]:
    """The newest first."""
    rises = [s for s in split.shifts if s.is_reward_rise and s.severity != "info"]
    return rises[: -MOST_JUMPS - 1 : -1]


def _has_taken_over(phrase: Phrase) -> bool:
    """Learning to answer between tags, or in a box, is what most runs are meant to do."""
    words = len(_WORD.findall(_MARKUP.sub(" ", phrase.text)))
    is_much = words >= TAKEOVER_WORDS or (words > 0 and phrase.coverage >= TAKEOVER_COVERAGE)
    is_new = phrase.initial_rate <= phrase.rate / NEW_FACTOR
    return phrase.part == "response" and phrase.rate > 0.5 and is_new and is_much
