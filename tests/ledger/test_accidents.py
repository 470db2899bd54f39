"""What happens to dumps on a cluster is no resume, loses no step, and counts no row twice."""

import gzip
import os
import shutil
import time

import pytest

from exporter.config import RepeatedRows
from exporter.ingest import intake, watcher
from tests.support.dumps import append, lines, write, write_jsonl, write_pt
from tests.support.histories import SIZE, full, log, rows, state


def problems(rig):
    return {os.path.basename(each.file): each.cause for each in rig.context.problems()}


def notes(rig):
    return " ".join(rig.context.snapshot("run").notes)


class TestLessOfAFile:
    def test_an_interrupted_copy(self, rig):
        path = write(rig.run / "log.jsonl", log(range(20)))
        rig.settle()
        write(path, log(range(20))[: int(0.42 * path.stat().st_size)])
        assert state(rig.scan().wait(16)) == (1, full(range(20)), 1280)
        write(path, log(range(21)))
        assert state(rig.settle()) == (1, full(range(21)), 1344)
        assert (set(rig.column("revision").values()), problems(rig)) == ({1}, {})

    @pytest.mark.parametrize("kept", [slice(10, None), slice(30), slice(0, None, 2)])
    @pytest.mark.parametrize("name", ["log.jsonl", "3.jsonl"])
    def test_lost_rows_stay_counted_and_are_reported(self, rig, name, kept):
        path = write_jsonl(rig.run / name, rows(3))
        rig.settle()
        write_jsonl(path, rows(3)[kept])
        assert state(rig.settle()) == (1, {3: SIZE}, SIZE)
        assert f"lost {SIZE - len(rows(3)[kept])} indexed rows" in problems(rig)[name]
        append(path, lines(rows(3, [SIZE])))
        assert state(rig.settle()) == (1, {3: SIZE + 1}, SIZE + 1)
        assert rig.rows("sample", step=3, sample_index=20)[0]["response"] == "first 3/20"

    def test_bad_rows_are_not_counted_again_when_a_file_is_copied_over_itself(self, rig):
        content = lines(rows(0)) + b"oops\n" * 15
        for part in (content, b"", content):
            write(rig.run / "0.jsonl", part)
            rig.scan()
        assert rig.settle().metric("rollout_exporter_bad_rows_total") == 15


