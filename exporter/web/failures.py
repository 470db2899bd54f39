"""The status and the words for each way in which a request can fail."""

import sqlite3
from http import HTTPStatus
from typing import NamedTuple

from starlette.exceptions import HTTPException

from exporter.errors import DumpError, Gone, Replaced
from exporter.ingest.pool import WorkerCrashed
from exporter.ledger.database import Database
from exporter.queries.parameters import BadParameter, NotFound
from exporter.text import encodable

EXPECTED = (
    HTTPException,
    BadParameter,
    NotFound,
    DumpError,
    WorkerCrashed,
    OSError,
    sqlite3.DatabaseError,
)


class Failure(NamedTuple):
    """What a failed request is answered with."""

    status: int
    cause: str
    is_replaced: bool = False
    """The link was to a sample or a revision that other rows have taken the place of."""

    @property
    def title(self) -> str:
        return "Replaced" if self.is_replaced else HTTPStatus(self.status).phrase


def failure_of(error: Exception, database: Database) -> Failure:
    match error:
        case HTTPException():
            status, cause = error.status_code, error.detail.lower()
        case BadParameter():
            status, cause = 400, str(error)
        case NotFound():
            status, cause = 404, str(error)
        case Gone():
            status, cause = 410, str(error)
        case PermissionError():
            status, cause = 410, f"the text is gone: {error.filename} may no longer be read"
        case WorkerCrashed() | DumpError():
            status, cause = 503, f"the dump could not be read: {error}"
        case TimeoutError():
            status, cause = 503, "no answer in time: the storage is slow or unreachable"
        case OSError():
            status, cause = 503, f"the storage failed: {error}"
        case sqlite3.DatabaseError():
            status, cause = 503, f"the index cannot be read: {error}; {database.remedy_for(error)}"
        case _:
            raise error
    return Failure(status, encodable(cause), isinstance(error, Replaced))
