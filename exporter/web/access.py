"""Who may ask for what. A route is private unless it is named as open, whatever its method."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Callable, Container
from contextlib import suppress
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response

from exporter.web.failures import Failure
from exporter.web.lanes import Lane
from exporter.web.peers import user_of
from exporter.web.security import Passwords
from exporter.web.token import Token

_COOKIE_SECONDS = 90 * 86400
_CHECK_SECONDS = 30
_LONGEST_FORM = 4096
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "x-grafana-")
_RELAYING_AGENTS = ("Grafana", "Go-http-client")


class Gate:
    """Admits the exporter's own user, and others by token or password. No token opens it."""

    def __init__(
        self, token: Token | None, passwords: Passwords | None = None, external_url: str = ""
    ) -> None:
        self._token, self._passwords = token, Passwords({}) if passwords is None else passwords
        self._external = urlsplit(external_url)
        self._checks = Lane(1, _CHECK_SECONDS)
        # Cookies ignore ports, so each token has a name of its own, and is not itself the value.
        digest = hmac.new(token.value.encode() if token else b"", b"cookie", "sha256").hexdigest()
        self._cookie_name, self._cookie = f"rollout-exporter-{digest[:8]}", digest[8:]

    async def stop(
        self,
        request: Request,
        open_paths: Container[str],
        refusal: Callable[[Request, Failure], Response],
    ) -> Response | None:
        """The answer to a request that goes no further: a refusal, or the end of signing in."""
        if request.method not in ("GET", "HEAD") and self._is_from_another_site(request):
            return refusal(request, Failure(403, "another site's page may not send this request"))
        if self._is_token(request.query_params.get("token", "")):
            return self._signed_in(request)
        if await self._admits(request, request.scope["path"] in open_paths):
            return None
        typed = await _typed_token(request)
        if self._is_token(typed):
            return self._signed_in(request)
        wants = ["a user name and password"] if self._passwords else []
        wants += [f"the token, which is in {self._token.place}"] if self._token else []
        cause = f"{'that is not the token; ' if typed else ''}this needs {', or '.join(wants)}"
        response = refusal(request, Failure(401, cause))
        scheme = "Basic" if self._passwords else "Bearer"
        response.headers["WWW-Authenticate"] = f'{scheme} realm="rollout-exporter"'
        return response

    async def _admits(self, request: Request, is_open: bool) -> bool:
        authorization = request.headers.get("authorization", "")
        scheme, _, bearer = authorization.partition(" ")
        if scheme.lower() == "bearer" and self._is_token(bearer):
            return True
        if self._token and _same(request.cookies.get(self._cookie_name, ""), self._cookie):
            return True
        if not self._passwords:
            return is_open or self._token is None or self._is_owners(request)
        try:
            return self._passwords.knows(authorization) or await self._checks.run(
                lambda: self._passwords.check(authorization)
            )
        except TimeoutError:
            return False

    def _is_token(self, text: str) -> bool:
        return self._token is not None and _same(text.strip(), self._token.value)

    def _is_owners(self, request: Request) -> bool:
        """Made by the exporter's own user, and on nobody else's behalf."""
        client, server = request.scope.get("client"), request.scope.get("server")
        return (
            bool(client and server)
            and user_of(request.scope["client"], request.scope["server"]) == os.geteuid()
            and self._is_our_host(request)
            and not _is_relayed(request)
        )

    def _is_our_host(self, request: Request) -> bool:
        """Any site can point a name of its own at this address, and use the owner's browser."""
        own = ipaddress.ip_address(request.scope["server"][0])
        host = ""
        with suppress(ValueError):
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
            address = ipaddress.ip_address(host)
            return address == own or address.is_loopback or address.is_unspecified
        # Where the external name leads to loopback, it is a proxy's.
        is_external = host == self._external.hostname and not own.is_loopback
        return is_external or host in ("localhost", socket.gethostname().lower())

    def _is_from_another_site(self, request: Request) -> bool:
        """A browser says where a request comes from. Other programs say nothing, and pass."""
        if site := request.headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        origin, ours = request.headers.get("origin"), request.headers.get("host", "")
        hosts = filter(None, (ours, self._external.netloc))
        return origin is not None and origin.partition("://")[2] not in hosts

    def _signed_in(self, request: Request) -> Response:
        """Sets the cookie, and leads on to the same address without the token."""
        query = urlencode(
            [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
        )
        path = f"{self._external.path}/{quote(request.scope['path'].lstrip('/'))}"
        response = RedirectResponse(path + (f"?{query}" if query else ""), 303)
        response.set_cookie(
            self._cookie_name,
            self._cookie,
            max_age=_COOKIE_SECONDS,
            path=self._external.path or "/",
            secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
            httponly=True,
            # Not strict, or a link in an alert would ask again.
            samesite="lax",
        )
        return response


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_relayed(request: Request) -> bool:
    """A proxy or a Grafana that the owner runs asks for whoever reaches it."""
    return (
        any(name.startswith(_PROXY_HEADERS) for name in request.headers)
        or request.headers.get("user-agent", "").startswith(_RELAYING_AGENTS)
        # What nginx speaks when it is told nothing, and then it adds no header either.
        or request.scope["http_version"] == "1.0"
    )


async def _typed_token(request: Request) -> str:
    """What the sign-in page's form sends."""
    form = b""
    with suppress(ClientDisconnect):
        async for piece in request.stream():
            if len(form := form + piece) > _LONGEST_FORM:
                return ""
    return dict(parse_qsl(form.decode(errors="replace"))).get("token", "")