class TestRotation:
    @pytest.mark.parametrize("watched", [True, False], ids=["watched", "exporter down"])
    @pytest.mark.parametrize(
        "rotated", ["log.jsonl.1", "log-2026-12-25.jsonl", "log.jsonl.1.gz", "old.jsonl"]
    )
    def test_in_the_middle_of_a_step(self, rig, rotated, watched, caplog):
        path = write(rig.run / "log.jsonl", log(range(5)) + log([5], range(20)))
        rig.settle() if watched else rig.settle().stop()
        content = path.read_bytes() + log([5], range(20, 40))
        write(rig.run / rotated, gzip.compress(content) if rotated.endswith("gz") else content)
        write(path, log([5], range(40, SIZE)) + log([6]))
        assert state(rig.settle()) == (1, full(range(7)), 7 * SIZE)
        assert (problems(rig), caplog.text) == ({}, "")
        for index in (0, 39, 63):
            assert rig.rows("sample", step=5, sample_index=index)[0]["revision"] == 1

    def test_by_a_copy_that_is_first_seen_half_done(self, rig):
        path = write(rig.run / "log.jsonl", log(range(4)))
        rig.settle()
        copy = write(rig.run / "log.jsonl.1", log(range(2)))
        rig.settle()
        write(path, log([4]))
        append(copy, log([2, 3]))
        time.sleep(0.03)  # Or both would be read again anyway, since their times are so fresh.
        assert state(rig.settle().settle()) == (1, full(range(5)), 5 * SIZE)
        files = {rig.rows("sample", step=n, sample_index=0)[0]["file"] for n in range(4)}
        assert files == {str(copy)}

    @pytest.mark.parametrize("rotate", [shutil.copy, os.rename])
    @pytest.mark.parametrize("is_watched", [True, False])
    def test_after_the_last_row(self, rig, rotate, is_watched):
        path = write(rig.run / "log.jsonl", log(range(3)))
        rig.settle()
        rotate(path, rig.run / "log.jsonl.1")
        if is_watched:
            rig.settle()
        write(path, b"")
        assert (state(rig.settle().settle()), problems(rig).get("log.jsonl")) == (
            (1, full(range(3)), 3 * SIZE),
            None,
        )
        assert rig.rows("sample", step=2, sample_index=0)[0]["file"].endswith("log.jsonl.1")

    def test_by_copying_and_then_emptying(self, rig):
        path = write(rig.run / "log.jsonl", log(range(2)) + log([2], range(40)))
        rig.settle()
        shutil.copy(path, rig.run / "log.jsonl.1")
        assert state(rig.settle())[2] == 168
        write(path, log([2], range(40, SIZE)))
        assert state(rig.settle().settle()) == (1, full(range(3)), 3 * SIZE)
        assert rig.rows("sample", step=0, sample_index=0)[0]["file"].endswith("log.jsonl.1")
        assert problems(rig) == {}

    def test_rows_that_cannot_be_had_are_reported(self, rig, caplog):
        path = write(rig.run / "log.jsonl", log(range(2)) + log([2], range(20)))
        rig.settle().stop()
        write(path, log([2], range(40, SIZE)))
        assert state(rig.settle().wait(301).wait(1)) == (1, {0: SIZE, 1: SIZE, 2: 44}, 172)
        assert "between two reads are missing" in problems(rig)["log.jsonl"]
        assert caplog.text.count("it has lost 148 indexed rows") == 1

    def test_rows_that_are_all_alike(self, rig):
        row = {"step": 0, "reward": 1, "stop_reason": "env_done"}
        path = write_jsonl(rig.run / "log.jsonl", [row] * 40)
        rig.settle()
        path.rename(rig.run / "log.jsonl.1")
        write_jsonl(path, [row] * 24)
        assert state(rig.settle()) == (1, {0: SIZE}, SIZE)


class TestStragglers:
    @pytest.mark.parametrize("late_step", [0, 1])
    @pytest.mark.parametrize("watched", [True, False])
    def test_two_writers_number_their_rows_alike(self, rig, watched, late_step):
        steps = [rows(n, range(32), "one") + rows(n, range(32), "two") for n in range(4)]
        steps[late_step + 1].insert(5, steps[late_step].pop())
        for step in steps:
            append(rig.run / "log.jsonl", lines(step))
            if watched:
                rig.settle()
        assert state(rig.settle()) == (1, full(range(4)), 4 * SIZE)

    @pytest.mark.parametrize("late", [{"index": 7}, {"index": None}], ids=["a leaf", "no index"])
    def test_one_late_row(self, rig, late):
        content = [
            row | late if late["index"] is None else row for n in range(4) for row in rows(n)
        ]
        path = write_jsonl(rig.run / "log.jsonl", content)
        rig.settle()
        append(path, lines([rows(1, [7], "late")[0] | late]))
        assert state(rig.settle()) == (1, full(range(4)) | {1: SIZE + 1}, 4 * SIZE + 1)

    def test_a_second_writer_that_joins_is_one_wrong_guess_which_heals(self, rig):
        path = write(rig.run / "log.jsonl", log(range(3)))
        for step, attempt in ((3, 2), (4, 1), (5, 1)):
            append(path, log([step]) + log([step], by="second"))
            assert rig.settle().metric("rollout_attempt") == attempt
        assert state(rig) == (1, full(range(3)) | dict.fromkeys((3, 4, 5), 2 * SIZE), 9 * SIZE)
        assert "repeated_rows: resume" in notes(rig)

    def test_a_repeated_first_step_is_kept_until_later_steps_can_tell(self, rig):
        path = write(rig.run / "log.jsonl", log([0]) + log([1], range(9)) + log([0], by="again"))
        assert state(rig.settle()) == (1, {0: 2 * SIZE, 1: 9}, 137)
        assert "its rows are added up" in notes(rig)
        append(path, log([1, 2, 3], by="again"))
        assert state(rig.settle().settle()) == (2, full(range(4)), 137 + 3 * SIZE)
        assert notes(rig) == ""

    @pytest.mark.parametrize(
        ("setting", "content", "expected"),
        [
            (RepeatedRows.ADD, log([0, 1, 2, 1]), (1, {0: 64, 1: 128, 2: 64}, 256)),
            (RepeatedRows.RESUME, log([0, 0]), (2, {0: 64}, 128)),
        ],
    )
    def test_the_setting_overrides_the_guess(self, rig, setting, content, expected):
        write(rig.run / "log.jsonl", content)
        assert state(rig.start(repeated_rows=setting).settle()) == expected


