from collections import Counter

import pytest

from tests.support import crash_checks, crash_loop


@pytest.mark.timeout(300)
@pytest.mark.long
def test_no_kill_repeats_a_write_overspends_or_loses_an_outcome(tmp_path):
    faults, counts = crash_loop.run(tmp_path, kills=10, seed=4)  # every named point, and three random moments
    assert not faults
    expected = "succeeded", "unknown", "resends", "approvals", "commands", "labelled sessions"
    assert all(counts[name] for name in (*expected, "refused: over_budget", "refused: denied_by_rule")), counts


def write(name, state="succeeded", *, id="1", value=1, code=None):
    return {
        "id": id, "via": "api", "session": "ses", "person": "ann", "arguments": {"key": name, "value": value},
        "state": state, "result": None, "error": code and {"code": code}, "approver": None,
    }  # fmt: skip


def command(name, state="succeeded"):
    return write(name, state, id=name) | {"via": "hook", "arguments": {"command": name}}


FIVE = list("abcde")


@pytest.mark.parametrize(
    ("observed", "receipts", "stored", "fault"),
    [
        ({"writes": ["a", "a"]}, [write("a")], {}, "written 2 times"),
        ({"writes": ["a"]}, [], {}, "its receipts say []"),
        ({"writes": ["a"]}, [write("a", "failed")], {}, "written 1 times"),
        ({"writes": ["a"]}, [write("a", "refused", code="denied_by_rule")], {}, "written 1 times"),
        ({"writes": ["a", "a"]}, [write("a", "unknown"), write("a", id="2")], {}, "accepted again"),
        ({"answers": {"a": ("1", "succeeded", None)}}, [write("a", "unknown")], {}, "was answered"),
        ({"answers": {"a": ("1", "refused", None)}}, [write("a", "refused", code="sign_in_needed")], {}, "no good"),
        ({"commands": {"ls": "ls"}}, [], {}, "its receipt says None"),
        ({"commands": {"ls": "ls"}}, [command("ls", "running")], {}, "run and reported"),
        ({"approved": {"1"}}, [write("a", "expired")], {}, "approval of 1 was lost"),
        ({"writes": ["held"]}, [write("held")], {}, "ran with no approval"),
        ({"commands": {"held": "held"}}, [command("held")], {}, "ran with no approval"),
        ({"writes": ["a"], "people": {"a": "ann"}, "tokens": {"a": "bob's"}}, [write("a")], {}, "token bob's"),
        ({"writes": ["a", "b"]}, [write("a", "unknown", value=8), write("b")], {}, "spent 9 of a budget of 8"),
        ({"commands": dict(zip(FIVE, FIVE, strict=True))}, list(map(command, FIVE)), {}, "spent 5 of a budget of 4"),
        ({}, [write("a", "refused", code="over_budget")], {}, "8 of its budget was left"),
        ({}, [write("a", "unknown")], {"spent": {"ann": 0}}, "counts 0, and their receipts add up to 1"),
        ({"writes": ["a"]}, [write("a")], {"labelled": []}, "label of ses was lost"),
        ({"commands": {"ls": "ls"}}, [command("ls")], {"labelled": []}, "label of ses was lost"),
        ({"writes": ["a", "leak"]}, [write("a"), write("leak")], {}, "should have stopped it"),
    ],
)
def test_the_comparison_notices_a_violation(observed, receipts, stored, fault):
    observed = crash_checks.Observations(**observed | {"writes": Counter(observed.get("writes"))})
    stored = crash_checks.Stored(receipts, **{"labelled": ["ses"], "spent": {}} | stored)
    (found,), _ = crash_checks.compare(observed, stored)
    assert fault in found
