"""A field of a query's answer: where it comes from and how it is shown."""

from dataclasses import dataclass, field, replace
from typing import Self

from exporter.colours import KNOWN_COLOURS
from grafana.parts import Json

CELL_STYLE = "cell_style"
"""The hidden column that a table with a `verbatim` column gains."""
LEVEL_COLOURS = {"critical": "red", "warning": "orange", "info": "#8b929e", "ok": "green"}
COLOURED_TEXT: Json = {
    "custom.cellOptions": {"type": "color-text"},
    "color": {"mode": "fixed", "fixedColor": "text"},
}


@dataclass(frozen=True)
class Column:
    """`source` is its key in the API's rows, if that is not its name."""

    name: str
    kind: str
    style: Json = field(default_factory=dict)
    source: str = ""

    def styled(self, style: Json) -> Self:
        return replace(self, style=self.style | style)

    def read_from(self, source: str) -> Self:
        return replace(self, source=source)

    def wide(self, pixels: int) -> Self:
        return self.styled({"custom.width": pixels})

    def linked(self, link: Json) -> Self:
        return self.styled({"links": [link]})

    def hidden(self) -> Self:
        """Out of sight, but still there for the links of its row."""
        return self.styled({"custom.hideFrom.viz": True})

    def coloured(self, mappings: list[Json]) -> Self:
        return self.styled(COLOURED_TEXT | {"mappings": mappings})

    def as_bar(self, colour: str = "blue") -> Self:
        """For a share."""
        cell = {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"}
        paint = {"mode": "fixed", "fixedColor": colour}
        return self.styled({"custom.cellOptions": cell, "color": paint, "min": 0, "max": 1})


def override(name: str, style: Json, matcher: str = "byName") -> Json:
    return {
        "matcher": {"id": matcher, "options": name},
        "properties": [{"id": key, "value": value} for key, value in style.items()],
    }


def value_mappings(results: dict[str, Json], missing: Json | None = None) -> list[Json]:
    mappings: list[Json] = [{"type": "value", "options": results}]
    if missing:
        mappings.append({"type": "special", "options": {"match": "null", "result": missing}})
    return mappings


def text(name: str, heading: str = "") -> Column:
    # Links read a cell's display text. Any other unit would turn the run "007" into 7, and the
    # panel's message for an empty table would stand in for a blank cell.
    style = {"displayName": heading or name, "unit": "string", "noValue": ""}
    return Column(name, "string", style)


def passage(name: str, heading: str = "") -> Column:
    """Text from a dump. Never a markdown cell: that fetches the images a transcript names."""
    return text(name, heading).styled({"custom.wrapText": True, "custom.inspect": True})


def verbatim(name: str, heading: str = "") -> Column:
    """A passage that keeps its indentation and starts at the top of its row."""
    return passage(name, heading).styled({"custom.styleField": CELL_STYLE})


def ending(name: str, heading: str = "") -> Column:
    """A stop reason or a status, in its colour."""
    colours = {known: {"color": colour} for known, colour in KNOWN_COLOURS.items()}
    return text(name, heading).coloured(value_mappings(colours))


def number(name: str, heading: str = "", unit: str = "none", decimals: int = 3) -> Column:
    style = {"displayName": heading or name, "unit": unit, "decimals": decimals, "noValue": "–"}
    return Column(name, "number", style)


def whole(name: str, heading: str = "") -> Column:
    return number(name, heading, decimals=0)


def share(name: str, heading: str = "") -> Column:
    return number(name, heading, "percentunit", 1)


def seconds(name: str, heading: str = "") -> Column:
    return number(name, heading, "s", 1)


def flag(name: str, heading: str = "") -> Column:
    words = value_mappings({"true": {"text": "yes"}, "false": {"text": "no"}}, {"text": "–"})
    return Column(name, "boolean", {"displayName": heading or name, "mappings": words})


def state(name: str, heading: str, *, one: Json, zero: Json, missing: str = "–") -> Column:
    """A 0-or-1 metric in words."""
    mappings = value_mappings({"1": one, "0": zero}, {"text": missing})
    return whole(name, heading).coloured(mappings)


def verdict(name: str, heading: str) -> Column:
    """Reads a word and a severity, such as "shifted critical", and shows the word in its colour."""
    patterns = [
        {"pattern": f"(.*) {level}", "result": {"text": "$1", "color": colour}}
        for level, colour in LEVEL_COLOURS.items()
    ]
    return text(name, heading).coloured([{"type": "regex", "options": each} for each in patterns])


def severity() -> Column:
    colours = {level: {"color": colour} for level, colour in LEVEL_COLOURS.items()}
    return text("severity").wide(90).coloured(value_mappings(colours))