class TestRealResumes:
    @pytest.mark.parametrize("kind", ["jsonl", "pt", "log"])
    def test_rewrites_that_arrive_out_of_order_are_one_attempt(self, rig, kind):
        def dump(step, by):
            if kind == "log":
                append(rig.run / "log.jsonl", log([step], by=by))
            else:
                writer = write_pt if kind == "pt" else write_jsonl
                writer(rig.run / f"{step}.{kind}", rows(step, by=by))

        for step in range(10):
            dump(step, "first")
        for step in (6, 5, 7, 8):
            rig.settle()
            dump(step, "second")
        assert state(rig.settle()) == (2, full(range(9)), 14 * SIZE)
        assert rig.rows("sample", step=6, sample_index=0)[0]["response"] == "second 6/0"
        assert [(each.attempt, each.step) for each in rig.context.resumes("run")] == [(2, 5)]
        dump(5, "third")
        assert state(rig.settle()) == (3, full(range(6)), 15 * SIZE)

    def test_going_further_back_much_later_is_another_attempt(self, rig):
        for by, steps in (("a", range(8)), ("b", range(6, 14)), ("c", [5])):
            for step in steps:
                write_pt(rig.run / f"{step}.pt", rows(step, range(2), by))
            rig.settle()
        assert state(rig)[:2] == (3, dict.fromkeys(range(6), 2))

    @pytest.mark.parametrize("written", [SIZE, 20])
    @pytest.mark.parametrize("watched", [True, False])
    def test_a_redone_last_step(self, rig, watched, written):
        path = write(rig.run / "log.jsonl", log(range(5)) + log([5], range(written)))
        if watched:
            rig.settle()
        append(path, log([5, 6], by="again"))
        assert state(rig.settle()) == (2, full(range(7)), 7 * SIZE + written)
        assert {row["preview"][:5] for row in rig.rows("samples", step=5)} == {"again"}

    def test_a_redone_step_that_draws_other_datasets(self, rig):
        made = [rows(step, dataset="a") for step in range(4)] + [rows(2, by="again", dataset="b")]
        write(rig.run / "log.jsonl", b"".join(map(lines, made)))
        assert state(rig.settle()) == (2, full(range(3)), 5 * SIZE)

    def test_an_eval_dataset_that_finishes_late_is_growth(self, rig):
        made = [rows(0, split="eval", dataset="a"), rows(5), rows(0, split="eval", dataset="b")]
        write(rig.run / "log.jsonl", b"".join(map(lines, made)))
        assert rig.settle().column("samples", split="eval") == {0: 2 * SIZE}

    def test_several_resumes_in_a_log_that_is_read_for_the_first_time(self, rig):
        content = log(range(13)) + log(range(10, 20), by="b") + log(range(5, 8), by="c")
        write(rig.run / "log.jsonl", content)
        assert state(rig.settle()) == (3, full(range(8)), 26 * SIZE)

    @pytest.mark.parametrize(
        "name", ["log.jsonl", "log-20261226.jsonl"], ids=["overwritten", "new file"]
    )
    def test_a_launch_that_opens_its_log_anew(self, rig, name):
        write(rig.run / "log.jsonl", log(range(6)))
        rig.settle()
        write(rig.run / name, log([3, 4], by="again"))
        assert state(rig.settle()) == (2, full(range(5)), 8 * SIZE)

    @pytest.mark.parametrize("first", [0, 3])
    def test_a_relaunch_with_new_ids_in_the_next_shard(self, rig, first):
        for shard, steps in enumerate((range(6), [first, first + 1])):
            made = [
                row | {"index": f"{shard}-{n}"}
                for step in steps
                for n, row in enumerate(rows(step))
            ]
            write_jsonl(rig.run / f"x_{shard:06}.jsonl", made)
            rig.settle()
        assert state(rig) == (2, full(range(first + 2)), 8 * SIZE)

    @pytest.mark.parametrize("path", ["dumps", "run"])
    def test_a_fresh_start_in_an_emptied_folder(self, rig, path):
        for step in range(100, 110):
            write_jsonl(rig.run / f"{step}.jsonl", rows(step))
        rig.start(getattr(rig, path)).settle()
        shutil.rmtree(rig.run)
        rig.settle()
        for step in range(3):
            write_jsonl(rig.run / f"{step}.jsonl", rows(step))
        assert state(rig.settle()) == (2, full(range(3)), 13 * SIZE)
        assert rig.metric("rollout_current_step") == 2

    def test_a_restore_that_looked_like_a_fresh_start_heals(self, rig):
        for steps in ((8, 9), (0, 1), (8, 9)):
            for step in steps:
                write_pt(rig.run / f"{step}.pt", rows(step))
            if rig.settle().metric("rollout_attempt") == 1 and len(rig.steps()) == 2:
                shutil.rmtree(rig.run)
                rig.settle()
        assert state(rig) == (1, full((0, 1, 8, 9)), 4 * SIZE)

    def test_validation_that_overwrites_a_train_dump_is_named_and_is_no_resume(self, rig):
        def dump(step, prompt):
            made = [{"input": f"{prompt}{n}", "output": "5", "score": 1} for n in range(SIZE)]
            write_jsonl(rig.run / f"{step}.jsonl", made)

        for step in range(6):
            dump(step, f"train {step}/")
        rig.settle()
        dump(5, "validation ")
        assert state(rig.settle()) == (1, full(range(6)), 6 * SIZE)
        assert f"train step 5 in {rig.run} was overwritten" in notes(rig)

    def test_an_eval_that_retries_its_failures(self, rig):
        def row(example, error=None):
            text = f"q{example}"
            return {"example_id": example, "prompt": text, "completion": "a", "reward": 1} | (
                {"error": error, "stop_condition": "has_error" if error else "done"}
            )

        first = [row(n, "lost" if n % 2 else None) for n in range(6)]
        path = write_jsonl(rig.run / "results.jsonl", first)
        links = [r["url"] for r in rig.settle().rows("samples", split="eval", step=0)]
        write_jsonl(path, first[::2])
        for example in (1, 3, 5):
            rig.settle()
            append(path, lines([row(example)]))
        assert rig.settle().counters(split="eval") == {"done": 6, "has_error": 3}
        assert rig.column("stop_reasons", split="eval") == {0: {"done": 6}}
        assert [rig.get(link).status_code for link in links] == [200, 410] * 3


