"""`rollout-exporter stack`. tests/commands/test_install.py starts what it writes."""

import configparser
import json
import subprocess

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.prometheus_operator import v1 as operator

from exporter import cli
from tests.support.tools import REPO, require

WEBHOOK = "https://hooks.example/T0KEN?a=1&b=#2"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my stack #1 $HOME"


@pytest.fixture
def stack(folder, capsys):
    def run(*flags, status=0):
        try:
            assert cli.main(["stack", str(folder), *flags]) == status
        except SystemExit as refusal:
            assert refusal.code == status  # noqa: PT017
        return "".join(capsys.readouterr())

    return run


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def test_the_files_are_valid_and_the_dashboards_are_the_repositorys(stack, folder):
    printed = stack("--webhook-url", WEBHOOK, "--grafana-url", "http://localhost:3001/")
    routing = folder / "prometheus" / "alertmanager.yml"
    subprocess.check_call([require("amtool"), "check-config", routing])
    subprocess.check_call([require("promtool"), "check", "config", routing.with_stem("prometheus")])
    hooks = {r["name"]: r.get("webhook_configs") for r in read_yaml(routing)["receivers"]}
    assert hooks == {"page": [{"url": WEBHOOK}], "warn": [{"url": WEBHOOK}], "nobody": None}
    assert routing.stat().st_mode & 0o077 == 0
    assert "T0KEN" not in printed

    rules = (folder / "prometheus" / "rules.yml").read_text()
    shipped = (REPO / "prometheus" / "rules.yml").read_text()
    assert rules != shipped
    assert rules.replace('"http://localhost:3001"', "http://localhost:3000") == shipped
    dashboards = folder / "grafana" / "dashboards"
    assert {path.name: path.read_text() for path in dashboards.iterdir()} == {
        path.name: path.read_text() for path in (REPO / "grafana" / "dashboards").iterdir()
    }
    (provider,) = read_yaml(folder / "grafana/provisioning/dashboards/rollout.yml")["providers"]
    assert provider["options"]["path"] == str(dashboards).replace("$", "$$")
    settings = configparser.ConfigParser()
    settings.read(folder / "grafana" / "grafana.ini")
    assert settings["paths"]["provisioning"] == f'"""{folder}/grafana/provisioning"""'
    assert (settings["server"]["http_addr"], settings["server"]["http_port"]) == (
        "127.0.0.1",
        "3001",
    )


def test_each_of_several_exporters_has_a_target_and_a_data_source_of_its_name(stack, folder):
    stack("--exporter-url=http://node-a:27519", "--exporter-url=https://proxy.example/b/")
    config = folder / "prometheus" / "prometheus.yml"
    subprocess.check_call([require("promtool"), "check", "config", config])
    (job,) = read_yaml(config)["scrape_configs"]
    scraped = {
        "Rollout API {instance}".format(**each["labels"]): (
            "{__scheme__}://{0}{__metrics_path__}".format(*each["targets"], **each["labels"])
        )
        for each in job["static_configs"]
    }
    assert scraped == {
        "Rollout API node-a:27519": "http://node-a:27519/metrics",
        "Rollout API proxy.example/b": "https://proxy.example/b/metrics",
    }
    _, *sources = read_yaml(folder / "grafana/provisioning/datasources/rollout.yml")["datasources"]
    assert {source["name"]: f"{source['url']}/metrics" for source in sources} == scraped


def test_grafana_gets_a_password_and_the_exporters_token_which_are_private_and_stay(stack, folder):
    def secrets():
        return [(folder / name).read_text().strip() for name in ("token", "grafana-password")]

    stack()
    token, password = secrets()
    printed = stack("--force")
    assert (secrets(), len({token, password}), len(password) > 30) == ([token, password], 2, True)
    assert f"--web.token-file={folder}/token" in printed
    assert f"as admin, with the password in {folder}/grafana-password" in printed
    settings = configparser.ConfigParser()
    settings.read(folder / "grafana" / "grafana.ini")
    assert settings["security"]["admin_password"].strip('"') == password
    assert settings["auth.anonymous"]["enabled"] == "false"
    _, source = read_yaml(folder / "grafana/provisioning/datasources/rollout.yml")["datasources"]
    assert source["secureJsonData"] == {source["jsonData"]["auth_method"]: token}
    stack("--format=kubernetes")
    shared = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o077)
    readable = printed + "".join(path.read_text() for path in shared)
    assert (token in readable, password in readable) == (False, False)


def test_an_edited_file_is_kept_until_forced_and_the_others_are_renewed(stack, folder):
    stack()
    routing, rules = (folder / "prometheus" / name for name in ("alertmanager.yml", "rules.yml"))
    original = routing.read_text()
    routing.write_text(f"{original}# mine\n")
    for _ in range(2):
        printed = stack("--grafana-url", "https://grafana.example")
        assert "Kept prometheus/alertmanager.yml" in printed
        assert printed.count("Kept") == 1
        assert routing.read_text().endswith("# mine\n")
        assert "https://grafana.example" in rules.read_text()
    assert "Kept" not in stack("--force")
    assert routing.read_text() == original


