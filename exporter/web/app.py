"""The ASGI application."""

import mimetypes
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from exporter.masking import masked_line
from exporter.metrics.exposition import Exposition
from exporter.queries.context import QueryContext
from exporter.queries.links import Links
from exporter.queries.parameters import Query, TasksQuery, parameters_of, unknown_names
from exporter.queries.runs import parse_with_latest
from exporter.queries.tasks import task_ids
from exporter.web import api
from exporter.web.access import Gate
from exporter.web.export import export_response
from exporter.web.failures import EXPECTED, Failure, failure_of
from exporter.web.lanes import Lanes
from exporter.web.pages.site import PAGES, Page, Site
from exporter.web.writing import WRITES, from_page, from_program

Handler = Callable[[Request], Awaitable[Response]]
Check = Callable[[Request], Awaitable[Response | None]]

ANSWER_SECONDS = 30
_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; script-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no referrer at all, a browser would not say that a form is our own.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def make_app(
    context: QueryContext,
    exposition: Exposition,
    gate: Gate,
    metrics_only: bool,
    reload: Callable[[], str | None] | None = None,
) -> ASGIApp:
    prefix = urlsplit(context.links.base or "").path
    site = Site(context, prefix)
    lanes = Lanes(context, ANSWER_SECONDS)

    async def metrics(request: Request) -> Response:
        accepted = (request.headers.get(name, "") for name in ("accept", "accept-encoding"))
        body = await lanes.scrapes.run(partial(exposition.scrape, *accepted))
        return Response(body.content, headers=body.headers)

    async def ready(_: Request) -> Response:
        if context.snapshots.ready:
            return PlainTextResponse("Ready.\n")
        return PlainTextResponse("Still reading the dumps that were there at the start.\n", 503)

    async def description(_: Request) -> Response:
        return _json(await run_in_threadpool(api.openapi, prefix))

    async def reloaded(_: Request) -> Response:
        if reload and (fault := await run_in_threadpool(reload)):
            return PlainTextResponse(f"Not reloaded: {masked_line(fault)}\n", 500)
        return PlainTextResponse("Reloaded.\n")

    def endpoint(spec: api.Endpoint) -> Handler:
        shape = parameters_of(spec.answer)

        def answer(pairs: list[tuple[str, str]]) -> Response:
            rows = spec.answer(context, parse_with_latest(context, pairs, shape))
            rows.ignored = unknown_names(pairs, shape) or msgspec.UNSET
            return _json(rows)

        return in_lane(shape, spec.reads_dumps, answer)

    def page(spec: Page) -> Handler:
        shape = parameters_of(spec.gather)

        def answer(pairs: list[tuple[str, str]]) -> Response:
            return HTMLResponse(*site.render(spec, parse_with_latest(context, pairs, shape)))

        return in_lane(shape, spec.reads_dumps, answer)

    def listed_ids(pairs: list[tuple[str, str]]) -> Response:
        asked = parse_with_latest(context, pairs, TasksQuery)
        headers = {
            "Content-Disposition": f'attachment; filename="{asked.trend or "all"}-tasks.txt"'
        }
        return PlainTextResponse(task_ids(context, asked), headers=headers)

    def in_lane(
        shape: type[Query], reads_dumps: bool, answer: Callable[[list[tuple[str, str]]], Response]
    ) -> Handler:
        async def handle(request: Request) -> Response:
            work = partial(answer, request.query_params.multi_items())
            lane = lanes.choose(shape, request.query_params, reads_dumps)
            return await lane.run_shared(f"{request.url.path}?{request.query_params}", work)

        return handle

    def failure_response(request: Request, failure: Failure) -> Response:
        path = request.scope["path"]
        if metrics_only or path.startswith("/api/"):
            return _json(api.Error(failure.cause), failure.status)
        if failure.status in (401, 403):
            return HTMLResponse(site.sign_in(failure), failure.status)
        return HTMLResponse(site.error(failure, request.query_params, path), failure.status)

    async def failed(request: Request, error: Exception) -> Response:
        response = failure_response(request, failure_of(error, context.database))
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    routes = {
        "/metrics": metrics,
        "/-/healthy": _fixed(b"Healthy.\n", "text/plain"),
        "/-/ready": ready,
    }
    # A table of its own, because the system's may give a script a type that browsers refuse.
    media_types = mimetypes.MimeTypes()
    for file in _STATIC.iterdir():
        media_type = media_types.guess_type(file.name)[0] or "application/octet-stream"
        routes[f"/static/{file.name}"] = _fixed(file.read_bytes(), media_type)
    routes["/llms.txt"] = routes["/static/llms.txt"]
    routes |= {spec.path: page(spec) for spec in PAGES if not spec.is_private}
    stop = partial(gate.stop, open_paths=set(routes), refusal=failure_response)
    if metrics_only:
        routes["/"] = _fixed(b"rollout-exporter serves only /metrics here.\n", "text/plain")
    else:
        routes |= {spec.path: page(spec) for spec in PAGES if spec.is_private}
        routes |= {spec.path: endpoint(spec) for spec in api.ENDPOINTS}
        routes[api.EXPORT_PATH] = partial(export_response, context, lanes)
        routes[api.TASK_IDS_PATH] = in_lane(TasksQuery, False, listed_ids)
        routes |= {"/openapi.json": description, f"{api.PREFIX}/openapi.json": description}
    table = [Route(path, handler) for path, handler in routes.items()]
    if reload and not metrics_only:
        table.append(Route("/-/reload", reloaded, methods=["POST"]))
    for write in () if metrics_only else WRITES:
        form = partial(from_page, context, Links(prefix), write)
        table.append(Route(write.form_path, form, methods=["POST"]))
        table.append(
            Route(write.path, partial(from_program, context, write), methods=[write.method])
        )
    app = Starlette(
        routes=table,
        exception_handlers=dict.fromkeys(EXPECTED, failed),
    )
    app.router.redirect_slashes = False
    return _Front(app, stop, prefix, {route.path for route in table})


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _fixed(content: bytes, media_type: str) -> Handler:
    async def handle(_: Request) -> Response:
        return Response(content, media_type=media_type)

    return handle


class _Front:
    """Asks the gate and adds the headers, for every response alike."""

    def __init__(self, app: ASGIApp, stop: Check, prefix: str, paths: set[str]) -> None:
        self._app, self._stop, self._prefix, self._paths = app, stop, prefix, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # A proxy may or may not take the external URL's path off.
        if scope["path"] not in self._paths:
            scope["path"] = scope["path"].removeprefix(self._prefix) or "/"
        app = await self._stop(Request(scope, receive)) or self._app
        await app(scope, receive, send_with_headers)
