"""The addresses of the exporter's pages."""

import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from msgspec.structs import asdict

from exporter.detect.levels import ENDINGS, Level
from exporter.detect.shift import CORE_SIGNALS, STEP_TIME, Shift
from exporter.queries.rows import Filters
from exporter.signals.summary import MEAN, MISSING_SHARE, SHARE


@dataclass(frozen=True)
class Links:
    """Builds links below one base address."""

    base: str | None
    """Without a trailing slash. None where there is no server to link to."""

    def to(self, page: str, **parameters: object) -> str | None:
        """None and () leave a parameter out, and a tuple repeats it."""
        if self.base is None:
            return None
        given = {
            name.removesuffix("_"): str(value).lower() if isinstance(value, bool) else value
            for name, value in parameters.items()
            if value is not None
        }
        query = urlencode(given, doseq=True, quote_via=quote)
        return f"{self.base}/{page}" + (f"?{query}" if query else "")

    def samples(self, run: str, split: str, first: int, last: int, filters: Filters) -> str | None:
        """The page that lists the samples of these steps which pass the filters."""
        chosen = asdict(filters)
        if first == last:
            return self.to("step", run=run, split=split, step=first, **chosen)
        chosen["sort"] = None
        return self.to("search", run=run, split=split, from_step=first, to_step=last, **chosen)

    def shift(self, run: str, split: str, shift: Shift) -> str | None:
        step = shift.detected_step
        return self.samples(run, split, step, step, filters_of(shift))


def filters_of(shift: Shift) -> Filters:
    """What selects the samples that make up a shift, or else lists the most extreme ones first."""
    dataset, sign = shift.dataset, "-" if shift.direction == "up" else ""
    match shift.signal:
        case "stop_reason":
            return Filters(dataset=dataset, reason=shift.name)
        case "status":
            return Filters(dataset=dataset, status=shift.name)
        case "unscored":
            return Filters(dataset=dataset, scored="false")
        case "flat_groups":
            return Filters(dataset=dataset, flat="true")
    if shift.signal == STEP_TIME or shift.name == MISSING_SHARE:
        return Filters(dataset=dataset)
    if shift.signal not in CORE_SIGNALS:
        if shift.name == MEAN:
            return Filters(dataset=dataset, sort=sign + shift.signal)
        value = f"={shift.name}" if shift.name != SHARE else "" if sign else "=false"
        return Filters(dataset=dataset, where=shift.signal + value)
    column = {"tokens": "response_length"}.get(shift.unit, shift.unit)
    return Filters(dataset=dataset, sort=sign + column)


def filters_of_level(level: Level) -> Filters:
    if level.kind in ("above", "below"):
        return Filters(sort="-" * (level.kind == "above") + level.signal)
    if level.signal == ENDINGS or level.signal in CORE_SIGNALS:
        return Filters()
    return Filters(where=level.signal)


def filters_for_phrase(phrase: str, part: str, dataset: str | None) -> Filters:
    """A single word is looked for as a word, or else `an` would find `and`."""
    if re.fullmatch(r"\w+", phrase, re.ASCII):
        return Filters(dataset=dataset, q=rf"\b{phrase}\b", in_=part, regex="true")
    return Filters(dataset=dataset, q=phrase, in_=part)


def label_of(index: int, occurrence: int) -> str:
    return f"{index} #{occurrence + 1}" if occurrence else str(index)
