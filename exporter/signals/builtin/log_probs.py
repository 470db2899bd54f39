"""What the per-token log-probabilities say: the policy's entropy, and the trainer's disagreement.

Both are means over a sample's trained tokens. Long samples cost too much to take them all.
"""

from typing import Any

import numpy as np

from exporter.formats.format import Row
from exporter.formats.torch.values import Lazy, LazyArray, LazyList
from exporter.signals.signal import Fill, Rows, Signal
from exporter.signals.table import NUMBER, Values
from exporter.trainers.layout import child, first_present, items_of

# Of every 128 samples, as many are taken as have this many tokens, and at least this many.
TOKENS, FEWEST_SAMPLES, AMONG = 8192, 4, 128

_SAMPLED = ("rollout_log_probs", "generation_logprobs")
_TRAINED = ("prev_logprobs", "log_probs")
_MASKS = ("loss_mask", "token_loss_mask")


def _vector(value: Any) -> Values:
    if value is None:
        return np.zeros(0)
    try:
        value = value.as_array() if isinstance(value, LazyList) else value
        vector = np.asarray(value.load() if isinstance(value, Lazy) else value, NUMBER)
    except (TypeError, ValueError, OverflowError):
        return np.zeros(0)
    return vector if vector.ndim == 1 else np.zeros(0)


def _length(value: Any) -> int:
    is_sized = value.shape if isinstance(value, LazyArray) else hasattr(value, "__len__")
    return len(value) if is_sized else 0


def _of_nodes(nodes: Any) -> list[Any] | None:
    return [each for node in items_of(nodes) for each in items_of(child(node, "logprobs"))] or None


def _means(row: Row, written: Any) -> tuple[float, float]:
    sampled, mask = _vector(written), _vector(first_present(row, _MASKS))
    counts = mask != 0 if len(mask) == len(sampled) else slice(None)
    # Trainers fill in zeros where the sampler gave nothing.
    if not (total := (counted := sampled[counts]).sum()):
        return np.nan, np.nan
    trained = _vector(first_present(row, _TRAINED))
    gap = abs(trained - sampled)[counts].mean() if len(trained) == len(sampled) else np.nan
    return -total / len(counted), gap


def _read(rows: Rows) -> dict[str, Values]:
    places = [*((key, lambda value: value) for key in _SAMPLED), ("nodes", _of_nodes)]
    written = rows.columns.first(places) or []
    if not (tokens := sum(map(_length, written))):
        return {}
    # An odd stride does not take the same place in every group.
    stride = min(tokens * AMONG // len(written) // TOKENS, AMONG // FEWEST_SAMPLES) | 1
    means = np.full((2, len(written)), np.nan)
    with np.errstate(all="ignore"):
        for at in range(0, len(written), stride):
            means[:, at] = _means(rows.columns.rows[at], written[at])
    means[np.isinf(means)] = np.nan
    named = zip(("entropy", "logprob_gap"), means, strict=True)
    return {name: column for name, column in named if not np.isnan(column).all()}


ENTROPY = Signal(
    name="entropy",
    kind="number",
    subject="mean entropy",
    unit="nats",
    read=_read,
    reads=lambda layout: (*_SAMPLED, *_TRAINED, *_MASKS),
    is_estimate=True,
    scale="relative",
    least_shift=0.75,
    floor=0.1,
    bad="both",
    grows_with_reward=True,
)

LOGPROB_GAP = Signal(
    name="logprob_gap",
    kind="number",
    subject="the mean gap between the trainer's and the sampler's log-probabilities",
    unit="nats",
    read=_read,
    fill=Fill(None, samples=16, timeout=60, train_value="mean_abs_lp_diff"),
    is_estimate=True,
    scale="relative",
    least_shift=1,
    floor=0.02,
    role="cause",
)
