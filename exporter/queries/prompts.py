"""What a task asks, since its name is often only a hash of that."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from exporter.errors import DumpError
from exporter.formats.format import Progress, Row
from exporter.ingest.pool import WorkerCrashed
from exporter.queries.context import QueryContext
from exporter.queries.filters import DumpFilters, open_if_kept
from exporter.queries.scan import Request, Stretch, conversation_of, read_file, requests_for
from exporter.queries.visits import Task
from exporter.text import encodable, shortened
from exporter.trainers.layout import Layout
from exporter.trainers.places import Split
from exporter.transcripts.trajectory import Beside

LONGEST_PROMPT = 300
READING_SECONDS = 2.0
# In a prompt that was dumped with its chat template.
_USER_TURNS = ("<|im_start|>user", "<|start_header_id|>user<|end_header_id|>", "\nuser\n")


def prompts_of(
    context: QueryContext, run: str, split: Split, steps: Mapping[Task, int]
) -> dict[Task, str | None]:
    """Each task's, from a step that has it. Those that the dumps do not give in time are None."""
    known = context.answers.task_prompts
    missing = {task: step for task, step in steps.items() if known.get((run, task)) is None}
    if missing and (view := context.snapshot(run)):
        with suppress(OSError, DumpError, WorkerCrashed):
            work = partial(_read, context, run, split, missing)
            key = run, tuple(missing)
            context.answers.get(key, view.root, work, lambda _: False).result(READING_SECONDS + 1)
    return {task: known.get((run, task)) or None for task in steps}


def _read(context: QueryContext, run: str, split: Split, steps: Mapping[Task, int]) -> None:
    deadline = time.monotonic() + READING_SECONDS
    for number in dict.fromkeys(steps.values()):
        if time.monotonic() > deadline:
            return
        if (step := open_if_kept(context, run, split, number)) is None:
            continue
        datasets, names = (step.samples.table.column(name) for name in ("dataset", "task"))
        wanted = np.flatnonzero(
            names.is_in({name for (_, name), at in steps.items() if at == number})
        )
        firsts = {(datasets[at], names[at]): at for at in wanted[::-1].tolist()}
        stretch = Stretch(step, np.array(sorted(firsts.values()), np.intp), DumpFilters(), 0, 0)
        requests, places = requests_for([stretch], with_text=True)
        for nth, at, prompt in list(context.workers.stream(read_prompts, requests)):
            position = int(places[nth][1][at])
            context.answers.task_prompts.keep((run, (datasets[position], names[position])), prompt)


def read_prompts(requests: list[Request], progress: Progress) -> Iterator[tuple[int, int, str]]:
    """Runs in a worker."""
    for nth, request in enumerate(requests):
        for at, prompt in read_file(request, progress, partial(_asked, request.leaves.layout)):
            if isinstance(prompt, str):
                yield nth, at, prompt


def _asked(layout: Layout, row: Row, beside: Beside) -> str:
    """The last message before the first reply: the system's is the same in every task."""
    talk = conversation_of(layout, row, beside)
    given = [piece.text for piece in talk.prompt if piece.message < talk.first_reply]
    text = given[-1] if given else ""
    for turn in _USER_TURNS:
        text = text.rpartition(turn)[2]
    return shortened(encodable(" ".join(text[: 8 * LONGEST_PROMPT].split())), LONGEST_PROMPT)
