"""Each way to withdraw permission stops a call at each of its stages, for a parent session and for a child.

All the calls are brought to their stages together, each under an agent of its own, so that the table costs one server.
"""

import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.fakes import gated_tools, mcp_server
from tests.support.server import Toolcrib, lines, until
from tooling import approvals, models, sessions
from tooling.accounts import credentials
from tooling.operations import pauses

pytestmark = pytest.mark.long

STAGES = ("precheck", "held", "queued", "connecting")
CALLERS = ("parent", "child")
# The error codes that may end the call. "nothing" is the control: its calls must run.
WAYS = {
    "pause": {"paused", "cancelled"},
    "revoke": {"not_granted"},
    "narrow": {"not_delegated"},
    "tighten": {"denied_by_rule"},
    "end": {"cancelled"},
    "nothing": set(),
}
PROMISED_SECONDS = 2


@dataclass(frozen=True)
class Case:
    way: str
    stage: str
    caller: str

    def __str__(self):
        return f"{self.way}-{self.stage}-{self.caller}"

    @property
    def tool(self):
        return "py_write" if self.stage == "precheck" else "slow_write"


CASES = [Case(*values) for values in itertools.product(WAYS, STAGES, CALLERS)]


def configuration(folder):
    wait_then_start = 'touch "$0.$$"; until [ -e "$0" ]; do sleep 0.1; done; exec "$@"'
    server = [sys.executable, "-S", mcp_server.__file__, "--log", str(folder / "writes")]
    running = [str(case) for case in CASES if case.stage in ("precheck", "connecting")]
    return {
        "upstreams": {
            "py": {"module": gated_tools.__file__},
            "slow": {"command": "sh", "args": ["-c", wait_then_start, str(folder / "start"), *server]},
        },
        "groups": {f"safe-{case}": {"tools": ["py_*", "slow_*"]} for case in CASES},
        # Each agent also holds the tools through their upstreams' own groups, which its sessions are not given.
        "agents": {str(case): {"groups": [f"safe-{case}", "py", "slow"]} for case in CASES},
        "rules": {"run": {"agents": running, "action": "allow"}},
    }


def withdraw(way, agent, parent_id):
    if way == "pause":
        pauses.pause("agent", agent, "operator")
    elif way == "revoke":
        credentials.revoke(models.Credential.objects.get(agent=agent).id, "admin")
    elif way == "end":
        pauses.end_session(sessions.load(parent_id), "operator")


def withdraw_all(server, cases, parents):
    """From another process than the server's."""
    for case in cases:
        server.inside(withdraw, case.way, str(case), parents[case].id)
    narrowed = {f"safe-{case}": {"tools": ["py_other"]} for case in cases if case.way == "narrow"}
    # Only the parent has the label, so a child is denied because its parent would be.
    deny = {"when": "session.label == 'untrusted'", "action": "deny"}
    tightened = {f"deny-{case}": deny | {"agents": [str(case)]} for case in cases if case.way == "tighten"}
    server.apply(groups=narrowed, rules=tightened)


def approve(receipt_id):
    if models.Receipt.objects.get(id=receipt_id).state == "held":
        approvals.approve(receipt_id, models.Person.objects.get(username="approver"))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By case: its receipt, and how often its tool ran."""
    folder = tmp_path_factory.mktemp("withdrawal")
    start_gate = folder / "start"
    precheck_gate = folder / "precheck"
    start_gate.touch()
    with Toolcrib(folder, configuration(folder)) as server, ThreadPoolExecutor(len(CASES)) as threads:
        parents = {case: server.session(str(case), label="untrusted", groups=[f"safe-{case}"]) for case in CASES}
        callers = {case: parents[case].child() if case.caller == "child" else parents[case] for case in CASES}
        at = {stage: [case for case in CASES if case.stage == stage] for stage in STAGES}

        def call(case):
            arguments = {"key": str(case)}
            if case.stage == "precheck":
                arguments |= {"gate": str(precheck_gate), "log": str(folder / "writes")}
            return callers[case].call(case.tool, arguments, wait=0)["id"]

        start_gate.unlink()
        started_before = len(list(folder.glob("start.*")))
        in_precheck = {case: threads.submit(call, case) for case in at["precheck"]}
        receipts = {case: call(case) for case in CASES if case.stage != "precheck"}
        until(lambda: len(list(folder.glob("precheck.*"))) == len(at["precheck"]))
        until(lambda: len(list(folder.glob("start.*"))) == started_before + len(at["connecting"]))

        withdraw_all(server, [case for case in CASES if case.stage != "queued"], parents)
        time.sleep(PROMISED_SECONDS)
        precheck_gate.touch()
        start_gate.touch()
        receipts |= {case: answer.result() for case, answer in in_precheck.items()}
        for case in at["held"]:
            server.api("POST", f"/receipts/{receipts[case]}/approve", by="approver")
        ended = {case: server.receipt(receipts[case], wait=30) for case in CASES if case.stage != "queued"}

        # With no server running, an approved call stays queued.
        server.stop()
        for case in at["queued"]:
            server.inside(approve, receipts[case])
        withdraw_all(server, at["queued"], parents)
        server.start()
        ended |= {case: server.receipt(receipts[case], wait=30) for case in at["queued"]}

    writes = [json.loads(line)["key"] for line in lines(folder / "writes")]
    return {case: (ended[case], writes.count(str(case))) for case in CASES}


@pytest.mark.parametrize("case", [case for case in CASES if case.way != "nothing"], ids=str)
def test_a_withdrawal_stops_the_call(outcomes, case):
    receipt, runs = outcomes[case]
    assert runs == 0
    assert receipt["state"] in ("refused", "cancelled")
    assert receipt["error"]["code"] in WAYS[case.way]
    assert receipt["attempts"] == 0


@pytest.mark.parametrize("case", [case for case in CASES if case.way == "nothing"], ids=str)
def test_with_no_withdrawal_the_call_runs_once(outcomes, case):
    receipt, runs = outcomes[case]
    assert receipt["state"] == "succeeded"
    assert runs == 1
