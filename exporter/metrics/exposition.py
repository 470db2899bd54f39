"""Answers scrapes from bytes that were encoded when their step changed, and not again."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.exposition import choose_encoder, gzip_accepted

from exporter.config import Config
from exporter.metrics.families import FAMILIES, Encoder, Fragments, footer, header
from exporter.metrics.series import (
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
from exporter.runs.snapshots import RunSnapshot, SnapshotStore, StepSnapshot

_GZIP = 16 + zlib.MAX_WBITS


class Body(NamedTuple):
    content: bytes
    headers: dict[str, str]


@dataclass(frozen=True, slots=True, eq=False)
class _EncodedRun:
    view: RunSnapshot
    fragments: Fragments
    steps: dict[tuple[StepSnapshot, Seen], Fragments] | None
    """None for a run that is not among the most recently active."""


class Exposition:
    def __init__(self, snapshots: SnapshotStore, config: Config, url: str) -> None:
        self._snapshots, self._config, self._url = snapshots, config, url
        self._preparing, self._scraping = threading.Lock(), threading.Lock()
        self._runs: tuple[_EncodedRun, ...] = ()
        self._standings: dict[Standing, Fragments] = {}
        self._kept_for: object = None
        self._kept: tuple[bytes, zlib._Compress | None] = (b"", None)
        self.prepare(with_steps=False)

    def prepare(self, with_steps: bool = True) -> None:
        """Encode what has changed on the snapshots. Scrapes meanwhile get the snapshot before."""
        with self._preparing:
            views = sorted(self._snapshots.runs.values(), key=lambda view: -view.last_dump_at)
            active = set(views[: self._config.max_runs]) if with_steps else set()
            before = {run.view.id: run for run in self._runs}
            views.sort(key=lambda view: view.name)
            self._runs = tuple(
                self._encode(view, view in active, before.get(view.id)) for view in views
            )

    def scrape(self, accept: str = "", accept_encoding: str = "") -> Body:
        encoder, content_type = choose_encoder(accept)
        compress = gzip_accepted(accept_encoding)
        # Taken first, so that "ready" is never shown beside the numbers from before it.
        health = b"".join(_lines([health_series(self._snapshots)], encoder)) + footer(encoder)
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

    def _encode(self, view: RunSnapshot, active: bool, before: _EncodedRun | None) -> _EncodedRun:
        if before and before.view is view and (before.steps is not None) == active:
            return before
        steps = None
        if active:
            known, steps = (before and before.steps) or {}, {}
            for name, split in view.splits.items():
                seen = Seen.within(split)
                for step in split.window:
                    steps[step, seen] = known.get((step, seen)) or step_series(
                        view.name, name, step, seen
                    )
        return _EncodedRun(view, run_series(view, self._url), steps)

    def _verdicts_now(self, runs: Sequence[_EncodedRun]) -> list[Fragments]:
        store, links, before = self._snapshots, Links(self._url), self._standings
        now = store.clock()
        standings = (Standing.of(store, run.view, links, now) for run in runs)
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
