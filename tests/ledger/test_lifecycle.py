"""Growing, settling, rewrites, resumes and restarts."""

import gzip
import os

import pytest

from tests.support.dumps import append, lines, sample, samples, write, write_jsonl, write_pt


@pytest.fixture(params=["pt", "jsonl"])
def dump(request, rig):
    def write_step(step, rows):
        return (write_pt if request.param == "pt" else write_jsonl)(
            rig.run / f"{step}.{request.param}", rows
        )

    return write_step


def superseded(rig, **params):
    return [step for step, flag in rig.column("superseded", **params).items() if flag]


def test_a_growing_step_shows_at_once_and_counts_once_settled(rig):
    path = write_jsonl(rig.run / "0.jsonl", samples(3))
    assert rig.scan().metric("rollout_step_samples") == 3
    rig.wait(6)
    append(path, lines([sample(3)]))
    assert rig.scan().wait(6).metric("rollout_step_samples") == 4
    assert (rig.counters(), rig.metric("rollout_latest_stop_reason_ratio")) == ({}, None)
    assert rig.wait(5).counters() == {"env_done": 4}
    append(path, lines([sample(4, "late")]))
    assert rig.scan().counters() == {"env_done": 4, "late": 1}
    assert rig.column("revision") == {0: 1}


def test_a_later_step_settles_the_one_before(rig):
    write_jsonl(rig.run / "0.jsonl", samples(3))
    rig.scan()
    write_jsonl(rig.run / "1.jsonl", samples(1))
    assert rig.scan().column("settled") == {0: True, 1: False}


