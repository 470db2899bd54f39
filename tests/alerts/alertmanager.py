"""A real Alertmanager with the shipped config, whose receivers call a webhook on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml

from tests.support.servers import Server, free_port
from tests.support.tools import REPO, require

CONFIG = REPO / "prometheus" / "alertmanager.yml"
GROUP_WAIT = 3


class Alertmanager(Server):
    """With a `webhook_url`, only the waits and the integrations differ from what is shipped."""

    def __init__(self, folder, webhook_url=None):
        program, port = require("prometheus-alertmanager", "alertmanager"), free_port()
        config = yaml.safe_load(CONFIG.read_text())
        if webhook_url:
            config["route"] |= {"group_wait": f"{GROUP_WAIT}s", "group_interval": "1s"}
            for receiver in config["receivers"]:
                if receiver["name"] != "nobody":
                    receiver["webhook_configs"] = [{"url": webhook_url}]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG.name).write_text(yaml.safe_dump(config))
        command = [
            program,
            f"--config.file={folder / CONFIG.name}",
            f"--storage.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
            "--cluster.listen-address=",
        ]
        super().__init__(folder, command, port)

    def fire(self, *alerts):
        body = [{"labels": labels} for labels in alerts]
        self.client.post("/api/v2/alerts", json=body).raise_for_status()

    def notifications(self):
        """What would be sent now: a sorted (receiver, alert names) for each group."""
        groups = self.get("/api/v2/alerts/groups", inhibited=False).raise_for_status().json()
        return sorted(
            (group["receiver"]["name"], sorted(a["labels"]["alertname"] for a in group["alerts"]))
            for group in groups
        )


@contextmanager
def webhook(port=0):
    """Yields its address and the list of the bodies that it has received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", received
        finally:
            server.shutdown()
            thread.join()
