"""The first page: every run, and whatever keeps dumps from being read."""

from typing import Any

from exporter.queries import runs
from exporter.queries.context import QueryContext
from exporter.queries.parameters import Query

MOST_PROBLEMS = 50


def runs_page(context: QueryContext, asked: Query) -> dict[str, Any]:
    views = {view.name: view for view in context.snapshots.runs.values()}
    rows = [row for row in runs.runs(context, asked).rows if row.run in views]
    rows.sort(key=lambda row: (row.state not in ("shifted", "silent"), row.state != "active"))
    problems = [
        (problem.file, problem.condition, problem.cause)
        for problem in context.problems()
        if problem.condition not in ("gone", "pending")
    ]
    return {
        "runs": [(row, views[row.run].splits.get(row.split)) for row in rows],
        "health": context.snapshots.health,
        "ready": context.snapshots.ready,
        "problems": sorted(problems, key=lambda problem: problem[1] != "unreadable")[
            :MOST_PROBLEMS
        ],
        "problem_count": len(problems),
    }
