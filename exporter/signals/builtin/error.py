"""The trainer recorded an error, whatever the ending."""

from exporter.signals.signal import Rows, Signal
from exporter.signals.table import FLAG, Values


def _read(rows: Rows) -> dict[str, Values]:
    errors = rows.table.coded.get("error")
    return {"error": (~errors.is_none).astype(FLAG)} if errors else {}


ERROR = Signal(
    name="error",
    kind="flag",
    subject="the share of samples with an error",
    read=_read,
    sparse=True,
    severity="critical",
    role="cause",
    rank=3,
    ruins=True,
)
