"""Rules at the gate, in the editor and in `apply`, on one real server. Each test has agents of its own."""

import html
import re

import pytest
import tomli_w

from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, lines, stdio_upstream, until
from tooling import models
from tooling.config import snapshot_store

pytestmark = pytest.mark.long

RAN, HELD, DENIED = ("succeeded", None), ("held", None), ("refused", "denied_by_rule")
AGENTS = "ranked closed sums lapsing paced paced2 versioned few typist plain replayed".split()  # noqa: SIM905
ADD, ECHO, APPEND = ["up_add"], ["py_echo"], ["py_append"]
RULES = {
    "ranked-allow": {"agents": ["rank*"], "action": "allow"},
    "ranked-ask": {"agents": ["rank*"], "tools": ADD, "when": "args.a > 100", "action": "ask"},
    "ranked-deny": {"agents": ["rank*"], "tools": ADD, "when": "args.a * 2 > 2000", "action": "deny"},
    "closed-deny": {"agents": ["closed"], "tools": ECHO, "when": "args.value > 100", "action": "deny"},
    "closed-allow": {"agents": ["closed"], "tools": APPEND, "when": "args.line < 100", "action": "allow"},
    "only-one": {"agents": ["sums"], "tools": ADD, "when": "args.a == 1", "action": "allow"},
    "not-one": {"agents": ["sums"], "tools": ADD, "when": "args.a != 1", "action": "deny", "description": "Add to 1."},
    "brief": {"agents": ["lapsing"], "tools": APPEND, "action": "ask", "expires": 0.3},
    "pace": {"agents": ["paced*"], "tools": ECHO, "rate": "2/hour"},
    "three": {"agents": ["few"], "tools": ADD, "action": "ask", "quorum": 3},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"up": stdio_upstream(trust_annotations=True, isolation="shared"), "py": PYTHON_TOOLS},
        "agents": {name: {"groups": ["up", "py"]} for name in AGENTS}
        | {"alone": {"groups": ["py"], "attended": False}},
        "rules": dict(RULES),
    }
    with Toolcrib(tmp_path_factory.mktemp("rules"), config) as server:
        yield server


def decided(server, receipt):
    """Its ending, and the rule and version that the ledger has for it."""
    cited = server.inside(lambda: models.Receipt.objects.values_list("rule", "rule_version").get(id=receipt["id"]))
    return ending(receipt), *cited


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def dry_run(server, rules):
    file = server.folder / "draft.toml"
    file.write_text(tomli_w.dumps({"rules": rules}))
    return server.run("apply", file, "--dry-run", check=False)


def test_deny_beats_ask_beats_allow_for_the_agents_in_scope(server):
    session = server.session("ranked")
    assert decided(server, session.call("up_add", {"a": 100, "b": 0})) == (RAN, "ranked-allow", 1)
    assert decided(server, session.call("up_add", {"a": 100.5, "b": 0}, wait=0)) == (HELD, "ranked-ask", 1)
    for a in (1000.5, 2**63, 10**30):
        assert decided(server, session.call("up_add", {"a": a, "b": 0})) == (DENIED, "ranked-deny", 1)
    assert decided(server, server.session("plain").call("up_add", {"a": 5000, "b": 0})) == (RAN, "", 0)


def test_a_condition_that_fails_is_closed(server, tmp_path):
    session, path = server.session("closed"), str(tmp_path / "ran")
    for arguments in ({}, {"value": "5"}, {"value": None}, {"value": [5]}, {"value": -(10**400)}):
        assert ending(session.call("py_echo", arguments)) == DENIED
    assert ending(session.call("py_echo", {"value": 5})) == RAN
    assert decided(server, session.call("py_append", {"path": path, "line": "5"}, wait=0)) == (HELD, "", 0)
    assert decided(server, session.call("py_append", {"path": path, "line": 6})) == (RAN, "closed-allow", 1)
    assert lines(path) == ["6"]


def test_a_rule_on_arguments_hides_no_tool_and_is_named_in_its_refusal(server):
    session = server.session("sums")
    assert "up_add" in session.tools()
    for a in (1, 1.0):
        assert decided(server, session.call("up_add", {"a": a, "b": 2})) == (RAN, "only-one", 1)
    refused = session.call("up_add", {"a": 2, "b": 2})
    assert refused["error"] == {"code": "denied_by_rule", "message": "The rule not-one denies this call. Add to 1."}


