import html
import json
import re
import tomllib

import pytest

from tests.support.browser import PHONE
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending
from tooling.core.builtin_tools import BUILTINS

pytestmark = pytest.mark.long

CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS | {"prefix": "my"}},
    "tools": {"py_fail": {"enabled": False}},
    "agents": {"bot": {"groups": ["py", "workspace"]}, "night": {"groups": ["py"], "attended": False}},
    "rules": {
        "refunds": {"tools": ["py_refund"], "action": "allow"},
        "big": {"tools": ["py_refund"], "when": "args.amount > 10", "action": "ask"},
        "guests": {"when": "session.user == 'guest' && session.label == 'demo'", "action": "deny"},
        "words": {"tools": ["py_echo"], "when": "type(args.value) == string && 'no' in [args.value]", "action": "deny"},
        "hidden": {"tools": ["py_append"], "when": "args.password == 'open-sesame'", "action": "allow"},
        "pace": {"tools": ["py_whoami"], "rate": "1/day"},
        "many": {"tools": ["py_count"], "action": "ask", "quorum": 9},
    },
}
AWKWARD = "</pre><img src=x onerror=alert(1)> \"it's\" \\ \n[rules.all]\naction = 'allow' \u202e\x7f é😀"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("as_test"), CONFIG) as server:
        yield server


@pytest.fixture(scope="module")
def offered(server):
    """`offered(receipt)` gives the text to copy, or None, and the notes above it."""
    console = server.console("viewer")

    def offered(receipt):
        page = console.get(f"/receipts/{receipt['id']}").raise_for_status().text.partition("As a policy test")[2]
        found = re.search(r'<pre id="policy-test"[^>]*>(.*?)</pre>', page, re.DOTALL)
        return found and html.unescape(found[1]), html.unescape(" ".join(re.findall(r'banner doubt">(.*?)</p>', page)))

    return offered


def table(text):
    (test,) = tomllib.loads(text)["tests"]
    return test


def run_pasted(server, *texts):
    pasted = server.folder / "pasted.toml"
    pasted.write_text("\n".join([server.file.read_text(), *texts]))
    offline, on_apply = server.run("test", pasted).stdout, server.run("apply", pasted, "--dry-run").stdout
    assert offline.splitlines()[-1] in on_apply
    return offline


def test_each_kind_of_call_gives_a_test_that_passes_offline_and_on_apply(server, offered):
    bot, night = server.session("bot"), server.session("night")
    calls = [
        ("allow", bot.call("my_refund", {"amount": 1})),
        ("ask", bot.call("my_refund", {"amount": 20}, wait=0)),
        ("deny", night.call("my_refund", {"amount": 20})),
        ("deny", bot.call("my_echo", {"value": "no"})),
        ("deny", server.session("bot", user="guest", label="demo").call("my_echo", {"value": 1})),
        ("deny", bot.call("my_fail", {"how": "raise"})),
        ("deny", night.call("list_dir")),
        ("allow", bot.call("list_dir")),
        ("ask", bot.call("my_count")),  # It was refused, for too few approvers.
        ("allow", bot.call("my_whoami")),
        ("allow", bot.call("my_echo", {"value": [None, 2**70, AWKWARD]})),
    ]
    texts, notes = zip(*(offered(receipt) for _, receipt in calls), strict=True)
    assert [table(text)["expect"] for text in texts] == [expect for expect, _ in calls]
    assert not any(notes)
    assert json.loads(table(texts[-1])["arguments"]) == {"value": [None, 2**70, AWKWARD]}
    assert f"{len(calls)} policy tests passed." in run_pasted(server, *texts)

    limited = bot.call("my_whoami")
    assert ending(limited) == ("refused", "rate_limited")
    text, notes = offered(limited)
    assert table(text)["expect"] == "allow"
    assert "refused as rate_limited, so expect is what the rules decide for it today" in notes
    assert offered(bot.call("no_such_tool"))[0] is None


def test_what_people_did_is_left_out(server, offered):
    session = server.session("bot")
    edited, denied = (session.call("my_refund", {"amount": amount}, wait=0) for amount in (30, 40))
    server.post(f"/receipts/{edited['id']}/approve", {"arguments": {"amount": 2}})
    server.post(f"/receipts/{denied['id']}/deny", {})
    assert session.outcome(edited)["arguments"] == {"amount": 2}
    again = session.call("my_refund", {"amount": 40}, wait=0, key="again")
    assert ending(again) == ("refused", "denied")
    tests = [table(offered(receipt)[0]) for receipt in (edited, denied, again)]
    assert [(test["arguments"]["amount"], test["expect"]) for test in tests] == [(30, "ask"), (40, "ask"), (40, "ask")]


def test_it_says_what_the_ledger_lacks_and_that_the_test_then_fails(server, offered):
    session = server.session("bot")
    text, notes = offered(session.call("my_append", {"path": str(server.folder / "out"), "password": "open-sesame"}))
    assert "open-sesame" not in text + notes
    assert "# [redacted] stands for a value" in text
    assert "This test fails today: expected allow, got ask" in notes
    text, _ = offered(server.session("bot", user="guest", label="demo").call("my_echo", {"value": "a " * 2000}))
    assert "arguments" not in table(text)
    assert "# The ledger did not keep the arguments whole" in text
    text, _ = offered(session.call("my_echo", {"value": "a " * 20_000}))
    assert "# The longest arguments are left out" in text


def test_the_button_copies_a_test_on_a_phone(server, visit):
    receipt = server.session("bot").call("my_echo", {"value": AWKWARD})
    page = visit(
        server, f"/receipts/{receipt['id']}", viewport=PHONE, permissions=["clipboard-read", "clipboard-write"]
    )
    page.get_by_label("Copy the test").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert table(copied)["arguments"] == {"value": AWKWARD}
    assert "1 policy test passed." in run_pasted(server, copied)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_strict_apply_and_the_rules_page_warn_of_an_argument_that_a_synced_tool_lacks(server):
    server.session("bot")  # It waits for the first sync.
    server.apply(rules={"paths": {"tools": ["py_append", "py_typed"], "when": "args.path == '/'", "action": "deny"}})
    refused = server.run("apply", server.file, "--strict", check=False)
    rules_page = server.console().get("/rules").text
    server.apply(rules={"paths": None})
    assert refused.returncode == 1
    for output in (refused.stderr, rules_page):
        assert "reads args.path, which py_typed lacks, so the rule denies every call to it" in output


def test_the_table_of_built_in_tools_is_what_is_installed(server):
    def installed():
        from tooling.config import snapshot_store

        tools = (tool for tool in snapshot_store.get_fresh().tools.values() if tool.builtin)
        return {t.name: [t.upstream, t.manifest.effect, t.manifest.binding["always_ask"]] for t in tools}

    assert server.inside(installed) == {name: list(builtin) for name, builtin in BUILTINS.items()}
