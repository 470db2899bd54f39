"""The requests that change something: as JSON from programs, and as forms from the pages."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints
from urllib.parse import parse_qsl

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response

from exporter.queries import notes
from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.parameters import BadParameter

# The longest note fits, however it is escaped.
LONGEST_BODY = 32 * 1024


class Write(NamedTuple):
    """One change, its route in the API, and where a page's form sends it."""

    method: str
    path: str
    form_path: str
    change: Callable[[QueryContext, Any], Any]
    summary: str

    @property
    def shape(self) -> Any:
        return get_type_hints(self.change)["asked"]


_NOTES, _ACKNOWLEDGEMENTS = "/api/v1/notes", "/api/v1/acknowledgements"
WRITES = (
    Write("POST", _NOTES, "/add-note", notes.add_note, "Write a note at a step."),
    Write("DELETE", _NOTES, "/delete-note", notes.delete_note, "Delete a note."),
    Write("POST", _ACKNOWLEDGEMENTS, "/acknowledge", notes.acknowledge, "Acknowledge a finding."),
    Write("DELETE", _ACKNOWLEDGEMENTS, "/take-back", notes.take_back, "Let it notify again."),
)


async def from_program(context: QueryContext, write: Write, request: Request) -> Response:
    body = await _body(request)
    try:
        if body or write.method == "POST":
            asked = msgspec.json.decode(body, type=write.shape)
        else:
            asked = msgspec.convert(dict(request.query_params), write.shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        keys = ", ".join(write.shape.__struct_fields__)
        raise BadParameter(f"this takes a JSON object with {keys}: {error}") from None
    row = await run_in_threadpool(write.change, context, asked)
    return Response(msgspec.json.encode(row), media_type="application/json")


async def from_page(
    context: QueryContext, links: Links, write: Write, request: Request
) -> Response:
    fields = dict(parse_qsl((await _body(request)).decode(errors="replace")))
    try:
        asked = msgspec.convert(fields, write.shape, strict=False)
    except msgspec.ValidationError as error:
        raise BadParameter(f"the form is not filled in as it must be: {error}") from None
    row = await run_in_threadpool(write.change, context, asked)
    back = links.to("run", run=row.run, split=request.query_params.get("split"))
    return RedirectResponse(f"{back}{'#notes' * (write.path == _NOTES)}", 303)


async def _body(request: Request) -> bytes:
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > LONGEST_BODY:
                limit = f"a note has at most {notes.LONGEST_NOTE:,} characters"
                raise HTTPException(413, f"the request is too large: {limit}")
    except ClientDisconnect:
        raise BadParameter("the request was cut short") from None
    return body
