"""Chats and pagers, through the real Apprise to a mock of their APIs on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import requests

from exporter.notify import Notifier
from exporter.queries.links import Links
from exporter.receivers import Receiver
from tests.alerts.runs import HEALTHY, HOUR, MINUTE, TIMEOUTS, history, rows
from tests.support.dumps import write
from tests.support.rig import URL

CHATS = "tgram://123456789:abcdefg_hijklmnop/111/222"
PAGERDUTY = "pagerduty://routing@apikey"
OPSGENIE = "opsgenie://apikey/@ann/@bob"
SPLUNK = "splunk://routing@apikey"

pytestmark = pytest.mark.filterwarnings("ignore:.imghdr. is deprecated")  # Apprise imports it.


@pytest.fixture
def api(monkeypatch):
    """Gets every request, whatever its host. It takes those for which `refuses` is false."""
    api = SimpleNamespace(taken=[], refused=[], refuses=lambda body: False)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_refused = api.refuses(body)
            (api.refused if is_refused else api.taken).append(body | {"path": self.path})
            self.send_response(403 if is_refused else 200)
            self.end_headers()
            self.wfile.write(b'{"requestId": "not-the-alerts-id"}')

        def log_message(self, *arguments):
            pass

    def send_to_mock(session, request, **options):
        request.url = f"http://127.0.0.1:{server.server_port}{request.path_url}"
        return send(session, request, **options | {"proxies": {}})

    send = requests.Session.send
    monkeypatch.setattr(requests.Session, "send", send_to_mock)
    monkeypatch.setattr("apprise.URLBase.throttle", lambda *arguments, **options: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield api
        server.shutdown()
        thread.join()


def notifier_of(rig, url):
    return Notifier(Receiver(url, 1), rig.service.snapshots, Links(URL), rig.state)


def fail(rig, run):
    history(rig.dumps / run, [*HEALTHY, TIMEOUTS], pace=HOUR)
    return rig.scan()


def finish(rig, run):
    write(rig.dumps / run / "FINISHED", b"")
    return rig.scan()


def titles(api, chat):
    texts = (body["text"] for body in api.taken if body["chat_id"] == chat)
    return [text.partition("</b>")[0].removeprefix("<b>") for text in texts]


def test_a_chat_that_refuses_neither_repeats_nor_blocks_messages_to_the_other(rig, api):
    api.refuses = lambda body: body["chat_id"] == 111
    notifier = notifier_of(fail(rig, "a"), CHATS)
    for _ in range(5):
        rig.wait(MINUTE)
        notifier.check()
    fail(rig, "b")
    notifier.check()
    assert titles(api, 222) == ["Critical: a", "Critical: b"]

    notifier_of(finish(rig, "a"), CHATS).check()
    api.refuses = lambda body: False
    notifier_of(rig, CHATS).check()
    assert titles(api, 222) == ["Critical: a", "Critical: b", "Alert ended: a"]
    assert titles(api, 111) == ["Critical: b", "Alert ended: a"]


def test_a_chat_that_always_refuses_is_given_up_on(rig, api):
    api.refuses = lambda body: body["chat_id"] == 111
    notifier = notifier_of(fail(rig, "a"), CHATS)
    notifier.check()
    finish(rig, "a")
    for _ in range(4):
        notifier.check()
        rig.wait(7 * HOUR)
    assert len(api.refused) == 3


def test_a_message_that_is_refused_blocks_none_about_another_run(rig, api):
    api.refuses = lambda body: "Critical: a" in body["text"]
    notifier_of(fail(fail(rig, "a"), "b"), CHATS).check()
    assert titles(api, 111) == ["Critical: b"]


def open_incidents(api):
    """What each service's documentation says that it makes of these requests."""
    incidents = {}
    for body in api.taken:
        if "event_action" in body:
            key, closes = body.get("dedup_key", object()), body["event_action"] == "resolve"
        elif "message_type" in body:
            key, closes = body["entity_id"], body["message_type"] == "RECOVERY"
        elif body["path"] == "/v2/alerts":
            key, closes = body.get("alias", object()), False
        else:
            path = requests.utils.unquote(body["path"]).removeprefix("/v2/alerts/")
            key, closes = path.removesuffix("/close?identifierType=alias"), True
        if closes:
            incidents.pop(key, None)
        else:
            incidents.setdefault(key, "a" if "a: stop reason" in str(body) else "b")
    return sorted(incidents.values())


@pytest.mark.parametrize(
    "url", [PAGERDUTY, OPSGENIE, SPLUNK, f"{PAGERDUTY}?dedup=ours", f"{OPSGENIE}?alias=ours"]
)
def test_a_pager_opens_and_closes_an_incident_for_each_run_across_restarts(rig, api, url):
    notifier_of(fail(fail(rig, "a"), "b"), url).check()
    assert open_incidents(api) == ["a", "b"]
    notifier_of(finish(rig, "a"), url).check()
    assert open_incidents(api) == ["b"]
    notifier_of(finish(rig, "b"), url).check()
    assert (open_incidents(api), len(api.taken)) == ([], 4)


def test_what_the_last_release_announced_is_not_sent_again_and_ends_as_it_began(rig, api):
    stored = (
        b'{"announced":[{"subject":["a","train",10,null],"summary":"stop reason bad key '
        b'sk-Ab3dEf6hIj9kLm rose","link":null,"has_ended":false}],"outbox":[]}'
    )
    write(rig.state / f"notified-{Receiver(SPLUNK, 1).digest}.json", stored)
    notifier_of(fail(rig, "a"), SPLUNK).check()
    assert api.taken == []
    notifier_of(finish(rig, "a"), SPLUNK).check()
    (end,) = api.taken
    assert (end["entity_id"], end["message_type"]) == ("Apprise/routing", "RECOVERY")
    assert "Ab3d" not in str(end)


@pytest.mark.parametrize(
    ("url", "urgency", "expected"),
    [
        (PAGERDUTY, lambda body: body["payload"]["severity"], ["warning", "critical"]),
        (OPSGENIE, lambda body: body["priority"], ["P4", "P3"]),
        (SPLUNK, lambda body: body["message_type"], ["WARNING", "CRITICAL"]),
        ("gotify://gotify.test/token?priority=high", lambda body: body["priority"], [3, 8]),
    ],
)
def test_a_warning_is_less_urgent(rig, api, url, urgency, expected):
    history(rig.dumps / "terse", [*HEALTHY, rows(turns=2)])
    notifier = notifier_of(rig.scan(), url)
    notifier.check()
    fail(rig, "failing")
    notifier.check()
    assert list(map(urgency, api.taken)) == expected
