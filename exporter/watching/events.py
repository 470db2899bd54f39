"""File system events, as hints that spare the wait for the next scan. Nothing depends on them."""

import logging
import os
import threading
from collections.abc import Callable

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from exporter.layouts.discovery import FINISHED

log = logging.getLogger(__name__)

MOST_HINTS = 1000

# Not modifications, which come once per line, nor opens, which our own reads would raise.
_FILE_HINTS = (events.FileCreatedEvent, events.FileClosedEvent)
_SCAN_HINTS = (
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
)


class _Once(logging.Filter):
    """Once the watches are used up, watchdog would warn about every new folder."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.msg not in self._seen
        self._seen.add(record.msg)
        return is_new


logging.getLogger("watchdog.observers.inotify").addFilter(_Once())


class Hints(events.FileSystemEventHandler):
    def __init__(self, is_candidate: Callable[[str], bool]) -> None:
        self.arrived = threading.Event()
        self._is_candidate = is_candidate
        self._lock = threading.Lock()
        self._paths: set[str] = set()
        self._scan = False
        self._observer: BaseObserver | None = None
        self._watched: tuple[int, int] | None = None
        self._folder = self._real_folder = ""
        self._unavailable = False

    def take(self) -> tuple[set[str], bool]:
        """The paths where something happened, and whether only a whole scan can tell what."""
        with self._lock:
            self.arrived.clear()
            taken = self._paths, self._scan
            self._paths, self._scan = set(), False
        return taken

    def follow(self, path: str) -> None:
        """Call before each scan: a folder that was made again raises no events until then."""
        folder = os.path.dirname(path) if os.path.isfile(path) else path
        try:
            status = os.stat(folder)
        except OSError:
            self.stop()
            return
        if self._unavailable or self._watched == (status.st_dev, status.st_ino):
            return
        self.stop()
        # inotify would watch a link itself, and not what it leads to.
        self._folder, self._real_folder = folder, os.path.realpath(folder)
        wanted = [*_FILE_HINTS, *_SCAN_HINTS]
        try:
            observer = Observer()
            observer.schedule(
                self, self._real_folder, recursive=folder == path, event_filter=wanted
            )
            observer.start()
        except FileNotFoundError:
            return
        except OSError as error:
            self._unavailable = True
            log.warning(
                "%s: no file events (%s); relying on the timed rescan",
                path,
                error.strerror or error,
            )
            return
        self._observer, self._watched = observer, (status.st_dev, status.st_ino)

    def stop(self) -> None:
        observer, self._observer, self._watched = self._observer, None, None
        if observer:
            observer.stop()
            observer.join(1)

    def dispatch(self, event: events.FileSystemEvent) -> None:
        real = [os.fsdecode(path) for path in (event.src_path, event.dest_path) if path]
        paths = [self._folder + path.removeprefix(self._real_folder) for path in real]
        scan = isinstance(event, _SCAN_HINTS)
        if event.is_directory and isinstance(event, _SCAN_HINTS) and self._folder in paths:
            self._watched = None  # Its successor can have the same inode.
        elif not event.is_directory and not isinstance(event, events.EventsLostEvent):
            if any(os.path.basename(path) == FINISHED for path in paths):
                scan = True
            elif not (paths := [path for path in paths if self._is_candidate(path)]):
                return
        with self._lock:
            self._scan = self._scan or scan or len(self._paths) >= MOST_HINTS
            if len(self._paths) < MOST_HINTS:
                self._paths.update(paths)
            self.arrived.set()
