"""One colour for each stop reason or status, shared by the pages and the dashboards."""

import zlib

# Greens and teals are normal endings, ambers and purples limits, reds failures, greys no record.
KNOWN_COLOURS = {
    "env_done": "#3a9d6b",
    "completed": "#2f9e9b",
    "stop": "#6aa84f",
    "Submitted": "#4cb391",
    "agent_completed": "#5c9e45",
    "max_turns": "#e0a526",
    "truncated": "#e38b2d",
    "length": "#c9962e",
    "finish_length": "#b5832a",
    "budget_exhausted": "#9a6fd0",
    "context_exhausted": "#7673d9",
    "format_error": "#d46bb0",
    "timeout": "#e2663c",
    "env_error": "#d9444f",
    "llm_unavailable": "#b5487d",
    "finish_abort": "#b0654a",
    "aborted": "#c2567a",
    "failed": "#cc3b3b",
    "pending": "#6c9bc9",
    "unknown": "#8b929e",
    "__other__": "#a89f91",
}
_SPARE_COLOURS = (
    "#4c8dd9",
    "#c75fd1",
    "#3fb0d4",
    "#ef7b8a",
    "#8a7bea",
    "#c4a03d",
    "#d9773f",
    "#5f7fb0",
    "#a9699b",
    "#e05a9c",
    "#2f7fc1",
)


def colour_of(name: str) -> str:
    spare = zlib.crc32(name.encode(errors="replace")) % len(_SPARE_COLOURS)
    return KNOWN_COLOURS.get(name, _SPARE_COLOURS[spare])
