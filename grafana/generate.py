"""`python -m grafana.generate` rewrites grafana/dashboards from the source beside it."""

import json
from pathlib import Path

from grafana import run, runs, sample, step

FOLDER = Path(__file__).parent / "dashboards"


def files() -> dict[str, str]:
    dashboards = (module.build() for module in (runs, run, step, sample))
    return {f"{board['uid']}.json": json.dumps(board, indent=2) + "\n" for board in dashboards}


if __name__ == "__main__":
    for name, content in files().items():
        (FOLDER / name).write_text(content)
