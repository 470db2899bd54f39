"""The pickle's memo, which forgets so that memory stays flat, and knows where to look again."""

from bisect import bisect_right
from operator import attrgetter
from typing import Any

from exporter.containers.torch import limits
from exporter.containers.torch.directory import Directory, Span
from exporter.containers.torch.outline import Outline
from exporter.containers.torch.source import Entry
from exporter.errors import Unreadable

KEPT_WEIGHT = 8 * limits.MIB
KEPT_OUTLINE_ROWS = 1_000_000
# Reading a thing again is fair; reading it again for every sample would take quadratic time.
REREAD_WEIGHT_PER_BYTE = 4 * limits.OPCODE_WEIGHT

_first_id = attrgetter("first_id")


class Memo:
    def __init__(self, pickle: Entry, directory: Directory) -> None:
        self.pickle = pickle
        self.directory = directory
        self.values: dict[int, Any] = {}
        self._skipped: list[Span] = []
        self._skipped_until: dict[Span, int] = {}
        self._outlines: dict[Span, Outline] = {}
        self._outline_rows = 0
        self._sample_weight = 0
        self._fresh_weight = 0
        self._recalled_weight = 0
        self._reread_allowance = limits.SAMPLE_WEIGHT + REREAD_WEIGHT_PER_BYTE * pickle.size

    def begin_sample(self) -> None:
        self._sample_weight = 0

    def sample_is_large(self) -> bool:
        return self._sample_weight > KEPT_WEIGHT

    def charge(self, weight: int, *, recalled: bool = False) -> None:
        self._sample_weight += weight
        if self._sample_weight > limits.SAMPLE_WEIGHT:
            raise Unreadable(
                f"one sample or value would take over {limits.SAMPLE_WEIGHT // limits.MIB} MiB "
                "of memory, not counting its per-token lists, arrays and long texts"
            )
        if recalled:
            self._recalled_weight += weight
            self._charge_reread(weight)
        else:
            self._fresh_weight += weight

    def is_full(self) -> bool:
        # What had to be recalled is likely to be needed again, so it buys time in proportion.
        return (
            self._fresh_weight > KEPT_WEIGHT + self._recalled_weight
            or self._recalled_weight > limits.SAMPLE_WEIGHT
        )

    def forget_below(self, memo_id: int) -> None:
        """Drops entries that the directory covers. `values` stays the same dict."""
        kept = {key: value for key, value in self.values.items() if key >= memo_id}
        self.values.clear()
        self.values.update(kept)
        self._skipped = [span for span in self._skipped if span.first_id >= memo_id]
        self._skipped_until = {span: self._skipped_until[span] for span in self._skipped}
        self._fresh_weight = self._recalled_weight = 0

    def note_skipped(self, span: Span, next_id: int) -> None:
        """Remembers a run of strings whose entries were never made."""
        if span not in self._skipped_until:
            self._skipped.insert(bisect_right(self._skipped, span.first_id, key=_first_id), span)
            self._skipped_until[span] = next_id

    def locate(self, memo_id: int) -> Span:
        """The stretch of the pickle that builds an entry which is not in `values`."""
        row = bisect_right(self._skipped, memo_id, key=_first_id) - 1
        if row >= 0 and memo_id < self._skipped_until[self._skipped[row]]:
            run = self._skipped[row]
        else:
            sample = self._outline(self.directory.span_defining(memo_id), skips_strings=True)
            run = sample.span_of(memo_id)
            if run not in sample.string_runs:
                return run
        return self._outline(run, skips_strings=False).span_of(memo_id)

    def _outline(self, span: Span, *, skips_strings: bool) -> Outline:
        outline = self._outlines.get(span)
        if outline is None:
            if self._outline_rows > KEPT_OUTLINE_ROWS:
                self._outlines.clear()
                self._outline_rows = 0
            outline = self._outlines[span] = Outline(self.pickle, span, skips_strings=skips_strings)
            self._outline_rows += len(outline) + 32  # An outline of no rows takes room too.
            self._charge_reread(outline.opcodes * limits.OPCODE_WEIGHT + len(outline))
        return outline

    def _charge_reread(self, weight: int) -> None:
        self._reread_allowance -= weight
        if self._reread_allowance < 0:
            raise Unreadable("the samples refer to one another too much to be read in linear time")
