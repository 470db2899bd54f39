"""Reads the summaries of index formats 1 and 2, which are all that is left of a dropped step."""

from typing import Any

import msgspec

from exporter.signals.step import DEFAULT_TURNS
from exporter.signals.summary import MEAN, SHARE, Cell, Spread, Summary, Sums

Old = dict[str, Any]


def converted(old: Old) -> Summary:
    """From the decoded msgpack, which has `stats` and `evidence`."""
    return _summary(old.get("stats", {}), old.get("evidence", {}))


def _summary(stats: Old, evidence: Old) -> Summary:
    if not (samples := stats.get("samples", 0)):
        return Summary()
    recorded = {field: round(share * samples) for field, share in stats["recorded"].items()}
    sums = _charted(stats, recorded)
    for signal, judged in _judged(evidence):
        sums[signal] = sums.get(signal, {}) | judged
    dataset, parts = evidence.get("dataset"), evidence.get("datasets") or {}
    named = {} if dataset else stats.get("datasets", {})
    spreads = ("turns", "response_tokens", "response_characters")
    return Summary(
        samples=samples,
        sums=sums,
        group_size=evidence.get("group_size", 1.0),
        cells=tuple(Cell(*cell) for cell in evidence.get("cells", ())),
        stop_reasons=stats["stop_reasons"],
        statuses=stats["statuses"],
        with_stop_reason=recorded["stop_reason"],
        with_status=recorded["status"],
        episodes=stats.get("episodes"),
        episode_stop_reasons=stats.get("episode_stop_reasons", {}),
        masked=stats.get("masked"),
        dataset=dataset,
        parts={name: _summary(own, parts.get(name, {})) for name, own in named.items()},
        **{name: msgspec.convert(stats.get(name), Spread | None) for name in spreads},
    )


def _charted(stats: Old, recorded: dict[str, int]) -> dict[str, dict[str, Sums]]:
    """Without a variance, and so not judged. Format 1 had no more than this of most signals."""
    samples, scored, tokens = stats["samples"], recorded["reward"], stats["response_tokens_count"]
    sums: dict[str, dict[str, Sums]] = {"unscored": {SHARE: Sums(samples, samples - scored)}}
    if turns := recorded["turns"]:
        sums["turns"] = {MEAN: Sums(turns, stats["turns_sum"] - DEFAULT_TURNS * (samples - turns))}
    if stats["reward_mean"] is not None:
        sums["reward"] = {MEAN: Sums(scored, stats["reward_mean"] * scored)}
    if stats["flat_group_ratio"] is not None:
        sums["flat_groups"] = {SHARE: Sums(samples, stats["flat_group_ratio"] * samples)}
    if tokens:
        sums["length"] = {"tokens": Sums(tokens, stats["response_tokens_sum"])}
    if (characters := stats.get("response_characters")) and (others := samples - tokens):
        sums.setdefault("length", {})["characters"] = Sums(others, characters["mean"] * others)
    return sums


def _judged(evidence: Old) -> list[tuple[str, dict[str, Sums]]]:
    def share(count: int, groups: int, variance: float) -> Sums:
        return Sums(evidence["samples"], count, variance, groups)

    found = [
        (signal, {name: share(*tally) for name, tally in evidence[key].items()})
        for signal, key in (("stop_reason", "stop_reasons"), ("status", "statuses"))
        if evidence.get(key)
    ]
    for signal, name in (("turns", MEAN), ("length", "tokens"), ("length", "characters")):
        if sizes := evidence.get(signal if name == MEAN else name):
            samples, total, logs, variance = sizes
            found.append((signal, {name: Sums(samples, total, variance, logs=logs)}))
    if unscored := evidence.get("unscored"):
        found.append(("unscored", {SHARE: share(*unscored)}))
    if reward := evidence.get("reward"):
        samples, total, variance, low, high, groups, flat = reward
        found.append(("reward", {MEAN: Sums(samples, total, variance, 0, low, high)}))
        if groups:
            flat_sums = Sums(groups, flat, flat * (1 - flat / groups), flat)
            found.append(("flat_groups", {SHARE: flat_sums}))
    return found
