"""Streams /api/v1/export, without holding a lane while the client is slow."""

import logging
import re
from collections.abc import AsyncIterator, Iterator
from functools import partial
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from exporter.queries.context import QueryContext
from exporter.queries.parameters import ExportQuery, unknown_names
from exporter.queries.runs import parse_with_latest
from exporter.queries.search import UnreadDumps, export
from exporter.web.api import JSON_LINES
from exporter.web.failures import EXPECTED
from exporter.web.lanes import Lanes

log = logging.getLogger(__name__)


async def export_response(context: QueryContext, lanes: Lanes, request: Request) -> Response:
    pairs = request.query_params.multi_items()
    scans = lanes.choose(ExportQuery, request.query_params, reads_dumps=True)
    asked = await lanes.queries.run(partial(parse_with_latest, context, pairs, ExportQuery))
    pieces = export(context, asked, UnreadDumps())

    async def chunks(piece: Iterator[bytes] | None) -> AsyncIterator[bytes]:
        while piece is not None:
            while chunk := await lanes.queries.run(partial(next, piece, b"")):
                yield chunk
            piece = await scans.run(lambda: next(pieces, None))

    name = "-".join(str(part) for part in (asked.run, asked.split, asked.step) if part is not None)
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", name)
    headers = {"Content-Disposition": f'attachment; filename="{name}.jsonl"'}
    if ignored := unknown_names(pairs, ExportQuery):
        headers["Ignored-Parameters"] = ", ".join(map(quote, ignored))
    # The first piece is read before the status is sent, so that an unknown run is still a 404.
    first = await scans.run(partial(next, pieces))
    return _Download(chunks(first), headers=headers, media_type=JSON_LINES)


class _Download(StreamingResponse):
    """A failure leaves the response unfinished, so that no client takes a part for the whole."""

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except EXPECTED as error:
            log.warning("an export was cut short: %s", str(error) or "no answer in time")
