"""The token with which anyone but the exporter's own user gets in."""

import os
import re
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

from exporter.errors import StartupError, UsageError

TOKEN_VARIABLE = "ROLLOUT_EXPORTER_TOKEN"
TOKEN_FILE = "token"


@dataclass(frozen=True)
class Token:
    """The secret, and where to tell someone to look for it."""

    value: str = field(repr=False)
    place: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._~+/=-]+", self.value):
            raise UsageError(f"the token in {self.place} must be of letters, digits and ._~+/=-")


def load_token(state_folder: Path, file: str | None = None) -> Token:
    """That of `file`, else of the environment, else of the state folder. A missing one is made."""
    if not file and (token := token_of_environment()):
        return token
    path = Path(file).expanduser().absolute() if file else state_folder / TOKEN_FILE
    try:
        if not (value := read_secret(path)):
            write_private(path, f"{(value := new_secret())}\n".encode())
    except OSError as error:
        raise StartupError(f"cannot keep the token in {path}: {error.strerror}") from None
    return Token(value, f"the file {path} on {socket.gethostname()}")


def token_of_environment() -> Token | None:
    value = os.environ.get(TOKEN_VARIABLE, "").strip()
    return Token(value, f"the exporter's environment variable {TOKEN_VARIABLE}") if value else None


def new_secret() -> str:
    return secrets.token_hex(24)


def read_secret(path: Path) -> str:
    """Empty if there is no such file."""
    return path.read_text("utf-8-sig", "replace").strip() if path.exists() else ""


def write_private(path: Path, content: bytes) -> None:
    # A new file, since whoever has the old one open could read on.
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
