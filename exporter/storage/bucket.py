"""Objects in a bucket of S3, Google Cloud Storage or Azure, read through obstore."""

import errno
import io
import math
import os
import re
import stat
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from exporter.errors import Incomplete, UsageError
from exporter.storage.store import Entry, Listing, OpenFile, Signature, Status

if TYPE_CHECKING:
    from obstore import ObjectMeta

NEEDS_OBSTORE = (
    "reading a bucket needs obstore; install the exporter with its `buckets` extra, "
    "as in: pip install '.[buckets]'"
)
OBJECTS_IN_A_PAGE = 1000
# A read that goes on where the last one ended fetches four times as much, up to the largest.
SMALLEST_FETCH, LARGEST_FETCH, FETCHES_KEPT = 256 << 10, 4 << 20, 4
# Trainers' layouts look for the same few neighbours of each dump, and of each sample.
REMEMBERED_SECONDS = 2
# The exporter tries again by itself, and a long wait would look like a hung worker.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=15)}

_STATUS = re.compile(r"status code: ([0-9]{3}[A-Za-z ]*)")
_CODE = re.compile(r"<Code>(\w+)</Code>")


class Object(NamedTuple):
    """An object or a folder, as both its `Entry` and its `Status`."""

    path: str
    st_mode: int = stat.S_IFDIR
    st_size: int = 0
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0

    @classmethod
    def of(cls, path: str, meta: "ObjectMeta") -> "Object":
        """Times come in whole seconds, so the tag has to tell two versions of one second apart."""
        mtime_ns = int(meta["last_modified"].timestamp()) * 10**9
        tag = zlib.crc32((meta["e_tag"] or "").strip('"').encode()) % 10**9
        return cls(path, stat.S_IFREG, meta["size"], mtime_ns, mtime_ns + (tag | 1))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def is_dir(self) -> bool:
        return self.st_mode == stat.S_IFDIR

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Status:
        return self


