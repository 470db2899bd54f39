"""Numbers, shifts and findings in the words that pages, alerts and `report` share."""

from collections.abc import Sequence

from exporter.detect.levels import ENDINGS, Level
from exporter.detect.shift import CORE_SIGNALS, Shift
from exporter.ledger.roots import PathFault
from exporter.queries.links import Links, filters_of_level
from exporter.queries.rows import ShiftRow, Side, StepRow
from exporter.signals.registry import BUILT_IN
from exporter.signals.summary import MEAN, MISSING_SHARE, SHARE
from exporter.status.finding import Finding, State
from exporter.status.looks import Learned
from exporter.text import counted, printable, shortened

LONGEST_NAME = 80

FIELD_NAMES = {
    "stop_reason": "stop reason",
    "status": "status",
    "turns": "turns",
    "reward": "reward",
}
MOST_FOLLOWERS = 3
_FAULTS = {
    PathFault.MISSING: "does not exist",
    PathFault.EMPTIED: "is empty, though it had dumps",
    PathFault.UNREADABLE: "cannot be listed",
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


def describe_sides(now: Side, before: Side) -> str:
    here, there = (
        f"step {side.to_step}"
        if side.from_step == side.to_step
        else f"steps {side.from_step} to {side.to_step}"
        for side in (now, before)
    )
    return f"{here} against {there}" + f" of {before.run}" * (before.run != now.run)


def signed(value: float | None) -> str:
    if value is None or abs(value) < 0.001:
        return "–" if value is None else "≈0" if value else "0"
    return f"{value:+.2g}" if abs(value) < 10 else f"{value:+,.0f}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def describe_subject(shift: Shift | ShiftRow) -> str:
    """What moved, and where: `stop reason env_error in dataset swe`."""
    return _subject(shift.signal, shift.name, shift.dataset)


def describe_move(shift: Shift | ShiftRow) -> str:
    up = shift.direction == "up"
    if shift.kind == "creep":
        verb = "crept up" if up else "crept down"
    else:
        verb = "rose" if up else "fell"
    unit = shift.name if shift.signal == "length" else BUILT_IN[shift.signal].unit
    unit = unit and f" {unit}"
    return f"{verb} from {_level(shift, shift.baseline)} to {_level(shift, shift.current)}{unit}"


def describe_course(shift: Shift | ShiftRow, split: str | None = None) -> str:
    start = f"{split} step {shift.start_step}" if split else f"step {shift.start_step}"
    ending = "the new normal from" if shift.outcome == "new_normal" else "recovered at"
    course = (
        f"since {start}"
        if shift.end_step is None
        else f"at {start}, {ending} step {shift.end_step}"
    )
    if steps := shift.current_steps:
        course += f" ({_level(shift, shift.current)} is the level of {_some_steps(steps)})"
    return course


def _level(shift: Shift | ShiftRow, value: float) -> str:
    return percent(value) if shift.unit == "ratio" else number(value)


def _some_steps(steps: Sequence[int]) -> str:
    first, last = steps[0], steps[-1]
    if first == last:
        return f"step {first}"
    has_gaps = len(steps) <= last - first
    return f"{len(steps)} steps from {first} to {last}" if has_gaps else f"steps {first} to {last}"


def describe_shift(shift: Shift | ShiftRow, split: str | None = None) -> str:
    return f"{describe_subject(shift)} {describe_move(shift)} {describe_course(shift, split)}"


def describe(finding: Finding, now: float) -> str:
    """What happened, as one line with no capital or full stop, to follow a run's name or state."""
    if finding.shift:
        text = describe_shift(finding.shift, finding.split)
        if finding.state is State.DEGRADED:
            text += "; it has not recovered"
        elif finding.shift.retroactive:
            text += "; it was found on reading old steps again, so nobody is paged"
        elif finding.severity == "info":
            text += "; this looks harmless"
        elif finding.followers and finding.shift.end_step is not None:
            text += f"; but {describe_shift(finding.followers[0])}"
        else:
            text += _describe_company(finding.shift, finding.followers)
        text += "; a new wording is being rewarded" * bool(finding.phrase)
    elif phrase := finding.phrase:
        share, since = percent(phrase.rate), f"since {finding.split} step {phrase.first_step}"
        text = f"one wording has taken over {share} of the answers, {since}"
    elif finding.levels:
        text = _describe_levels(finding)
    else:
        text = _describe_state(finding, duration(now - (finding.since or 0)))
    return printable(text)


def describe_learned(phrase: Learned, quoted: str | None = None) -> str:
    rates = f"{percent(phrase.baseline_rate)} to {percent(phrase.rate)} of samples"
    rates += f" by step {phrase.steps[1]}"
    gain = f", with an advantage of {signed(phrase.advantage)}" if phrase.advantage else ""
    return f"{quoted or f'“{phrase.text}”'} went from {rates}{gain}"


def _describe_company(shift: Shift, followers: Sequence[Shift]) -> str:
    """What else the alert should name: what was read in the transcripts, and other datasets."""
    by_signal: dict[str, Shift] = {}
    in_other_datasets = []
    for other in (other for other in followers if other.severity != "info"):
        if other.signal == shift.signal:
            in_other_datasets += [other] * bool(other.dataset)
        elif other.signal not in CORE_SIGNALS or other.with_rising_reward:
            by_signal.setdefault(other.signal, other)
    told = [*in_other_datasets[:1], *by_signal.values(), *in_other_datasets[1:]][:MOST_FOLLOWERS]
    text = "".join(f"; {describe_subject(other)} {describe_move(other)}" for other in told)
    if shift.with_rising_reward and (shift.is_reward_rise or shift.severity == "critical"):
        text += "; check that the grader is not being cheated"
    return text


def _describe_levels(finding: Finding) -> str:
    first = finding.levels[0]
    since = f"since {finding.split} step {first.start_step}"
    if first.kind == "broken":
        text = f"nothing can be learned {since}: " + "; ".join(map(_describe_ruin, finding.levels))
    elif first.kind == "saturated":
        text = f"{_describe_ruin(first)} {since}; the tasks are used up, or the grader is"
    else:
        level = f"{number(first.current)}, {first.kind} its limit of {number(first.limit)}"
        text = f"the mean of {first.signal} is {level}, {since}"
    return text + "; it was found in old steps, so nobody is paged" * finding.is_quiet


def _describe_ruin(level: Level) -> str:
    share = percent(level.current)
    if level.signal == "flat_groups":
        return f"{share} of groups have equal rewards (mean reward {number(level.limit)})"
    if level.signal == ENDINGS:
        mostly = f", mostly as {shortened(level.name, LONGEST_NAME)}" if level.name else ""
        return f"{share} of samples end abnormally{mostly}"
    return f"{BUILT_IN.subject(level.signal)} is {share}"


def link_to(finding: Finding, run: str, links: Links) -> str | None:
    """The page with the samples that a finding is about, or else the list of runs and files."""
    if finding.split is None:
        return links.to("")
    if finding.shift:
        return links.shift(run, finding.split, finding.shift)
    if finding.phrase:
        return link_to_learned(finding.phrase, run, links)
    if finding.levels:
        step, chosen = finding.step or 0, filters_of_level(finding.levels[0])
        return links.samples(run, finding.split, step, step, chosen)
    ending = {"reason" if finding.signal == "stop_reason" else "status": finding.name}
    return links.to(
        "step", run=run, split=finding.split, step=finding.step, dataset=finding.dataset, **ending
    )


def link_to_learned(phrase: Learned, run: str, links: Links) -> str | None:
    """By the steps that show it, since a link that alerts carry must hold no text."""
    names = "from_step", "to_step", "baseline_from", "baseline_to"
    steps = dict(zip(names, phrase.steps + phrase.baseline, strict=True))
    return links.to("changes", run=run, split="train", **steps)


def _subject(signal: str, name: str, dataset: str | None) -> str:
    declared, subject = BUILT_IN.get(signal), BUILT_IN.subject(signal)
    if declared.kind == "category" if declared else name not in (MEAN, SHARE):
        subject = f"{subject} {shortened(name, LONGEST_NAME)}"
    elif name == MISSING_SHARE:
        subject = f"the share of samples that lack {subject}"
    elif declared is None:
        subject = f"mean {subject}" if name == MEAN else f"the share of samples with {subject}"
    return f"{subject} in dataset {shortened(dataset, LONGEST_NAME)}" if dataset else subject


def _describe_state(finding: Finding, ago: str) -> str:
    split, count = finding.split, int(finding.current or 0)
    match finding.state:
        case State.FINISHED:
            return f"marked as finished; its last dump was {ago} ago"
        case State.RETIRED:
            return f"no dump for {ago}, so it is taken to be over"
        case State.UNREACHABLE:
            fault = _FAULTS[finding.fault] if finding.fault else f"has not answered for {ago}"
            return f"{finding.path or 'its folder'} {fault}, so nothing under it is being watched"
        case State.STALE if split is None:
            return "the exporter cannot write its index, so new steps are not being counted"
        case State.STALE:
            return f"no {split} dump for {ago}, so its numbers are out of date"
        case State.SILENT if finding.baseline is None:
            return f"no train dump for {ago}, and too few steps to know the run's pace"
        case State.SILENT if finding.severity == "info":
            return f"no train dump for {ago}; it had already stopped when the exporter first saw it"
        case State.SILENT:
            return (
                f"no train dump for {ago}, and a step usually takes "
                f"{duration(finding.baseline or 0)}; if the run has simply finished, "
                "create a file named FINISHED in its folder"
            )
        case State.UNREAD:
            return "its dumps are still being read, and will be judged once that is done"
        case State.DEGRADED:
            subject = _subject(finding.signal or "", finding.name or "", finding.dataset)
            return f"{subject} ends {percent(finding.current)} of samples in recent {split} steps"
        case State.SLOWED:
            return (
                f"train steps slowed from {duration(finding.baseline or 0)} to "
                f"{duration(finding.current or 0)}; the trainer may be dropping samples"
            )
        case State.UNREADABLE if finding.name == "rows":
            return (
                f"{counted(count, 'row')} of its newest dumps cannot be read, and are not counted"
            )
        case State.UNREADABLE:
            return f"{counted(count, 'dump')} cannot be read, so some samples are not counted"
        case State.UNRECORDED if finding.cause:
            return f"the function of the signal {finding.signal} fails: {finding.cause}"
        case State.UNRECORDED:
            return f"{split} steps record no {_fields(finding)}, so failures cannot be seen"
        case State.UNJUDGED if finding.current is None:
            return f"one {split} step, so there is nothing to compare it with"
        case State.UNJUDGED:
            return f"{counted(count, f'more {split} step')} needed to tell what is normal"
        case _:
            caveat = f"; no {_fields(finding)} is recorded" if finding.unrecorded else ""
            return _all_clear(finding) + caveat


def _all_clear(finding: Finding) -> str:
    split, step, shifts = finding.split, finding.step, finding.history
    if not shifts:
        return f"no shift in {split} up to step {step}"
    if going_on := [shift for shift in shifts if shift.end_step is None]:
        kind = "harmful" if all(shift.severity == "info" for shift in going_on) else "other"
        return f"no {kind} shift in {split} at step {step}"
    last = max(shifts, key=lambda shift: shift.end_step or 0)
    ending = "became the new normal" if last.outcome == "new_normal" else "ended"
    return f"no shift going on in {split} at step {step}; the last {ending} at step {last.end_step}"


def _fields(finding: Finding) -> str:
    *others, last = (FIELD_NAMES[field] for field in finding.unrecorded)
    return f"{', '.join(others)} or {last}" if others else last


def recorded_shares(steps: Sequence[StepRow]) -> dict[str, float]:
    """Over all samples of these steps."""
    samples = sum(step.samples for step in steps)
    return {
        field: sum(round(step.recorded.get(field, 0) * step.samples) for step in steps) / samples
        for field in (FIELD_NAMES if samples else ())
    }
