"""The first page: the runs, the worst first, and whatever keeps dumps from being read."""

import time
from functools import partial
from typing import Any

from exporter.queries.context import QueryContext, by_kind
from exporter.queries.digest import DigestQuery, digest
from exporter.queries.digest_rows import Event, clock_time
from exporter.status.state import path_finding, state_of
from exporter.web.pages.common import palette_of

MOST_PROBLEMS = 50


def runs_page(context: QueryContext, asked: DigestQuery) -> dict[str, Any]:
    store, now = context.snapshots, context.snapshots.clock()
    problems = [p for p in context.problems() if p.condition not in ("gone", "pending")]
    problems.sort(key=lambda problem: (problem.condition != "unreadable", not problem.bad_rows))
    kinds = by_kind(problems)
    history: dict[str, list[Event]] = {}
    for row in (found := digest(context, asked)).rows:
        history.setdefault(row.run, []).extend(row.history)
    shown = {view.name: (view, state_of(store, view, now=now)) for view in store.runs.values()}
    return {
        "runs": [shown[name] for name in history if name in shown],
        "history": history,
        "last_good": {(row.run, row.split): row.last_good_step for row in found.rows},
        "troubled": found.troubled,
        "clock": partial(clock_time, zone=time.gmtime),
        "since": asked.since,
        "palette_of": partial(palette_of, context),
        "paths": [
            (path, health, path_finding(store, path, now)) for path, health in store.health.items()
        ],
        "ready": store.ready,
        "unreadable": sum(problem.condition == "unreadable" for problem in problems),
        "bad_rows": sum(problem.bad_rows for problem in problems),
        "problems": kinds[:MOST_PROBLEMS],
        "problem_count": len(kinds),
    }
