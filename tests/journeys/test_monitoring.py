"""The shipped alerts and dashboard, against a real Prometheus that scrapes a running server."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.prometheus import SHIPPED, Scrape, prometheus
from tests.support.server import PYTHON_TOOLS, Toolcrib, until
from tests.support.services import program

pytestmark = pytest.mark.long

RULES = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((SHIPPED / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"py": PYTHON_TOOLS},
        "checks": {"vpn": {"file": "vpn.up"}},
        "agents": {"bot": {"groups": ["py"]}},
        "rules": {"fail": {"tools": ["py_fail"], "action": "allow"}},
    }
    with Toolcrib(tmp_path_factory.mktemp("monitoring"), config) as server:
        work(server)
        yield server


def work(server):
    """Some of everything that the dashboard draws."""
    session, file = server.session("bot"), server.folder / "vpn.up"
    session.call("py_echo")
    session.call("py_fail", {"how": "expected"})
    server.post(f"/receipts/{session.call('py_refund', {'amount': 1}, wait=0)['id']}/deny", {})
    for change in (file.touch, file.unlink):
        change()
        server.post("/checks/vpn/probe")


def promtool(*words, **options):
    done = subprocess.run([program("promtool"), *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics(server):
    promtool("check", "metrics", input=Scrape(server).text)


def test_each_alert_passes_a_unit_test_and_has_an_entry_in_the_runbook():
    promtool("test", "rules", SHIPPED / "alerts.test.yml")
    tests = yaml.safe_load((SHIPPED / "alerts.test.yml").read_text())["tests"]
    tested = {(case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]}
    assert tested == {(rule["alert"], fires) for rule in RULES for fires in (False, True)}
    entries = re.findall(r"^## (\w+)$", (SHIPPED.parent / "runbook.md").read_text(), re.MULTILINE)
    assert entries == [rule["alert"] for rule in RULES]
    assert [rule["annotations"]["runbook"] for rule in RULES] == [f"docs/runbook.md#{name.lower()}" for name in entries]


def test_the_alerts_the_dashboard_and_the_manual_name_the_metrics_that_exist(server):
    scrape = Scrape(server)
    named = set(re.findall(r"toolcrib_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert named <= {sample.name for sample in scrape.samples}
    listed = re.findall(r"^\| `(toolcrib_\w+)", (SHIPPED.parent / "monitoring.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"^# TYPE (\w+)", scrape.text, re.MULTILINE))


def test_prometheus_scrapes_the_server_and_every_query_of_the_dashboard_draws_something(server, tmp_path):
    token = server.run("user", "token", "prometheus", "--metrics").stdout.strip()
    with prometheus(tmp_path, f"127.0.0.1:{server.port}", token) as ask:

        def values(query):
            query = query.replace("$job", "toolcrib").replace("$__rate_interval", "5m")
            return [series["value"][1] for series in ask("query", query=query)["result"] if series["value"][1] != "NaN"]

        until(lambda: values("up == 1"), 60)
        work(server)
        until(
            lambda: values('toolcrib_calls_total{tool="py_echo"}') == ["2"] and values("toolcrib_check_flips_total > 3")
        )
        assert [query for query in QUERIES if not values(query)] == []
        assert ask("label/job/values", **{"match[]": "toolcrib_processes"}) == ["toolcrib"]
        until(lambda: values('ALERTS{alertname="ToolcribCheckFailing", check="vpn"}'))
        assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