class Bucket:
    """The `Store` of the paths that begin with one scheme and bucket."""

    is_remote = True

    def __init__(self, scheme: str, name: str) -> None:
        if not find_spec("obstore"):
            raise UsageError(NEEDS_OBSTORE)
        self._scheme, self._name, self._url = scheme, name, f"{scheme}://{name}"
        self._remembered = lru_cache(maxsize=256)(lambda look, key, when: look(key))

    @cached_property
    def client(self) -> Any:
        """It takes its credentials and its endpoint from the environment."""
        from obstore import store

        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL")
        is_plain = any(os.environ.get(name, "").lower().startswith("http://") for name in names)
        options: Any = {"client_options": {"allow_http": is_plain}, "retry_config": _RETRIES}
        if self._scheme == "s3" and _has_no_aws_credentials():
            options["skip_signature"] = True
        kind = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[self._scheme]
        with translated():
            return kind(self._name, **options)

    def real(self, path: str) -> str:
        return f"{self._url}/{self._key(path)}".removesuffix("/")

    def open(self, path: str) -> OpenFile:
        return ObjectFile(self.client, self._key(path))

    def stat(self, path: str) -> Status:
        if (found := self._recall(self._head, path)) is None:
            raise _not_found()
        status: Status = found
        return status

    def scandir(self, folder: str) -> AbstractContextManager[Iterable[Entry]]:
        return nullcontext(self._recall(self._children, folder))

    def survey(self, path: str) -> tuple[Listing, int]:
        """One listing of everything below the path, which takes fewer requests than a walk."""
        key = self._key(path)
        with translated():
            pages = self.client.list(key or None, chunk_size=OBJECTS_IN_A_PAGE)
            objects = [self._object(meta) for page in pages for meta in page]
        if not objects:
            self._remembered.cache_clear()  # It may name a single object.
        survey = _Survey(self, self.real(path), objects)
        return survey, max(math.ceil(len(objects) / OBJECTS_IN_A_PAGE), 1)

    def _key(self, path: str) -> str:
        """`PurePath` leaves one slash after the scheme."""
        return "/".join([part for part in path.split("/") if part][2:])

    def _object(self, meta: "ObjectMeta") -> Object:
        return Object.of(f"{self._url}/{meta['path']}", meta)

    def _recall(self, look: Callable[[str], object], path: str) -> Any:
        return self._remembered(look, self._key(path), time.monotonic() // REMEMBERED_SECONDS)

    def _head(self, key: str) -> Object | None:
        with suppress(FileNotFoundError), translated():
            return self._object(self.client.head(key)) if key else Object(self._url)
        return None

    def _children(self, key: str) -> list[Object]:
        with translated():
            found = self.client.list_with_delimiter(key or None)
        folders = (Object(f"{self._url}/{prefix}") for prefix in found["common_prefixes"])
        return [*folders, *map(self._object, found["objects"])]


class _Survey:
    """A listing of objects, as the folders that their names imply."""

    def __init__(self, bucket: Bucket, top: str, objects: list[Object]) -> None:
        self._bucket, self._top = bucket, top
        self._folders: dict[str, dict[str, Object]] = {top: {}} if objects else {}
        # Some tools mark a folder with an empty object of its name, which then gives way to it.
        for found in objects:
            while found.path.startswith(f"{top}/"):
                folder = found.path.rpartition("/")[0]
                is_known = folder in self._folders
                self._folders.setdefault(folder, {})[found.name] = found
                found = Object("" if is_known else folder)

    def stat(self, path: str) -> Status:
        if path in self._folders or self._top.startswith(f"{path}/"):
            # A folder has no time of its own, so it must always seem to have changed.
            return Object(path, st_mtime_ns=time.time_ns())
        if not path.startswith(f"{self._top}/"):
            return self._bucket.stat(path)
        folder, _, name = path.rpartition("/")
        if name not in self._folders.get(folder, ()):
            raise _not_found()
        return self._folders[folder][name]

    def scandir(self, folder: str) -> AbstractContextManager[Iterable[Entry]]:
        if folder not in self._folders:
            raise _not_found()
        return nullcontext(self._folders[folder].values())


class ObjectFile(OpenFile):
    """Fetches by range, and only from the version of the object that it opened."""

    def __init__(self, client: Any, key: str) -> None:
        self._client, self.name, self._position = client, key, 0
        self._fetched: deque[tuple[int, bytes]] = deque(maxlen=FETCHES_KEPT)
        with translated():
            try:
                first = client.get(key, options={"range": (0, SMALLEST_FETCH)})
            except Exception as error:
                if "416" not in _cause(error):
                    raise
                first = client.get(key)  # An empty object has no range.
            meta = first.meta
            self._fetched.append((0, bytes(first.bytes())))
        self._tag, self.signature = meta["e_tag"], Signature.of(Object.of(key, meta))

    def read_at(self, offset: int, size: int) -> bytes:
        if offset >= self.signature.size:
            return b""
        ahead = SMALLEST_FETCH
        for start, data in reversed(self._fetched):
            if start <= offset < start + len(data):
                return data[offset - start : offset - start + size]
            if 0 <= offset - start - len(data) < SMALLEST_FETCH and start:
                ahead = min(4 * len(data), LARGEST_FETCH)
        end = min(offset + max(min(size, LARGEST_FETCH), ahead), self.signature.size)
        with translated():
            found = self._client.get(
                self.name, options={"range": (offset, end), "if_match": self._tag}
            )
            if found.meta["e_tag"] != self._tag:
                raise Incomplete("the object changed while it was read")
            self._fetched.append((offset, data := bytes(found.bytes())))
        return data[:size]

    def readinto(self, buffer: Any) -> int:
        data = self.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._position, self.signature.size)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@contextmanager
def translated() -> Iterator[None]:
    """The library's messages quote URLs and answers, either of which can hold a credential."""
    from obstore import exceptions

    try:
        yield
    except exceptions.PreconditionError:
        raise Incomplete("the object changed while it was read") from None
    except FileNotFoundError:
        raise _not_found() from None
    except (exceptions.BaseError, OSError, ValueError) as error:
        cause = _cause(error)
        if cause.startswith("404"):
            raise _not_found() from None
        if cause.startswith("416"):
            raise Incomplete("the object changed while it was read") from None
        # Credentials can come back without the object changing, so this too is a passing fault.
        if cause.startswith(("401", "403")) or "Token" in cause:
            raise PermissionError(errno.EIO, f"the credentials were refused ({cause})") from None
        raise OSError(errno.EIO, f"the storage failed ({cause})") from None


def _cause(error: Exception) -> str:
    text = str(error)
    if found := [match[1].strip() for each in (_STATUS, _CODE) if (match := each.search(text))]:
        return ", ".join(found)
    if "Error performing" in text or "HTTP error" in text:
        return "no answer from it, or from the service that gives credentials"
    return text.partition("\n")[0].partition("http")[0][:200]


def _has_no_aws_credentials() -> bool:
    """obstore would ask the instance for some even where the environment forbids that."""
    sources = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY", "AWS_CONTAINER_CREDENTIALS")
    is_forbidden = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return is_forbidden and not any(name.startswith(sources) for name in os.environ)


def _not_found() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
