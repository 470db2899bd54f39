import ssl
import subprocess

import bcrypt
import httpx
import pytest

from exporter.errors import UsageError
from exporter.web.security import load_web_config
from tests.support.dumps import sample, write, write_jsonl
from tests.support.servers import Exporter, eventually
from tests.support.tools import RUNS, require

PRIVATE = (
    "/run",
    "/step",
    "/sample",
    "/api/v1/runs",
    "/api/v1/samples",
    "/api/v1/sample",
    "/api/v1/messages",
    "/api/v1/tokens",
)
LEAF = {"run": "miles-agent", "step": 549, "sample_index": 35147}


def write_certificate(folder):
    """Returns a client's context that trusts only this certificate."""
    command = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [require("openssl"), *command.split()], cwd=folder, check=True, capture_output=True
    )
    return ssl.create_default_context(cafile=folder / "cert.pem")


def write_config(folder, user=None, password=None):
    config = "tls_server_config: {cert_file: cert.pem, key_file: key.pem}\n"
    if user:
        hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()
        config += f"basic_auth_users: {{{user}: '{hashed.replace('$2b$', '$2y$')}'}}"
    return write(folder / "web.yml", config.encode())


def test_tls_and_passwords(tmp_path):
    trusted, good = write_certificate(tmp_path), ("oncall", "pass:word")
    exporter = Exporter(tmp_path, RUNS, "--web.config.file", write_config(tmp_path, *good))
    try:
        with httpx.Client(
            base_url=f"https://{exporter.address}", verify=trusted, params=LEAF, trust_env=False
        ) as client:
            eventually(lambda: client.get("/-/ready", auth=good).status_code == 200)
            for path in ("/", "/metrics", *PRIVATE):
                assert client.get(path, auth=good).status_code == 200
                for wrong in (
                    None,
                    ("oncall", "pass"),
                    ("other", "pass:word"),
                    ("oncall", "x" * 99 + "\0"),
                ):
                    assert client.get(path, auth=wrong).status_code == 401
            token = (tmp_path / "state" / "token").read_text().strip()
            assert client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).is_success
            assert "; Secure" in client.post("/", data={"token": token}).headers["set-cookie"]
            client.cookies.clear()
            assert client.get("/", headers={"Authorization": b"Basic \xff"}).status_code == 401
            assert 'url="https://' in client.get("/metrics", auth=good).text
    finally:
        exporter.stop()


def test_a_new_certificate_and_password_take_effect_and_broken_ones_do_not(tmp_path):
    first, old, new = write_certificate(tmp_path), ("oncall", "old"), ("oncall", "new")
    (tmp_path / "dumps").mkdir()
    flags = ["--web.config.file", write_config(tmp_path, *old)]
    exporter = Exporter(tmp_path, tmp_path / "dumps", *flags)

    def status(trusted, auth):
        url = f"https://{exporter.address}/-/healthy"
        return httpx.get(url, verify=trusted, auth=auth, trust_env=False).status_code

    try:
        eventually(lambda: status(first, old) == 200)
        second = write_certificate(tmp_path)
        eventually(lambda: status(second, old) == 200)
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            status(first, old)
        write_config(tmp_path, *new)
        eventually(lambda: status(second, old) == 401)

        for damage, complaint in [
            (lambda: write_config(tmp_path), "turning passwords off needs a restart"),
            (lambda: write(tmp_path / "web.yml", b""), "turning TLS on or off needs a restart"),
            (lambda: write(tmp_path / "web.yml", b"{"), "not valid YAML"),
        ]:
            damage()
            eventually(lambda complaint=complaint: complaint in exporter.log)
            assert (status(second, new), status(second, None)) == (200, 401)
    finally:
        exporter.stop()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("http_server_config: {}", "unknown key `http_server_config`"),
        (
            "tls_server_config: {cert_file: a, key_file: b, client_ca_file: c}",
            "tls_server_config: unknown key `client_ca_file`",
        ),
        ("tls_server_config: {cert_file: a}", "the key `key_file` is missing"),
        ("tls_server_config: {cert_file: a, key_file: b}", "cannot use"),
        ("basic_auth_users: {oncall: secret}", "basic_auth_users.oncall: not a bcrypt hash"),
    ],
)
def test_what_is_not_implemented_or_wrong_is_refused(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        load_web_config(str(write(tmp_path / "web.yml", text.encode())))


def test_the_first_password_takes_effect_without_a_restart(tmp_path):
    config = write(tmp_path / "web.yml", b"basic_auth_users: {}")
    with Exporter(tmp_path, tmp_path / "dumps", "--web.config.file", config) as exporter:
        hashed = bcrypt.hashpw(b"word", bcrypt.gensalt(4))
        write(config, b"basic_auth_users: {oncall: '%s'}" % hashed)
        eventually(lambda: exporter.get("/metrics").status_code == 401)


def test_metrics_only(tmp_path):
    with Exporter(tmp_path, RUNS, "--web.metrics-only") as exporter:
        assert exporter.scrape().value("rollout_step_samples", run="miles-agent", step=549) == 14
        assert [exporter.get(path, **LEAF).status_code for path in PRIVATE] == [404] * len(PRIVATE)
        assert "miles" not in exporter.get("/").text


def test_an_external_url_with_a_path(tmp_path):
    with Exporter(tmp_path, RUNS, "--web.external-url", "https://proxy.test/rollouts/") as exporter:
        assert exporter.rows("samples", **LEAF)[0]["url"].startswith(
            "https://proxy.test/rollouts/sample?"
        )
        for path in ("/", "/rollouts/", "/rollouts"):
            assert 'href="/rollouts/run?run=miles-agent' in exporter.get(path).text


def test_text_cannot_forge_a_log_line(tmp_path):
    name = "run\n2026-01-01 ERROR forged\x1b[2J"
    write_jsonl(tmp_path / "dumps" / name / "0.jsonl", [sample(0)])
    with Exporter(tmp_path, tmp_path / "dumps") as exporter:
        assert exporter.rows("runs")[0]["run"] == name
        assert "run\\n2026-01-01 ERROR forged\\x1b[2J" in exporter.log
        assert "\x1b" not in exporter.log
