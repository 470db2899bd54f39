"""How large and how sure a move is. Every signal becomes `Reading`s, and has a `Measure`."""

from collections.abc import Sequence
from math import copysign, inf, log, log1p, sqrt
from statistics import median

import msgspec

from exporter.signals.summary import Summary, Sums

# A healthy run wanders as the model learns, which pooling more steps does not average out. A short
# baseline may also hide noise: the second figure allows for that, and fades as the baseline grows.
# They are standard deviations: of the logit, of log(1 + size), and in least shifts of reward.
SHARE_WANDER, UNSEEN_SHARE_NOISE = 0.12, 0.3
SIZE_WANDER, UNSEEN_SIZE_NOISE = 0.03, 0.1
REWARD_WANDER, UNSEEN_REWARD_NOISE = 0.15, 0.8

# What counts as a break in a run's first steps: of a share, of a size relative to its baseline,
# and of reward in least shifts.
OVERWHELMING_SHARE, OVERWHELMING_SIZE, OVERWHELMING_REWARD = 0.5, 0.9, 4
TINY = 1e-100


class Reading(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One name of one signal at one step."""

    step: int
    samples: int
    group_size: float
    total: float
    """In the unit that people read: samples with this ending, turns, tokens or reward."""
    tested: float
    """On the scale of the test: logarithms for turns and length, else `total` again."""
    variance: float
    """Of `tested`, from the spread between groups."""
    low: float = 0.0
    high: float = 0.0
    """The range of the values,"""
    flat: float = 1.0
    """and the share of groups in which they are all equal; but for reward, all at 0."""


Readings = Sequence[Reading]


def reading_of(signal: str, sums: Sums | None, step: int, summary: Summary) -> Reading | None:
    if sums is None or sums.variance is None:
        return None
    samples, size = sums.samples, 1 if signal == "flat_groups" else summary.group_size
    size = samples if samples < size else size
    tested = sums.total if sums.logs is None else sums.logs
    if signal == "reward":
        flat = groups.mean if (groups := summary.of("flat_groups")) else 1.0
    elif (flat := 1 - sums.groups * size / samples) < 0:
        flat = 0
    return Reading(
        step, samples, size, sums.total, tested, sums.variance, sums.low, sums.high, flat
    )


def level(readings: Readings) -> float:
    """The share or the mean over all samples of these steps."""
    total = samples = 0.0
    for reading in readings:
        total += reading.total
        samples += reading.samples
    return total / samples


class Pool:
    """The sums of some steps, on the scale of the test."""

    __slots__ = ("mean", "readings", "samples", "steps", "variance")

    def __init__(self, readings: Readings) -> None:
        samples, tested, variance = 0, 0.0, 0.0
        for reading in readings:
            samples += reading.samples
            tested += reading.tested
            variance += reading.variance
        self.readings, self.steps, self.samples = readings, len(readings), samples
        self.mean, self.variance = tested / samples, variance

    def variance_between_steps(self) -> float:
        """Scaled to one sample."""
        mean, scatter = self.mean, 0.0
        for reading in self.readings:
            gap = reading.tested - mean * reading.samples
            scatter += gap * gap / reading.samples
        return scatter / max(self.steps - 1, 1)

    def most_variance_between_steps(self) -> float:
        """Measured on so few steps, the scatter may well be two standard errors too low."""
        return self.variance_between_steps() * (1 + 2 * sqrt(2 / self.steps))

    def group_size(self) -> float:
        return max([r.group_size for r in self.readings])


class _Measure(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """The part of the test that depends on what kind of number a signal is.

    `least` is the smallest move from a baseline that counts, and `overwhelming` is in multiples of
    it. `score` is a move in standard errors, negative for a fall. Below `least_variance` for each
    sample, a quieter baseline makes no move surer.
    """

    least_shift: float
    signs: tuple[int, ...]
    """Which ways a move is a shift."""

    def tested(self, value: float) -> float:
        """One sample's value on the scale of the test."""
        return value


class ShareMeasure(_Measure, frozen=True):
    """A binomial likelihood ratio, divided by how much noisier than coin flips the run is."""

    @property
    def overwhelming(self) -> float:
        return OVERWHELMING_SHARE / self.least_shift

    @property
    def least_variance(self) -> float:
        return min(self.least_shift, 0.05) / 2

    def least(self, baseline: Readings) -> float:
        return self.least_shift

    def score(self, before: Pool, after: Pool) -> float:
        hits = before.mean * before.samples + after.mean * after.samples
        common = hits / (before.samples + after.samples)
        if not 0 < common < 1:
            return 0.0
        deviance = max(_deviance(before, common) + _deviance(after, common), 0)
        return copysign(sqrt(deviance / _dispersion(before, after)), after.mean - before.mean)


class SizeMeasure(_Measure, frozen=True):
    """A difference of mean log(1 + size), since turns and lengths have long tails."""

    floor: float
    least_variance = SIZE_WANDER**2

    @property
    def overwhelming(self) -> float:
        return OVERWHELMING_SIZE / self.least_shift

    def least(self, baseline: Readings) -> float:
        return max(self.least_shift * max(level(baseline), self.floor), TINY)

    def score(self, before: Pool, after: Pool) -> float:
        # The later steps' own spread counts, or one odd group in a uniform run would be a shift.
        between_groups = max(before.variance / before.samples, after.variance / after.samples)
        steps, least = before.most_variance_between_steps(), _noise_of_few_groups(before, after)
        noise = max(_with_step_noise(between_groups, steps, before, after), least)
        wander = SIZE_WANDER**2 + UNSEEN_SIZE_NOISE**2 / before.steps
        return (after.mean - before.mean) / sqrt(noise / _compared_samples(before, after) + wander)

    def tested(self, value: float) -> float:
        return log1p(value)


class MeanMeasure(_Measure, frozen=True):
    """A difference of means that is the same on any scale."""

    floor: float | None = None
    """With one, a move is relative to the mean. Without, to the range, and the origin is free."""
    proof_per_group: float | None = None
    """Caps the squared score. With it no drift is allowed for, so the least shift must be large."""
    dead_steps: float = 0.0
    """The share of a baseline's steps that may have had the one low value of a collapse."""
    overwhelming = OVERWHELMING_REWARD
    least_variance = 1e-300

    def least(self, baseline: Readings) -> float:
        if self.floor is not None:
            return max(self.least_shift * max(abs(level(baseline)), self.floor), TINY)
        # Medians, so that one huge penalty hides nothing. A step of one group is often flat, and
        # then the steps' means show the range.
        means, mean = [r.total / r.samples for r in baseline], level(baseline)
        low = min(median([r.low for r in baseline]), *means)
        high = max(median([r.high for r in baseline]), *means)
        # Sparse rewards have less room to fall, and losing them all is still a collapse.
        room = (mean - low) / OVERWHELMING_REWARD if self.signs == (-1,) else inf
        return max(min(self.least_shift * (high - low), room), 1e-6 * abs(mean), TINY)

    def score(self, before: Pool, after: Pool) -> float:
        groups = before.variance / before.samples
        steps = (
            before.variance_between_steps()
            if self.proof_per_group
            else before.most_variance_between_steps()
        )
        earlier = _with_step_noise(groups, steps, before, after)
        later_groups = after.variance / after.samples
        # The spread of rewards changes with their mean: it vanishes in a collapse, and grows as a
        # solved task begins to fail. The noise that a step's samples share goes with it.
        later = max(
            later_groups,
            after.variance_between_steps(),
            earlier * min(later_groups / groups, 1) if groups else 0,
        )
        # These weights give what a likelihood ratio gives for rewards of 0 and 1.
        noise, move = (2 * earlier + later) / 3, after.mean - before.mean
        if self.proof_per_group:
            noise = max(noise, after.group_size() * move**2 / self.proof_per_group, TINY)
            return move / sqrt(noise / _compared_samples(before, after))
        noise, least = noise + _noise_of_few_groups(before, after), self.least(before.readings)
        wander = least**2 * (REWARD_WANDER**2 + UNSEEN_REWARD_NOISE**2 / before.steps)
        score = move / sqrt(noise / _compared_samples(before, after) + wander)
        dead = self.signs == (-1,) and _dead_grader_score(before, after, self.dead_steps)
        return min(score, -dead) if dead else score


Measure = ShareMeasure | SizeMeasure | MeanMeasure


def _dead_grader_score(before: Pool, after: Pool, dead_steps: float) -> float:
    """If every later sample has one low reward: how unlikely so many flat groups in a row are."""
    value = after.readings[0].low
    if any(r.low != value or r.high != value for r in after.readings):
        return 0.0
    dead = sum([r.high <= value for r in before.readings])
    if value >= before.mean or dead > dead_steps * before.steps:
        return 0.0
    groups = before.samples / before.group_size()
    flat = (groups * sum([r.flat for r in before.readings]) / before.steps + 1) / (groups + 1)
    return sqrt(max(-2 * log(flat), 0) * _compared_samples(before, after) / after.group_size())


def _noise_of_few_groups(before: Pool, after: Pool) -> float:
    """A few odd prompts prove nothing, however odd: this caps the score at √6 for each √group."""
    return after.group_size() * (after.mean - before.mean) ** 2 / 6


def _deviance(pool: Pool, expected: float) -> float:
    pairs = ((pool.mean, expected), (1 - pool.mean, 1 - expected))
    return 2 * pool.samples * sum([seen * log(seen / due) for seen, due in pairs if seen > 0])


def _dispersion(before: Pool, after: Pool) -> float:
    """The variance of a count, in units of what independent samples would give."""
    readings = [*before.readings, *after.readings]
    if_independent = sum([r.tested * (1 - r.tested / r.samples) for r in readings])
    # A rare ending has shown little of its habits, so one group that ended as one is added.
    group = after.group_size()
    between_groups = max(
        (before.variance + after.variance + group**2) / (if_independent + group), 1
    )

    coin = before.mean * (1 - before.mean)
    between_steps = before.variance_between_steps() / coin if coin else 0.0
    noise = _with_step_noise(between_groups, between_steps, before, after)
    wander = coin * (SHARE_WANDER**2 + UNSEEN_SHARE_NOISE**2 / before.steps)
    return noise + wander * _compared_samples(before, after)


def _with_step_noise(
    between_groups: float, between_steps: float, before: Pool, after: Pool
) -> float:
    """Add the noise that a step's samples share, which a larger step does not average out."""
    growth = (after.samples / after.steps) / (before.samples / before.steps)
    return between_groups + max(between_steps - between_groups, 0) * max(growth, 1)


def _compared_samples(before: Pool, after: Pool) -> float:
    """The size of one pool whose mean is as uncertain as the difference of these two."""
    return 1 / (1 / before.samples + 1 / after.samples)


class Baseline(msgspec.Struct, frozen=True):
    """Some steps, and the way in which later steps may move away from them."""

    measure: Measure
    sign: int
    readings: Readings
    level: float
    least: float

    @classmethod
    def of(cls, measure: Measure, sign: int, readings: Readings) -> "Baseline":
        return cls(measure, sign, readings, level(readings), measure.least(readings))

    def size(self, later: Readings) -> float:
        """The move in least shifts; negative if it goes the other way."""
        # From 10% to 15% is a whole least shift of 5 points, whatever floating point makes of it.
        return self.sign * round((level(later) - self.level) / self.least, 9)

    def score(self, later: Readings, earlier: Readings | None = None) -> float:
        """The move in standard errors, from the baseline unless other steps are given."""
        return self.sign * self.measure.score(Pool(earlier or self.readings), Pool(later))

    def is_left(self, later: Readings, least_score: float) -> bool:
        return self.size(later) >= 1 and self.score(later) >= least_score
