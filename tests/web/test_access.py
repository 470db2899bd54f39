"""Who gets transcripts. The other user is a real one, which takes root to become."""

import logging
import os
import re
import socket
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from exporter import cli
from exporter.commands import serve
from exporter.web import api, peers
from exporter.web.pages.site import PAGES
from tests.support.dumps import samples, write_jsonl
from tests.support.servers import Exporter, eventually, free_port
from tests.support.tools import require

NOBODY = 65534
TEXT = "the private words"
EXPORT = "/api/v1/export?run=run"
SAMPLE = "/sample?run=run&step=0&sample_index=1"
OPEN = {"/metrics", "/-/healthy", "/-/ready", "/runbook", "/static/style.css"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a socket's user")


def curl(url, *flags, user=None):
    """The status and the body."""
    if user and os.geteuid():
        pytest.skip("only root can act as a second user")
    command = [require("curl"), "-q", "-sg", "--noproxy", "*", "-w", "%{http_code}", *flags, url]
    out = subprocess.run(command, user=user, cwd="/", capture_output=True, text=True).stdout
    return int(out[-3:]), out[:-3]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    write_jsonl(folder / "run" / "0.jsonl", samples(4, response=TEXT))
    folder.chmod(0o700)
    return folder


@pytest.fixture(scope="module")
def exporter(dumps, tmp_path_factory):
    with Exporter(tmp_path_factory.mktemp("exporter"), dumps) as exporter:
        exporter.token_file = exporter.log_path.with_name("state") / "token"
        exporter.token = exporter.token_file.read_text().strip()
        yield exporter


def test_the_owner_needs_nothing_and_another_user_is_told_where_the_token_is(exporter):
    assert TEXT in curl(exporter.url + EXPORT)[1]
    for path in (EXPORT, SAMPLE):
        status, body = curl(exporter.url + path, user=NOBODY)
        assert (status, str(exporter.token_file) in body, TEXT in body) == (401, True, False)


def test_another_user_gets_only_metrics_health_and_the_runbook(exporter):
    routes = {*OPEN, api.EXPORT_PATH, *(spec.path for spec in (*PAGES, *api.ENDPOINTS)), "/absent"}
    answers = {path: curl(f"{exporter.url}{path}?run=run&step=0", user=NOBODY) for path in routes}
    statuses = {path: status for path, (status, _) in answers.items()}
    assert statuses == {path: 200 if path in OPEN else 401 for path in routes}
    assert not any(TEXT in body or exporter.token in body for _, body in answers.values())


def test_the_token_is_private_and_works_as_a_bearer_token(exporter):
    assert exporter.token_file.stat().st_mode & 0o777 == 0o600
    assert exporter.token not in exporter.log
    for given, status in ((exporter.token, 200), (exporter.token[:-1], 401), ("é", 401), ("", 401)):
        header = f"Authorization: Bearer {given}"
        assert curl(exporter.url + EXPORT, "-H", header, user=NOBODY)[0] == status


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["-H", "Host: localhost:8000"], 200),
        (["-H", "Host: [::1]:8000"], 200),
        (["-H", f"Host: {socket.gethostname()}"], 200),
        (["-H", "Host: other.example"], 401),
        (["-H", "Host: localhost.other.example"], 401),
        (["-H", "Host: ["], 401),
        (["-H", "X-Forwarded-For: 127.0.0.1"], 401),
        (["-H", "Via: 1.1 proxy"], 401),
        (["--http1.0"], 401),
        (["-A", "Grafana/13.2.8"], 401),
        (["-A", "Go-http-client/1.1"], 401),
    ],
    ids=str,
)
def test_the_owners_connection_counts_through_a_tunnel_but_not_for_others(exporter, flags, status):
    assert curl(exporter.url + EXPORT, *flags)[0] == status
    if "Host: [" not in flags:
        bearer = f"Authorization: Bearer {exporter.token}"
        assert TEXT in curl(exporter.url + EXPORT, *flags, "-H", bearer)[1]


def test_a_page_asks_once_and_then_opens_what_was_asked_for(exporter):
    program = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(extra_http_headers={"Via": "1.1 proxy"})
        page.goto(exporter.url + SAMPLE)
        for typed, answer in (("a guess", "That is not the token"), (exporter.token, TEXT)):
            page.get_by_label("Token").fill(typed)
            page.keyboard.press("Enter")
            expect(page.locator("main")).to_contain_text(answer)
        assert page.url == exporter.url + SAMPLE
        assert page.goto(f"{exporter.url}/run?run=run").ok
        (cookie,) = page.context.cookies()
        assert (cookie["httpOnly"], exporter.token in cookie["value"]) == (True, False)


@pytest.mark.parametrize(
    ("headers", "is_refused"),
    [
        ({}, False),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, False),
        ({"Sec-Fetch-Site": "same-origin"}, False),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, True),
        ({"Origin": "null"}, True),
        ({"Sec-Fetch-Site": "same-site"}, True),
    ],
)
def test_another_sites_page_cannot_post_even_from_the_owners_browser(exporter, headers, is_refused):
    status = exporter.client.post("/api/v1/runs", headers=headers).status_code
    assert status == (403 if is_refused else 405)


def test_over_ipv6_and_with_the_token_from_the_environment(dumps, tmp_path):
    address = f"[::1]:{free_port()}"
    environment = os.environ | {"ROLLOUT_EXPORTER_TOKEN": "chosen"}
    served = Exporter(tmp_path, dumps, "--web.listen-address", address, env=environment)
    try:
        url = f"http://{address}{EXPORT}"
        eventually(lambda: TEXT in curl(url)[1])
        status, body = curl(url, user=NOBODY)
        assert (status, "ROLLOUT_EXPORTER_TOKEN" in body) == (401, True)
        assert TEXT in curl(url, "-H", "Authorization: Bearer chosen", user=NOBODY)[1]
    finally:
        served.stop()


def test_one_flag_opens_everything(dumps, tmp_path):
    with Exporter(tmp_path, dumps, "--web.open") as served:
        assert TEXT in curl(served.url + EXPORT, "-H", "Host: other.example", user=NOBODY)[1]
        assert "anyone who reaches the port" in served.log


def test_a_client_that_has_closed_its_socket_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            ends = client.getsockname(), listener.getsockname()
            assert peers.user_of(*ends) == os.geteuid()
        assert peers.user_of(*ends) is None
        assert peers.user_of(listener.getsockname(), ends[0]) is None


def test_where_users_cannot_be_told_apart_the_start_prints_a_link_that_stays_valid(
    exporter, dumps, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(peers, "user_of", lambda *ends: None)
    monkeypatch.setattr(serve.uvicorn.Server, "run", lambda *arguments: None)
    monkeypatch.setattr(serve.signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("exporter"), "setLevel", lambda level: None)
    flags = [f"--web.token-file={exporter.token_file}", "--web.listen-address=127.0.0.1:0"]
    assert cli.main(["serve", str(dumps), f"--state-dir={tmp_path}", *flags]) == 0
    (link,) = re.findall(r"Sign in at http://[^/]+(\S+)", capsys.readouterr().err)
    with httpx.Client(base_url=exporter.url, headers={"Via": "proxy"}, trust_env=False) as client:
        assert client.get(link, follow_redirects=True).url == f"{exporter.url}/"
        assert TEXT in client.get(EXPORT).text
