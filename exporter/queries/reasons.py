"""Why an alert fired, in one short line that may leave the exporter."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from exporter.detect.levels import ENDINGS
from exporter.masking import masked
from exporter.queries import wording
from exporter.queries.context import QueryContext
from exporter.queries.explain import explain
from exporter.queries.parameters import ExplainQuery
from exporter.queries.rows import ExplanationRow
from exporter.status.finding import Finding
from exporter.text import shortened

LONGEST_QUOTE = 120


def reason_for(
    context: QueryContext, run: str, finding: Finding, patience: float
) -> Future[str | None]:
    """It is looked for in a thread, so that the alert need not wait for storage that hangs.

    Each `patience`, the seconds to wait for the text, has a queue of its own.
    """
    work = partial(_reason, context, run, finding, patience)
    return context.answers.get((run, finding, patience), str(patience), work, lambda _: True)


def _reason(context: QueryContext, run: str, finding: Finding, patience: float) -> str | None:
    if learned := finding.phrase:
        return wording.describe_learned(learned, _quoted(learned.text, learned.example))
    asked = ExplainQuery(run, finding.split or "train", finding.step, dataset=finding.dataset)
    if shift := finding.shift:
        asked = ExplainQuery(
            run, asked.split, asked.step, None, shift.signal, shift.name, shift.dataset
        )
    elif endings := [level.name for level in finding.levels if level.signal == ENDINGS]:
        asked = ExplainQuery(run, asked.split, asked.step, name=endings[0])
    else:
        return None
    return "; ".join(_leads(explain(context, asked, patience).rows, finding)) or None


def _leads(rows: list[ExplanationRow], finding: Finding) -> Iterator[str]:
    """The strongest that the alert has not named itself, and if it has no words, a phrase too."""
    rows = [row for row in rows if (row.field, row.value) != ("dataset", finding.dataset)]
    worded = [row for row in rows if row.field in ("text", "stop_detail")]
    if finding.shift and (finding.shift.with_rising_reward or finding.signal == "tampering"):
        # What the model did matters more here than what the tools answered.
        worded.sort(key=lambda row: row.filters.in_ not in ("response", "tool_calls"))
    for row in rows[:1] + [row for row in worded[:1] if row is not rows[0]]:
        rates = row.comparison.partition(";")[0]
        if row in worded:
            where = (row.filters.in_ or "errors").replace("_", " ")
            example = row.example if row.field == "text" else None
            yield f"{_quoted(row.value, example)} in {where} ({rates})"
        else:
            name = row.filters.where or f"{row.field.removeprefix('metadata.')}={row.value}"
            others = sum(each.field == row.field for each in rows) - 1
            yield (
                shortened(masked(name), LONGEST_QUOTE)
                + f" and {others} more" * bool(others)
                + f" ({rates})"
            )


def _quoted(text: str, example: str | None) -> str:
    """A phrase may begin inside a secret, which only the text around it gives away."""
    if example and masked(example) != example:
        text = example
    return f"“{shortened(' '.join(masked(text).split()), LONGEST_QUOTE)}”"
