"""Harbor: `<job>/<task>__<7 characters>/result.json`, and the older trials of terminal-bench."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePath
from typing import Any

from exporter import storage
from exporter.formats.format import LONGEST_ROW, Row
from exporter.formats.json_text import BadLine, decode
from exporter.trainers.layout import Folders, Layout, Redo, child, items_of, lookup
from exporter.trainers.places import locate_eval

_TRIAL = ".*__[0-9a-z]{7}"
_LIMITS = ("AgentTimeout", "ContextWindow", "ContextLength", "OutputToken", "OutputLength")
_MOST_CONTINUATIONS = 100


def _seconds(start: Any, end: Any) -> float | None:
    try:
        return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
    except (TypeError, ValueError):
        return None


def _trial(row: Row) -> list[Row]:
    """Its `config` is left out, since that holds the agent's environment and keys."""
    stages = [row, *items_of(row.get("step_results"))]
    failure = next(filter(None, (child(stage, "exception_info") for stage in stages)), None)
    kind = str(child(failure, "exception_type"))
    status = "aborted" if kind == "CancelledError" else "failed"
    rewards = lookup(row, "verifier_result.rewards")
    rewards = rewards if isinstance(rewards, dict) and row.get("reward_valid") is not False else {}
    tokens = [lookup(stage, "agent_result.n_output_tokens") for stage in stages if stage]
    return [
        {key: value for key, value in row.items() if key != "config"}
        | {
            "reward": rewards.get(
                "reward", next(iter(rewards.values())) if len(rewards) == 1 else None
            ),
            "reward_components": rewards if len(rewards) > 1 else None,
            "ending": kind if failure else "completed",
            "status": ("truncated" if kind.startswith(_LIMITS) else status)
            if failure
            else "completed",
            "error": failure and f"{kind}: {child(failure, 'exception_message')}",
            "response_length": sum(n for n in tokens if type(n) is int) or None,
            "duration": _seconds(row.get("started_at"), row.get("finished_at")),
            "metadata": {
                "agent": lookup(row, "agent_info.name"),
                "model": lookup(row, "agent_info.model_info.name"),
            },
        }
    ]


def _with_trajectory(path: PurePath, trial: Row) -> Row:
    names = (str(child(stage, "step_name")) for stage in items_of(trial.get("step_results")))
    folders = [path.parent / "steps" / PurePath(name).name / "agent" for name in names]
    steps = [step for folder in folders or [path.parent / "agent"] for step in _steps_in(folder)]
    if not steps:
        return trial
    calls = (child(s, "llm_call_count") for s in steps if child(s, "source") == "agent")
    turns = sum(count if type(count) is int else 1 for count in calls)
    return trial | {"messages": [m for step in steps for m in _messages(step)], "turns": turns}


def _steps_in(folder: PurePath) -> Iterator[Any]:
    """A continuation begins with a copy of what the agent still remembered, which is left out."""
    name, seen = "trajectory.json", set[str]()
    while name not in seen and len(seen) < _MOST_CONTINUATIONS:
        seen.add(name)
        if not (found := storage.signature(folder / name)) or found.size > LONGEST_ROW:
            return
        try:
            with storage.open_file(folder / name) as file:
                trajectory = decode(file.readall())
        except (BadLine, PermissionError):
            return
        steps = items_of(child(trajectory, "steps"))
        yield from (step for step in steps if not child(step, "is_copied_context"))
        # Only a name is followed, so that no file outside the trial is ever shown.
        name = PurePath(str(child(trajectory, "continued_trajectory_ref") or name)).name


def _messages(step: Any) -> Iterator[Row]:
    source = child(step, "source")
    yield {
        "role": "assistant" if source == "agent" else source,
        "content": child(step, "message"),
        "reasoning_content": child(step, "reasoning_content"),
        "tool_calls": child(step, "tool_calls"),
    }
    for result in items_of(child(child(step, "observation"), "results")):
        failed = [child(child(each, "extra"), "tool_result_is_error") for each in (result, step)]
        if (content := child(result, "content")) is not None:
            call = child(result, "source_call_id")
            is_error = next((flag for flag in failed if flag is not None), None)
            yield {"role": "tool", "content": content, "tool_call_id": call, "is_error": is_error}


HARBOR = Layout(
    name="harbor",
    trainer="harbor",
    redo=Redo.OVERWRITES,
    recognises=lambda row: {"trial_name", "task_name"} <= row.keys(),
    locate=locate_eval(rf"(?P<run>.*)/{_TRIAL}/result\.json"),
    known_by_path=True,
    shares_steps=True,
    dump_files=rf"{_TRIAL}/result\.json",
    # Agents leave logs of their own there.
    other_folders=(Folders(f"{_TRIAL}/(agent|verifier|steps|artifacts)"),),
    leaves=_trial,
    beside=_with_trajectory,
    reads_every_key=True,
    index=("trial_name",),
    sample_id=("trial_name",),
    group=("task_name",),
    group_id=("task_name",),
    task=("task_name",),
    stop_reason=("ending",),
    turns=("turns", "agent_result.metadata.n_episodes"),
    dataset=("source",),
)


def _older_trial(row: Row) -> list[Row]:
    mode = row.get("failure_mode") or "none"
    is_limit = mode in ("agent_timeout", "context_length_exceeded", "output_length_exceeded")
    is_normal = mode in ("unset", "none")
    return [
        row
        | {
            "ending": "completed" if is_normal else mode,
            "status": "completed" if is_normal else "truncated" if is_limit else "failed",
            "duration": _seconds(row.get("trial_started_at"), row.get("trial_ended_at")),
        }
    ]


TERMINAL_BENCH = Layout(
    name="terminal-bench",
    trainer="terminal-bench",
    redo=Redo.OVERWRITES,
    recognises=lambda row: {"trial_name", "is_resolved"} <= row.keys(),
    locate=locate_eval(r"(?P<run>.*)/[^/]+/[^/]*\.[0-9]+-of-[0-9]+(\.[^/]*)?/results\.json"),
    known_by_path=True,
    shares_steps=True,
    dump_files=r".*\.[0-9]+-of-[0-9]+(\..*)?/results\.json",
    leaves=_older_trial,
    reads_every_key=True,
    index=("trial_name",),
    sample_id=("trial_name",),
    group=("task_id",),
    group_id=("task_id",),
    stop_reason=("ending",),
    reward=("is_resolved",),
    response_length=("total_output_tokens",),
    prompt=("instruction",),
)
