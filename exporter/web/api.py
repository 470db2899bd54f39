"""The routes under /api/v1, and their OpenAPI description, both from the queries' signatures."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import msgspec

from exporter import __version__
from exporter.queries import explain, runs, samples, transcript
from exporter.queries.context import QueryContext
from exporter.queries.parameters import Query, parameters_of

PREFIX = "/api/v1"

_FAILURES = {
    "400": "A parameter is wrong.",
    "404": "There is no such run, step or sample.",
    "410": "The text is gone, or this revision of the step has been replaced.",
    "503": "The storage or the index does not answer.",
}


class Error(msgspec.Struct):
    error: str


class Endpoint(NamedTuple):
    answer: Callable[[QueryContext, Any], object]
    summary: str
    reads_dumps: bool = False

    @property
    def path(self) -> str:
        return f"{PREFIX}/{self.answer.__name__}"


ENDPOINTS = (
    Endpoint(runs.runs, "Every run and split."),
    Endpoint(runs.steps, "Every step of a run, superseded ones too."),
    Endpoint(runs.ratios, "The share of each stop reason or status, step by step."),
    Endpoint(runs.shifts, "A run's shifts, ended or active."),
    Endpoint(samples.samples, "The samples of a step, in file order unless sorted."),
    Endpoint(samples.groups, "The groups of a step."),
    Endpoint(samples.siblings, "The samples of one sample's group, by index and occurrence."),
    Endpoint(explain.explain, "Where in a step a stop reason or status is concentrated."),
    Endpoint(
        transcript.sample, "One sample, with its text and train-side values.", reads_dumps=True
    ),
    Endpoint(transcript.messages, "One sample's conversation.", reads_dumps=True),
    Endpoint(transcript.tokens, "A window of one sample's per-token values.", reads_dumps=True),
)


def openapi(prefix: str) -> dict[str, Any]:
    answers = [get_type_hints(endpoint.answer)["return"] for endpoint in ENDPOINTS]
    (error, *schemas), components = msgspec.json.schema_components(
        [Error, *answers], ref_template="#/components/schemas/{name}"
    )
    failures = {status: _response(cause, error) for status, cause in _FAILURES.items()}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "rollout-exporter",
            "version": __version__,
            "description": "An empty parameter is an absent one. "
            "Without its run, step or sample_index a route has no rows.",
        },
        "servers": [{"url": prefix or "/"}],
        "paths": {
            endpoint.path: {
                "get": {
                    "operationId": endpoint.answer.__name__,
                    "summary": endpoint.summary,
                    "parameters": _parameters(parameters_of(endpoint.answer)),
                    "responses": {
                        "200": _response("The rows, and how many there are in all.", schema),
                        **failures,
                    },
                }
            }
            for endpoint, schema in zip(ENDPOINTS, schemas, strict=True)
        },
        "components": {"schemas": components},
    }


def _response(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _parameters(shape: type[Query]) -> list[dict[str, Any]]:
    properties = msgspec.json.schema(shape)["$defs"][shape.__name__]["properties"]
    return [
        {
            "name": name,
            "in": "query",
            "schema": next((s for s in schema.get("anyOf", ()) if s.get("type") != "null"), schema),
        }
        for name, schema in properties.items()
    ]
