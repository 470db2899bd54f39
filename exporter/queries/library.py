"""Looks up runs and steps. What it returns is a copy, and safe to use without the lock."""

import copy
from dataclasses import dataclass

from exporter.errors import Gone
from exporter.index.records import Step, Summary
from exporter.layouts.registry import Layouts
from exporter.queries.links import Links
from exporter.queries.parameters import NotFound, OfStep
from exporter.runs.board import Board
from exporter.runs.catalog import Catalog
from exporter.runs.run import Run
from exporter.samples.step import StepSamples


@dataclass(frozen=True)
class OpenStep:
    run: str
    record: Step
    summary: Summary
    samples: StepSamples


class Library:
    def __init__(self, catalog: Catalog, board: Board, links: Links) -> None:
        self.catalog, self.board, self.links = catalog, board, links
        self.layouts = Layouts(catalog.config.layouts)
        self.lock = catalog.lock

    def run(self, name: str) -> Run:
        """Hold the lock for as long as the run is used."""
        if (run := self.catalog.run_named(name)) is None:
            raise NotFound(f"there is no run `{name}`")
        return run

    def step(self, asked: OfStep) -> OpenStep | None:
        if asked.run is None or asked.step is None:
            return None
        with self.lock:
            run = self.run(asked.run)
            step = run.steps[asked.split].get(asked.step)
            if step is None or not step.edition:
                raise NotFound(f"the run `{asked.run}` has no {asked.split} step {asked.step}")
            if asked.revision is not None and asked.revision > step.revision:
                raise Gone(
                    f"step {step.step} has no revision {asked.revision}, so the link is from "
                    "an index that has been replaced"
                )
            if asked.revision is not None and asked.revision != step.revision:
                raise Gone(
                    f"revision {asked.revision} of step {step.step} has been replaced; "
                    f"it is now at revision {step.revision}"
                )
            return OpenStep(
                asked.run,
                copy.copy(step),
                run.index.summary(step),
                run.samples(step, previews=True),
            )
