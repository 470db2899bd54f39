"""Trainers and eval tools whose files are known by sight, so that they are named as not read."""

from exporter.layouts.layout import Folders, Layout
from exporter.layouts.places import locate_by

_DESCRIBE = "docs/trainers.md has an entry for `layouts` in the config file that reads them"
_CONVERT = "docs/trainers.md has a command that converts them to plain JSONL"
_TRIAL = ".*__[0-9a-z]{7}"

HARBOR = Layout(
    name="harbor",
    trainer="harbor",
    # The job's summary is named, rather than each of its thousands of trials.
    recognises=lambda row: "n_total_trials" in row,
    locate=locate_by(r"(?P<run>.*)/result\.json"),
    dump_files=r".*/result\.json",
    other_files=rf"{_TRIAL}/result\.json",
    # Agents leave logs of their own there.
    other_folders=(Folders(f"{_TRIAL}/(agent|verifier|steps|artifacts)"),),
    is_companion=lambda path, row: path.name == "result.json" and "n_total_trials" not in row,
    refusal=f"the trials of a Harbor job are not supported; {_DESCRIBE}",
)

INSPECT = Layout(
    name="inspect",
    trainer="inspect",
    recognises=lambda row: False,
    locate=locate_by(r"(?P<run>.*)/[0-9]{4}-[^/]*\.eval"),
    known_by_path=True,
    dump_files=r".*/[0-9]{4}-.*\.eval",
    refusal=f"Inspect logs are not supported; {_CONVERT}",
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

UNSUPPORTED_LAYOUTS = (HARBOR, INSPECT, ROLL, ART)
