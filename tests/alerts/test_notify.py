"""`serve --notify`, through the real Apprise to a receiver on loopback."""

import os
import re
import shutil
import socket
import sys
from urllib.parse import urlsplit

import pytest

from exporter.errors import UsageError
from exporter.notify import Notifier
from exporter.queries.links import Links
from exporter.receivers import Receiver
from tests.alerts.alertmanager import webhook
from tests.alerts.runs import HEALTHY, HOUR, MINUTE, TIMEOUTS, dump, history, rows
from tests.support.dumps import write
from tests.support.rig import URL
from tests.support.servers import Exporter, eventually, free_port

SECRET = "s3cret"

pytestmark = pytest.mark.filterwarnings("ignore:.imghdr. is deprecated")  # Apprise imports it.


def apprise_url(port):
    return f"json://user:{SECRET}@127.0.0.1:{port}/{SECRET}"


@pytest.fixture
def receiver():
    with webhook() as (url, received):
        yield apprise_url(urlsplit(url).port), received


def notifier_of(rig, url):
    return Notifier(Receiver(url, 1), rig.service.snapshots, Links(URL), rig.state)


@pytest.fixture
def news(rig, receiver):
    """Returns the messages that a newly started notifier sends, so each call is a restart."""
    url, received = receiver

    def check():
        received.clear()
        notifier_of(rig, url).check()
        return [(body["title"], body["message"]) for body in received]

    return check


def test_an_incident_and_its_end_are_sent_once_across_a_restart(tmp_path, receiver):
    url, received = receiver
    run, port = tmp_path / "dumps" / "run", free_port()
    history(run, [*HEALTHY, rows("timeout", range(48), "failed")], silence=MINUTE)
    with Exporter(tmp_path, run, "--notify", url, "--log.level=debug", port=port) as exporter:
        eventually(lambda: received)
        (words,) = exporter.scrape().select(
            "rollout_finding_info",
            summary=("stop reason timeout rose from 0% to 60% since train step 10"),
        )
    assert SECRET not in exporter.log
    with Exporter(tmp_path, run, port=port, env=os.environ | {"ROLLOUT_EXPORTER_NOTIFY": url}):
        for step in range(11, 21):
            dump(run, step, rows())
        eventually(lambda: len(received) > 1)
    start, end = received
    summary, *_, link = start["message"].splitlines()
    assert (summary, link) == (f"run: {words.labels['summary']}", words.labels["link"])
    assert (start["title"], end["title"]) == ("Critical: run", "Alert ended: run")
    assert "recovered at step 11" in end["message"]
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.glob("state/*.json"))