def test_a_request_expires_when_its_rule_says(server, tmp_path):
    receipt = server.session("lapsing").call("py_append", {"path": str(tmp_path / "ran")})
    assert receipt["state"] == "expired"
    assert server.api("POST", f"/receipts/{receipt['id']}/approve", {}).status_code == 409
    assert not lines(tmp_path / "ran")


def test_a_rate_counts_by_agent_and_says_when_to_retry(server):
    assert [ending(server.session("paced").call("py_echo")) for _ in range(2)] == [RAN, RAN]
    refused = server.session("paced").call("py_echo")
    assert decided(server, refused) == (("refused", "rate_limited"), "pace", 1)
    assert 3500 < int(re.search(r"allows 2/hour. Retry in (\d+) seconds", refused["error"]["message"])[1]) <= 3600
    assert ending(server.session("paced2").call("py_echo")) == RAN


@pytest.mark.parametrize(("agent", "tool"), [("alone", "py_append"), ("few", "up_add")])
def test_an_approval_that_nobody_could_give_hides_the_tool_in_the_list_and_the_search(server, agent, tool):
    session = server.session(agent)
    assert tool not in session.tools()
    assert session.reasons()[tool] == "approval_unreachable"
    found = session.post("search", {"query": tool})
    assert tool not in [each["name"] for each in found["tools"]]
    assert "approval_unreachable" in str([each for each in found["unavailable_tools"] if each["name"] == tool])
    assert ending(session.call(tool)) == ("refused", "approval_unreachable")


def test_a_receipt_cites_a_version_that_outlives_the_rule(server):
    session, console = server.session("versioned"), server.console("viewer")
    for version, limit in enumerate((11, 22), 1):
        server.apply(rules={"cap": {"agents": ["versioned"], "when": f"args.value > {limit}", "action": "deny"}})
        assert decided(server, session.call("py_echo", {"value": 99})) == (DENIED, "cap", version)
    old = words(console.get("/rules/cap?version=1"))
    assert "version 1, which no longer applies" in old
    assert "Conditionargs.value > 11" in old
    server.apply(rules={"cap": None})
    removed = words(console.get("/rules/cap?version=2"))
    assert "was removed" in removed
    assert "Conditionargs.value > 22" in removed
    assert {
        console.get(path).status_code for path in ("/rules/cap?version=3", "/rules/cap?version=x", "/rules/no")
    } == {404}


def test_a_frozen_deny_is_cited_as_it_was(server):
    server.apply(rules={"barred": {"agents": ["versioned"], "tools": ADD, "action": "deny"}})
    session = server.session("versioned")
    for later in ({"agents": ["versioned"], "tools": ADD, "action": "allow"}, None):
        server.apply(rules={"barred": later})
        assert decided(server, session.call("up_add", {"a": 1, "b": 1})) == (DENIED, "barred", 1)


def test_a_deny_rule_that_matches_nothing_gets_a_warning(server):
    typo = {"tools": ["up_wirte"], "action": "deny"}
    warning = "up_wirte matches no tool; did you mean up_write?"
    assert f"Warning: [rules.typo]: {warning}" in dry_run(server, {"typo": typo}).stderr
    server.apply(rules={"typo": typo})
    assert all(warning in words(server.console().get(path)) for path in ("/rules", "/rules/typo", "/rules/typo/edit"))


def test_apply_rejects_a_condition_with_the_position_of_its_fault(server):
    done = dry_run(server, {"broken": {"when": "args.a > 1 &&\n  args.b = 2", "action": "deny"}})
    assert done.returncode == 1
    assert "[rules.broken] when: line 2, column 10: write == to compare" in done.stderr


