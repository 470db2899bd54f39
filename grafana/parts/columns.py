"""A field of a query's answer: where it comes from and how it is shown."""

from dataclasses import dataclass, field, replace
from typing import Self

from exporter.colours import KNOWN_COLOURS
from grafana.parts import Json

COLOURED_TEXT: Json = {
    "custom.cellOptions": {"type": "color-text"},
    "color": {"mode": "fixed", "fixedColor": "text"},
}


@dataclass(frozen=True)
class Column:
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
        return self.styled({"custom.hideFrom": {"viz": True, "legend": True, "tooltip": True}})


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


def ending(name: str, heading: str = "") -> Column:
    """A stop reason or a status, in its colour."""
    colours = {known: {"color": colour} for known, colour in KNOWN_COLOURS.items()}
    return text(name, heading).styled(COLOURED_TEXT | {"mappings": value_mappings(colours)})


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
    words = value_mappings({"true": {"text": "yes"}, "false": {"text": "no"}})
    return Column(name, "boolean", {"displayName": heading or name, "mappings": words})


def state(name: str, heading: str, *, one: Json, zero: Json, missing: str = "–") -> Column:
    """A 0-or-1 metric in words."""
    mappings = value_mappings({"1": one, "0": zero}, {"text": missing})
    return whole(name, heading).styled(COLOURED_TEXT | {"mappings": mappings})
