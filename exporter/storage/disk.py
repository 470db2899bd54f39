"""Files on a disk, or on whatever is mounted like one."""

import io
import os
import stat

from exporter.errors import Incomplete, Unreadable
from exporter.storage.store import Listing, OpenFile, Signature


class DiskFile(io.FileIO, OpenFile):
    """It is never mapped: truncation under a mapping kills the process."""

    def __init__(self, path: str) -> None:
        # Opening a pipe would block.
        super().__init__(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
        status = os.fstat(self.fileno())
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise Unreadable("not a regular file")
        self.signature = Signature.of(status)

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self.fileno(), size, offset)

    def require_unchanged(self) -> None:
        if Signature.of(os.fstat(self.fileno()))[:2] != self.signature[:2]:
            raise Incomplete("the file changed while it was read")


class Disk:
    """The `Store` of every path that is no URL."""

    is_remote = False

    def stat(self, path: str) -> os.stat_result:
        return os.stat(path)

    def scandir(self, folder: str) -> "os._ScandirIterator[str]":
        return os.scandir(folder)

    def open(self, path: str) -> OpenFile:
        try:
            return DiskFile(path)
        except IsADirectoryError:
            raise Unreadable("not a regular file") from None

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def survey(self, path: str) -> tuple[Listing, int]:
        return self, 0
