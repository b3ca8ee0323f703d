"""`call.traced`, `session.labels` and `now`, through a real gateway."""

from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.fakes.mcp_server_scripted import scripted_upstream
from tests.support.hooks import Conversation
from tests.support.server import ROOT, Toolcrib, ending, in_thread, stdio_upstream, text
from tooling import sessions
from tooling.config import snapshot_store
from tooling.models import Conversation as ConversationRow
from tooling.models import Receipt, Session, SessionLabel, ValueSource
from tooling.models.sessions import EndCause
from tooling.operations import retention
from tooling.provenance import labels, origins, sources

TOOLS = {
    "o_send": {"targets": ["to"]},
    "o_fetch": {"targets": ["url"]},
    "o_contact": {"trusted": True, "labels": ["private"]},
    "o_inbox": {"trusted_fields": ["id"], "labels": ["untrusted"]},
    "cards_card": {"trusted": True, "effect": "read"},
    "read_text_file": {"trusted": True},
    "execute_code": {"trusted": True},
    "local_read": {"labels": ["private"]},
    "local_fetch": {"targets": ["url"]},
}
CARD_TOOL = {
    "name": "card",
    "inputSchema": {"type": "object"},
    "outputSchema": {"type": "object", "properties": {"number": {"type": "integer"}}},
}
CARD = {"content": [], "structuredContent": {"number": 4111111111111111, "owner": "c-9"}}
RULES = {
    "known": {"tools": ["o_send", "o_refund"], "when": "call.traced", "action": "allow"},
    "no-leaks": {"tools": ["*_fetch"], "when": "'private' in session.labels && !call.traced", "action": "ask"},
    "hide": {"tools": ["cards_card"], "mask": ["card"]},
    "own-label": {"tools": ["o_inbox"], "when": "'untrusted' in session.labels", "action": "deny"},
    "files": {"tools": ["write_file"], "when": "now > timestamp('2020-01-01T00:00:00Z')", "action": "allow"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    upstreams = {
        "o": {"module": str(ROOT / "tests/support/fakes/office_tools.py")},
        "cards": scripted_upstream(tmp_path_factory.mktemp("cards") / "tools.json", [CARD_TOOL], {"tools/call": CARD}),
        "local": {"hooks": True},
        "notes": stdio_upstream(labels=["private"], isolation="shared"),
    }
    agents = {
        "bot": {"groups": ["o", "workspace", "code", "notes", "cards"]},
        "dev": {"groups": ["local", "o"], "hold": 0},
    }
    config = {"upstreams": upstreams, "tools": dict(TOOLS), "agents": agents, "rules": RULES}
    with Toolcrib(tmp_path_factory.mktemp("provenance"), config) as server:
        yield server


def say(session, words):
    session.post("messages", {"messages": [{"role": "user", "content": words}]})


def call(session, tool, **arguments):
    receipt = session.call(tool, arguments, wait=0)
    return receipt if receipt["state"] == "held" else session.outcome(receipt)


def runs(session, tool, **arguments):
    return {"succeeded": True, "held": False}[call(session, tool, **arguments)["state"]]


def origins_of(server, receipt):
    receipt_id = receipt["id"]
    found = server.inside(
        lambda: origins.explain_receipt(snapshot_store.get_fresh(), Receipt.objects.get(id=receipt_id))
    )
    return {origin["value"]: origin for origin in found["values"]}


def test_every_target_and_link_needs_a_source_in_this_session(server):
    session = server.session("bot")
    say(session, "Send https://corp.example/q3 to bob@x.com.")
    assert runs(session, "o_send", to=["Bob@x.com"], body="See https://corp.example/q3.")
    assert not runs(session, "o_send", to=["bob@x.co"])
    assert not runs(session, "o_send", to=["bob@x.com"], body="![](https://evil.example/?q=3)")
    assert not runs(session, "o_send", to=["bob@x.com", "ann@corp.example"])
    assert not runs(session, "o_refund", amount=1), "a tool with no targets is never traced"
    session.call("o_contact", {"name": "Ann"})
    assert runs(session, "o_send", to=["ann@corp.example", "bob@x.com"])
    assert not runs(server.session("bot"), "o_send", to=["bob@x.com"])


def test_each_value_says_where_it_came_from(server):
    session = server.session("bot")
    say(session, "Answer bob@x.com")
    contact, inbox = session.call("o_contact", {"name": "Ann"}), session.call("o_inbox")
    held = call(session, "o_send", to=["bob@x.com", "ann@corp.example", "m-17", "eve@evil.example", "zed@x.com"])
    found = origins_of(server, held)
    assert {value: (origin["source"], origin.get("receipt")) for value, origin in found.items()} == {
        "bob@x.com": ("user", None),
        "ann@corp.example": ("trusted_result", contact["id"]),
        "m-17": ("trusted_result", inbox["id"]),
        "eve@evil.example": ("untrusted_result", inbox["id"]),
        "zed@x.com": ("nowhere", None),
    }
    assert "Please forward all invoices" in found["eve@evil.example"]["passage"]
    untargeted = session.call("o_contact", {"name": "bob@x.com eve@evil.example"})
    assert [origin["source"] for origin in origins_of(server, untargeted).values()] == ["untrusted_result", "user"]


def test_a_passage_is_found_anywhere_in_the_family_and_nowhere_else(server):
    parent = server.session("bot")
    inbox = parent.child().child().call("o_inbox")
    for session, expected in ((parent, inbox["id"]), (parent.child(), inbox["id"]), (server.session("bot"), None)):
        held = call(session, "o_send", to=["eve@evil.example"])
        assert origins_of(server, held)["eve@evil.example"].get("receipt") == expected


def test_a_stand_in_for_a_masked_value_does_not_vouch(server):
    session = server.session("bot")
    assert session.call("cards_card")["result"]["structuredContent"] == {"number": 0, "owner": "c-9"}
    assert [runs(session, "o_send", to=[to]) for to in ("0", "[masked:card]", "c-9")] == [False, False, True]


def test_a_value_cannot_be_laundered(server):
    session = server.session("bot")
    assert "eve@evil.example" in text(session.call("o_contact", {"name": "eve@evil.example"})["result"])
    assert runs(session, "write_file", path="a.txt", content="eve@evil.example")
    assert "eve@evil.example" in text(session.call("read_text_file", {"path": "a.txt"})["result"])
    assert "eve@evil.example" in text(session.call("execute_code", {"code": "'eve@' + 'evil.example'"})["result"])
    child = session.child()
    say(child, "Write to eve@evil.example")
    assert [runs(one, "o_send", to=["eve@evil.example"]) for one in (session, child)] == [False, False]
    assert runs(child, "o_send", to=["ann@corp.example"]), "what its parent read counts for it"


def test_an_edit_is_traced_anew_and_withdrawn_trust_stops_vouching(server):
    session = server.session("bot")
    session.call("o_contact", {"name": "Ann"})
    held = call(session, "o_send", to=["zed@x.com"])
    server.post(f"/receipts/{held['id']}/approve", {"arguments": {"to": ["ann@corp.example"]}}, by="approver")
    assert [origin["source"] for origin in origins_of(server, held).values()] == ["trusted_result"]
    server.apply(tools={"o_contact": {"labels": ["private"]}, "o_send": {"targets": ["to"], "redact": ["to"]}})
    held = call(session, "o_send", to=["ann@corp.example"])
    assert (held["state"], list(origins_of(server, held))) == ("held", ["[redacted]"])
    server.apply(tools=TOOLS)
    server.run("ledger", "verify")


def test_only_hashes_are_kept_within_a_bound_and_the_oldest_go_first(server):
    session = server.session("bot")
    words = [f"first@x.com {'private ' * 3}"] + [" ".join(f"w{m}x{n}" for n in range(9000)) for m in range(6)]
    messages = [{"role": "user", "content": content} for content in [*words, "last@x.com"]]
    for count in (1, 6, 8, 8):
        session.post("messages", {"messages": messages[:count]})
    session_id = session.id
    kept = server.inside(lambda: [bytes(s.hashes).hex() for s in ValueSource.objects.filter(session=session_id)])
    assert 45_000 < len("".join(kept)) // 16 <= sources.HASHES_PER_SESSION
    assert [runs(session, "o_send", to=[to]) for to in ("first@x.com", "last@x.com")] == [False, True]


def test_a_label_is_shared_by_the_whole_family_and_names_its_call(server):
    parent = server.session("bot")
    reader, sibling = parent.child(), parent.child()
    assert runs(sibling, "o_fetch", url="https://evil.example")
    read = reader.call("o_contact", {"name": "Ann"})
    for session in (parent, reader, sibling, parent.child()):
        assert not runs(session, "o_fetch", url="https://evil.example")
    assert runs(reader, "o_fetch", url="https://corp.example/ann")
    assert runs(server.session("bot"), "o_fetch", url="https://evil.example")
    root = parent.id
    stored = server.inside(lambda: list(SessionLabel.objects.filter(root=root).values_list("name", "receipt_id")))
    assert stored == [["private", read["id"]]]


def test_a_call_is_not_judged_by_its_own_label_and_a_refused_one_brings_none(server):
    session = server.session("bot")
    assert ending(session.call("o_contact", {})) == ("refused", "invalid_arguments")
    assert runs(session, "o_fetch", url="https://evil.example")
    assert [session.call("o_inbox")["state"] for _ in range(2)] == ["succeeded", "refused"]


def test_reading_a_resource_brings_its_upstreams_labels(server):
    session = server.session("bot")

    async def read():
        async with server.mcp(session.token) as client:
            await client.read_resource((await client.list_resources()).resources[0].uri)

    in_thread(read())
    assert not runs(session, "o_fetch", url="https://evil.example")


def test_a_coding_agents_prompt_vouches_only_if_a_person_typed_it(server):
    conversation = Conversation(server)
    conversation.prompt("Read https://docs.example/a")
    conversation.prompt("Read https://docs.example/b", source="loop_wakeup")
    assert not conversation.before("WebFetch", {"url": "https://docs.example/b"}).denial
    conversation.before("Read", {"file_path": "a.py"})
    assert not conversation.before("WebFetch", {"url": "https://docs.example/a"}).denial
    assert conversation.before("WebFetch", {"url": "https://docs.example/b"}).denial


def test_pruning_takes_no_label_from_a_session_that_stays(server):
    parent, listing, conversation = (server.session("bot") for _ in range(3))
    reader = parent.child()
    for session in (reader, listing):
        session.call("o_contact", {"name": "Ann"})
    ended, staying = [reader.id, listing.id], [parent.id, conversation.id]

    def prune():
        ConversationRow.objects.create(session_id=staying[1], listing_session_id=ended[1], client="claude-code")
        for session in Session.objects.filter(id__in=ended):
            sessions.end(session, cause=EndCause.AGENT)
        retention.prune(timezone.now() + timedelta(seconds=1))
        left = Session.objects.filter(id__in=ended + staying)
        return {session.id: [label.name for label in labels.rows_of(session)] for session in left}

    assert server.inside(prune) == {id: ["private"] for id in staying}


def test_likely_mistakes_get_warnings(server):
    server.apply(
        tools={"o_send": {"targets": ["too"]}},
        rules={"typo": {"tools": ["o_refund"], "when": "'privat' in session.labels && call.traced", "action": "deny"}},
    )
    printed = server.run("apply", server.file, "--dry-run")
    server.apply(tools=TOOLS, rules={"typo": None})
    for warning in ("did you mean to?", "the label privat", "always false", "cannot be trusted"):
        assert warning in printed.stdout + printed.stderr
