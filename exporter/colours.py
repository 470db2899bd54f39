"""One colour for each stop reason or status, shared by the pages and the dashboards."""

import colorsys
import math
import zlib
from collections.abc import Collection, Container, Iterator
from itertools import count

# Greens and teals are normal endings, ambers and purples limits, reds failures, greys no record.
KNOWN_COLOURS = {
    "env_done": "#3a9d6b",
    "completed": "#2f9e9b",
    "stop": "#6aa84f",
    "Submitted": "#4cb391",
    "agent_completed": "#5c9e45",
    "max_turns": "#e0a526",
    "truncated": "#e38b2d",
    "length": "#c9962e",
    "finish_length": "#b5832a",
    "budget_exhausted": "#9a6fd0",
    "context_exhausted": "#7673d9",
    "format_error": "#d46bb0",
    "timeout": "#e2663c",
    "env_error": "#d9444f",
    "llm_unavailable": "#b5487d",
    "finish_abort": "#b0654a",
    "aborted": "#c2567a",
    "failed": "#cc3b3b",
    "pending": "#6c9bc9",
    "unknown": "#8b929e",
    "__other__": "#a89f91",
}
_SPARE_COLOURS = (
    "#4c8dd9",
    "#c75fd1",
    "#3fb0d4",
    "#ef7b8a",
    "#8a7bea",
    "#8c6d4f",
    "#f0a878",
    "#3d5fa8",
    "#8f4a8a",
    "#e05a9c",
    "#a9b4ea",
)
_SPARE_GREENS = ("#3a9d6b", "#8bbf5a", "#2a7a62", "#6cc7b0")
# As a distance in RGB. Closer colours are hard to tell apart in a legend.
_LEAST_DISTANCE = 40


def colour_of(name: str) -> str:
    """The colour of a name that is shown by itself."""
    return Palette()[name]


class Palette(dict[str, str]):
    """Colours for names that are shown together: each keeps its usual one, unless that is taken."""

    def __init__(self, names: Collection[str] = (), normal: Container[str] = ()) -> None:
        """`names` choose first, in their order. The `normal` endings are green."""
        super().__init__({name: KNOWN_COLOURS[name] for name in names if name in KNOWN_COLOURS})
        self._normal = normal
        for name in names:
            if name not in self:
                self.__missing__(name)

    def __missing__(self, name: str) -> str:
        greens = _rotated(_SPARE_GREENS, name) if name in self._normal else ()
        spares, taken = greens + _rotated(_SPARE_COLOURS, name), set(self.values())
        colour = KNOWN_COLOURS.get(name)
        if colour is None or colour in taken:
            colour = next((spare for spare in spares if _stands_out(spare, taken)), None)
        self[name] = colour or next(hue for hue in _hues(len(self)) if hue not in taken)
        return self[name]


def _rotated(colours: tuple[str, ...], name: str) -> tuple[str, ...]:
    first = zlib.crc32(name.encode(errors="replace")) % len(colours)
    return colours[first:] + colours[:first]


def _stands_out(colour: str, others: set[str]) -> bool:
    own = bytes.fromhex(colour[1:])
    return all(math.dist(own, bytes.fromhex(other[1:])) >= _LEAST_DISTANCE for other in others)


def _hues(first: int) -> Iterator[str]:
    """Steps by the golden ratio, which keeps any run of them far apart."""
    for n in count(first):
        channels = colorsys.hls_to_rgb(n * 0.618034 % 1, 0.4 + n * 0.414214 % 1 * 0.3, 0.55)
        yield "#" + bytes(round(255 * channel) for channel in channels).hex()
