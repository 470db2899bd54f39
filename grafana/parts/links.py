"""Links between the dashboards, and out to the exporter's pages."""

from msgspec.structs import fields

from exporter.queries.parameters import LATEST
from exporter.queries.rows import Filters
from grafana.parts import Json
from grafana.parts.columns import Column, text, whole

FILTERS = tuple(field.encode_name for field in fields(Filters))
"""The parameters by which the API selects the samples of a shift or a lead."""
STEP_FILTERS = (*FILTERS, "group")
"""Step has a variable for each."""

# Grafana encodes too little by default: a run named "a&b" would end at the ampersand.
SERIES_NAME = "${__field.name:percentencode}"


def variable(name: str) -> str:
    return f"${{{name}:percentencode}}"


def cell(name: str) -> str:
    return f'${{__data.fields["{name}"]:percentencode}}'


def cell_number(name: str) -> str:
    # Without `.numeric` this is the display text, unit and all.
    return f'${{__data.fields["{name}"].numeric}}'


def to_runs() -> Json:
    return _to_dashboard("rollout-runs", "All runs", {})


def to_run(title: str = "Open this run", **values: str) -> Json:
    """The run that `values` name, or else the current one."""
    return _to_dashboard("rollout-run", title, values or _current_run())


def to_step(step: str, title: str = "Open this step", **values: str) -> Json:
    # Grafana remembers a dashboard's variables, so a link clears the filters that it does not set.
    run = {} if "run" in values else _current_run()
    filters = dict.fromkeys(STEP_FILTERS, "")
    return _to_dashboard("rollout-step", title, run | {"step": step} | filters | values)


def to_selection(step: str, title: str) -> Json:
    """The samples that the clicked row's `selection_columns` choose."""
    return to_step(step, title, **{name: cell(f"filters.{name}") for name in FILTERS})


def to_encoded_selection(step: str, name: str, **run: str) -> Json:
    """The cell `name` holds a `var-NAME=VALUE` for each filter, already encoded."""
    link = _to_dashboard("rollout-step", "Open these samples", run | {"step": step, "group": ""})
    return link | {"url": f'{link["url"]}&${{__data.fields["{name}"]:raw}}'}


def selection_columns() -> list[Column]:
    return [text(f"filters.{name}").hidden() for name in FILTERS]


def to_sample() -> Json:
    """The sample that the clicked row's `sample_columns` name."""
    address = {
        "step": cell_number("step"),
        "id": cell("id"),
        "sample_index": cell_number("sample_index"),
        "occurrence": cell_number("sample_occurrence"),
        "first_token": "",
        "revision": "",
    }
    return _to_dashboard("rollout-sample", "Open this sample", _current_run() | address)


def sample_columns() -> list[Column]:
    numbers = map(whole, ("step", "sample_index", "sample_occurrence"))
    return [column.hidden() for column in (text("id"), *numbers)]


def to_page(page: str, *variables: str) -> Json:
    query = "&".join(f"{name}={variable(name)}" for name in ("run", "split", *variables))
    # As in the API's queries, a blank step means the newest.
    newest = f"step={LATEST}&" if "step" in variables else ""
    url = f"${{exporter_url:raw}}/{page}?{newest}{query}"
    return {"title": "Exporter's page", "url": url, "targetBlank": True}


def to_address_in(name: str, title: str) -> Json:
    """An address that the exporter has already encoded."""
    return {"title": title, "url": f'${{__data.fields["{name}"]:raw}}', "targetBlank": True}


def _current_run() -> dict[str, str]:
    return {name: variable(name) for name in ("run", "split", "instance")}


def _to_dashboard(uid: str, title: str, values: dict[str, str]) -> Json:
    values = {"prometheus": variable("prometheus"), **values}
    query = "&".join(f"var-{name}={value}" for name, value in values.items())
    return {"title": title, "url": f"/d/{uid}?{query}&${{__url_time_range}}"}