def test_a_rewrite_with_the_same_inode_size_time_and_first_line(rig):
    path = write_jsonl(rig.run / "0.jsonl", [sample(0), sample(1, "aaaa")])
    before = path.stat()
    rig.settle()
    with path.open("r+b") as file:
        file.write(lines([sample(0), sample(1, "bbbb")]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rig.scan().column("stop_reasons") == {0: {"env_done": 1, "aaaa": 1}}
    assert rig.settle().column("stop_reasons") == {0: {"env_done": 1, "bbbb": 1}}
    assert rig.counters() == {"env_done": 2, "aaaa": 1, "bbbb": 1}
    assert rig.scrape().by("reason", "rollout_step_stop_reason_total") == {"env_done": 1, "bbbb": 1}
    assert rig.column("revision") == {0: 2}


def test_a_touch_or_a_copy_changes_nothing(rig, dump):
    path = dump(0, samples(4))
    dump(1, samples(4))
    before = rig.settle().steps()
    content = path.read_bytes()
    os.utime(path)
    assert rig.settle().steps() == before
    for part in (b"", content[:10], content[: len(content) // 2], content):
        path.write_bytes(part)
        assert rig.wait(1).steps() == before
    assert rig.settle().steps() == before
    assert rig.counters() == {"env_done": 8}
    assert rig.rows("sample", step=0, sample_index=3)[0]["response"] == "answer 3"


def test_a_slow_copy_is_not_judged_because_another_file_gained_rows(rig):
    path = write_jsonl(rig.run / "0.jsonl", samples(4))
    rig.settle()
    write_jsonl(path, samples(2))
    rig.scan()
    write_jsonl(rig.run / "1.jsonl", samples(4))
    rig.scan()
    write_jsonl(path, samples(4))
    assert rig.settle().column("revision") == {0: 1, 1: 1}


def test_the_old_rows_and_one_more_are_growth(rig, dump):
    path = dump(0, samples(10))
    rig.settle()
    path.write_bytes(b"")
    rig.scan()
    dump(0, samples(5))
    if path.suffix == ".jsonl":
        assert rig.scan().column("samples") == {0: 10}
    dump(0, samples(11))
    assert rig.settle().counters() == {"env_done": 11}
    assert (rig.column("samples"), rig.column("revision")) == ({0: 11}, {0: 1})


@pytest.mark.parametrize("resumed_at", [0, 11])
@pytest.mark.parametrize("watched", [True, False], ids=["watched", "exporter down"])
def test_a_resume(rig, dump, resumed_at, watched):
    for step in range(16):
        dump(step, samples(2))
    dump("eval_14", samples(2))
    old_link = rig.settle().rows("samples", step=resumed_at)[0]["url"]
    if not watched:
        rig.stop()
        for step in (16, 17):
            dump(step, samples(2))
    for step in range(resumed_at, resumed_at + 3):
        dump(step, samples(3, "again"))
        if watched:
            assert rig.settle().metric("rollout_current_step", split="train") == step
    scrape = rig.settle().scrape()
    assert scrape.value("rollout_attempt") == 2
    assert scrape.value("rollout_current_step", split="train") == resumed_at + 2
    assert superseded(rig) == list(range(resumed_at + 3, 16 if watched else 18))
    assert superseded(rig, split="eval") == [14]
    assert max(map(int, scrape.by("step", "rollout_step_samples"))) == resumed_at + 2
    assert rig.counters() == {"env_done": 32 if watched else 36, "again": 9}
    assert rig.rows("sample", step=15, sample_index=1)[0]["response"] == "answer 1"
    gone = rig.get(old_link)
    assert gone.status_code == 410
    assert "has been replaced" in gone.text
    assert rig.get(old_link.replace("/sample", "/api/v1/sample")).status_code == 410


def test_a_resume_that_passed_the_old_end_unwatched_hides_nothing(rig, dump):
    for step in range(5):
        dump(step, samples(2))
    rig.settle().stop()
    for step in range(3, 8):
        dump(step, samples(2, "again"))
    assert rig.settle().column("attempt") == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2, 5: 2, 6: 2, 7: 2}
    assert superseded(rig) == []


def test_the_end_of_an_earlier_attempt_that_a_mirror_brings_late_is_superseded(rig, dump):
    crashed_at = [dump(step, samples(2)) for step in range(6)][-1].stat().st_mtime_ns
    rig.settle()
    dump(2, samples(2, "again"))
    rig.settle()
    os.utime(dump(6, samples(2)), ns=(crashed_at, crashed_at))
    assert superseded(rig.settle()) == [3, 4, 5, 6]


def test_a_rewrite_waits_for_a_lower_pt_that_is_half_written(rig):
    paths = [write_pt(rig.run / f"{step}.pt", samples(2)) for step in range(4)]
    rig.scan()
    whole = write_pt(paths[1], samples(2, "again")).read_bytes()
    paths[1].write_bytes(whole[:99])
    write_pt(paths[2], samples(2, "again"))
    rig.settle()
    paths[1].write_bytes(whole)
    assert (rig.settle().metric("rollout_attempt"), superseded(rig)) == (2, [3])


def test_a_second_crash_is_a_third_attempt(rig, dump):
    for reason, steps in (("a", range(6)), ("b", (2, 3, 4)), ("c", (2,))):
        for step in steps:
            dump(step, samples(2, reason))
        rig.settle()
    assert (rig.metric("rollout_attempt"), superseded(rig)) == (3, [3, 4, 5])


def test_a_rewritten_eval_step_is_no_resume(rig, dump):
    for name in ("eval_0", "eval_5", 6):
        dump(name, samples(2))
    rig.settle()
    dump("eval_0", samples(2, "again"))
    assert rig.settle().column("revision", split="eval") == {0: 2, 5: 1}
    assert (rig.metric("rollout_attempt"), superseded(rig)) == (1, [])


def test_a_run_copied_in_alphabetically(rig, dump):
    for step in (0, 1, 10, 100, 11, 2):
        dump(step, samples(2))
        rig.scan()
    assert list(rig.settle().steps()) == [0, 1, 2, 10, 11, 100]
    assert (rig.metric("rollout_attempt"), superseded(rig)) == (1, [])
    assert rig.metric("rollout_current_step") == 100


def test_deleted_dumps_keep_their_numbers(rig, dump):
    path = dump(0, samples(4))
    before = rig.settle().steps()
    path.unlink()
    assert rig.settle().start().settle().steps() == before
    assert rig.counters() == {"env_done": 4}
    assert len(rig.rows("samples", step=0)) == 4
    for route in ("sample", "messages", "tokens"):
        response = rig.api(route, step=0, sample_index=0)
        assert (response.status_code, "deleted" in response.json()["error"]) == (410, True)
    page = rig.get("/sample", run="run", step=0, sample_index=0)
    assert (page.status_code, "env_done" in page.text, "deleted" in page.text) == (410, True, True)


def test_a_renamed_dump_is_the_same_step(rig, dump):
    path = dump(7, samples(4))
    rig.settle()
    path.rename(path.with_stem("step_007"))
    assert rig.settle().counters() == {"env_done": 4}
    assert rig.rows("sample", step=7, sample_index=0)[0]["revision"] == 1


def test_a_gzipped_copy_replaces_the_plain_file_unnoticed(rig):
    path = write_jsonl(rig.run / "0.jsonl", samples(50))
    before = rig.settle().steps()
    packed = gzip.compress(path.read_bytes())
    write(rig.run / "0.jsonl.gz", packed[:40])
    rig.settle()
    write(rig.run / "0.jsonl.gz", packed)
    rig.settle()
    path.unlink()
    assert rig.settle().steps() == before
    assert rig.counters() == {"env_done": 50}
    assert rig.rows("sample", step=0, sample_index=49)[0]["response"] == "answer 49"


def test_a_new_fallback_rereads_without_counting(rig, dump):
    for step in range(12):
        path = dump(step, samples(32, metadata={}))
        if step < 8:
            rig.settle()
            path.unlink()
    rig.settle().start(stop_reason_fallback="status").settle()
    assert rig.steps()[11]["stop_reasons"] == {"completed": 32}
    assert rig.metric("rollout_latest_stop_reason_ratio", reason="completed") == 1
    assert (rig.counters(), rig.metric("rollout_attempt")) == ({"unknown": 384}, 1)
    assert set(rig.column("revision").values()) == {1}
    assert rig.rows("shifts") == []


class TestOneFileOfManySteps:
    @staticmethod
    def rows(steps, reason="env_done", indices=range(2), **fields):
        return lines(
            sample(index, reason, step=step, **fields) for step in steps for index in indices
        )

    def test_steps_and_splits_come_from_the_rows(self, rig):
        write(
            rig.run / "log.jsonl", self.rows([0, 1]) + self.rows([1], split="eval") + self.rows([2])
        )
        assert rig.scan().column("settled") == {0: True, 1: True, 2: False}
        assert rig.column("samples", split="eval") == {1: 2}

    def test_a_step_in_the_name_wins(self, rig, caplog):
        write(rig.run / "5.jsonl", self.rows([0, 1]))
        assert rig.settle().column("samples") == {5: 4}
        assert caplog.text.count("its rows name several steps") == 1

    @pytest.mark.parametrize("reason", ["env_done", "again"])
    @pytest.mark.parametrize("watched", [True, False])
    def test_starting_over_is_a_resume(self, rig, watched, reason):
        path = write(rig.run / "log.jsonl", self.rows(range(6)))
        for step in (2, 3):
            if watched:
                rig.settle()
            append(path, self.rows([step], reason))
        assert rig.settle().column("revision") == {0: 1, 1: 1, 2: 2, 3: 2, 4: 1, 5: 1}
        assert (rig.metric("rollout_attempt"), superseded(rig)) == (2, [4, 5])
        assert sum(rig.counters().values()) == 16

    def test_overlapping_steps_are_growth(self, rig):
        path = rig.run / "log.jsonl"
        for index in range(4):
            append(path, self.rows([0, 1], indices=[index]))
            if index % 2:
                rig.settle()
        assert (rig.column("samples"), rig.metric("rollout_attempt")) == ({0: 4, 1: 4}, 1)

    @pytest.mark.parametrize("line_by_line", [False, True])
    def test_a_resume_need_not_begin_with_a_known_index(self, rig, line_by_line):
        path = write(rig.run / "log.jsonl", self.rows(range(4), indices=(1, 2, 3)))
        for indices in ([0], [1], [2]) if line_by_line else ([0, 1, 2],):
            rig.settle()
            append(path, self.rows([1], "again", indices))
        assert (rig.settle().metric("rollout_attempt"), superseded(rig)) == (2, [2, 3])
        assert list(rig.steps()[1]["stop_reasons"]) == ["again"]
        assert rig.counters() == {"env_done": 12, "again": 3}

    def test_an_eval_repeated_after_a_resume_is_replaced(self, rig):
        evaluation = self.rows([2], split="eval")
        path = write(rig.run / "log.jsonl", self.rows([1, 2]) + evaluation + self.rows([3, 4]))
        rig.settle()
        append(path, evaluation + self.rows([3]))
        assert rig.settle().column("samples", split="eval") == {2: 2}
        assert (rig.metric("rollout_attempt"), superseded(rig)) == (2, [4])

    @pytest.mark.parametrize("how", ["copied over", "renamed", "trimmed"])
    def test_an_old_resume_stays_one_resume(self, rig, how):
        first, second = self.rows(range(5)), self.rows(range(2, 6), "again")
        path = write(rig.run / "log.jsonl", first + second)
        before = rig.settle().steps(), rig.counters()
        if how == "copied over":
            write(path, first)
            rig.scan().wait(1)
            append(path, second)
        elif how == "renamed":
            path.rename(path.with_stem("old"))
        else:
            write(path, self.rows(range(2)) + second)
        assert (rig.settle().steps(), rig.counters()) == before

    def test_the_split_of_a_row_wins_over_a_word_in_the_name(self, rig):
        write(rig.run / "train_and_eval.jsonl", self.rows([1], split="train") + self.rows([2]))
        assert (list(rig.scan().steps()), list(rig.steps(split="eval"))) == ([1], [2])

    def test_reading_it_again_repeats_no_resume(self, rig):
        content = self.rows(range(4)) + self.rows([1, 2], "again")
        path = write(rig.run / "log.jsonl", content)
        before = rig.settle().steps(), rig.counters()
        write(path, content.replace(b"\n", b"\r\n"))
        assert (rig.settle().steps(), rig.counters()) == before
        assert (rig.start(stop_reason_fallback="status").settle().steps(), rig.counters()) == before
        assert rig.rows("sample", step=2, sample_index=1)[0]["stop_reason"] == "again"


class TestOneSourceAnswers:
    @pytest.fixture(autouse=True)
    def writers(self, rig):
        self.pt = lambda step, reason="env_done": write_pt(
            rig.run / "rollout_data" / f"{step}.pt", samples(4, reason)
        )
        self.jsonl = lambda step, reward=0: write_jsonl(
            rig.run / "rollout_result" / "train" / f"{step}.jsonl",
            samples(4, metadata=None, reward=reward),
        )

    def test_the_jsonl_waits_for_its_pt(self, rig):
        self.pt(0)
        self.jsonl(1)
        assert list(rig.settle().steps()) == [0]
        assert rig.service.snapshots.ready
        self.pt(1)
        assert (rig.settle().counters(), rig.column("revision")) == ({"env_done": 8}, {0: 1, 1: 1})

    def test_a_waiting_jsonl_does_not_blur_a_resume_while_the_exporter_is_down(self, rig):
        for step in range(4):
            self.pt(step)
        self.jsonl(4)
        rig.settle().stop()
        self.pt(1, "again")
        assert superseded(rig.settle()) == [2, 3]

    def test_or_for_a_later_step(self, rig):
        self.pt(0)
        self.jsonl(1)
        self.jsonl(2)
        assert rig.settle().counters() == {"env_done": 4, "unknown": 4}

    def test_a_late_pt_replaces_the_numbers_but_not_the_counters(self, rig):
        self.jsonl(0)
        self.jsonl(1)
        rig.settle()
        self.pt(0)
        assert rig.settle().column("stop_reasons") == {0: {"env_done": 4}, 1: {"unknown": 4}}
        assert (rig.counters(), rig.column("revision")) == ({"unknown": 8}, {0: 2, 1: 1})
        assert rig.metric("rollout_attempt") == 1

    def test_a_resume_rewrites_both_and_counts_once(self, rig):
        for step in range(3):
            self.jsonl(step)
            self.pt(step)
        rig.settle()
        for step in (1, 2):
            self.jsonl(step, reward=1)
            rig.settle()
            self.pt(step, "again")
            rig.settle()
        assert (rig.counters(), rig.metric("rollout_attempt")) == ({"env_done": 12, "again": 8}, 2)

    def test_a_second_file_for_a_step_is_named_and_not_added(self, rig, caplog):
        write_jsonl(rig.run / "3.jsonl", samples(4))
        write_jsonl(rig.run / "step_3.jsonl", samples(2))
        assert rig.settle().column("samples") == {3: 4}
        assert caplog.text.count("step_3.jsonl: train step 3 is read from 3.jsonl") == 1
