"""The addresses of the exporter's pages."""

from dataclasses import dataclass
from urllib.parse import quote, urlencode

from exporter.shifts import Shift


@dataclass(frozen=True)
class Links:
    base: str | None
    """Without a trailing slash. None where there is no server to link to."""

    def to(self, page: str, **parameters: object) -> str | None:
        given = {name: value for name, value in parameters.items() if value is not None}
        query = urlencode(given, quote_via=quote)
        return None if self.base is None else f"{self.base}/{page}" + (f"?{query}" if query else "")

    def sample(
        self, run: str, split: str, step: int, revision: int, index: int, occurrence: int
    ) -> str | None:
        return self.to(
            "sample",
            run=run,
            split=split,
            step=step,
            sample_index=index,
            occurrence=occurrence or None,
            revision=revision,
        )

    def shift(self, run: str, split: str, shift: Shift) -> str | None:
        narrowed = {
            "stop_reason": {"reason": shift.name},
            "status": {"status": shift.name},
            "turns": {"sort": "-turns" if shift.direction == "up" else "turns"},
        }
        return self.to(
            "step", run=run, split=split, step=shift.detected_step, **narrowed[shift.signal]
        )


def label_of(index: int, occurrence: int) -> str:
    return f"{index} #{occurrence + 1}" if occurrence else str(index)
