"""`serve`: watch, index and answer until told to stop."""

import logging
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

import platformdirs
import uvicorn

from exporter.commands.settings import add_paths, add_reading_flags, add_serving_flags, config_from
from exporter.config import Config
from exporter.logs import log_to
from exporter.metrics.exposition import Exposition
from exporter.runs.roots import Root, parse_roots
from exporter.service import Service
from exporter.web.address import checked_url, is_loopback, listen, own_url, parse_address
from exporter.web.app import make_app
from exporter.web.security import Gate, WebConfig, load_web_config

log = logging.getLogger(__name__)


def add_flags(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_reading_flags(parser)
    add_serving_flags(parser)


def run(options: Namespace) -> int:
    config = config_from(options)
    return serve(options, config, parse_roots(options.paths, config.runs))


def serve(options: Namespace, config: Config, roots: Sequence[Root]) -> int:
    log_to(logging.StreamHandler(), options.log_level)
    # uvicorn passes the signal on once it has stopped; this makes that an orderly exit too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    web = load_web_config(options.web_config_file) if options.web_config_file else WebConfig()
    external_url = options.external_url and checked_url(options.external_url)
    tls = web.tls_server_config
    with listen(*parse_address(options.address)) as listener:
        local_url = own_url(listener, tls is not None)
        url = external_url or local_url
        state_folder = _state_folder(options.state_dir, listener.getsockname()[1])
        if options.state_dir and any(root.contains(str(state_folder)) for root in roots):
            log.warning("--state-dir is inside a watched path; it is better kept apart from dumps")
        if not (is_loopback(listener) or web.basic_auth_users or options.metrics_only):
            log.warning(
                "anyone who can reach %s can read the transcripts; "
                "set basic_auth_users in --web.config.file, or pass --web.metrics-only",
                options.address,
            )
        with Service(roots, config, state_folder) as service:
            exposition = Exposition(service.snapshots, config, url)
            service.snapshots.on_change = exposition.prepare
            threading.Thread(target=exposition.prepare, daemon=True).start()
            context = service.queries(url)
            settings = uvicorn.Config(
                make_app(context, exposition, Gate(web.basic_auth_users), options.metrics_only),
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=1,
                ssl_certfile=tls.cert_file if tls else None,
                ssl_keyfile=tls.key_file if tls else None,
            )
            log.info(
                "serving %s at %s/ (index in %s)",
                ", ".join(r.path for r in roots),
                local_url,
                state_folder,
            )
            service.start()
            uvicorn.Server(settings).run([listener])
    return 0


def _state_folder(given: str | None, port: int) -> Path:
    if given is None:
        return platformdirs.user_state_path("rollout-exporter") / str(port)
    return Path(given).expanduser().absolute()
