"""A link opens its own sample or says that it is gone, and ids stay within their dataset."""

import shutil

import pytest

from tests.support.dumps import sample, samples, write, write_jsonl, write_pt


def response_at(rig, link):
    answer = rig.get(link.replace("/sample", "/api/v1/sample"))
    assert answer.status_code == rig.get(link).status_code
    return answer.json()["rows"][0]["response"] if answer.status_code == 200 else answer.json()


@pytest.mark.parametrize("index", ["kept", "deleted", "damaged"])
@pytest.mark.parametrize("rewritten", [True, False])
def test_a_link_outlives_the_index_but_not_its_sample(rig, index, rewritten):
    write_pt(rig.run / "0.pt", samples(4))
    link = rig.settle().rows("samples", step=0)[2]["url"]
    rig.stop()
    if rewritten:
        write_pt(rig.run / "0.pt", samples(4, response="another"))
    if index == "deleted":
        shutil.rmtree(rig.state)
    elif index == "damaged":
        write(rig.state / "index.sqlite", b"?" * 9000)
    replaced = {"error": "this sample of step 0 has been replaced"}
    assert response_at(rig.settle(), link) == (replaced if rewritten else "answer 2")


def test_a_link_follows_its_sample_when_a_file_that_sorts_first_arrives(rig):
    def dump(dataset):
        rows = [{"output_response": f"{dataset}{n}", "score": 1} for n in range(3)]
        write_jsonl(rig.run / "global_step_1_evals" / f"{dataset}.jsonl", rows)

    dump("b")
    link = rig.settle().rows("samples", split="eval", step=1)[1]["url"]
    dump("a")
    for moment in (lambda: rig, rig.scan, rig.settle):
        assert response_at(moment(), link) == "b1"


@pytest.mark.parametrize("index", ["kept", "deleted"])
def test_a_link_with_a_revision_and_no_id_says_that_it_cannot_be_verified(rig, index):
    path = write_jsonl(rig.run / "0.jsonl", samples(4))
    rig.settle().stop()
    write_jsonl(path, samples(4, response="another"))
    if index == "deleted":
        shutil.rmtree(rig.state)
    link = "/sample?run=run&split=train&step=0&sample_index=2"
    assert "cannot be verified" in response_at(rig.settle(), f"{link}&revision=1")["error"]
    assert response_at(rig, link) == "another"


def test_ids_that_restart_for_each_dataset(rig):
    rows = [sample(n, dataset=name, reward=name == "a") for name in "ab" for n in range(8)]
    write_jsonl(rig.run / "eval_0.jsonl", rows)
    at = {"split": "eval", "step": 0}
    (step,) = rig.settle().rows("steps", **at)
    assert (step["flat_group_ratio"], step["episodes"]) == (1, 16)
    shown = rig.rows("siblings", **at, sample_index=5, occurrence=1)
    addresses = [(r["dataset"], r["group_index"], r["label"]) for r in shown]
    assert addresses == [("b", 1, f"{n} #2") for n in range(4, 8)]
    assert (
        "leaf 2 of 2" not in rig.get("/sample", run="run", **at, sample_index=5, occurrence=1).text
    )


@pytest.mark.parametrize("name", [int, "g{}".format], ids=["numbered", "named"])
def test_one_sample_of_a_large_step_has_the_address_and_group_that_it_has_in_the_whole(rig, name):
    rows = [sample(n % 1500, group=name(n % 300), response=f"row {n}") for n in range(2000)]
    write_jsonl(rig.run / "0.jsonl", rows)
    whole = rig.settle().rows("samples", step=0, group=7)
    assert rig.rows("siblings", step=0, sample_index=7, occurrence=1) == sorted(
        whole, key=lambda row: row["sample_index"]
    )
    assert rig.rows("sample", step=0, sample_index=7, occurrence=1)[0]["response"] == "row 1507"
