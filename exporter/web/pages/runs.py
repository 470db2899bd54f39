"""The first page: every run, and whatever keeps dumps from being read."""

from typing import Any

from exporter.queries import runs
from exporter.queries.library import Library
from exporter.queries.parameters import Nothing

MOST_PROBLEMS = 50


def runs_page(library: Library, asked: Nothing) -> dict[str, Any]:
    views = {view.name: view for view in library.board.runs.values()}
    rows = [row for row in runs.runs(library, asked).rows if row.run in views]
    rows.sort(key=lambda row: (row.state not in ("shifted", "silent"), row.state != "active"))
    with library.lock:
        problems = [
            (
                file.path,
                file.condition,
                file.note or f"{file.bad_rows:,} skipped; the first is {file.first_bad_rows[0]}",
            )
            for file in library.catalog.files.values()
            if file.root
            and file.condition not in ("gone", "pending")
            and (file.note or file.first_bad_rows)
        ]
    return {
        "runs": [(row, views[row.run].splits.get(row.split)) for row in rows],
        "health": library.board.health,
        "ready": library.board.ready,
        "problems": sorted(problems, key=lambda problem: problem[1] != "unreadable")[
            :MOST_PROBLEMS
        ],
        "problem_count": len(problems),
    }
