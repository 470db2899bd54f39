"""The first page: the runs, the worst first, and whatever keeps dumps from being read."""

from functools import partial
from typing import Any

from exporter.queries.context import QueryContext, by_kind
from exporter.queries.parameters import Query
from exporter.status.state import Finding, RunState, path_finding, state_of
from exporter.web.pages.common import happened, palette_of

MOST_PROBLEMS = 50
MOST_FINDINGS = 3


def runs_page(context: QueryContext, asked: Query) -> dict[str, Any]:
    store, now = context.snapshots, context.snapshots.clock()
    runs = [(view, state_of(store, view, now=now)) for view in store.runs.values()]
    problems = [p for p in context.problems() if p.condition not in ("gone", "pending")]
    problems.sort(key=lambda problem: (problem.condition != "unreadable", not problem.bad_rows))
    kinds = by_kind(problems)
    return {
        "runs": sorted(runs, key=lambda pair: (pair[1].rank, pair[0].name)),
        "happened": _worth_saying,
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


def _worth_saying(state: RunState) -> list[Finding]:
    troubles = [finding for finding in happened(state) if finding.level in ("critical", "warning")]
    return troubles[:MOST_FINDINGS] or [state.worst]
