"""The worker process: calls the functions that it is sent, and sends back what they yield."""

import gc
import os
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

import exporter.signals.extract  # noqa: F401  Every call needs it, and it is slow to import.
from exporter.errors import DumpError, Fault

HEARTBEAT_SECONDS = 0.25


def work(connection: Connection) -> None:
    last_beat = time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > HEARTBEAT_SECONDS:
            connection.send(None)
            last_beat = time.monotonic()

    while True:
        function, arguments = connection.recv()
        last_beat = time.monotonic()
        try:
            for piece in function(*arguments, progress=beat):
                connection.send((piece,))
            connection.send(())
        except (DumpError, OSError) as error:
            connection.send(error)
        except MemoryError:
            connection.send(Fault("reading it needs more memory than there is"))
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{error!r} in {os.path.basename(where.filename)}:{where.lineno}"
            connection.send(Fault(f"a fault in the exporter, please report it: {cause}"))


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, so even its SIGKILL is noticed."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    os.nice(int(sys.argv[2]))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Rows are short-lived and rarely cyclic; collecting every 700 objects would cost a fifth.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        work(Connection(int(sys.argv[1])))
    except (EOFError, OSError):
        os._exit(0)
