"""The phrases that two sets of samples differ in: whole, distinct, and more than chance."""

import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from exporter.phrases import wording
from exporter.phrases.chance import SHUFFLES, Floats, Samples, Seed, Shuffles, threshold
from exporter.phrases.tokens import NUMBER, Corpus, Hashes, Mask, Places, tokens_of
from exporter.signals.conversation import Part
from exporter.signals.table import codes_of

MOST_PHRASES = 20
LEAST_CHANGE = 0.01
SAME_SAMPLES = 0.9
"""Two wordings of one part that share this much of their samples are one finding."""
_MOST_TRIES = 100
_MOST_KINDS_OF_PROMPT = 3


class Phrase(NamedTuple):
    """One wording, and how it changed."""

    text: str
    part: Part
    score: float
    """In standard deviations of chance. Below 0 if it became rarer."""
    rate: float
    baseline_rate: float
    samples: int
    groups: int
    tasks: int
    """These three count the later samples that have it."""
    advantage: float | None
    is_rewarded: bool
    """Whether it became commoner, and its advantage is above 0 by more than chance."""
    coverage: float
    """How much of their text it makes up, in the samples that have it."""
    first_step: int
    initial_rate: float
    """Its rate before `first_step`, whatever the baseline's."""
    example: str
    example_sample: int


class Comparison(NamedTuple):
    """The phrases, the strongest first, and what could be compared."""

    phrases: list[Phrase]
    samples: int = 0
    baseline_samples: int = 0
    """Both are 0 if too few groups have their like on the other side."""
    prompts_differ: bool = False
    """The sides' prompts differ throughout, so that the phrases may follow from that."""


@dataclass
class _Found:
    part: Part
    tokens: Hashes
    places: Places
    has: Mask
    score: float


def compare(
    samples: Samples,
    texts: Mapping[Part, Sequence[str]],
    parts: Sequence[Part],
    is_one_run: bool = True,
) -> Comparison:
    """`texts` has the prompts and each of `parts`, with `BREAK` between a sample's pieces."""
    if samples.is_now.all() or not samples.is_now.any():
        return Comparison([])
    by_dataset = Shuffles(samples, samples.datasets)
    if not by_dataset.is_enough:
        return Comparison([])
    prompts = Corpus(texts["prompt"])
    alike, prompts_differ = _by_kind_of_prompt(samples, prompts, by_dataset)
    finders = [
        _Finder(part, prompts, by_dataset, samples, None)
        if part == "prompt"
        else _Finder(part, Corpus(texts[part]), alike, samples, prompts)
        for part in parts
    ]
    least = threshold(np.max([np.zeros(SHUFFLES), *(each.largest for each in finders)], axis=0))
    found = [(each, finder) for finder in finders for each in finder.find(least)]
    found.sort(key=lambda pair: (-round(abs(pair[0].score), 3), -pair[0].score))
    return Comparison(
        [finder.describe(each, is_one_run) for each, finder in found[:MOST_PHRASES]],
        int(np.sum(alike.compared & samples.is_now)),
        int(np.sum(alike.compared & ~samples.is_now)),
        prompts_differ,
    )


def _by_kind_of_prompt(
    samples: Samples, prompts: Corpus, shuffles: Shuffles
) -> tuple[Shuffles, bool]:
    """Many dumps name no dataset, but a change of the mix still shows in the prompts' wording."""
    kinds = samples.datasets
    for _ in range(_MOST_KINDS_OF_PROMPT):
        seeds, largest = shuffles.search(prompts)
        if not seeds or abs(seeds[0].score) <= np.median(largest):
            break
        has = np.isin(samples.groups, samples.groups[seeds[0].samples])
        finer = Shuffles(samples, kinds := codes_of(kinds, has).astype(np.intp))
        kept = min(finer.compared[side].mean() for side in (samples.is_now, ~samples.is_now))
        if not finer.is_enough or kept < 0.2:
            return shuffles, abs(seeds[0].score) > threshold(largest)
        shuffles = finer
    return shuffles, False


