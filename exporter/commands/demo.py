"""`demo`: serve a made-up run that goes on for as long as the command does."""

import itertools
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from pathlib import Path

from exporter.commands.demo_run import write_step
from exporter.commands.serve import serve
from exporter.commands.settings import add_reading_flags, add_serving_flags, config_from
from exporter.runs.roots import Root

STEP_SECONDS = 10
PAST_STEPS = 60
EVAL_EVERY = 10
KEPT_DUMPS = 300


def add_flags(parser: ArgumentParser) -> None:
    add_reading_flags(parser)
    add_serving_flags(parser)


def run(options: Namespace) -> int:
    config = config_from(options)
    with tempfile.TemporaryDirectory(prefix="rollout-exporter-demo-") as temporary:
        folder = Path(temporary) / "demo"
        # Even under --state-dir: each demo is a new run, and would clash with the last one's name.
        options.state_dir = str(Path(temporary) / "state")
        trainer = _Trainer(folder)
        trainer.start()
        try:
            return serve(options, config, [Root(str(folder))])
        finally:
            trainer.stopping.set()
            trainer.join()


class _Trainer(threading.Thread):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.stopping = threading.Event()
        self._folder = folder
        self._dumps: deque[Path] = deque()
        now = time.time()
        for step in range(PAST_STEPS):
            self._dump(step, now - (PAST_STEPS - 1 - step) * STEP_SECONDS)

    def run(self) -> None:
        for step in itertools.count(PAST_STEPS):
            if self.stopping.wait(STEP_SECONDS):
                return
            self._dump(step, time.time())

    def _dump(self, step: int, at: float) -> None:
        self._dumps.append(write_step(self._folder, step, at))
        if step % EVAL_EVERY == 0:
            self._dumps.append(write_step(self._folder, step, at, is_eval=True))
        while len(self._dumps) > KEPT_DUMPS:
            self._dumps.popleft().unlink(missing_ok=True)
