"""`demo`: serve made-up runs, one of which goes on for as long as the command does."""

import itertools
import logging
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from pathlib import Path

from exporter.commands.demo_run import LIVE_RUN, PAST_STEPS, STEP_SECONDS, write_history, write_step
from exporter.commands.reloading import Setup
from exporter.commands.serve import add_notify_flag, serve
from exporter.commands.settings import add_reading_flags, add_serving_flags, config_from
from exporter.ledger.roots import Root
from exporter.logs import log_to
from exporter.service import Service

KEPT_DUMPS = 300


def add_flags(parser: ArgumentParser) -> None:
    add_reading_flags(parser)
    add_serving_flags(parser)
    add_notify_flag(parser)


def run(options: Namespace) -> int:
    config = config_from(options)
    log_to(logging.StreamHandler(), options.log_level)
    with tempfile.TemporaryDirectory(prefix="rollout-exporter-demo-") as temporary:
        dumps, state = Path(temporary) / "dumps", Path(temporary) / "state"
        # Even under --state-dir: each demo is a new run, and would clash with the last one's name.
        options.state_dir = str(state)
        roots = [Root(str(dumps))]

        def index_first_attempt() -> None:
            with Service(roots, config, state) as service:
                service.read_everything()

        write_history(dumps, time.time(), index_first_attempt)
        stopping = threading.Event()
        trainer = threading.Thread(target=_train, args=(dumps / LIVE_RUN, stopping))
        trainer.start()
        try:
            return serve(options, lambda: Setup(config_from(options), roots))
        finally:
            stopping.set()
            trainer.join()


def _train(run: Path, stopping: threading.Event) -> None:
    written: deque[Path] = deque()
    for step in itertools.count(PAST_STEPS):
        if stopping.wait(STEP_SECONDS):
            return
        written += write_step(run, step, time.time())
        while len(written) > KEPT_DUMPS:
            written.popleft().unlink(missing_ok=True)
