"""The one way to a dump, whether it lies on a disk or in a bucket."""

import os
import re
import stat
from functools import cache
from pathlib import PurePath

from exporter.storage.bucket import Bucket
from exporter.storage.disk import Disk
from exporter.storage.store import Entry, OpenFile, Signature, Store

AnyPath = str | PurePath

# `PurePath` leaves one slash after the scheme.
_URL = re.compile(r"(s3|gs|az)://?([^/]+)")
_ABSENT = (FileNotFoundError, NotADirectoryError, PermissionError)
_DISK, _bucket = Disk(), cache(Bucket)


def store_of(path: str) -> Store:
    return _bucket(*url.groups()) if (url := _URL.match(path)) else _DISK


def absolute(path: AnyPath) -> str:
    store = store_of(path := str(path))
    return store.real(path) if store.is_remote else os.path.abspath(os.path.expanduser(path))


def real(path: AnyPath) -> str:
    return store_of(str(path)).real(str(path))


def open_file(path: AnyPath) -> OpenFile:
    return store_of(str(path)).open(str(path))


def signature(path: AnyPath) -> Signature | None:
    """None unless a file is there. Storage that fails raises an OSError."""
    try:
        status = store_of(str(path)).stat(str(path))
    except _ABSENT:
        return None
    return Signature.of(status) if stat.S_ISREG(status.st_mode) else None


def is_file(path: AnyPath) -> bool:
    return signature(path) is not None


def entries(folder: AnyPath) -> list[Entry]:
    """None for a folder that is not there."""
    try:
        with store_of(str(folder)).scandir(str(folder)) as found:
            return list(found)
    except _ABSENT:
        return []


def folders_in(folder: AnyPath) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]
