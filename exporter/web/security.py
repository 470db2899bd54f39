"""TLS and basic authentication, from the part of the exporter-toolkit format that covers them."""

import base64
import binascii
import hashlib
import logging
import os
import re
import secrets
import ssl
import threading
from contextlib import suppress
from typing import Self

import bcrypt
import msgspec

from exporter.config import load_yaml
from exporter.errors import UsageError

log = logging.getLogger(__name__)

_BCRYPT = re.compile(
    r"\$2[abxy]\$(0[4-9]|[12][0-9]|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}"
)
_LONGEST_PASSWORD = 72
_CHECK_SECONDS = 1


class Tls(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The files of the server's certificate."""

    cert_file: str
    key_file: str


class WebConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of `--web.config.file`."""

    tls_server_config: Tls | None = None
    basic_auth_users: dict[str, str] = {}


def load_web_config(path: str) -> WebConfig:
    try:
        config = load_yaml(path, WebConfig)
    except UsageError as error:
        implemented = (
            "only tls_server_config (cert_file, key_file) and basic_auth_users are implemented"
        )
        raise UsageError(
            f"{error} ({implemented})" if "unknown key" in str(error) else error
        ) from None
    for user, hashed in config.basic_auth_users.items():
        if not _BCRYPT.fullmatch(hashed):
            raise UsageError(
                f"{path}: basic_auth_users.{user}: not a bcrypt hash; make one with htpasswd -nB"
            )
    if (tls := config.tls_server_config) is None:
        return config
    tls = Tls(
        *(os.path.join(os.path.dirname(path), file) for file in (tls.cert_file, tls.key_file))
    )
    _tls_context(tls, path)
    return msgspec.structs.replace(config, tls_server_config=tls)


def _tls_context(tls: Tls, config_path: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise UsageError(
            f"{config_path}: tls_server_config: "
            f"cannot use {tls.cert_file} with {tls.key_file}: {error}"
        ) from None
    return context


class Passwords:
    """Checks the user name and password of a request. It is false while there are no users."""

    def __init__(self, users: dict[str, str]) -> None:
        self._key = secrets.token_bytes(32)
        # By password hash, so that a changed password no longer finds its entry.
        self._admitted: dict[tuple[bytes, bytes], bytes] = {}
        self.set_users(users)

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def set_users(self, users: dict[str, str]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in users.items()}

    def knows(self, authorization: str) -> bool:
        """For credentials that were checked before: bcrypt is too slow for each scrape."""
        return self._fingerprint(authorization) in map(self._admitted.get, self._hashes.items())

    def check(self, authorization: str) -> bool:
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, _, password = base64.b64decode(encoded.encode(), validate=True).partition(b":")
        except binascii.Error:
            return False
        if scheme.lower() != "basic":
            return False
        # An unknown user takes as long as a known one.
        hashes = self._hashes
        hashed = hashes.get(user) or next(iter(hashes.values()))
        if not (bcrypt.checkpw(password[:_LONGEST_PASSWORD], hashed) and user in hashes):
            return False
        self._admitted[user, hashed] = self._fingerprint(authorization)
        return True

    def _fingerprint(self, authorization: str) -> bytes:
        return hashlib.blake2b(authorization.encode(), key=self._key).digest()


class WebSecurity:
    """The certificate and the users of a web config file, kept current within a `with` block.

    A thread follows the files, so that slow storage under them never holds up a request.
    """

    def __init__(self, path: str | None) -> None:
        self.config = WebConfig()
        self.passwords = Passwords({})
        self.tls: ssl.SSLContext | None = None
        """For the listener. It hands each new connection to the newest certificate."""
        self._path = path
        self._stamps: list[object] = []
        self._stopping = threading.Event()
        if path:
            self._adopt(load_web_config(path), path)

    def __enter__(self) -> Self:
        if self._path:
            threading.Thread(target=self._follow, args=[self._path], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()

    def _adopt(self, config: WebConfig, path: str) -> None:
        if config.tls_server_config:
            newest = _tls_context(config.tls_server_config, path)
            self.tls = self.tls or newest
            self.tls.sni_callback = lambda connection, *_: setattr(connection, "context", newest)
        self.passwords.set_users(config.basic_auth_users)
        self.config = config

    def _follow(self, path: str) -> None:
        complaint = None
        while not self._stopping.wait(_CHECK_SECONDS):
            try:
                self._reload(path)
            except UsageError as error:
                if str(error) != complaint:
                    log.warning("%s; the previous certificate and passwords stay in use", error)
                complaint = str(error)
            else:
                complaint = None

    def _reload(self, path: str) -> None:
        tls = self.config.tls_server_config
        stamps = [_stamp(file) for file in (path, *(msgspec.structs.astuple(tls) if tls else ()))]
        if stamps == self._stamps:
            return
        config = load_web_config(path)
        if (config.tls_server_config is None) != (tls is None):
            raise UsageError(f"{path}: turning TLS on or off needs a restart")
        # A file that is empty or half written for a moment must not let everyone in.
        if self.config.basic_auth_users and not config.basic_auth_users:
            raise UsageError(f"{path}: turning passwords off needs a restart")
        self._adopt(config, path)
        if self._stamps:
            log.info("reloaded %s", path)
        self._stamps = stamps


def _stamp(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None
