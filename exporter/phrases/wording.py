"""Grows a gram into the whole wording that its samples share, and spells that out."""

import numpy as np

from exporter.phrases.chance import Shuffles
from exporter.phrases.tokens import BREAK, EDGE, NUMBER, Corpus, Hashes, Mask, Places, tokens_of

KEPT_EXCESS = 0.8
"""A longer wording must still account for this much of the gram's change."""
MOST_TOKENS = 400
MOST_CHARACTERS = 240
_LONGEST_LOOP = 64
_SAMPLES_SPELLED = 16
_EXAMPLE_MARGIN = 80


def grown(corpus: Corpus, shuffles: Shuffles, gram: Hashes, places: Places, side: Mask) -> Hashes:
    """`side` has the samples among which the gram is the commoner."""
    tokens, owners = corpus.tokens, corpus.samples_at(places)
    # A loop is followed from its first round only, so that the wording starts where the loop does.
    is_again = np.append(False, (np.diff(places) <= _LONGEST_LOOP) & (np.diff(owners) == 0))
    places, whole = places[~is_again], shuffles.excess(corpus.having(places))
    phrase: list[int] = gram.tolist()
    for is_leftwards in (True, False):
        while len(phrase) < MOST_TOKENS and (on_side := side[corpus.samples_at(places)]).any():
            beside = tokens[places - 1 if is_leftwards else places + len(phrase)]
            values, counts = np.unique(beside[on_side], return_counts=True)
            token = int(values[counts.argmax()])
            kept = places[beside == token]
            if token == EDGE or shuffles.excess(corpus.having(kept)) / whole < KEPT_EXCESS:
                break
            places = kept - is_leftwards
            phrase.insert(0 if is_leftwards else len(phrase), token)
    return np.array(_one_round(phrase), np.uint32)


def spelled(corpus: Corpus, phrase: Hashes, places: Places) -> str:
    """A number stays if it is the same wherever it is looked up, and is folded otherwise."""
    chosen = np.unique(np.linspace(0, len(places) - 1, _SAMPLES_SPELLED).astype(int))
    chosen = chosen if NUMBER in phrase else chosen[-1:]
    found = [_located(corpus, place, len(phrase)) for place in places[chosen].tolist()]
    _, starts, stops = found[-1]
    written = ""
    for nth, token in enumerate(phrase.tolist()):
        word, *others = {text[starts[nth] : stops[nth]] for text, starts, stops in found}
        if token == NUMBER and others:
            word = "<n>" if "".join([word, *others]).isdecimal() else "<id>"
        word = " " * bool(nth and starts[nth] > stops[nth - 1]) + word
        if written and len(written + word) > MOST_CHARACTERS:
            break
        written += word
    return written[:MOST_CHARACTERS]


def example(corpus: Corpus, place: int, length: int) -> str:
    text, starts, stops = _located(corpus, place, length)
    first, last = int(starts[0]), min(int(stops[-1]), int(starts[0]) + MOST_CHARACTERS)
    before, after = text[:first].rpartition(BREAK)[2], text[last:].partition(BREAK)[0]
    before = "…" * (len(before) > _EXAMPLE_MARGIN) + before[-_EXAMPLE_MARGIN:]
    return (
        before + text[first:last] + after[:_EXAMPLE_MARGIN] + "…" * (len(after) > _EXAMPLE_MARGIN)
    )


def _located(corpus: Corpus, place: int, length: int) -> tuple[str, Places, Places]:
    sample = int(corpus.samples_at(np.array([place]))[0])
    first, found = place - corpus.starts[sample], tokens_of(text := corpus.texts[sample])
    return text, found.starts[first : first + length], found.stops[first : first + length]


def _one_round(phrase: list[int]) -> list[int]:
    periods = range(1, min(len(phrase) // 3, _LONGEST_LOOP) + 1)
    period = next((n for n in periods if phrase[n:] == phrase[:-n]), len(phrase))
    if period < len(phrase):
        # The stop that ends each round may have ended the text before the loop too.
        phrase = phrase[phrase[0] in tokens_of(". ! ? , 。").hashes :]
    # One token is no loop, so a short round is shown several times.
    return phrase[: period * max(3 // period, 1)]
