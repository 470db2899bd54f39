"""The shipped rules, parsed."""

import yaml

from tests.support.tools import REPO

RULES_FILE = REPO / "prometheus" / "rules.yml"
RELEASED_RULES_FILE = REPO / "tests" / "alerts" / "released" / "rules.yml"
"""The rules of 355c043, which people have copied into their own Prometheus."""
RULES = [
    rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]
]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