def test_a_restart_neither_ends_nor_repeats_an_incident(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    rig.scan()
    assert len(news()) == 1
    rig.start()
    assert news() == []
    rig.settle()
    assert news() == []


def test_warnings_are_sent_unless_the_flag_says_otherwise_and_improvements_never(
    rig, news, receiver
):
    history(rig.dumps / "terse", [*HEALTHY, rows(turns=2)])
    history(rig.dumps / "learning", [TIMEOUTS] * 10 + [rows()])
    assert len(rig.scan().scrape().select("rollout_finding", role="lead")) == 2
    url, received = receiver
    Notifier(
        Receiver(url, 1), rig.service.snapshots, Links(URL), rig.state, least="critical"
    ).check()
    assert received == []
    assert [title for title, _ in news()] == ["Warning: terse"]
    assert received[0]["type"] == "warning"
    assert news() == []


def test_a_shift_that_goes_silent_is_not_said_to_have_recovered(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    rig.scan()
    news()
    rig.wait(20 * MINUTE)
    (stall,) = news()
    assert (stall[0], "no train dump for 20 min" in stall[1]) == ("Critical: run", True)
    write(rig.run / "FINISHED", b"")
    rig.scan()
    ends = [(title, "marked as finished" in body) for title, body in news()]
    assert ends == [("Alert ended: run", True)] * 2


def test_a_pause_neither_ends_nor_repeats_an_incident(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    rig.scan()
    assert len(news()) == 1
    rig.wait(11 * MINUTE)
    assert news() == []
    dump(rig.run, 11, TIMEOUTS, age=-11 * MINUTE)
    rig.scan()
    assert news() == []


def paging(rig):
    """The labels by which Alertmanager knows each page."""
    found = rig.scrape().select("rollout_finding", severity="critical", role="lead")
    return [series.labels for series in found]


def redo(rig, steps, **fields):
    for step in steps:
        dump(rig.run, step, rows(response=f"again at {rig.elapsed}", **fields), -rig.elapsed)
        rig.wait(MINUTE)


def test_an_incident_goes_on_through_a_stall_with_one_page(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    first, _ = paging(rig.scan()), news()
    assert (paging(rig.wait(HOUR)), len(news())) == (first, 1)
    redo(rig, [11], reason="timeout", at=range(48))
    assert paging(rig) == first
    assert ["dumps have resumed" in body for _, body in news()] == [True]


@pytest.mark.parametrize("every", [2, 20], ids=["found at once", "found after three steps"])
def test_an_incident_goes_on_through_resumes_that_do_not_help_with_one_page(rig, news, every):
    fault = {"reason": "timeout", "at": range(0, 80, every)}
    history(rig.run, [*HEALTHY * 2, *[rows(**fault)] * 4], silence=MINUTE)
    first, link = paging(rig.scan()), news()[0][1].split("\n")[1]
    for step in (18, 19, 20, 21, 22, 16, 17, 18, 19, 20):
        redo(rig, [step], **fault)
        assert (paging(rig), news(), rig.get("/run", run="run").status_code) == (first, [], 200)
        rig.start().settle()
    assert "since train step 16" in rig.rows("runs")[0]["summary"]
    assert rig.get(link).status_code == 200
    redo(rig, range(21, 31))
    assert ["recovered at step 21" in body for _, body in news()] == [True]


def test_a_resume_that_helps_ends_the_incident_and_a_relapse_pages_again(rig, news):
    history(rig.run, [*HEALTHY, TIMEOUTS], silence=MINUTE)
    rig.scan()
    link = news()[0][1].split("\n")[1]
    redo(rig, [8, 9])
    ((_, end),) = news()
    assert end.startswith("run: the steps that showed it have been replaced (it was: stop")
    redo(rig, [10], reason="timeout", at=range(48))
    assert [title for title, _ in news()] == ["Critical: run"]
    assert "This step was done again in attempt 2" in rig.get(link).text


def test_a_stall_ends_with_the_next_dump(rig, news):
    history(rig.run, HEALTHY)
    rig.scan().wait(HOUR)
    assert len(news()) == 1
    dump(rig.run, 10, rows(), age=-HOUR)
    rig.scan()
    assert [body.split("\n")[0] for _, body in news()] == [
        "run: train dumps have resumed, at step 10"
    ]


def test_a_lost_path_is_sent_once_also_across_a_restart(rig, news):
    history(rig.run, HEALTHY)
    rig.scan()
    away = shutil.move(rig.dumps, rig.state / "away")
    rig.wait(6 * MINUTE)
    assert ["does not exist" in body for _, body in news()] == [True]
    rig.start().settle()
    assert news() == []
    shutil.move(away, rig.dumps)
    rig.scan()
    assert ["can be read again" in body for _, body in news()] == [True]


def test_an_unwritable_index_is_sent_after_a_wait_even_if_nothing_can_be_saved(rig, receiver):
    url, received = receiver
    store = rig.scan().service.snapshots
    notifier = Notifier(Receiver(url, 1), store, Links(URL), rig.state / "absent")
    store.index_writable = False
    for expected in (0, 0, 1, 1):
        notifier.check()
        assert len(received) == expected
        rig.wait(200)


def test_what_happens_while_the_receiver_is_down_is_sent_later_and_in_order(rig, caplog):
    history(rig.run, HEALTHY)
    port = free_port()
    notifier = notifier_of(rig.scan().wait(HOUR), apprise_url(port))
    notifier.check()
    write(rig.run / "FINISHED", b"")
    rig.wait(MINUTE)
    notifier.check()
    assert (caplog.text.count("cannot notify receiver 1"), SECRET in caplog.text) == (1, False)
    with webhook(port) as (_, received):
        notifier.check()
        assert received == [], "it backs off"
        rig.wait(MINUTE)
        notifier.check()
    assert [body["title"] for body in received] == ["Critical: run", "Alert ended: run"]


def test_a_receiver_that_hangs_holds_up_neither_ingest_nor_another_receiver(tmp_path, receiver):
    url, received = receiver
    history(tmp_path / "run", [*HEALTHY, TIMEOUTS])
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hanging = f"{apprise_url(mute.getsockname()[1])}?rto=600"
        with Exporter(
            tmp_path / "x", tmp_path / "run", "--notify", hanging, "--notify", url
        ) as served:
            mute.settimeout(60)
            with mute.accept()[0]:
                dump(tmp_path / "run", 11, TIMEOUTS)
                eventually(lambda: received and served.scrape().value("rollout_current_step") == 11)


def test_text_from_a_dump_cannot_mention_anyone_or_become_markup(rig, news):
    reason = "<!channel> @here #ops *b* _i_ `c` [a](b) env_error"
    history(rig.dumps / "@everyone", [*HEALTHY, rows(reason, range(48))])
    rig.scan()
    ((title, body),) = news()
    sentence, link = body.split("\n")
    assert "＜!channel＞ ＠here ＃ops ＊b＊ ＿i＿ ｀c｀ ［a］(b) env_error" in sentence
    assert not re.search(r"[@#<>*`\[\]]", title + sentence + link)


def test_a_damaged_ledger_repeats_an_alert_rather_than_losing_it(rig, news, caplog):
    history(rig.run, [*HEALTHY, TIMEOUTS])
    rig.scan()
    sent = news()
    write(next(rig.state.glob("notified-*.json")), b"{")
    assert (news(), len(sent), "will be sent again" in caplog.text) == (sent, 1, True)


def test_a_wrong_url_is_refused_without_being_shown(caplog):
    with pytest.raises(UsageError, match="URL 2 is not one that Apprise knows") as refusal:
        Receiver(f"nonsense://{SECRET}", 2)
    assert SECRET not in f"{refusal.value} {caplog.text}"


def test_the_extra_is_named_when_apprise_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(UsageError, match="the `notify` extra"):
        Receiver("json://127.0.0.1", 1)


def test_a_broken_run_is_sent_once_and_so_is_its_end(rig, news):
    history(rig.run, [rows("env_error", range(80))] * 3)
    rig.scan()
    ((title, message),) = news()
    assert (title, "nothing can be learned" in message, news()) == ("Critical: run", True, [])
    dump(rig.run, 3, rows())
    rig.scan()
    assert [title for title, _ in news()] == ["Alert ended: run"]
