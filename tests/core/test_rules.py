import itertools

import pytest

from tooling.core import roles, rules
from tooling.core.config_schema import AgentSpec, RuleSpec
from tooling.core.rules import Rule


def rule(name, action=None, **spec):
    return Rule(name, 1, RuleSpec(action=action, **spec))


def judge(given, effect="write", always_ask=False, **args):
    facts = rules.facts(args, tool="t", upstream="u", effect=effect, agent="a", project="p", session={})
    return rules.evaluate_rules(given, facts, always_ask=always_ask)


def test_deny_beats_ask_beats_allow_in_any_order():
    ranked = ["deny", "ask", "allow"]
    for count in (1, 2, 3):
        for actions in itertools.permutations(ranked, count):
            assert judge([rule(action, action) for action in actions]).rule.name == min(actions, key=ranked.index)


def test_with_no_match_a_read_runs_and_a_write_asks():
    unmatched = [rule("big", "deny", when="args.n > 1"), rule("pace", rate="1/day")]
    actions = {effect: judge(unmatched, effect, n=0).action for effect in ("read", "none", "idempotent", "write")}
    assert actions == {"read": "allow", "none": "allow", "idempotent": "ask", "write": "ask"}


@pytest.mark.parametrize(("action", "decides"), [("deny", "r"), ("ask", "r"), ("allow", "")])
def test_a_condition_that_fails_is_closed(action, decides):
    assert judge([rule("r", action, when="args.missing > 1")]).rule.name == decides


def test_every_ask_and_every_rate_applies():
    given = [rule("one", "ask", rate="1/day"), rule("two", "ask", quorum=2), rule("odd", rate="2/day", when="args.x")]
    ruling = judge(given)
    assert ruling.rule == given[1]
    assert ruling.asks == (given[0], given[1])
    assert ruling.rates == (given[0], given[2])


def test_no_allow_lifts_what_always_asks():
    assert judge([rule("all", "allow")], always_ask=True).asks == (rules.DEFAULT_ASK,)


def test_only_an_approval_that_every_call_needs_is_certain():
    always, sometimes = rule("always", "ask"), rule("sometimes", "ask", when="args.n > 1")
    assert rules.certain_asks([always, sometimes, rule("all", "allow")], False, AgentSpec()) == [always]
    assert rules.certain_asks([sometimes], False, AgentSpec()) == []
    assert rules.certain_asks([sometimes], True, AgentSpec()) == [rules.DEFAULT_ASK]
    assert rules.certain_asks([rule("small", "allow", when="args.n < 1")], True, AgentSpec()) == []


def test_an_approval_is_unreachable_without_enough_of_the_right_people():
    two = [rule("two", "ask", quorum=2, approvers=["finance", "cy"])]
    assert rules.unreachable(two, AgentSpec(), {"al": ["finance"], "bo": ["legal"]})["rule"] == "two"
    assert rules.unreachable(two, AgentSpec(), {"cy": ["finance"]})["rule"] == "two"
    assert rules.unreachable(two, AgentSpec(), {"al": ["finance"], "cy": []}) is None
    assert "unattended" in rules.unreachable(two, AgentSpec(attended=False), {"al": ["finance"], "cy": []})["why"]


@pytest.mark.parametrize(
    ("claim", "claims", "given"),
    [
        ("groups", {"groups": ["staff", "money", "law"]}, ("approver", ["finance", "legal"])),
        ("groups", {"groups": "/ops team"}, ("admin", [])),
        ("groups", {"groups": "moneyless staffer"}, (None, [])),
        ("groups", {"groups": {"staff": True}}, (None, [])),
        ("realm.roles", {"realm": {"roles": ["staff"]}}, ("viewer", [])),
        ("realm.roles", {"realm": ["staff"]}, (None, [])),
        ("https://a.example/roles", {"https://a.example/roles": ["staff"]}, ("viewer", [])),
    ],
)
def test_a_claim_gives_the_first_listed_role_and_every_group(claim, claims, given):
    memberships = roles.read_memberships("/ops team=admin, money=approver:finance, law=viewer:legal,staff=viewer")
    assert roles.from_claims(claims, claim, memberships) == given
