"""ROLL: `rollout_dump_data.step_<step>.jsonl`, whose one line is an object of columns."""

from exporter.formats.format import Row
from exporter.trainers.layout import (
    Layout,
    Redo,
    child,
    from_json,
    items_of,
    lookup,
    rows_of_columns,
)
from exporter.trainers.places import locate_by

_LIMITS = ("max_length", "max_steps", "truncated")


def _samples(line: Row) -> list[Row]:
    if "trajectory_data" not in line:
        # Its `messages` are those of the prompt alone.
        rows = rows_of_columns(line, "responses")
        return [
            row | {"prompt": row.get("prompt") or from_json(row.get("messages"))} for row in rows
        ]
    # Agentic runs have a cell for each turn, and fill only an episode's last.
    cells = rows_of_columns(line, "trajectory_data")
    episodes = (cell for cell in cells if isinstance(from_json(cell["trajectory_data"]), dict))
    return [_episode(cell) | {"position": number} for number, cell in enumerate(episodes)]


def _episode(cell: Row) -> Row:
    data: Row = from_json(cell["trajectory_data"])
    messages = items_of(from_json(cell.get("messages")))
    ending = str(lookup(data, "failure_info.stop_reason") or "").lower().rpartition(".")[2]
    is_cut = ending in _LIMITS or lookup(data, "length_info.truncated")
    status = {"finish": "completed", "abort": "aborted", "": None}.get(ending, "failed")
    times = [
        lookup(data, f"timing_info.traj_time_{part}") for part in ("env_total", "generate_sum")
    ]
    where = child(data, "env_info")
    return data | {
        "conversation": [
            m for part in messages for m in (part if isinstance(part, list) else [part])
        ],
        "id": [child(where, key) for key in ("tag", "group_id", "episode_id", "seed")],
        "ending": "completed" if ending == "finish" else ending,
        "status": "truncated" if is_cut else status,
        "error": "\n".join(map(str, items_of(lookup(data, "failure_info.error_messages")))),
        "duration": sum(time for time in times if type(time) in (int, float)) or None,
    }


ROLL = Layout(
    name="roll",
    trainer="roll",
    redo=Redo.OVERWRITES,
    recognises=lambda row: "responses" in row or "trajectory_data" in row,
    locate=locate_by(r"(?P<run>.*)/rollout_dump_data\.step_(?P<step>[0-9]{1,15})\.jsonl[^/]*"),
    known_by_path=True,
    leaves=_samples,
    reads_every_key=True,
    also_reads=("trajectory_data",),
    stop_reason_advice="ROLL records one only in agentic runs",
    split=("env_info.mode",),
    index=("position",),
    group=("id", "prompt"),
    task=(lambda row: None if "env_info" in row else row.get("id"),),
    stop_reason=("ending",),
    turns=("length_info.num_actions",),
    reward=("scores", "reward_info.episode_reward"),
    dataset=("domain", "tag", "env_info.tag"),
    response=("responses",),
    messages=("conversation",),
)
