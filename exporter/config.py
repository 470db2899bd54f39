"""The config file. See docs/configuration.md."""

import difflib
import os
import re
from collections.abc import Hashable
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

import msgspec
import yaml

from exporter import storage
from exporter.detect.shift import NORMAL_ENDINGS, ShiftSettings
from exporter.errors import UsageError
from exporter.signals.extract import ReadingSettings
from exporter.signals.own import JUDGING, SignalEntry, check_together, with_own
from exporter.signals.registry import BUILT_IN, Signals
from exporter.trainers.custom import CustomLayout, Name
from exporter.trainers.places import Split

T = TypeVar("T")
YEAR = 365 * 86400
Seconds = Annotated[float, msgspec.Meta(gt=0, le=100 * YEAR)]
Positive = Annotated[int, msgspec.Meta(gt=0)]


class JoinedFolder(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of `runs:`: a folder that belongs to the run `name`."""

    name: Name
    path: Name
    split: Split | None = None


class AlertSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The `alerts:` section: the thresholds behind a run's state. See docs/alerts.md."""

    high_ratio: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.35
    silent_steps: Annotated[float, msgspec.Meta(ge=1, le=1e6)] = 4
    silent_seconds: Seconds = 600
    stall_wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=YEAR)] = 300
    slow_factor: Annotated[float, msgspec.Meta(gt=1, le=1e6)] = 2
    slow_seconds: Seconds = 5
    unreachable_seconds: Seconds = 300


class Override(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """An entry of `overrides:`: how the runs whose names match are judged."""

    run: Name
    shifts: dict[str, Any] = {}
    alerts: dict[str, Any] = {}
    signals: tuple[dict[str, Any], ...] = ()
    normal_endings: tuple[Name, ...] | None = None
    retire_after: Seconds | None = None

    def over(self, config: "Config") -> "Config":
        if "unreachable_seconds" in self.alerts:
            raise ValueError("`unreachable_seconds` is about a PATH, so it cannot differ by run")
        signals = {entry.name: entry for entry in config.signals}
        for changes in self.signals:
            if extra := sorted(changes.keys() - {"name", *JUDGING}):
                raise ValueError(
                    f"a signal has `{extra[0]}`, but only {', '.join(JUDGING)} can differ by run; "
                    "define it under the top-level `signals`"
                )
            entry = _changed(signals.get(str(changes.get("name"))), changes, SignalEntry)
            signals[entry.name] = entry
        return msgspec.structs.replace(
            config,
            overrides=(),
            shifts=_changed(config.shifts, self.shifts, ShiftSettings),
            alerts=_changed(config.alerts, self.alerts, AlertSettings),
            signals=tuple(signals.values()),
            normal_endings=config.normal_endings
            if self.normal_endings is None
            else self.normal_endings,
            retire_after=self.retire_after or config.retire_after,
        )


def _changed(settings: T | None, changes: dict[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert((msgspec.to_builtins(settings) or {}) | changes, shape)
    except msgspec.ValidationError as error:
        raise ValueError(_reworded(str(error), shape)) from None


class RepeatedRows(StrEnum):
    """What it means when a file of many steps repeats the indices of a step."""

    AUTO = "auto"
    ADD = "add"
    RESUME = "resume"


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Every key of the config file, with its default."""

    runs: tuple[JoinedFolder, ...] = ()
    layouts: tuple[CustomLayout, ...] = ()
    stop_reason_fallback: Name | None = None
    stop_reason_field: Name | None = None
    reward_keys: tuple[Name, ...] = ("score", "reward")
    reward_columns: tuple[Name, ...] | dict[Name, float] = ()
    signals: tuple[SignalEntry, ...] = ()
    repeated_rows: RepeatedRows = RepeatedRows.AUTO

    rescan_interval: Seconds = 10
    settle: Annotated[float, msgspec.Meta(ge=0, le=YEAR)] = 10
    incomplete_after: Seconds = 300
    read_timeout: Annotated[float, msgspec.Meta(ge=1, le=86400)] = 60
    workers: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    retention: Annotated[float, msgspec.Meta(ge=0, le=100 * YEAR)] | None = None

    steps_window: Positive = 100
    max_runs: Positive = 20
    max_reason_labels: Positive = 32

    normal_endings: tuple[Name, ...] = NORMAL_ENDINGS
    retire_after: Seconds = 6 * 3600
    shifts: ShiftSettings = ShiftSettings()
    alerts: AlertSettings = AlertSettings()
    overrides: tuple[Override, ...] = ()

    def __post_init__(self) -> None:
        names = [layout.name for layout in self.layouts]
        if len(set(names)) < len(names):
            raise ValueError("two entries of `layouts` have the same name")
        check_together(self.signals)
        for number, override in enumerate(self.overrides):
            try:
                override.over(self)
            except ValueError as error:
                raise ValueError(f"overrides[{number}]: {error}") from None

    def of_run(self, name: str) -> "Config":
        """With the first entry of `overrides` that matches."""
        matching = (
            each for each in self.overrides if each.run == name or fnmatchcase(name, each.run)
        )
        return override.over(self) if (override := next(matching, None)) else self

    @property
    def declared(self) -> Signals:
        return with_own(self.signals)

    @property
    def reading(self) -> ReadingSettings:
        columns = self.reward_columns
        return ReadingSettings(
            stop_reason_fallback=self.stop_reason_fallback,
            reward_keys=self.reward_keys,
            layouts=self.layouts,
            stop_reason_field=self.stop_reason_field,
            reward_columns=columns if isinstance(columns, dict) else dict.fromkeys(columns, 1.0),
            versions={signal.name: signal.version for signal in BUILT_IN if signal.read},
            signals=tuple(each.reading for each in self.signals if each.path or each.pattern),
        )


def load_config(path: str) -> Config:
    config = load_yaml(path, Config)
    beside = os.path.dirname(os.path.abspath(path))
    runs = tuple(
        msgspec.structs.replace(run, path=os.path.join(beside, os.path.expanduser(run.path)))
        if not storage.store_of(run.path).is_remote
        else run
        for run in config.runs
    )
    signals = tuple(entry.beside(beside) for entry in config.signals)
    return msgspec.structs.replace(config, runs=runs, signals=signals)


def load_yaml(path: str, shape: type[T]) -> T:
    """Raises a UsageError that names the file, the key and the cause."""
    try:
        with open(path, "rb") as file:
            document = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    try:
        return msgspec.convert({} if document is None else document, shape)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {_reworded(str(error), shape)}") from None


class _StrictLoader(yaml.SafeLoader):
    """YAML parsers let the later of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(
                        f"`{key.value}` is given again on line {key.start_mark.line + 1}"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e5 for text.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[0-9.]+[eE][-+]?[0-9]+$"), list("0123456789")
)


def _reworded(message: str, shape: type) -> str:
    if " - at `key` in " in message:
        return "a key is not text; put it in quotes"
    cause, _, where = message.partition(" - at `$")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        schemas = msgspec.json.schema(shape)["$defs"].values()
        keys = [key for schema in schemas for key in schema.get("properties", ())]
        similar = [key for key in difflib.get_close_matches(unknown[1], keys) if key != unknown[1]]
        cause = f"unknown key `{unknown[1]}`" + (
            f"; did you mean `{similar[0]}`?" if similar else ""
        )
    elif missing := re.fullmatch(r"Object missing required field (`.*`)", cause):
        cause = f"the key {missing[1]} is missing"
    where = where.removeprefix(".").removesuffix("`")
    return f"{where}: {cause[0].lower()}{cause[1:]}" if where else cause
