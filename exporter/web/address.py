"""Where the exporter listens, and how others reach it."""

import errno
import ipaddress
import socket
from urllib.parse import urlsplit

from exporter.errors import StartupError, UsageError


def parse_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise UsageError(f"--web.listen-address {address}: expected HOST:PORT or :PORT")
    return host.removeprefix("[").removesuffix("]"), int(port)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        busy = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = (
            "the port is in use"
            if busy
            else str(getattr(error, "strerror", error)).partition(" (while")[0]
        )
        raise StartupError(
            f"cannot listen on {host}:{port}: {cause}; choose another with --web.listen-address"
        ) from None
    # Inherited by each connection. Without it a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def own_url(listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def checked_url(url: str, flag: str = "--web.external-url") -> str:
    try:
        parts = urlsplit(url)
        sound = (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0  # Reading the port also checks it.
            and not (parts.query or parts.fragment)
        )
    except ValueError:
        sound = False
    if not sound or not url.isprintable():
        raise UsageError(f"{flag} {url}: expected an address such as http://host:27519")
    return url.rstrip("/")
