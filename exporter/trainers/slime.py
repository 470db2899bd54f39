"""slime: the dumps of miles, which descends from it, with a few fields of its own."""

from dataclasses import replace

from exporter.formats.format import Row
from exporter.trainers.layout import Layout
from exporter.trainers.miles import MILES
from exporter.trainers.places import locate_by

_SLIME_FIELDS = frozenset(("custom_rm_path", "rollout_top_p_token_ids"))
_MILES_FIELDS = frozenset(("rollout_indexer_topk", "opd_reverse_kl", "reward_spec", "routing_key"))


def _recognises(row: Row) -> bool:
    # miles has had each of these two fields, but both only together with fields of its own.
    has_both = "session_id" in row and "teacher_log_probs" in row
    return (has_both or not _SLIME_FIELDS.isdisjoint(row)) and _MILES_FIELDS.isdisjoint(row)


SLIME = replace(
    MILES,
    name="slime",
    trainer="slime",
    recognises=_recognises,
    # The train dump, which can have any name, and has `samples` like a rollout dump.
    is_companion=lambda path, row: "rollout_position" in row or "dp_shards" in row,
    stop_reason_advice=(
        "slime's agents record one only on failure, so `unknown` may be the healthy ending; "
        "set metadata['stop_reason'], or pass --stop-reason.fallback status"
    ),
)

SLIME_INDEX = Layout(
    name="slime-index",
    trainer="slime",
    recognises=lambda row: False,
    locate=locate_by(r"(?P<run>.*)/[^/]*\.straw\.json"),
    known_by_path=True,
    dump_files=r".*\.straw\.json",
    refusal=(
        "it is slime's index into a separate store, and holds no samples; "
        "give --save-debug-rollout-data a path that ends in .pt"
    ),
)
