"""Numbers and shifts in the words that the pages and `report` share."""

from collections.abc import Sequence

from exporter.queries.rows import ShiftRow, StepRow

FIELD_NAMES = {
    "stop_reason": "stop reason",
    "status": "status",
    "turns": "turns",
    "reward": "reward",
}


def percent(ratio: float | None) -> str:
    """Something is never rounded to nothing, nor nearly all to all."""
    if ratio is None:
        return "–"
    if 0 < ratio < 0.001:
        return "<0.1%"
    if 0.999 < ratio < 1:
        return ">99.9%"
    return f"{ratio:.1%}".replace(".0%", "%") if ratio < 0.1 or ratio > 0.99 else f"{ratio:.0%}"


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    short = f"{value + 0:.3g}"
    # A reward of 0.9996 is not a perfect one.
    return exact(value) if abs(value) < 10 and float(short).is_integer() else short


def exact(value: float | None) -> str:
    """As much as a float32 holds."""
    return "–" if value is None else f"{value + 0:,.7g}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def describe_move(shift: ShiftRow) -> str:
    shown, verb = (
        number if shift.signal == "turns" else percent,
        "rose" if shift.direction == "up" else "fell",
    )
    return f"{verb} from {shown(shift.baseline)} to {shown(shift.current)}"


def describe_subject(shift: ShiftRow) -> str:
    return (
        f"{shift.name} turns"
        if shift.signal == "turns"
        else f"{FIELD_NAMES[shift.signal]} {shift.name}"
    )


def describe_course(shift: ShiftRow) -> str:
    if shift.end_step is None:
        return f"since step {shift.start_step}"
    ending = "the new normal from" if shift.outcome == "new_normal" else "recovered at"
    return f"from step {shift.start_step}, {ending} step {shift.end_step}"


def recorded_shares(steps: Sequence[StepRow]) -> dict[str, float]:
    """Over all samples of these steps."""
    samples = sum(step.samples for step in steps)
    return {
        field: sum(round(step.recorded.get(field, 0) * step.samples) for step in steps) / samples
        for field in (FIELD_NAMES if samples else ())
    }