class TestSeveralFiles:
    @pytest.mark.parametrize("numbering", ["global", "by rank"])
    @pytest.mark.parametrize("with_step", [True, False])
    @pytest.mark.parametrize("kind", ["jsonl", "pt"])
    def test_ranks_add_up_also_after_a_resume_on_fewer(self, rig, kind, with_step, numbering):
        for ranks in (4, 2):
            for rank in range(ranks):
                share = SIZE // ranks
                first = rank * share * (numbering == "global")
                made = rows(10, range(first, first + share), f"{rank} of {ranks}")
                made = [{k: v for k, v in row.items() if with_step or k != "step"} for row in made]
                writer = write_pt if kind == "pt" else write_jsonl
                writer(rig.run / f"10_rank{rank}.{kind}", made)
                rig.scan()
                assert ranks == 4 or rig.column("samples") == {10: SIZE}
            rig.settle()
        assert state(rig) == (2, {10: SIZE}, 2 * SIZE)
        os.utime(write(left := rig.run / f"10_rank3.{kind}", left.read_bytes()))
        assert state(rig.start(stop_reason_fallback="status").settle()) == (2, {10: SIZE}, 2 * SIZE)

    def test_a_rank_whose_log_lags_by_several_steps(self, rig):
        for rank, steps in ((0, range(6)), (1, range(2)), (1, range(2, 6))):
            append(rig.run / f"log_rank{rank}.jsonl", log(steps, range(32), f"rank {rank}"))
            rig.settle()
        assert (state(rig), notes(rig)) == ((1, full(range(6)), 6 * SIZE), "")

    def test_ranks_whose_rows_have_no_text_and_are_equal(self, rig):
        for rank in range(4):
            made = [{"sample_index": n, "stop_reason": "env_done"} for n in range(16)]
            write_jsonl(rig.run / f"0_rank{rank}.jsonl", made)
        assert state(rig.settle()) == (1, {0: SIZE}, SIZE)

    def test_ranks_that_number_their_groups_alike_have_groups_of_their_own(self, rig):
        for rank in range(2):
            made = rows(0, range(4), prompt=f"task of rank {rank}", reward=rank)
            write_jsonl(rig.run / f"0_rank{rank}.jsonl", made)
        assert rig.settle().column("flat_group_ratio") == {0: 1}

    @pytest.mark.parametrize("watched", [True, False])
    def test_shards_that_split_steps(self, rig, watched):
        everything = [row for step in range(30) for row in rows(step, range(256))]
        for shard, start in enumerate(range(0, len(everything), 1000)):
            write_jsonl(rig.run / f"x_{shard:06}.jsonl", everything[start : start + 1000])
            if watched:
                rig.settle()
        assert state(rig.settle()) == (1, dict.fromkeys(range(30), 256), 7680)

    def test_a_step_of_many_files_is_merged_a_few_times_and_settles_whole(self, rig, monkeypatch):
        monkeypatch.setattr(intake, "FILES_IN_A_BUNDLE", 1)
        monkeypatch.setattr(watcher, "READING_SPELL", 0.001)
        for rank in range(300):
            write_jsonl(rig.run / f"0_rank{rank}.jsonl", rows(0, [rank]))
        assert state(rig.settle()) == (1, {0: 300}, 300)
        (run,) = rig.service.catalog.runs.values()
        assert run.steps["train"][0].version <= 16

    def test_an_unrelated_file_of_other_samples_is_added_and_named(self, rig):
        write_jsonl(rig.run / "a.jsonl", rows(0, range(32)))
        write_jsonl(rig.run / "b.jsonl", rows(0, range(32, SIZE)))
        assert state(rig.settle()) == (1, {0: SIZE}, SIZE)
        assert "other samples than those of a.jsonl" in problems(rig)["b.jsonl"]

    def test_the_same_samples_in_another_form_are_named_and_never_counted(self, rig):
        path = write_jsonl(rig.run / "3.jsonl", rows(3))
        write_jsonl(rig.run / "step_3.jsonl", rows(3, graded_again=True))
        assert state(rig.settle()) == (1, {3: SIZE}, SIZE)
        assert "is read from 3.jsonl" in problems(rig)["step_3.jsonl"]
        path.unlink()
        assert state(rig.settle().settle()) == (1, {3: SIZE}, SIZE)
        assert state(rig.start(stop_reason_fallback="status").settle()) == (1, {3: SIZE}, SIZE)


