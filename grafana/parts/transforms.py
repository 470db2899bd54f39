"""Grafana transformations, which reshape a query's answer in the browser."""

from grafana.parts import Json

MERGE: Json = {"id": "merge", "options": {}}


def pivot(row: str, column: str, value: str, *, gaps: str) -> list[Json]:
    """One field for each value of `column`. `gaps` is "zero" or "null"."""
    matrix = {"rowField": row, "columnField": column, "valueField": value, "emptyValue": gaps}
    return [
        {"id": "groupingToMatrix", "options": matrix},
        {"id": "organize", "options": {"renameByName": {f"{row}\\{column}": row}}},
    ]


def convert(name: str, kind: str, **options: object) -> Json:
    conversion = {"targetField": name, "destinationType": kind, **options}
    return {"id": "convertFieldType", "options": {"conversions": [conversion]}}


def sort_by(name: str, *, descending: bool = False) -> Json:
    return {"id": "sortBy", "options": {"sort": [{"field": name, "desc": descending}]}}


def keep_fields(*names: str) -> Json:
    """These fields alone, in this order."""
    options = {
        "includeByName": dict.fromkeys(names, True),
        "indexByName": {name: position for position, name in enumerate(names)},
    }
    return {"id": "organize", "options": options}


def keep_rows(name: str, matcher: str, **options: object) -> Json:
    condition = {"fieldName": name, "config": {"id": matcher, "options": options}}
    return {
        "id": "filterByValue",
        "options": {"type": "include", "match": "all", "filters": [condition]},
    }


def range_by(key: str, name: str) -> Json:
    """For each value of `key`, the fields `name (min)` and `name (max)`."""
    fields = {
        key: {"operation": "groupby", "aggregations": []},
        name: {"operation": "aggregate", "aggregations": ["min", "max"]},
    }
    return {"id": "groupBy", "options": {"fields": fields}}


def constant(name: str, text: str) -> list[Json]:
    """Adds a field of one text. No transformation does just that, but a date format can."""
    row_numbers = {"id": "calculateField", "options": {"mode": "index", "alias": name}}
    return [row_numbers, convert(name, "time"), convert(name, "string", dateFormat=f"[{text}]")]
