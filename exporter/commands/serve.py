"""`serve`: watch, index and answer until told to stop."""

import gc
import logging
import os
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import quote

import platformdirs
import uvicorn
from starlette.types import ASGIApp

from exporter.commands.reloading import Reloader, Setup
from exporter.commands.settings import (
    add_paths,
    add_reading_flags,
    add_serving_flags,
    config_from,
    not_empty,
)
from exporter.errors import UsageError
from exporter.ledger.roots import parse_roots
from exporter.logs import log_to
from exporter.metrics.exposition import Exposition
from exporter.notify import notifying
from exporter.queries.links import Links
from exporter.queries.warming import warming
from exporter.receivers import Receiver
from exporter.service import Service
from exporter.web.access import Gate
from exporter.web.address import checked_url, listen, own_url, parse_address
from exporter.web.app import make_app
from exporter.web.lanes import share_memory_between_threads
from exporter.web.peers import can_tell_users_apart
from exporter.web.security import WebSecurity
from exporter.web.token import Token, load_token

log = logging.getLogger(__name__)

# Other users of a shared node can read a command line, and these URLs hold secrets.
NOTIFY_VARIABLE = "ROLLOUT_EXPORTER_NOTIFY"


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_reading_flags(parser)
    add_serving_flags(parser)
    add_notify_flag(parser)


def add_notify_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--notify",
        action="append",
        type=not_empty,
        metavar="URL",
        help="send alerts to this Apprise URL, with no Prometheus; may be repeated; "
        f"default: the URLs in ${NOTIFY_VARIABLE}",
    )
    parser.add_argument(
        "--notify.severity",
        dest="notify_severity",
        choices=("warning", "critical"),
        default="warning",
        help="the least that --notify sends; default: %(default)s",
    )


def run(options: Namespace) -> int:
    def read() -> Setup:
        config = config_from(options)
        return Setup(config, parse_roots(options.paths, config.runs))

    hangup = threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: hangup.set())
    return serve(options, read, hangup)


def serve(
    options: Namespace, read: Callable[[], Setup], hangup: threading.Event | None = None
) -> int:
    setup = read()
    share_memory_between_threads()
    # Few objects are cyclic, and looking for them every 700 would slow a first start by a tenth.
    gc.freeze()
    gc.set_threshold(20_000)
    log_to(logging.StreamHandler(), options.log_level)
    # uvicorn passes the signal on once it has stopped; this makes that an orderly exit too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    security = WebSecurity(options.web_config_file)
    if options.is_open and security.passwords:
        raise UsageError("--web.open contradicts the passwords of --web.config.file; drop one")
    external_url = options.external_url and checked_url(options.external_url)
    urls = dict.fromkeys(options.notify or os.environ.get(NOTIFY_VARIABLE, "").split())
    receivers = [Receiver(url, position) for position, url in enumerate(urls, 1)]
    with security, listen(*parse_address(options.address)) as listener:
        local_url = own_url(listener, security.tls is not None)
        url = external_url or local_url
        state_folder = _state_folder(options.state_dir, listener.getsockname()[1])
        if options.state_dir and any(root.contains(str(state_folder)) for root in setup.roots):
            log.warning("--state-dir is inside a watched path; it is better kept apart from dumps")

        @cache
        def gate() -> Gate:
            """Not before the index is open, which makes and locks the state folder."""
            is_private = not (options.is_open or options.metrics_only)
            token = load_token(state_folder, options.token_file) if is_private else None
            paths = ", ".join(root.path for root in setup.roots)
            log.info("serving %s at %s/ (index in %s)", paths, local_url, state_folder)
            if options.is_open:
                log.warning("--web.open: anyone who reaches the port can read the transcripts")
            elif token and not security.passwords:
                _say_how_to_get_in(token, local_url)
            return Gate(token, security.passwords, url)

        @contextmanager
        def application(setup: Setup, reloader: Reloader) -> Iterator[ASGIApp]:
            service = Service(setup.roots, setup.config, state_folder)
            try:
                exposition = Exposition(service.snapshots, setup.config, url, reloader.last)
                service.snapshots.on_change = exposition.prepare
                threading.Thread(target=exposition.prepare, daemon=True).start()
                context = service.queries(url)
                app = make_app(context, exposition, gate(), options.metrics_only, reloader.reload)
                service.start()
                links, least = Links(None if options.metrics_only else url), options.notify_severity
                with warming(context), notifying(receivers, least, context, links, state_folder):
                    yield app
            finally:
                service.close(must_free_index=reloader.is_replacing)

        with Reloader(setup, read, application) as reloader:
            settings = uvicorn.Config(
                reloader,
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=1,
            )
            settings.load()
            settings.ssl = security.tls
            server = uvicorn.Server(settings)
            reloader.on_failure = lambda: setattr(server, "should_exit", True)
            if hangup:
                threading.Thread(target=reloader.follow, args=[hangup], daemon=True).start()
            server.run([listener])
    return 0


def _say_how_to_get_in(token: Token, url: str) -> None:
    if can_tell_users_apart():
        log.info("other users and machines need the token in %s", token.place)
    else:
        # Not through the log, which would mask it.
        print(f"Sign in at {url}/?token={quote(token.value, safe='')}", file=sys.stderr, flush=True)


def _state_folder(given: str | None, port: int) -> Path:
    if given is None:
        return platformdirs.user_state_path("rollout-exporter") / str(port)
    return Path(given).expanduser().absolute()
