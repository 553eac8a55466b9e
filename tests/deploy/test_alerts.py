"""The alert rules and the dashboard's queries, under Prometheus's own promtool."""

import json
from pathlib import Path

import pytest
import yaml

from tests.deploy.commands import REPOSITORY, output
from tests.deploy.debian import debian_program

MONITORING = REPOSITORY / "config/monitoring"
CASES = Path(__file__).with_name("alert-cases.yaml")


@pytest.fixture(scope="module")
def promtool():
    return debian_program("promtool", "prometheus")


def test_each_alert_fires_when_it_should_and_not_before(promtool):
    assert "SUCCESS" in output(promtool, "test", "rules", CASES)


def test_each_alert_has_a_quiet_and_a_firing_case():
    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(rule["alert"], fires) for rule in group["rules"] for fires in (False, True)}


def test_the_dashboards_queries_are_valid(promtool, tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"SUCCESS: {len(queries)} rules" in output(promtool, "check", "rules", tmp_path / "rules.yaml")
