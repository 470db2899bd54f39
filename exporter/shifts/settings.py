"""The `shifts:` section of the config file."""

from typing import Annotated

import msgspec

NORMAL_ENDINGS = ("env_done", "completed", "stop", "Submitted", "agent_completed")

Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Steps = Annotated[int, msgspec.Meta(ge=5, le=1000)]


class ShiftSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    least_shift: Share = 0.05
    """The smallest rise of a reason or status that counts, as a share of all samples."""

    least_turns_shift: Share = 0.2
    """The smallest move of mean turns that counts, relative to the baseline."""

    least_score: Annotated[float, msgspec.Meta(ge=2, le=50)] = 4.5
    """How many standard errors a move must span. Higher is quieter and slower."""

    new_normal_after: Steps = 100
    """After this many train steps, a shift that has not gone away becomes the baseline."""

    eval_new_normal_after: Steps = 10
    """The same for eval steps, which are far fewer."""
