"""A real S3 server on loopback, and a relay before it that counts requests and can spoil them."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from obstore.store import S3Store

KEY_ID, SECRET = "exporter-tests", "not-a-real-secret-4711"
WEED = shutil.which(
    "weed", path=f"{Path(__file__).parents[1]}/build/seaweedfs/bin:{os.environ['PATH']}"
)


def environment(port: int) -> dict[str, str]:
    """With keys at hand, and the instance's own forbidden, no request leaves loopback."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def uploader(port: int, bucket: str) -> S3Store:
    """The server makes a bucket when the first object is put into it."""
    return S3Store(
        bucket,
        endpoint=f"http://127.0.0.1:{port}",
        access_key_id=KEY_ID,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


@contextmanager
def seaweedfs(folder: Path) -> Iterator[int]:
    """Yields the port of its S3 gateway."""
    assert WEED
    folder.mkdir(parents=True, exist_ok=True)
    keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    with ExitStack() as stack:
        probes = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names)
        ports = {name: probe.getsockname()[1] for name, probe in zip(names, probes, strict=True)}
    command = [WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.raftHashicorp", "-master.electionTimeout=1s"]
    command += ["-volume.max=500", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _is_up(ports["s3.port"]):
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, (folder / "log").read_text()[-2000:]
            time.sleep(0.2)
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait()


def _is_up(port: int) -> bool:
    try:
        uploader(port, "probe").put("probe", b"probe")
    except Exception:  # The library has no common base for its errors and the system's.
        return False
    return True


class Relay(ThreadingHTTPServer):
    """Passes requests on to the server, unless `interfere` gives a status and a body for them."""

    def __init__(self, target: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target
        self.requests: list[str] = []
        self.fetched = 0
        self.interfere: Callable[[str], tuple[int, bytes] | None] = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Relay

    def do_GET(self) -> None:
        request = f"{self.command} {self.path}"
        self.server.requests.append(request)
        if answer := self.server.interfere(request):
            (status, body), headers = answer, [("Content-Length", str(len(answer[1])))]
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target)
            connection.request(self.command, self.path, headers=dict(self.headers))
            response = connection.getresponse()
            status, body, headers = response.status, response.read(), response.getheaders()
            connection.close()
        self.server.fetched += len(body)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_: Any) -> None:
        pass