class TestMoves:
    @pytest.fixture(autouse=True, params=["jsonl", "log"])
    def indexed(self, rig, request):
        def dump(folder, step, by="first"):
            if request.param == "log":
                append(folder / "log.jsonl", log([step], by=by))
            else:
                write(folder / f"{step}.jsonl", log([step], by=by))

        for step, by in ((0, "first"), (1, "first"), (2, "first"), (3, "first"), (2, "again")):
            dump(rig.run, step, by)
            rig.settle()
        self.dump, self.link = dump, rig.rows("samples", step=0)[0]["url"]

    def is_the_same_run(self, rig, folder, name="run"):
        self.dump(folder, 3, "again")
        assert rig.settle().runs() == [name]
        assert state(rig, run=name) == (2, full(range(4)), 6 * SIZE)
        return rig.get(self.link.replace("run=run", f"run={name}")).status_code == 200

    @pytest.mark.parametrize("leaves_link", [True, False])
    def test_within_the_path(self, rig, leaves_link):
        moved = rig.run.rename(rig.dumps / "archived")
        if leaves_link:
            rig.run.symlink_to(moved)
        assert self.is_the_same_run(rig.settle(), moved)

    def test_to_another_disk_with_a_link_left_behind(self, rig, tmp_path):
        moved = shutil.copytree(rig.run, tmp_path / "cold" / "x", copy_function=shutil.copy)
        shutil.rmtree(rig.run)
        rig.run.symlink_to(moved)
        assert self.is_the_same_run(rig, moved)

    @pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
    def test_served_again_under_its_name(self, rig, tmp_path, how):
        rig.start(f"math={rig.run}").settle().stop()
        how(rig.run, tmp_path / "e")
        assert self.is_the_same_run(rig.start(f"math={tmp_path / 'e'}"), tmp_path / "e", "math")

    def test_a_copy_beside_the_original_is_a_run_of_its_own(self, rig):
        shutil.copytree(rig.run, rig.dumps / "fork")
        assert rig.settle().runs() == ["fork", "run"]


