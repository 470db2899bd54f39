"""`python -m bench.wrong_flags PATH...` prints each passage that a text flag points at.

Reading them gives the shares of wrong flags in docs/quality.md. It takes JSONL files of any shape
that has a conversation, since most public transcripts are not laid out as a run.
"""

import gzip
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exporter.signals.conversation import Conversation
from exporter.signals.registry import BUILT_IN
from exporter.trainers.layout import first_present, lookup, prompt_and_completion

CONTEXT = 100


def conversation_of(row: dict[str, Any]) -> Conversation:
    if output := lookup(row, "response.output"):
        given = lookup(row, "responses_create_params.input") or []
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return Conversation(given, None, given + output)
    response = first_present(row, ("completion", "response", "output"))
    messages = prompt_and_completion(row) or first_present(row, ("messages", "history"))
    return Conversation(first_present(row, ("prompt", "input")), response, messages)


def rows_in(path: Path) -> Iterator[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", errors="replace") as file:
        for line in file:
            if line.startswith("{") and line.rstrip().endswith("}"):
                yield json.loads(line)


def main(paths: list[str]) -> None:
    counts = Counter[str]()
    for path in sorted(file for each in paths for file in Path(each).rglob("*.jsonl*")):
        for number, row in enumerate(rows_in(path), 1):
            if not (conversation := conversation_of(row)).has_response:
                continue
            counts["transcripts"] += 1
            counts["with tools"] += bool(conversation.tool_calls)
            for signal in BUILT_IN:
                if signal.passage and (piece := signal.passage(conversation)):
                    counts[signal.name] += 1
                    content = conversation.messages[piece.message].content or ""
                    before = content[: piece.offset][-CONTEXT:] * (piece.field == "content")
                    shown = before, piece.text[: 2 * CONTEXT]
                    print(signal.name, f"{path.name}:{number}", len(piece.text), *map(repr, shown))
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1:])
