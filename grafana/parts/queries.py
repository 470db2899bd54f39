"""Queries to Prometheus and, through the Infinity plugin, to the exporter's JSON API."""

from collections.abc import Iterable

from grafana.parts import Json
from grafana.parts.columns import Column

PROMETHEUS = {"type": "prometheus", "uid": "${prometheus}"}
API = {"type": "yesoreyeram-infinity-datasource", "uid": "${api}"}

THIS_RUN = 'instance="$instance", run="$run"'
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


def api(route: str, columns: Iterable[Column], **parameters: str) -> list[Json]:
    """Rows of the chosen run and split. Infinity encodes `params`, but nothing inside `url`."""
    parameters = {"run": "${run}", "split": "${split}", **parameters}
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
                "params": [{"key": key, "value": value} for key, value in parameters.items()],
            },
            "root_selector": "rows",
            "columns": [
                {"selector": column.source or column.name, "text": column.name, "type": column.kind}
                for column in columns
            ],
        }
    ]
