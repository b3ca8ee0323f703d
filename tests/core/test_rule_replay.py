import random

import pytest

from tooling.core import jsontext, rule_preview, rule_replay
from tooling.core.authorization import SessionFacts
from tooling.core.config_schema import AgentSpec, RuleSpec
from tooling.core.redaction import Redactor
from tooling.core.replay_simulation import Recorded
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot, Manifest, Tool

SESSION = {"id": "ses_1", "label": "", "user": ""}
SCHEMA = {"inputSchema": {"properties": {"amount": {}, "card": {}}}}
TOOLS = {
    name: Tool(name, name, name, "shop", Manifest(SCHEMA, effect, 60, {"kind": "mcp"}))
    for name, effect in (("get", "read"), ("refund", "write"))
}
AGENTS = {"day": AgentSpec(), "night": AgentSpec(attended=False)}


def snapshot(**specs):
    rules = tuple(Rule(name, 1, RuleSpec(**spec)) for name, spec in sorted(specs.items()))
    return ConfigSnapshot(agents=AGENTS, tools=TOOLS, rules=rules, approvers={"al": frozenset(), "bo": frozenset()})


def call(arguments, tool="get", agent="day", at=0):
    return Recorded(f"rcp_{at}", at, agent, tool, jsontext.dumps(arguments), [SessionFacts(**SESSION)])


def test_the_summary_counts_each_kind_of_change():
    after = snapshot(
        big={"action": "ask", "when": "args.amount > 100", "tools": ["get"]},
        huge={"action": "deny", "when": "args.amount > 1000"},
        small={"action": "allow", "when": "args.amount < 10"},
        two={"action": "ask", "when": "args.amount == 50", "quorum": 2, "tools": ["refund"]},
    )
    calls = [call({"amount": n}, at=n) for n in (1, 200, 300, 2000)] + [call({"amount": 200}, agent="night")]
    calls += [call({"amount": n}, "refund") for n in (1, 20, 50)] + [call({}, tool="")] * 1000
    found = rule_replay.replay(snapshot(), after, calls)
    found.period = "last week's {}"
    assert found.summary == (
        "Of last week's 1,008 calls, 2 would now be held, 2 refused, 1 would run unasked"
        " and 1 would need other approvals."
    )
    assert [example.id for example in found.groups[0][2]] == ["rcp_300", "rcp_200"]


def test_a_rate_is_replayed_by_agent_on_the_recorded_times():
    calls = [call({}, at=at) for at in (0, 1, 2, 59, 60, 61, 62)] + [call({}, agent="night", at=63)]
    found = rule_replay.replay(snapshot(), snapshot(pace={"rate": "2/minute"}), calls)
    assert [example.id for example in found.examples["limited"]] == ["rcp_2", "rcp_59", "rcp_62"]


def test_a_call_that_a_draft_refuses_leaves_its_share_of_a_rate_to_another():
    pace = {"rate": "1/minute"}
    after = snapshot(pace=pace, never={"action": "deny", "tools": ["refund"]})
    assert rule_replay.replay(snapshot(pace=pace), after, [call({}, "refund"), call({}, at=1)]).counts == {
        "refused": 1,
        "runs": 1,
    }


@pytest.mark.parametrize(
    ("when", "stored", "change"),
    [
        ("args.card.cvv == '123'", {"card": {"cvv": "[redacted]"}}, "unknown"),
        ("args.card.cvv == '123'", {"card": "[redacted]"}, "unknown"),
        ("args.card.exists(k, args.card[k] == '123')", {"card": {"cvv": "[redacted]"}}, "unknown"),
        ("args.note.contains('x')", {"note": "a [redacted] b"}, "unknown"),
        ("shell(args.c).exists(c, 'push' in c.args)", {"c": "git [redacted]"}, "unknown"),
        ("shell(args.c).exists(c, 'push' in c.args)", {"c": "git push", "token": "[redacted]"}, "refused"),
        ("args.paths.exists(p, !within(p, args.project))", {"paths": ["/a/[redacted]"], "project": "/a"}, "unknown"),
        ("!sql(args.q).read_only", {"q": "SELECT '[redacted]'"}, "unknown"),
        ("host(args.url) != 'a.example'", {"url": "https://[redacted]@a.example"}, "unknown"),
        ("has(args.amount)", {"[redacted]": 1}, "unknown"),
        ("args.amount > 1", {"[start]": '{"amount":2,"no'}, "unknown"),
        ("args.card.kind == 'visa'", {"card": {"cvv": "[redacted]", "kind": "visa"}}, "refused"),
        ("agent.name == 'day'", {"[start]": '{"amount":2,"no'}, "refused"),
    ],
)
def test_it_says_so_where_a_needed_value_is_hidden(when, stored, change):
    found = rule_replay.replay(snapshot(), snapshot(draft={"action": "deny", "when": when}), [call(stored)])
    assert found.counts == {change: 1}
    assert ("cannot be judged: a rule needs args." in found.caveat) == (change == "unknown")


def test_a_hidden_value_that_cannot_matter_raises_no_doubt():
    secret = {"action": "ask", "when": "args.token == 'x'"}
    calls = [call({"token": "[redacted]", "amount": n}) for n in (1, 200)]
    after = snapshot(secret=secret, big={"action": "deny", "when": "args.amount > 100"})
    assert rule_replay.replay(snapshot(secret=secret), after, calls).counts == {"refused": 1}


def test_what_a_replay_of_redacted_calls_claims_is_true_of_the_real_ones():
    chance, seen = random.Random(5), set()
    whens = [None, "args.amount > 1", "args.token == 'a'", "args.token > 1 || args.amount == 0", "args.token != 'b'"]

    def some_rule():
        return {"action": chance.choice(["allow", "ask", "deny"]), "when": chance.choice(whens)}

    for _ in range(600):
        kept = {f"r{n}": some_rule() for n in range(chance.randrange(3))}
        snapshots = snapshot(**kept), snapshot(**kept | {chance.choice(["r0", "new"]): some_rule()})
        true = {"amount": chance.randrange(3), "token": chance.choice(["a", "b", 2])}
        tool, agent = chance.choice(list(TOOLS)), chance.choice(list(AGENTS))
        old, new = (rule_preview.try_call(each, agent, tool, true, SESSION).outcome for each in snapshots)
        counts = rule_replay.replay(*snapshots, [call(Redactor(()).value(true), tool, agent)]).counts
        assert counts in ({"unknown": 1}, {new: 1} if old != new else {})
        seen.add(next(iter(counts), None))
    assert seen == {None, "unknown", "runs", "held", "refused"}


def test_a_draft_is_warned_of_a_misspelt_tool_or_argument():
    spec = RuleSpec(action="deny", tools=["refund", "gte"], when="args.amout > 1")
    assert rule_preview.warnings(snapshot(), "draft", spec) == [
        "gte matches no tool; did you mean get?",
        "its condition reads args.amout, which refund lacks, so the rule denies every call to it; did you mean amount?",
    ]


def test_a_draft_that_adds_or_drops_masks_changes_the_calls_that_it_admits():
    cards, mail = {"mask": ["card"]}, {"mask": ["email"], "tools": ["get"]}
    calls = [call({}), call({}, "refund", at=1), call({}, "refund", "night", at=2)]
    assert rule_replay.replay(snapshot(), snapshot(cards=cards), calls).counts == {"masked_more": 2}
    found = rule_replay.replay(snapshot(cards=cards), snapshot(mail=mail), calls)
    assert found.counts == {"masked_more": 1, "masked_less": 2}