class _Finder:
    """Finds the phrases of one part."""

    def __init__(
        self,
        part: Part,
        corpus: Corpus,
        shuffles: Shuffles,
        samples: Samples,
        prompts: Corpus | None,
    ) -> None:
        self._part, self._corpus, self._shuffles = part, corpus, shuffles
        self._samples, self._prompts = samples, prompts
        self._now, self._before = (shuffles.compared & s for s in (samples.is_now, ~samples.is_now))
        self._seeds, self.largest = shuffles.search(corpus)
        sizes = corpus.sizes[corpus.sizes > 0]
        self._sizes = np.where(corpus.sizes, corpus.sizes / (sizes.mean() if len(sizes) else 1), 1)

    def find(self, least: float) -> list[_Found]:
        corpus, shuffles, tries = self._corpus, self._shuffles, [0, 0]
        found: list[_Found] = []
        taken = np.zeros(len(corpus.tokens), bool)
        passed = [seed for seed in self._seeds if abs(seed.score) > least]
        # What came is found first, since it may be why other words went.
        for seed in sorted(passed, key=lambda seed: seed.score < 0):
            alike = sum(each.score * seed.score > 0 for each in found)
            if tries[seed.score > 0] >= _MOST_TRIES or alike >= MOST_PHRASES:
                continue
            has = self._having(seed)
            if not self._is_news(has, seed.score, found) or self._follows_length(has, seed, least):
                continue
            tries[seed.score > 0] += 1
            gram = corpus.gram_in(int(seed.samples[0]), seed.gram)
            places = corpus.find(gram)
            # What is left of a gram outside the wordings found so far must pass by itself.
            places = places[~taken[places[:, None] + np.arange(len(gram))].any(axis=1)]
            score = shuffles.score(has := corpus.having(places))
            if score * np.sign(seed.score) <= least or not self._is_news(has, score, found):
                continue
            side = self._now if score > 0 else self._before
            tokens = wording.grown(corpus, shuffles, gram, places, side)
            has = corpus.having(places := corpus.find(tokens))
            for offset in range(len(tokens)):
                taken[places + offset] = True
            is_wording = not _is_number(tokens) and self._is_news(has, score, found)
            if score < 0 and len(tokens) <= 3 and self._was_displaced(has, found, least):
                continue
            if is_wording and not self._echoes_prompt(tokens, has & side, score, least):
                found.append(_Found(self._part, tokens, places, has, shuffles.score(has)))
        return [each for each in found if not self._is_fragment(each, found)]

    def describe(self, found: _Found, is_one_run: bool) -> Phrase:
        corpus, samples, has = self._corpus, self._samples, found.has
        side = self._now if found.score > 0 else self._before
        places = found.places[side[corpus.samples_at(found.places)]]
        shown = int(corpus.samples_at(places)[-1])
        # What has gone left its mark on the earlier groups.
        judged = self._shuffles.compared if found.score < 0 and is_one_run else self._now
        advantage, is_rewarded = _advantage(samples, has, judged)
        steps = np.where(samples.is_now | is_one_run, samples.steps, -1)[self._shuffles.compared]
        length = int((np.diff(corpus.starts) - 1)[has & side].sum())
        later, compared = has & self._now, has[self._shuffles.compared]
        earlier = compared[steps < (first_step := _onset(steps, compared))]
        return Phrase(
            text=wording.spelled(corpus, found.tokens, found.places),
            part=found.part,
            score=found.score,
            rate=float(has[self._now].mean()),
            baseline_rate=float(has[self._before].mean()),
            samples=int(later.sum()),
            groups=len(np.unique(samples.groups[later])),
            tasks=len(np.unique(samples.tasks[later])),
            advantage=advantage,
            is_rewarded=is_rewarded and found.score > 0,
            coverage=min(len(places) * len(found.tokens) / length, 1),
            first_step=first_step,
            initial_rate=float(earlier.mean()) if len(earlier) else 0,
            example=wording.example(
                corpus, int(places[corpus.samples_at(places) == shown][0]), len(found.tokens)
            ),
            example_sample=shown,
        )

    def _having(self, seed: Seed) -> Mask:
        has = np.zeros(len(self._corpus), bool)
        has[seed.samples] = True
        return has

    def _is_news(self, has: Mask, score: float, found: list[_Found]) -> bool:
        rates = has[self._now].mean(), has[self._before].mean()
        if (rates[0] - rates[1]) * np.sign(score) < LEAST_CHANGE:
            return False
        return not any(
            (has & each.has).sum() >= SAME_SAMPLES * (has | each.has).sum() for each in found
        )

    def _follows_length(self, has: Mask, seed: Seed, least: float) -> bool:
        """Longer texts have more of every word, and length is a signal of its own."""
        expected = 1 - (1 - min(has.mean(), 0.999)) ** self._sizes
        score = self._shuffles.score(has - expected) * np.sign(seed.score)
        return bool(score < 0.8 * least)

    def _was_displaced(self, has: Mask, found: list[_Found], least: float) -> bool:
        """Whether it went only from the samples that a new wording has come to."""
        for risen in (each.has for each in found if each.score > 0 and not each.has.all()):
            expected = np.where(risen, has[risen].mean(), has[~risen].mean())
            if self._shuffles.score(has - expected) > -least:
                return True
        return False

    def _echoes_prompt(self, tokens: Hashes, has: Mask, score: float, least: float) -> bool:
        """Whether it has a word that came or went with the prompts of its samples."""
        if (prompts := self._prompts) is None:
            return False
        words = np.setdiff1d(tokens, np.append(tokens_of(string.punctuation).hashes, NUMBER))
        places = np.flatnonzero(np.isin(prompts.tokens, words))
        for word in np.unique(prompts.tokens[places]):
            given = prompts.having(places[prompts.tokens[places] == word])
            if (
                given[has].mean() >= 0.8
                and self._shuffles.score(given) * np.sign(score) > least / 2
            ):
                return True
        return False

    def _is_fragment(self, short: _Found, found: list[_Found]) -> bool:
        """Whether longer wordings that contain it account for its change."""
        covered = np.zeros(len(short.has), bool)
        for each in found:
            if each is not short and short.tokens.tobytes() in each.tokens.tobytes():
                covered |= each.has
        excess = self._shuffles.excess
        return excess(covered) / excess(short.has) >= wording.KEPT_EXCESS