def test_a_file_that_was_there_before_is_kept(stack, folder):
    theirs = folder / "prometheus" / "prometheus.yml"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("global: {}\n")
    assert "Kept prometheus/prometheus.yml" in stack()
    assert theirs.read_text() == "global: {}\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--exporter-url", "node-a:27519"], "--exporter-url node-a:27519: expected an address"),
        (["--exporter-url", "http://node-a:port"], "expected an address"),
        (["--exporter-url", "http://me:T0KEN@node-a"], "leave out the user and password"),
        (["--grafana-url", "http://host/{{x}}"], "percent-encode"),
        (["--grafana-url", ""], "expected an address"),
        (["--webhook-url", "hooks.example/T0KEN"], "--webhook-url: expected"),
        (["--prometheus-port", "70000"], "from 1 to 65535"),
        (["--format=kubernetes", "--user", "0:0"], "not root"),
        (["--format=kubernetes", "--exporter-url=http://a", "--exporter-url=http://b"], "once"),
    ],
)
def test_a_wrong_flag_is_named_and_nothing_is_written(stack, folder, flags, cause):
    printed = stack(*flags, status=2)
    assert cause in printed
    assert "T0KEN" not in printed
    assert not folder.exists()


def test_a_folder_that_cannot_be_made_is_named(stack, folder):
    folder.write_text("a file")
    assert f"cannot write {folder}" in stack(status=1)


def schema_faults(resource):
    """Against Kubernetes' OpenAPI schemas, or models made from the Prometheus Operator's."""
    try:
        if not resource["apiVersion"].startswith("monitoring.coreos.com/"):
            kubernetes_validate.validate(resource, "1.33", strict=True)
            return None
        parsed = getattr(operator, resource["kind"]).model_validate(resource)
    except (kubernetes_validate.ValidationError, ValueError) as error:
        return str(error)
    # The models drop unknown keys.
    known = parsed.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return None if known == resource else "unknown keys"


@pytest.fixture
def cluster(stack, folder):
    flags = ["--namespace=rl", "--dumps-claim=007", "--user=1000:100", "--label=release=kps"]
    stack("--format=kubernetes", *flags)
    files = (folder / "kubernetes").iterdir()
    objects = [each for file in files for each in yaml.safe_load_all(file.read_text())]
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def test_kubernetes_objects_fit_their_schemas_and_misspelt_ones_do_not(cluster):
    assert {name: schema_faults(each) for name, each in cluster.items()} == dict.fromkeys(cluster)
    for kind, key in [
        ("Deployment", "volumeMounts"),
        ("ServiceMonitor", "interval"),
        ("PrometheusRule", "annotations"),
    ]:
        text = json.dumps(cluster[kind, "rollout-exporter"])
        assert schema_faults(json.loads(text.replace(f'"{key}"', '"misspelt"'))), kind


def test_kubernetes_objects_find_each_other(cluster):
    pod = cluster["Deployment", "rollout-exporter"]["spec"]["template"]
    service = cluster["Service", "rollout-exporter"]
    monitor = cluster["ServiceMonitor", "rollout-exporter"]["spec"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (port,) = service["spec"]["ports"]
    (container,) = pod["spec"]["containers"]
    assert monitor["endpoints"][0]["port"] == port["name"]
    assert container["ports"][0]["name"] == port["targetPort"]
    index, dumps = (volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"])
    assert ("PersistentVolumeClaim", index["claimName"]) in cluster
    assert dumps == {"claimName": "007", "readOnly": True}
    assert pod["spec"]["securityContext"]["runAsUser"] == 1000

    (source,) = yaml.safe_load(cluster["Secret", "rollout-api"]["stringData"]["rollout-api.yml"])[
        "datasources"
    ]
    assert (
        source["url"] == container["args"][-1] == f"http://rollout-exporter.rl.svc:{port['port']}"
    )
    reference = container["env"][0]["valueFrom"]["secretKeyRef"]
    token = cluster["Secret", reference["name"]]["stringData"][reference["key"]]
    assert source["secureJsonData"]["bearerToken"] == token
    for path in (REPO / "grafana" / "dashboards").iterdir():
        config_map = cluster["ConfigMap", path.stem]
        assert json.loads(config_map["data"][path.name]) == json.loads(path.read_text())
        assert len(json.dumps(config_map)) < 256 * 1024, "too large for `kubectl apply`"
    for each in cluster.values():
        assert (each["metadata"]["namespace"], each["metadata"]["labels"]["release"]) == (
            "rl",
            "kps",
        )


def test_the_prometheus_rule_holds_the_shipped_rules(cluster):
    shipped = (REPO / "prometheus" / "rules.yml").read_text()
    without_grafana = yaml.safe_load(shipped.replace("http://localhost:3000", '""'))
    assert cluster["PrometheusRule", "rollout-exporter"]["spec"] == without_grafana
