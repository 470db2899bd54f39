"""The pickers at the top of a dashboard."""

from exporter.queries.parameters import LATEST
from grafana.parts import Json
from grafana.parts.queries import API, PROMETHEUS, RUN_NAME, THIS_RUN

_ON_LOAD, _ON_EVERY_REFRESH = 1, 2
_ASCENDING, _DESCENDING = 1, 2
_HIDDEN, _IN_MENU = 2, 3


def in_menu(variable: Json) -> Json:
    """Moves a picker that few people need from the top line to the dashboard's controls menu."""
    return variable | {"hide": _IN_MENU}


def textbox(name: str, label: str, description: str, default: str = "") -> Json:
    """Holds whatever a link gives it, where a list could fall back to another step or sample."""
    return {
        "type": "textbox",
        "name": name,
        "label": label,
        "description": description,
        "query": default,
        "current": {"text": default, "value": default},
    }


def _from_prometheus(name: str, label: str, query: str, **settings: object) -> Json:
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": PROMETHEUS,
        "query": query,
        "refresh": _ON_LOAD,
        "sort": _ASCENDING,
        **settings,
    }


def _current_label(name: str, label: str, source: str, selector: str, **settings: object) -> Json:
    """`label_values` would also offer the addresses that an exporter had earlier in the range."""
    query = f"query_result(count by ({source}) (rollout_run_info{{{selector}}}))"
    regex = f'/{source}="(.*)"/'
    return _from_prometheus(name, label, query, regex=regex, refresh=_ON_EVERY_REFRESH, **settings)


PROMETHEUS_SOURCE: Json = {
    "type": "datasource",
    "name": "prometheus",
    "label": "Prometheus",
    "query": PROMETHEUS["type"],
    "hide": _IN_MENU,
    "current": {"text": "Prometheus", "value": "rollout-prometheus"},
}
ANY_SPLIT: Json = {
    "type": "custom",
    "name": "split",
    "label": "Split",
    "description": "Chooses the bars. The tables list both splits.",
    "query": "train,eval",
    "current": {"text": "train", "value": "train"},
}
ONE_RUN: list[Json] = [
    PROMETHEUS_SOURCE,
    _from_prometheus("run", "Run", "label_values(rollout_run_info, run)"),
    # Descending puts train before eval.
    _from_prometheus(
        "split",
        "Split",
        f"label_values(rollout_current_step{{{RUN_NAME}}}, split)",
        sort=_DESCENDING,
    ),
    _current_label("instance", "Exporter", "instance", RUN_NAME, hide=_IN_MENU),
    _current_label("exporter_url", "Exporter's address", "url", THIS_RUN, hide=_HIDDEN),
    {
        "type": "datasource",
        "name": "api",
        "label": "API",
        "description": 'The Infinity data source "Rollout API", or "Rollout API <exporter>".',
        "query": API["type"],
        "hide": _IN_MENU,
        "regex": "/^Rollout API( ${instance})?$/",
    },
]
STEP = textbox("step", "Step", "The training step. Blank or latest for the newest.", LATEST)
OTHER_RUNS = _from_prometheus(
    "compare",
    "Compare with",
    'label_values(rollout_run_info{instance="$instance"}, run)',
    description="The other runs of the panel By run.",
    multi=True,
)
MEASURES = {
    "reward": "reward_mean",
    "abnormal endings": "abnormal_ratio",
    "unscored": "unscored_ratio",
    "turns": "turns_mean",
    "response length": "length_mean",
}
MEASURE: Json = {
    "type": "custom",
    "name": "measure",
    "label": "Measure",
    "description": "What the panels By dataset and By run show.",
    "query": ",".join(f"{words} : {key}" for words, key in MEASURES.items()),
    "current": {"text": "reward", "value": MEASURES["reward"]},
}
SIGNAL = _from_prometheus(
    "signal",
    "Signal",
    f'label_values({{__name__=~"rollout_step_signal_mean|rollout_step_signal_ratio", '
    f"{RUN_NAME}}}, signal)",
    description="The signal of the panel Chosen signal.",
)
