"""Asks a running exporter, at the very address that was given: no proxy, and no redirect."""

import base64
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlencode, urlsplit

import msgspec

from exporter.errors import StartupError, UsageError
from exporter.queries.digest_rows import Digest, DigestRow
from exporter.web.address import checked_url
from exporter.web.token import TOKEN_VARIABLE, Token, read_secret, token_of_environment

T = TypeVar("T")

SECONDS_TO_ANSWER = 10


class _Answer(msgspec.Struct):
    rows: list[Any]


class _Error(msgspec.Struct):
    error: str


class Remote:
    """Sends only a token that it was given. Anyone may be listening on a port, even of loopback."""

    def __init__(self, url: str, token_file: str | None) -> None:
        self._url = checked_url(url, "--url")
        self._parts = parts = urlsplit(self._url)
        self._headers = {}
        if parts.username:
            pair = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        elif token := _token_in(token_file) if token_file else token_of_environment():
            self._headers["Authorization"] = f"Bearer {token.value}"

    def digest(self, run: str | None, since: str | None, wait: float) -> Digest:
        return self._get("digest", Digest, run=run or "", since=since or "", wait=wait)

    def listing(self, route: str, row: DigestRow) -> list[Any]:
        return self._get(route, _Answer, run=row.run, split=row.split).rows

    def _get(self, route: str, shape: type[T], **parameters: Any) -> T:
        parts, seconds = self._parts, SECONDS_TO_ANSWER + parameters.get("wait", 20)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        try:
            with closing(kind(parts.netloc.rpartition("@")[2], timeout=seconds)) as connection:
                path = f"{parts.path}/api/v1/{route}?{urlencode(parameters)}"
                connection.request("GET", path, headers=self._headers)
                response = connection.getresponse()
                body = response.read()
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StartupError(f"cannot reach {self._url}: {cause}") from None
        cause = "it is not a rollout-exporter of this version"
        with suppress(msgspec.DecodeError):
            if response.status == 200:
                return msgspec.json.decode(body, type=shape)
            cause = msgspec.json.decode(body, type=_Error).error
        if response.status == 401:
            cause += f"; give it in ${TOKEN_VARIABLE} or with --web.token-file"
        elif moved := response.getheader("Location"):
            cause = f"it leads on to {moved}; give that exporter's own address"
        raise StartupError(f"{self._url} answered {response.status}: {cause}")


def _token_in(file: str) -> Token:
    try:
        value = read_secret(Path(file).expanduser())
    except OSError as error:
        raise UsageError(f"--web.token-file {file}: {error.strerror}") from None
    if not value:
        raise UsageError(f"--web.token-file {file}: it is missing or empty")
    return Token(value, file)