def _is_number(tokens: Hashes) -> bool:
    return NUMBER in tokens and bool(np.isin(tokens, tokens_of("0 . , -").hashes).all())


def _advantage(samples: Samples, has: Mask, among: Mask) -> tuple[float | None, bool]:
    """Each sample that has it is set against the samples of its group that lack it."""
    scored = among & np.isfinite(samples.rewards)
    size = int(samples.groups.max()) + 1
    (count, total), (others, their_total) = (
        [np.bincount(samples.groups[own], w, size) for w in (None, samples.rewards[own])]
        for own in (scored & has, scored & ~has)
    )
    if not (mixed := (count > 0) & (others > 0)).any():
        return None, False
    with np.errstate(all="ignore"):
        gains = total[mixed] / count[mixed] - their_total[mixed] / others[mixed]
        advantage = float(np.average(gains, weights=count[mixed]))
        # Trainers scale a group's rewards by their spread, so a small gain can teach as much.
        means = (total + their_total) / (count + others)
        squares = (samples.rewards - means[samples.groups])[scored] ** 2
        spreads = np.sqrt(np.bincount(samples.groups[scored], squares, size) / (count + others))
        scaled = np.where(spreads[mixed] > 1e-9, gains / spreads[mixed], 0)
        # Under chance each group's gain is as likely to have the other sign.
        is_sure = bool(scaled.sum() > 2.5 * np.sqrt((scaled**2).sum()))
    return (advantage, is_sure and advantage > 0) if math.isfinite(advantage) else (None, False)


def _onset(steps: Places, has: Mask) -> int:
    """The first step off the old level, on the ramp between two levels that fits best."""
    numbers, nth = np.unique(steps, return_inverse=True)
    if len(numbers) < 2:
        return int(numbers[0])
    counts = np.bincount(nth)
    lasts, ends = np.triu_indices(len(numbers), 1)
    ramps: Floats = np.clip(
        (np.arange(len(numbers)) - lasts[:, None]) / (ends - lasts)[:, None], 0, 1
    )
    ramps -= (ramps @ counts / counts.sum())[:, None]
    fits = (ramps @ np.bincount(nth, has)) ** 2 / (ramps**2 @ counts)
    first = lasts[fits.argmax()] + 1
    rates = np.bincount(nth, has) / counts
    # The ramp may start a little after the first samples that differ, or a little before them.
    while first > 3 and rates[first - 1] > rates[: first - 1].max() and rates[-1] > rates[0]:
        first -= 1
    differs = np.flatnonzero(rates[first:] != rates[first - 1])
    return int(numbers[first + (differs[0] if len(differs) else 0)])
