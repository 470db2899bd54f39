"""What is wrong with a run whatever its past: it can learn nothing, or is beyond a fixed level."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from exporter.detect.breakdown import Observed
from exporter.signals.registry import Signals
from exporter.signals.signal import Severity
from exporter.signals.summary import Summary

ENDINGS = "endings"
"""Stands for a signal where the samples end abnormally in several ways."""

NEARLY_ALL, NO_LONGER = 0.95, 0.85
NEARLY_ALL_FLAT, NO_LONGER_FLAT = 0.97, 0.75
# A level is taken over the latest steps, and over more of them if they have few groups.
LEAST_STEPS, LEAST_GROUPS = 5, 8
# Where rewards are sparse most groups are flat, and the few others are enough to learn from.
LEAST_FLAT_GROUPS, LEAST_FIRST_FLAT_GROUPS = 80, 32
# How far below the highest reward so far the top begins, as a share of the rewards' range.
TOP = 0.1
# A fixed level is left once so many steps in a row are on its good side.
STEPS_TO_LEAVE = 3

# An ending of one's own that is not listed as normal, such as `solved`, is no proof of ruin.
_FAILURE = re.compile(
    "err|fail|exception|abort|cancel|crash|time.?out|timed|trunc|length|max|limit|exceed|oom", re.I
)


class Level(msgspec.Struct, frozen=True):
    """A signal that is at a bad level now."""

    kind: Literal["broken", "saturated", "above", "below"]
    signal: str
    severity: Severity
    start_step: int
    current: float
    limit: float | None = None
    """The fixed level, or the mean reward of flat groups."""
    name: str | None = None
    """The commonest abnormal ending."""

    @property
    def key(self) -> str:
        """A run that is broken in one way and then in another stays broken."""
        return self.kind if self.kind == "broken" else f"{self.kind} {self.signal}"


class Levels(msgspec.Struct, frozen=True):
    """The levels that hold after some steps."""

    found: tuple[Level, ...] = ()
    lowest_reward: float = float("inf")
    highest_reward: float = float("-inf")

    def after(
        self,
        steps: Sequence[Observed],
        signals: Signals,
        normal_endings: Container[str] | None,
        is_cheated: Callable[[], bool],
    ) -> "Levels":
        """Without `normal_endings` nothing is learned from these steps, so none is broken."""
        levels, (step, latest) = self, steps[-1]
        if (reward := latest.of("reward")) and reward.variance is not None:
            lowest, highest = (
                min(self.lowest_reward, reward.low),
                max(self.highest_reward, reward.high),
            )
            levels = Levels(self.found, lowest, highest)
        found = list(self._fixed(steps, signals))
        if normal_endings is not None:
            found += levels._ruins(steps, signals, normal_endings)
            found += levels._flat(steps, signals, is_cheated)
        if not found and not self.found:
            return levels
        starts = {level.key: level.start_step for level in self.found}
        dated = (replace(level, start_step=starts.get(level.key, step)) for level in found)
        return replace(levels, found=tuple(dated))

    def _holds(self, signal: str) -> bool:
        return any(level.signal == signal for level in self.found)

    def _fixed(self, steps: Sequence[Observed], signals: Signals) -> Iterator[Level]:
        for signal in signals.with_levels:
            looked_at = steps[-STEPS_TO_LEAVE if self._holds(signal.name) else -1 :]
            means = (summary.mean(signal.name) for _, summary in reversed(looked_at))
            for mean in (mean for mean in means if mean is not None):
                if signal.above is not None and mean > signal.above:
                    yield Level("above", signal.name, signal.severity, 0, mean, signal.above)
                elif signal.below is not None and mean < signal.below:
                    yield Level("below", signal.name, signal.severity, 0, mean, signal.below)
                else:
                    continue
                break

    def _ruins(
        self, steps: Sequence[Observed], signals: Signals, normal: Container[str]
    ) -> Iterator[Level]:
        def failures(summary: Summary) -> dict[str, int]:
            reasons, statuses = (
                {
                    name: n
                    for name, n in counts.items()
                    if name not in normal and _FAILURE.search(name)
                }
                for counts in (summary.stop_reasons, summary.statuses)
            )
            return statuses if sum(statuses.values()) > sum(reasons.values()) else reasons

        def count(signal: str, summary: Summary) -> float:
            if signal == ENDINGS:
                return sum(failures(summary).values())
            return sums.total if (sums := summary.of(signal)) else 0

        latest = steps[-1][1]
        for signal in (ENDINGS, *signals.ruining):
            holds = bool(self.found) and self._holds(signal)
            is_possible = signal == ENDINGS or signal in latest.sums
            if holds or (is_possible and count(signal, latest) >= NEARLY_ALL * latest.samples):
                recent, groups = _latest(steps, LEAST_GROUPS)
                share = sum(count(signal, s) for s in recent) / sum(s.samples for s in recent)
                if share >= NO_LONGER if holds else share >= NEARLY_ALL and groups >= LEAST_GROUPS:
                    name = next(iter(failures(latest)), None) if signal == ENDINGS else None
                    yield Level("broken", signal, "critical", 0, share, name=name)

    def _flat(
        self, steps: Sequence[Observed], signals: Signals, is_cheated: Callable[[], bool]
    ) -> Iterator[Level]:
        holds, declared = self._holds("flat_groups"), signals.get("flat_groups")
        if not holds and (steps[-1][1].flat_group_ratio or 0) < NEARLY_ALL_FLAT:
            return
        recent, _ = _latest(steps, LEAST_FLAT_GROUPS)
        flats = [
            sums for s in recent if (sums := s.of("flat_groups")) and sums.variance is not None
        ]
        rewards = [sums for summary in recent if (sums := summary.of("reward"))]
        groups, room = sum(sums.samples for sums in flats), self.highest_reward - self.lowest_reward
        if (
            groups < (1 if holds else LEAST_FIRST_FLAT_GROUPS)
            or declared is None
            or declared.bad == "never"
        ):
            return
        share = sum(sums.total for sums in flats) / groups
        mean = sum(sums.total for sums in rewards) / sum(sums.samples for sums in rewards)
        if share < (NO_LONGER_FLAT if holds else NEARLY_ALL_FLAT):
            return
        was_saturated = any(level.kind == "saturated" for level in self.found)
        is_at_top = room and mean >= self.highest_reward - TOP * room * (1 + was_saturated)
        if is_at_top and not is_cheated():
            yield Level("saturated", "flat_groups", "warning", 0, share, mean)
        else:
            yield Level("broken", "flat_groups", "critical", 0, share, mean)


def _latest(steps: Sequence[Observed], least_groups: int) -> tuple[list[Summary], float]:
    """With their number of groups."""
    recent: list[Summary] = []
    groups = 0.0
    for _, summary in reversed(steps):
        if len(recent) >= LEAST_STEPS and groups >= least_groups:
            break
        recent.append(summary)
        groups += summary.samples / summary.group_size
    return recent, groups
