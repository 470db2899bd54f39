"""Opens the index: one process at a time, in a known format, and undamaged."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import time
from pathlib import Path

from exporter.errors import StartupError
from exporter.ledger.migrations import FORMAT_VERSION, migrate

log = logging.getLogger(__name__)

FILE_NAME = "index.sqlite"

# A check reads every page. In a larger index damage is noticed when a query meets it.
LARGEST_CHECKED = 128 << 20
_WAS_USED = b"an index has been made here\n"


class Database:
    """The SQLite file in the state folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._damage_marker = folder / "damaged"
        self.loss: str | None = None
        """Why this start has had to begin a new index, if it has."""
        self._lock = _lock(folder)
        try:
            self.connection = self._open()
            with contextlib.suppress(OSError):  # A full disk must not keep it from serving.
                os.pwrite(self._lock, _WAS_USED, 0)
        except BaseException:
            os.close(self._lock)
            raise

    def close(self) -> None:
        self.connection.close()
        os.close(self._lock)

    def give_space_back(self) -> None:
        """Call outside a transaction. A file made by format 1 has to be rebuilt, once."""
        (is_incremental,) = self.connection.execute("PRAGMA auto_vacuum").fetchone()
        self.connection.executescript("PRAGMA incremental_vacuum;" if is_incremental else "VACUUM;")
        self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def remedy_for(self, error: sqlite3.DatabaseError) -> str:
        """After damage, this also has the next start begin a new index."""
        if not is_damage(error):
            return "no new rows are counted until its disk works and has room; none will be lost"
        with contextlib.suppress(OSError):
            self._damage_marker.touch()
        return "restart the exporter, and it will read the dumps into a new index"

    def start_afresh(self, cause: object) -> None:
        self.connection.close()
        self._set_aside(cause)
        self.connection = self._open()

    def _open(self) -> sqlite3.Connection:
        try:
            if self._damage_marker.exists():
                self._set_aside("found while running")
            elif self._has_vanished():
                self._note_loss("is empty or missing, although this state folder has been used")
            try:
                return _connect(self.path)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
                self._set_aside(error)
                return _connect(self.path)
        except (sqlite3.Error, OSError) as error:
            raise StartupError(
                f"cannot use the index {self.path}: {error}; free some space or pass --state-dir"
            ) from None

    def _set_aside(self, cause: object) -> None:
        aside = f"{self.path}.damaged-{time.time_ns() // 1_000_000}"
        for suffix in ("", "-wal"):
            if os.path.exists(f"{self.path}{suffix}"):
                os.rename(f"{self.path}{suffix}", aside + suffix)
        self._damage_marker.unlink(missing_ok=True)
        self._note_loss(f"is damaged ({cause}) and is kept as {aside}")

    def _has_vanished(self) -> bool:
        if self.path.exists():
            return not self.path.stat().st_size
        return bool(os.fstat(self._lock).st_size)

    def _note_loss(self, what: str) -> None:
        self.loss = (
            f"the index {what}; the dumps are read again, and counters and attempts start over"
        )
        log.warning("%s", self.loss)


def is_damage(error: sqlite3.DatabaseError) -> bool:
    # Full disks and I/O errors are the subclass OperationalError.
    return type(error) is sqlite3.DatabaseError


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StartupError(f"cannot use the state folder {folder}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        cause = (
            "another exporter is using it" if isinstance(error, BlockingIOError) else error.strerror
        )
        raise StartupError(
            f"cannot lock the state folder {folder}: {cause}; pass another --state-dir"
        ) from None
    return descriptor


def _connect(path: Path) -> sqlite3.Connection:
    path.touch(mode=0o600)  # It holds the start of each response.
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        # With an exclusive lock the log needs no shared memory, and so works on NFS too.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StartupError(
                f"the index {path} has format {version}, from a newer rollout-exporter; this one "
                f"reads up to {FORMAT_VERSION}. Upgrade it, or pass another --state-dir"
            )
        connection.executescript(
            "PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
            "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16777216;"
        )
        if version and path.stat().st_size <= LARGEST_CHECKED:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
        if version < FORMAT_VERSION:
            migrate(connection, version)
    except BaseException:
        connection.close()
        raise
    return connection
