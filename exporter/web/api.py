"""The routes under /api/v1, and an OpenAPI description that is made from the queries' types."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import msgspec

from exporter import __version__
from exporter.queries import (
    changes,
    digest,
    explain,
    notes,
    runs,
    samples,
    search,
    signals,
    tasks,
    transcript,
)
from exporter.queries.context import QueryContext
from exporter.queries.parameters import (
    LATEST,
    ExportQuery,
    Query,
    StepsQuery,
    TasksQuery,
    parameters_of,
)
from exporter.queries.rows import Rows, StepRow, all_of
from exporter.web.writing import WRITES

PREFIX = "/api/v1"
EXPORT_PATH = "/api/v1/export"
TASK_IDS_PATH = "/api/v1/task-ids"
JSON_LINES = "application/jsonl"

_FAILURES = {
    "400": "A parameter is wrong.",
    "404": "There is no such run, step or sample.",
    "410": "The text is gone, or this revision of the step has been replaced.",
    "503": "The storage or the index does not answer.",
}


class Error(msgspec.Struct):
    """The answer to a request that failed."""

    error: str


class Endpoint(NamedTuple):
    """One route, and the query that answers it."""

    path: str
    answer: Callable[[QueryContext, Any], Any]
    summary: str
    reads_dumps: bool = False


def _encoded_steps(context: QueryContext, asked: StepsQuery) -> Rows[StepRow]:
    """Each row is encoded at once, since as objects those of a long run take four times as much."""
    rows: list[Any] = [msgspec.Raw(msgspec.json.encode(r)) for r in runs.step_rows(context, asked)]
    return all_of(rows)


ENDPOINTS = (
    Endpoint("/api/v1/runs", runs.runs, "Every run and split."),
    Endpoint("/api/v1/digest", digest.digest, "How each run is doing, and what has happened."),
    Endpoint("/api/v1/steps", _encoded_steps, "The steps of a run, superseded ones too."),
    Endpoint("/api/v1/ratios", runs.ratios, "The share of each ending, step by step."),
    Endpoint("/api/v1/datasets", runs.datasets, "The numbers of each dataset, step by step."),
    Endpoint("/api/v1/compare", runs.compare, "The curves of several runs, step by step."),
    Endpoint("/api/v1/signals", signals.signals, "The signals of a run, and how much it records."),
    Endpoint("/api/v1/shifts", runs.shifts, "A run's shifts, ended or active."),
    Endpoint("/api/v1/resumes", runs.resumes, "The steps at which a run was resumed."),
    Endpoint("/api/v1/notes", notes.notes, "What people have written at steps."),
    Endpoint("/api/v1/acknowledgements", notes.acknowledgements, "Those that hold now."),
    Endpoint("/api/v1/samples", samples.samples, "The samples of a step that pass the filters."),
    Endpoint("/api/v1/groups", samples.groups, "The groups of a step."),
    Endpoint("/api/v1/siblings", samples.siblings, "The samples of one sample's group."),
    Endpoint("/api/v1/explain", explain.explain, "The causes of a shift, and where it occurs."),
    Endpoint("/api/v1/changes", changes.changes, "The phrases that became more or less common."),
    Endpoint("/api/v1/search", search.search, "The samples of many steps, newest first."),
    Endpoint("/api/v1/tasks", tasks.tasks, "The tasks of a run, each over all its steps."),
    Endpoint("/api/v1/task", tasks.task, "One task, step by step."),
    Endpoint("/api/v1/sample", transcript.sample, "One sample, with its text.", True),
    Endpoint("/api/v1/messages", transcript.messages, "One sample's conversation.", True),
    Endpoint("/api/v1/tokens", transcript.tokens, "A window of one sample's tokens.", True),
)


@cache
def openapi(prefix: str) -> dict[str, Any]:
    answers = [get_type_hints(endpoint.answer)["return"] for endpoint in ENDPOINTS]
    written = [get_type_hints(w.change)[part] for w in WRITES for part in ("asked", "return")]
    types = [Error, *answers, *written]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(types, schemas, strict=True))
    failures = {status: _response(cause, schema_of[Error]) for status, cause in _FAILURES.items()}

    def operation(path: str, summary: str, shape: type[Query], ok: object) -> dict[str, Any]:
        return {
            "get": {
                "operationId": path.removeprefix(f"{PREFIX}/"),
                "summary": summary,
                "parameters": _parameters(shape),
                "responses": {"200": ok, **failures},
            }
        }

    paths = {
        endpoint.path: operation(
            endpoint.path,
            endpoint.summary,
            parameters_of(endpoint.answer),
            _response("The rows, and how many there are in all.", schema_of[answer]),
        )
        for endpoint, answer in zip(ENDPOINTS, answers, strict=True)
    }
    for write in WRITES:
        row = _response(
            "What was written or deleted.", schema_of[get_type_hints(write.change)["return"]]
        )
        described = operation(write.form_path[1:], write.summary, write.shape, row)["get"]
        if write.method == "POST":
            body = _response("At most 32 KiB, or the answer is 413.", schema_of[write.shape])
            described |= {"parameters": [], "requestBody": body | {"required": True}}
        paths[write.path][write.method.lower()] = described
    lines = {"description": "One JSON object for each sample.", "content": {JSON_LINES: {}}}
    paths[EXPORT_PATH] = operation(EXPORT_PATH, "Whole samples, as JSONL.", ExportQuery, lines)
    ids = {"description": "One id on each line.", "content": {"text/plain": {}}}
    paths[TASK_IDS_PATH] = operation(TASK_IDS_PATH, "The ids of the chosen tasks.", TasksQuery, ids)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "rollout-exporter",
            "version": __version__,
            "description": "An empty parameter is an absent one. "
            "Without its run, step or sample_index a route has no rows.",
        },
        "servers": [{"url": prefix or "/"}],
        "paths": paths,
        "components": {"schemas": components},
    }


def _response(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _parameters(shape: type[Query]) -> list[dict[str, Any]]:
    properties = msgspec.json.schema(shape)["$defs"][shape.__name__]["properties"]
    schemas = {
        name: next((s for s in schema.get("anyOf", ()) if s.get("type") != "null"), schema)
        for name, schema in properties.items()
    }
    if "step" in schemas:
        schemas["step"] = {"anyOf": [schemas["step"], {"const": LATEST}]}
    return [{"name": name, "in": "query", "schema": schema} for name, schema in schemas.items()]
