"""Follows tasks across steps: which are always, never, newly or no longer solved, or broken."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from exporter.queries.context import QueryContext
from exporter.queries.filters import Mask, Positions, open_if_kept
from exporter.queries.leads import Floats
from exporter.queries.parameters import BadParameter, TaskQuery, TasksQuery, Trend
from exporter.queries.prompts import prompts_of
from exporter.queries.rows import TaskRow, TaskRows, TaskStepRow
from exporter.queries.runs import normal_endings
from exporter.queries.samples import finite, ordered, ranks_of
from exporter.queries.visits import COUNTS, Visited, Visits, endings, extreme, visited
from exporter.signals.groups import mean_of
from exporter.signals.table import Coded
from exporter.text import printable

T = TypeVar("T")
Columns = dict[str, NDArray[Any]]

MOST_STEPS_OF_A_TASK = 5000
LEAST_SAMPLES_TO_COMPARE = 4
# A change is half of the dataset's range or more, and this many standard errors.
LEAST_CHANGE, LEAST_SCORE = 0.5, 3.0
HARDLY_SOLVED = 0.2


def task(context: QueryContext, asked: TaskQuery) -> TaskRows[TaskStepRow]:
    if asked.task is None:
        return TaskRows([], 0)
    found, normal, rows = visited(context, asked), normal_endings(context, asked.run), []
    codes = [code for code, (_, name) in enumerate(found.tasks) if name == asked.task]
    numbers = np.unique(found.visits["step"][np.isin(found.visits["task"], codes)]).tolist()
    if len(numbers) > MOST_STEPS_OF_A_TASK:
        numbers = numbers[-MOST_STEPS_OF_A_TASK:]
        found = found._replace(from_step=numbers[0], complete=False, is_reading=False)
    for step in filter(
        None, (open_if_kept(context, asked.run or "", asked.split, n) for n in numbers)
    ):
        samples, datasets = step.samples, step.samples.table.column("dataset")
        own = samples.table.column("task").is_in({asked.task})
        if asked.dataset is not None:
            own &= datasets.is_in({asked.dataset})
        for code in np.unique(datasets.codes[own]).tolist():
            at = np.flatnonzero(own & (datasets.codes == code))
            ended, abnormal = (int(mask[at].sum()) for mask in endings(samples, normal))
            rewards, dataset = samples.rewards[at], datasets.names[code]
            place = {"run": asked.run, "split": asked.split, "step": step.record.step}
            rows.append(
                TaskStepRow(
                    step=step.record.step,
                    dataset=dataset,
                    samples=len(at),
                    scored=int(np.count_nonzero(~np.isnan(rewards))),
                    reward_mean=mean_of(rewards[~np.isnan(rewards)]),
                    abnormal_ratio=abnormal / ended if ended else None,
                    stop_reasons=samples.stop_reasons.take(at).counts(),
                    url=context.links.to("step", **place, dataset=dataset, task=asked.task),
                )
            )
    return _answer(found, rows, len(rows))


def tasks(context: QueryContext, asked: TasksQuery) -> TaskRows[TaskRow]:
    found = visited(context, asked)
    if not len(found.visits):
        return _answer(found, [], 0)
    chosen, columns, trends = _chosen(found, asked)
    page = chosen[asked.offset :][: asked.limit].tolist()
    seen = {found.tasks[columns["code"][at]]: int(columns["last_step"][at]) for at in page}
    prompts = prompts_of(context, asked.run or "", asked.split, seen)

    def row(at: int) -> TaskRow:
        dataset, name = key = found.tasks[columns["code"][at]]
        has_changed = trends["regressed"][at] or trends["newly_solved"][at]
        return TaskRow(
            task=name,
            dataset=dataset,
            prompt=prompts[key],
            steps=int(columns["steps"][at]),
            samples=int(columns["samples"][at]),
            reward_mean=finite(columns["reward_mean"][at]),
            abnormal_ratio=finite(columns["abnormal_ratio"][at]),
            first_step=int(columns["first_step"][at]),
            last_step=int(columns["last_step"][at]),
            reward_change=finite(columns["reward_change"][at]),
            change_step=int(columns["change_step"][at]) if has_changed else None,
            trend=next((trend for trend, has_it in trends.items() if has_it[at]), None),
            url=context.links.to(
                "task", run=asked.run, split=asked.split, dataset=dataset, task=name
            ),
        )

    return _answer(found, list(map(row, page)), len(chosen))


def task_ids(context: QueryContext, asked: TasksQuery) -> str:
    """One on each line, whatever the page. A list that lacks some steps is refused."""
    found = visited(context, asked)
    if not found.complete:
        advice = "ask again to read further" if found.is_reading else "choose a shorter range"
        raise BadParameter(f"not every step of this range could be read; {advice}")
    if not len(found.visits):
        return ""
    chosen, columns, _ = _chosen(found, asked)
    names = dict.fromkeys(found.tasks[code][1] for code in columns["code"][chosen].tolist())
    return "".join(f"{printable(name)}\n" for name in names)


def _answer(found: Visited, rows: list[T], total: int) -> TaskRows[T]:
    return TaskRows(
        rows,
        total,
        from_step=found.from_step,
        to_step=found.to_step,
        complete=found.complete,
        reading=found.is_reading,
    )


def _chosen(found: Visited, asked: TasksQuery) -> tuple[Positions, Columns, dict[Trend, Mask]]:
    columns, trends = _by_task(found, asked.success)
    chosen = np.argsort(-columns["samples"], kind="stable")
    if asked.trend:
        chosen = chosen[trends[asked.trend][chosen]]
    match column := asked.sort.removeprefix("-"):
        case "task" | "dataset":
            keys = (found.tasks[code] for code in columns["code"].tolist())
            rank, known = ranks_of(Coded.of([key[column == "task"] for key in keys]))
        case _:
            rank, known = columns[column], np.isfinite(columns[column])
    return ordered(chosen, rank, known, asked.sort.startswith("-")), columns, trends


@np.errstate(all="ignore")
def _by_task(found: Visited, success: float | None) -> tuple[Columns, dict[Trend, Mask]]:
    """The columns of TaskRow, and which tasks have each trend. The first that applies is shown."""
    visits = found.visits[np.argsort(found.visits["task"], kind="stable")]
    used, codes, steps = np.unique(visits["task"], return_inverse=True, return_counts=True)
    ends = np.cumsum(steps)
    total = {name: np.bincount(codes, visits[name]) for name in (*COUNTS, "reward")}

    # Rewards have any scale, so success is measured against the range of the task's dataset.
    datasets = Coded.of([found.tasks[code][0] for code in used.tolist()]).codes
    low, high = (bound[datasets] for bound in _usual_range(visits, datasets[codes]))
    middle = np.where(low < high, low / 2 + high / 2, 0)
    best, worst = (
        extreme(pick, codes, visits[name], len(used))
        for pick, name in ((np.fmax, "highest"), (np.fmin, "lowest"))
    )
    means = visits["reward"] / visits["scored"]
    solved = np.nan_to_num(np.clip((means - low[codes]) / (high - low)[codes], 0, 1))
    cuts, change, earlier = _last_change(codes, solved, visits["scored"], ends - steps)

    is_regressed, is_new = change < 0, (change > 0) & (earlier <= HARDLY_SOLVED)
    cuts = np.where(is_regressed | is_new, cuts, ends - np.ceil(steps / 3).astype(int))
    is_recent = np.arange(len(visits)) >= cuts[codes]
    recent, before = (
        np.bincount(codes, visits["reward"] * part) / np.bincount(codes, visits["scored"] * part)
        for part in (is_recent, ~is_recent)
    )
    columns: Columns = {
        "code": used,
        "steps": steps,
        "samples": total["samples"],
        "reward_mean": total["reward"] / total["scored"],
        "abnormal_ratio": total["abnormal"] / total["ended"],
        "first_step": visits["step"][ends - steps],
        "last_step": visits["step"][ends - 1],
        "reward_change": recent - before,
        "change_step": np.where(is_regressed | is_new, visits["step"][cuts], np.nan),
    }
    return columns, {
        # Where nothing is scored, the dumps record no rewards, and no task is to blame.
        "broken": (total["failed"] == total["samples"]) & total["scored"].any(),
        "regressed": is_regressed,
        "newly_solved": is_new,
        "never_succeeded": best <= middle if success is None else best < success,
        "always_solved": worst > middle if success is None else worst >= success,
    }


def _usual_range(visits: Visits, datasets: NDArray[np.integer]) -> tuple[Floats, Floats]:
    """Each dataset's lowest and highest reward, but for a few that lie far outside the others."""
    low, high = np.full((2, int(datasets.max()) + 1), np.nan)
    order = np.flatnonzero(visits["scored"])
    order = order[np.argsort(datasets[order], kind="stable")]
    for own in filter(len, np.split(order, np.flatnonzero(np.diff(datasets[order])) + 1)):
        lows, highs = np.sort(visits["lowest"][own]), np.sort(visits["highest"][own])[::-1]
        few = (1 + len(own) // 100) * (len(own) >= 8)
        # In a hard dataset the few are the successes, unless the rest has successes too.
        means = visits["reward"][own] / visits["scored"][own]
        is_wide = np.count_nonzero(means > lows[few] / 2 + highs[few] / 2) > few
        width = highs[few] - lows[few] if is_wide else np.inf
        low[datasets[own[0]]] = lows[lows >= lows[few] - width / 2][0]
        high[datasets[own[0]]] = highs[highs <= highs[few] + width / 2][0]
    return low, high


def _last_change(
    codes: Positions, solved: Floats, weights: NDArray[np.integer], firsts: Positions
) -> tuple[Positions, Floats, Floats]:
    """For each task: the visit at which it last changed, by how much, and its level until then.

    The cut that parts its visits best is taken, and then the same is done with the later part.
    """
    counts, sums = (np.append(0, np.cumsum(each)) for each in (weights, solved * weights))
    here, ends = np.arange(len(codes)), np.append(firsts[1:], len(codes))
    cuts, change, starts = firsts, np.zeros(len(firsts)), firsts
    for _ in range(3):
        before, after = counts[here] - counts[starts][codes], counts[ends][codes] - counts[here]
        was, now = (
            (sums[here] - sums[starts][codes]) / before,
            (sums[ends][codes] - sums[here]) / after,
        )
        mean = (was * before + now * after) / (before + after)
        scores = np.abs(now - was) / np.sqrt(mean * (1 - mean) * (1 / before + 1 / after))
        scores[(np.minimum(before, after) < LEAST_SAMPLES_TO_COMPARE) | ~np.isfinite(scores)] = 0
        best = np.lexsort((-scores, codes))[firsts]
        is_change = (scores[best] >= LEAST_SCORE) & (np.abs(now - was)[best] >= LEAST_CHANGE)
        cuts, change = (
            np.where(is_change, best, cuts),
            np.where(is_change, (now - was)[best], change),
        )
        starts = np.where(scores[best] >= LEAST_SCORE, best, starts)
    return cuts, change, (sums[cuts] - sums[firsts]) / (counts[cuts] - counts[firsts])
