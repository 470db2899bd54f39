"""Queries to Prometheus and, through the Infinity plugin, to the exporter's JSON API."""

from collections.abc import Iterable, Mapping

from exporter.queries.parameters import LATEST
from grafana.parts import Json
from grafana.parts.columns import Column

PROMETHEUS = {"type": "prometheus", "uid": "${prometheus}"}
API = {"type": "yesoreyeram-infinity-datasource", "uid": "${api}"}

# The Prometheus plugin's own escaping breaks names with either kind of quote.
RUN_NAME = "run=${run:doublequote}"
THIS_RUN = f'instance="$instance", {RUN_NAME}'
THIS_SPLIT = f'{THIS_RUN}, split="$split"'


def promql(*expressions: str) -> list[Json]:
    """Instant queries as tables. With several, the values are named `Value #A`, `Value #B`..."""
    return [
        {
            "refId": chr(ord("A") + position),
            "datasource": PROMETHEUS,
            "expr": expression,
            "instant": True,
            "range": False,
            "format": "table",
        }
        for position, expression in enumerate(expressions)
    ]


def labelled(expression: str, label: str, value: str) -> str:
    return f'label_replace({expression}, "{label}", "{value}", "", "")'


def variables(*names: str) -> dict[str, str]:
    """API parameters that take the values of the variables of the same names."""
    return {name: f"${{{name}}}" for name in names}


def api(route: str, columns: Iterable[Column], parameters: Mapping[str, str] = {}) -> list[Json]:
    """Rows of the chosen run and split. Infinity encodes `params`, but nothing inside `url`."""
    pairs = [("run", "${run}"), ("split", "${split}"), *parameters.items()]
    if "step" in parameters:
        # The API takes the last value that is not blank.
        pairs.insert(0, ("step", LATEST))
    return [
        {
            "refId": "A",
            "datasource": API,
            "type": "json",
            "source": "url",
            "parser": "backend",
            "format": "table",
            "url": f"/api/v1/{route}",
            "url_options": {
                "method": "GET",
                "params": [{"key": key, "value": value} for key, value in pairs],
            },
            "root_selector": "rows",
            "columns": [
                {"selector": column.source or column.name, "text": column.name, "type": column.kind}
                for column in columns
            ],
        }
    ]