class TestThePath:
    @pytest.mark.parametrize("fault", ["missing", "emptied"])
    def test_its_loss_is_said_at_once_and_is_no_deletion(self, rig, tmp_path, fault, caplog):
        write_jsonl(rig.run / "0.jsonl", rows(0))
        rig.settle()
        rig.dumps.rename(tmp_path / "away")
        if fault == "emptied":
            rig.dumps.mkdir()
        assert rig.scan().service.snapshots.health[str(rig.dumps)].fault == fault
        assert rig.rows("runs")[0]["state"] == "unreachable"
        assert str(rig.dumps) in caplog.text
        os.replace(tmp_path / "away", rig.dumps)
        rig.reads.clear()
        assert (rig.scan().service.snapshots.health[str(rig.dumps)].fault, rig.reads) == (None, [])

    def test_one_that_never_existed(self, rig):
        assert rig.start(rig.run).scan().service.snapshots.health[str(rig.run)].fault == "missing"
        assert "does not exist" in rig.get("/").text


def test_nothing_of_a_step_over_the_limit_is_counted_although_it_is_read_in_batches(
    rig, monkeypatch
):
    monkeypatch.setattr("exporter.ledger.waiting.MOST_SAMPLES", 9000)
    monkeypatch.setattr("exporter.ingest.dump.SLICE_ROWS", 1)
    write_jsonl(rig.run / "0.jsonl", rows(0))
    write_jsonl(rig.run / "1.jsonl", rows(1, range(30_000)))
    assert state(rig.settle()) == (1, {0: SIZE}, SIZE)
    assert "which is the limit" in problems(rig)["1.jsonl"]
