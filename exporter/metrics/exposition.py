"""Answers scrapes from bytes that were encoded when their step changed, and not again."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from prometheus_client.exposition import choose_encoder, gzip_accepted

from exporter.config import Config
from exporter.metrics.families import FAMILIES, Encoder, Fragments, footer, header
from exporter.metrics.series import (
    LastReload,
    Seen,
    Standing,
    health_series,
    path_finding_series,
    path_findings,
    run_series,
    standing_series,
    step_series,
)
from exporter.queries.links import Links
from exporter.status.snapshots import RunSnapshot, SnapshotStore, StepSnapshot
from exporter.trainers.places import Split

_GZIP = 16 + zlib.MAX_WBITS
# A backlog can replace a whole window of steps several times a second, far more often than
# anyone scrapes. So that many new steps are encoded only this often, until it has been read.
MANY_STEPS = 50
BACKLOG_SECONDS = 10

_EncodedSteps = dict[tuple[StepSnapshot, Seen], Fragments]


class Body(NamedTuple):
    """The answer to a scrape."""

    content: bytes
    headers: dict[str, str]


@dataclass(frozen=True, slots=True, eq=False)
class _EncodedRun:
    """The lines of one snapshot of a run."""

    snapshot: RunSnapshot
    fragments: Fragments
    steps: _EncodedSteps | None
    """None for a run that is not among the most recently active."""
    steps_encoded_at: float = 0.0


class Exposition:
    """Keeps each run and step encoded, and the last body joined and compressed."""

    def __init__(
        self, snapshots: SnapshotStore, config: Config, url: str, reload: LastReload | None = None
    ) -> None:
        self._reload = reload or LastReload(snapshots.clock())
        self._snapshots, self._config, self._url = snapshots, config, url
        self._preparing, self._scraping = threading.Lock(), threading.Lock()
        self._runs: tuple[_EncodedRun, ...] = ()
        self._standings: dict[Standing, Fragments] = {}
        self._kept_for: object = None
        self._kept: tuple[bytes, zlib._Compress | None] = (b"", None)
        self.prepare(with_steps=False)

    def prepare(self, with_steps: bool = True) -> None:
        """Encodes the snapshots that have changed. Scrapes meanwhile get the earlier ones."""
        with self._preparing:
            runs = sorted(self._snapshots.runs.values(), key=lambda run: -run.last_dump_at)
            active = set(runs[: self._config.max_runs]) if with_steps else set()
            before = {encoded.snapshot.id: encoded for encoded in self._runs}
            runs.sort(key=lambda run: run.name)
            self._runs = tuple(self._encode(run, run in active, before.get(run.id)) for run in runs)

    def scrape(self, accept: str = "", accept_encoding: str = "") -> Body:
        encoder, content_type = choose_encoder(accept)
        compress = gzip_accepted(accept_encoding)
        # Taken first, so that "ready" is never shown beside the numbers from before it.
        health = b"".join(_lines([health_series(self._snapshots, self._reload)], encoder)) + footer(
            encoder
        )
        with self._scraping:
            runs = self._runs
            verdicts = self._verdicts_now(runs)
            wanted = (runs, verdicts, content_type, compress)
            if wanted != self._kept_for:
                self._kept = (b"", None)
                self._kept, self._kept_for = (
                    _join(runs, verdicts, encoder, compress),
                    wanted,
                )
            start, compressor = self._kept
        headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
        if compressor is None:
            return Body(start + health, headers)
        compressor = compressor.copy()
        return Body(
            start + compressor.compress(health) + compressor.flush(),
            headers | {"Content-Encoding": "gzip"},
        )

    def _encode(self, run: RunSnapshot, active: bool, before: _EncodedRun | None) -> _EncodedRun:
        if before and before.snapshot is run and (before.steps is not None) == active:
            return before
        fragments, now = run_series(run, self._url), self._snapshots.clock()
        if not active:
            return _EncodedRun(run, fragments, None)
        wanted: dict[tuple[StepSnapshot, Seen], Split] = {}
        for name, split in run.splits.items():
            seen = Seen.within(split)
            wanted |= {(step, seen): name for step in split.window}
        known = (before and before.steps) or {}
        can_wait = not run.caught_up and len(wanted.keys() - known.keys()) >= MANY_STEPS
        if before and known and can_wait and now - before.steps_encoded_at < BACKLOG_SECONDS:
            return replace(before, snapshot=run, fragments=fragments)
        steps = {
            key: known.get(key) or step_series(run.name, split, *key)
            for key, split in wanted.items()
        }
        return _EncodedRun(run, fragments, steps, now)

    def _verdicts_now(self, runs: Sequence[_EncodedRun]) -> list[Fragments]:
        store, links, before = self._snapshots, Links(self._url), self._standings
        now = store.clock()
        standings = (Standing.of(store, run.snapshot, links, now) for run in runs)
        self._standings = {each: before.get(each) or standing_series(each) for each in standings}
        return [*self._standings.values(), path_finding_series(path_findings(store, links, now))]


def _join(
    runs: Sequence[_EncodedRun], verdicts: list[Fragments], encoder: Encoder, compress: bool
) -> "tuple[bytes, zlib._Compress | None]":
    steps = [fragments for run in runs for fragments in (run.steps or {}).values()]
    lines = _lines([*(run.fragments for run in runs), *verdicts, *steps], encoder)
    if not compress:
        return b"".join(lines), None
    compressor = zlib.compressobj(1, wbits=_GZIP)
    return b"".join(map(compressor.compress, lines)), compressor


def _lines(sources: list[Fragments], encoder: Encoder) -> Iterator[bytes]:
    for family in FAMILIES:
        if lines := [fragments[family] for fragments in sources if family in fragments]:
            yield b"".join([header(family, encoder), *lines])
