"""What people put into a .pt is counted and shown as `torch.load` would give it."""

import collections
import dataclasses
import enum

import numpy as np

from tests.support.dumps import sample, write_pt
from tests.support.tensors import write_with_tensors


class Ending(enum.IntEnum):
    TIMEOUT = 3


@dataclasses.dataclass
class Sample:
    index: int
    reward: float
    response: str
    metadata: dict


def only_sample(rig):
    (row,) = rig.scan().rows("sample", step=0, sample_index=0)
    return row


def test_a_reward_that_is_a_tensor_of_one_item(rig):
    rows = [sample(0, reward=np.array([0.5], np.float32))]
    write_with_tensors(rig.run / "0.pt", {"samples": rows})
    assert only_sample(rig)["reward"] == 0.5


def test_a_reason_that_is_an_integer_enum(rig):
    write_pt(rig.run / "0.pt", [sample(0, Ending.TIMEOUT)])
    # Some versions of Python pickle a member by its name, and the others by its value.
    assert only_sample(rig)["stop_reason"].lower() in ("3", "timeout")


def test_metadata_that_is_a_user_dict(rig):
    metadata = collections.UserDict(stop_reason="timeout", rollout_turns=9)
    write_pt(rig.run / "0.pt", [sample(0, metadata=metadata)])
    row = only_sample(rig)
    assert (row["stop_reason"], row["turns"], row["metadata"]) == ("timeout", 9, metadata)


def test_samples_that_are_dataclasses(rig):
    rows = [Sample(n, 0.25, f"answer {n}", {"stop_reason": "timeout"}) for n in range(20)]
    write_pt(rig.run / "0.pt", rows)
    row = only_sample(rig)
    assert (row["reward"], row["response"], row["stop_reason"]) == (0.25, "answer 0", "timeout")
    assert rig.column("stop_reasons") == {0: {"timeout": 20}}


def test_twenty_candidates_for_each_of_forty_thousand_tokens(rig):
    top = [[(-0.5, n + k, None) for k in range(20)] for n in range(40_000)]
    write_pt(rig.run / "0.pt", [sample(1, top_log_probs=top), sample(0, "timeout")])
    assert only_sample(rig)["stop_reason"] == "timeout"
    assert rig.column("samples") == {0: 2}


def test_a_link_does_not_open_a_sample_whose_tensors_alone_were_rewritten(rig):
    def save(value):
        rows = [sample(0, rollout_log_probs=np.full(5, value, np.float32), tokens=[1] * 6)]
        write_with_tensors(rig.run / "0.pt", {"samples": rows})

    save(-1)
    link = {"step": 0, "sample_index": 0, "id": only_sample(rig)["id"]}
    assert rig.rows("tokens", **link)[0]["rollout_log_prob"] == -1
    save(-2)
    assert rig.api("tokens", **link).status_code == 410
    assert rig.scan().api("tokens", **link).status_code == 410
