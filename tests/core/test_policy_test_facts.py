"""Policy tests that give provenance, labels, a time or what was spent."""

import tomllib

import pytest

from tooling.core import config_file, offline_config, policy_tests

CONFIG = """
upstreams.o.module = "never_imported"
agents.bot.groups = ["o"]

[tools]
o_send.targets = ["to"]
o_fetch = { targets = ["url"], effect = "read" }
o_contact = { trusted = true, labels = ["private"] }
o_inbox.trusted_fields = ["id"]

[rules]
known = { tools = ["o_send"], when = "call.traced", action = "allow" }
leaks = { tools = ["o_fetch"], when = "'private' in session.labels && !call.traced", action = "ask" }
hours = { tools = ["o_deploy"], when = "now.getHours() < 18", action = "allow" }
refunds = { tools = ["o_refund"], action = "allow", budget = "100/day", amount = "args.amount", over = "ask" }
pays = { tools = ["o_pay"], action = "allow", budget = "2/day" }
"""
SNAPSHOT = offline_config.snapshot_of(config_file.parse(CONFIG).entries)
SEND = 'tool = "o_send", arguments.to = "a@x.com"'
FETCH = 'tool = "o_fetch", arguments.url = "https://x.com"'


def run(keys, expect="allow"):
    (result,) = policy_tests.run(
        SNAPSHOT, [tomllib.loads(f't = {{ agent = "bot", expect = "{expect}", {keys} }}')["t"]]
    )
    return result


@pytest.mark.parametrize(
    ("keys", "expect", "words"),
    [
        (SEND, "ask", '"a@x.com" has no trusted source'),
        (SEND + ", traced = true", "allow", "known"),
        (SEND + ', user_said = "Tell a@x.com."', "allow", "known"),
        (SEND + ', earlier = [{ tool = "o_contact", result.email = "a@x.com" }]', "allow", "known"),
        (SEND + ', earlier = [{ tool = "o_contact", arguments.q = "a@x.com", result = "a@x.com" }]', "ask", "source"),
        (SEND + ', earlier = [{ tool = "o_inbox", result = [{ id = "a@x.com" }] }]', "allow", "known"),
        (SEND + ', earlier = [{ tool = "o_inbox", result = [{ body = "a@x.com" }] }]', "ask", "source"),
        (FETCH, "allow", "default"),
        (FETCH + ', session.labels = ["private"]', "ask", "leaks"),
        (FETCH + ', earlier = [{ tool = "o_contact" }]', "ask", "leaks"),
        ('tool = "o_deploy", now = 2026-03-01T19:00:00+02:00', "allow", "hours"),
        ('tool = "o_deploy", now = "2026-03-01 19:00"', "ask", "default"),
        ('tool = "o_refund", arguments.amount = 0.1, spent.refunds = 99.9', "allow", "refunds"),
        ('tool = "o_refund", arguments.amount = 101', "ask", "the budget of 100/day"),
        ('tool = "o_pay", spent.pays = 2', "deny", "too little left"),
    ],
)
def test_a_test_gives_the_facts_that_rules_read(keys, expect, words):
    result = run(keys, expect)
    assert (result.passed, words in result.text, result.warnings) == (True, True, ()), result


def test_mistakes_in_the_facts_are_named():
    assert "now = 2026-01-05T12:00:00Z was assumed" in run('tool = "o_deploy"').warnings[0]
    assert "did you mean pays?" in run('tool = "o_pay", spent.pay = 1').text
    assert "write a date and a time" in run('tool = "o_pay", now = 5').text
    assert "did you mean result?" in run('tool = "o_pay", earlier = [{ tool = "o_inbox", reslt = "" }]').text
