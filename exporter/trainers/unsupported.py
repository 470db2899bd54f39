"""Trainers and eval tools whose files are known by sight, so that they are named as not read."""

import re
from dataclasses import replace
from pathlib import PurePath

from exporter import storage
from exporter.trainers.layout import Folders, Layout
from exporter.trainers.places import locate_by

_DESCRIBE = "docs/trainers.md has an entry for `layouts` in the config file that reads them"
_CONVERT = "docs/trainers.md has a command that converts them to plain JSONL"
_TRIAL = ".*__[0-9a-z]{7}"
_TIME = "[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}-[0-9]{2}-[0-9]{2}"


def _speaks_for_its_job(path: PurePath) -> bool:
    """Where a job has no summary, one trial is named in its place."""
    job = path.parent.parent
    if not re.fullmatch(_TRIAL, path.parent.name, re.IGNORECASE) or storage.is_file(
        job / path.name
    ):
        return False
    trials = (name for name in storage.folders_in(job) if re.fullmatch(_TRIAL, name, re.IGNORECASE))
    return next(filter(storage.is_file, (job / name / path.name for name in trials)), None) == path


HARBOR = Layout(
    name="harbor",
    trainer="harbor",
    # The job's summary is named, rather than each of its thousands of trials.
    recognises=lambda row: "n_total_trials" in row or "trial_name" in row,
    locate=locate_by(r"(?P<run>.*)/result\.json"),
    dump_files=r".*/result\.json",
    # Agents leave logs of their own there.
    other_folders=(Folders(f"{_TRIAL}/(agent|verifier|steps|artifacts)"),),
    is_companion=lambda path, row: (
        path.name == "result.json"
        and "n_total_trials" not in row
        and not ("trial_name" in row and _speaks_for_its_job(path))
    ),
    refusal=f"the trials of a Harbor job are not supported; {_DESCRIBE}",
)

TERMINAL_BENCH = Layout(
    name="terminal-bench",
    trainer="terminal-bench",
    recognises=lambda row: {"trial_name", "is_resolved"} <= row.keys(),
    locate=locate_by(r"(?P<run>.*)/results\.json"),
    dump_files=r".*\.[0-9]+-of-[0-9]+(\..*)?/results\.json",
    refusal=f"the trials of terminal-bench are not supported; {_DESCRIBE}",
)

INSPECT = Layout(
    name="inspect",
    trainer="inspect",
    recognises=lambda row: False,
    # A log can be too large to decode, so one with Inspect's own kind of id is known by its name.
    locate=locate_by(rf"(?P<run>.*)/([0-9]{{4}}-[^/]*\.eval|{_TIME}[^/]*_[0-9a-z]{{22}}\.json)"),
    known_by_path=True,
    dump_files=r".*/[0-9]{4}-.*\.eval",
    refusal=f"Inspect logs are not supported; {_CONVERT}",
)

INSPECT_JSON = replace(
    INSPECT,
    name="inspect-json",
    recognises=lambda row: {"version", "status", "eval"} <= row.keys(),
    locate=locate_by(r"(?P<run>.*)/[^/]*\.json"),
    known_by_path=False,
    dump_files=rf".*/{_TIME}.*_.*_.*\.json",
)

ROLL = Layout(
    name="roll",
    trainer="roll",
    recognises=lambda row: False,
    locate=locate_by(r"(?P<run>.*)/rollout_dump_data\.step_[0-9]+\.jsonl[^/]*"),
    known_by_path=True,
    refusal=f"ROLL's dumps are not supported; {_CONVERT}",
)

ART = Layout(
    name="art",
    trainer="art",
    recognises=lambda row: False,
    locate=locate_by(r"(?P<run>.*/models/[^/]+)/trajectories/[^/]+/[0-9]{4,}\.parquet"),
    known_by_path=True,
    hidden_folder=".art",
    refusal=f"ART's trajectories are not supported; {_DESCRIBE}",
)

UNSUPPORTED_LAYOUTS = (HARBOR, TERMINAL_BENCH, INSPECT, INSPECT_JSON, ROLL, ART)
