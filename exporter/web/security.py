"""TLS and basic authentication, from the part of the exporter-toolkit format that covers them."""

import base64
import binascii
import hashlib
import os
import re
import secrets
import ssl

import bcrypt
import msgspec

from exporter.config import load_yaml
from exporter.errors import UsageError

_BCRYPT = re.compile(
    r"\$2[abxy]\$(0[4-9]|[12][0-9]|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}"
)
_LONGEST_PASSWORD = 72


class Tls(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    cert_file: str
    key_file: str


class WebConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            tls.cert_file, tls.key_file, password=""
        )
    except OSError as error:
        raise UsageError(
            f"{path}: tls_server_config: cannot use {tls.cert_file} with {tls.key_file}: {error}"
        ) from None
    return msgspec.structs.replace(config, tls_server_config=tls)


class Gate:
    def __init__(self, users: dict[str, str]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in users.items()}
        self._key = secrets.token_bytes(32)
        self._admitted: dict[bytes, bytes] = {}

    def knows(self, authorization: str) -> bool:
        """For credentials that were checked before: bcrypt is too slow for each scrape."""
        return not self._hashes or self._fingerprint(authorization) in self._admitted.values()

    def check(self, authorization: str) -> bool:
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, _, password = base64.b64decode(encoded.encode(), validate=True).partition(b":")
        except binascii.Error:
            return False
        if scheme.lower() != "basic":
            return False
        # An unknown user takes as long as a known one.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        if not (bcrypt.checkpw(password[:_LONGEST_PASSWORD], hashed) and user in self._hashes):
            return False
        self._admitted = self._admitted | {user: self._fingerprint(authorization)}
        return True

    def _fingerprint(self, authorization: str) -> bytes:
        return hashlib.blake2b(authorization.encode(), key=self._key).digest()