def test_the_editor_and_a_dry_run_give_the_same_replay_and_change_nothing(server):
    session = server.session("replayed", user="ann", label="audit")
    values = [{"n": 1}, {"n": 200}, {"n": 300.5}, {"n": 400, "token": "s3cret-value"}]
    receipts = [session.call("py_echo", {"value": value})["id"] for value in values]
    session.call("py_echo", {"value": {"n": 500}, "undeclared": 1})  # It never reached the rules.
    when = "session.user == 'ann' && session.label == 'audit' && args.value.n > 100 && !has(args.value.token)"
    generation, total = server.inside(lambda: (snapshot_store.generation(), models.Receipt.objects.count()))
    summary = f"Of last week's {total} calls, 2 would now be held. 1 cannot be judged: a rule needs args.value.token"

    printed = dry_run(server, {"draft": {"agents": ["replayed"], "when": when, "action": "ask"}}).stdout
    shown = server.console().post("/new/rule?do=replay", data={"agents": "replayed", "when": when, "action": "ask"})
    assert summary in printed
    assert summary in words(shown)
    for output in (printed, shown.text):
        assert re.findall(r"/receipts/(rcp_\w+)", output) == [receipts[2], receipts[1], receipts[3]]
    assert server.inside(snapshot_store.generation) == generation


def test_the_editor_saves_only_a_valid_rule_and_overwrites_nobody(server):
    console, typed = server.console(), {"name": "mine", "agents": "nobody", "action": "ask", "expires": "60"}
    for wrong, fault in (
        ({"name": "a b"}, "a name takes"),
        ({"name": "pace"}, "already a rule pace"),
        ({"quorum": "two"}, "quorum: it should be a valid integer"),
        ({"expires": "nan"}, "expires: it should be"),
        ({"rate": "often"}, '"10/minute"'),
        ({"when": "args.a >"}, "line 1, column 9"),
    ):
        refused = console.post("/new/rule", data=typed | wrong)
        assert refused.status_code == 422
        assert fault in words(refused)
    denying = {"action": "deny", "tools": "up_drop table, up_[a,b]*,", "version": "1"}
    assert console.post("/new/rule", data=typed).headers["location"] == "/rules/mine"
    assert console.post("/rules/mine/edit", data=typed | denying).status_code == 302
    assert console.post("/rules/mine/edit", data=typed | {"action": "allow", "version": "1"}).status_code == 409
    assert console.post("/rules/mine/remove", data={"version": "1"}).status_code == 409
    stored = server.inside(lambda: models.Rule.objects.values_list("spec", "changed_by").get(name="mine"))
    assert stored == [{"tools": ["up_drop table", "up_[a,b]*"], "agents": ["nobody"], "action": "deny"}, "admin"]
    assert "none would change" in words(console.post("/rules/mine/edit?do=replay-removal", data=typed))
    assert console.post("/rules/mine/remove", data={"version": "2"}).status_code == 302
    assert "/rules/mine" not in console.get("/rules").text


def test_an_admin_types_tries_replays_and_saves_a_rule(server, visit):
    session = server.session("typist")
    big = [session.call("up_add", {"a": a, "b": 1}) for a in (5, 500)][1]
    page = visit(server, "/new/rule?tool=up_add&agent=typist")
    page.fill("[name=name]", "typed")
    page.fill("[name=when]", "args.a > 100 && agnt.name == '<b>'")
    page.wait_for_selector("#checks :text('column 17: there is no variable agnt')")
    page.fill("[name=when]", "args.aa > 100")
    page.wait_for_selector("#checks :text('did you mean a?')")
    page.fill("[name=when]", "args.a > 100")
    page.check("[value=deny]")
    page.fill("[name=sample_arguments]", '{"a": 1}')
    page.press("[name=sample_tool]", "Enter")  # must not save
    page.wait_for_selector("#trial :text('It would run unasked')")
    page.click("button:text-is('Replay')")
    page.wait_for_selector(f"#replay:has-text('1 would now be refused') a[href$='{big['id']}']")
    page.fill("[name=description]", "Too <b>much</b>.")
    page.wait_for_selector("#replay :text('The draft has changed')")
    assert ending(session.call("up_add", {"a": 500, "b": 1})) == RAN
    page.click("button:text-is('Save')")
    page.wait_for_selector(".head :text('Too <b>much</b>.')")
    until(lambda: ending(session.call("up_add", {"a": 500, "b": 1})) == DENIED)
