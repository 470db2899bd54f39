"""The total reward, the samples that have none, and the groups that it cannot tell apart."""

import numpy as np

from exporter.signals.groups import in_flat_group
from exporter.signals.signal import Signal
from exporter.signals.table import FLAG

REWARD = Signal(
    name="reward",
    kind="number",
    subject="mean reward",
    derive=lambda step: step.rewards,
    scale="range",
    least_shift=0.1,
    bad="down",
    severity="critical",
    role="outcome",
    rank=0,
)

UNSCORED = Signal(
    name="unscored",
    kind="flag",
    subject="the share of samples without a reward",
    derive=lambda step: np.isnan(step.rewards).astype(FLAG),
    severity="critical",
    role="cause",
    rank=2,
)

FLAT_GROUPS = Signal(
    name="flat_groups",
    kind="flag",
    subject="the share of groups with equal rewards",
    derive=in_flat_group,
    least_shift=0.2,
    rank=8,
    betrays_hack=True,
)
