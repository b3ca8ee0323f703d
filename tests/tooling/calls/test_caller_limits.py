"""The limits on one caller's held calls and open sessions, and the indexes that keep admission cheap."""

from datetime import timedelta

import pytest
from django import db
from django.utils import timezone

from console.filters import ReceiptFilters
from tests.support import copies
from tests.support.hooks import Conversation
from tests.support.prometheus import Scrape
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, until
from tooling import models
from tooling.accounts import credentials
from tooling.core import limits
from tooling.ledger import admission

pytestmark = pytest.mark.long
AGENT = {"groups": ["py", "local"], "hold": 0, "people": ["operator"]}
CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS, "local": {"hooks": True}},
    "agents": dict.fromkeys(("looping", "opening", "doubtful", "calm"), AGENT),
    "rules": {"shell": {"tools": ["local_shell"], "action": "ask"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("limits"), CONFIG) as server:
        yield server


def hold(session, amount):
    return session.call("py_refund", {"amount": amount}, wait=0, key=str(amount))


def own_key(server, agent):
    return server.inside(lambda: credentials.issue("agent", agent, "test", user="operator"))


def test_held_calls_past_the_limit_are_refused_with_a_receipt(server):
    session = server.session("looping")
    first = hold(session, 1)
    server.inside(copies.of_receipt, first["id"], limits.HELD_CALLS - 2)
    assert hold(session, 2)["state"] == "held"

    refused = [hold(session, 3), hold(session.child(), 4), Conversation(server, "looping").shell("ls").receipt]
    assert [ending(receipt) for receipt in refused] == [("refused", "limit_exceeded")] * 3
    assert "limit of 5,000 calls that wait for approval" in refused[0]["error"]["message"]
    until(lambda: Scrape(server)("limit_refusals_total", agent="looping", limit="held_calls") == 3)

    assert hold(session, 1)["id"] == first["id"]
    assert session.call("py_echo")["state"] == "succeeded"
    assert hold(server.session("calm"), 1)["state"] == "held"
    assert Conversation(server, key=own_key(server, "looping")).shell("ls").receipt["state"] == "held"
    server.post(f"/receipts/{first['id']}/deny", {})
    assert hold(session, 5)["state"] == "held"


def test_sessions_past_the_limit_are_not_opened(server):
    session, key = server.session("opening"), server.key("opening")
    server.inside(copies.of_session, session.id, limits.OPEN_SESSIONS)
    refusal = until(lambda: (answer := server.api("POST", "/sessions", {}, by=key)).status_code == 429 and answer)
    assert "limit of 50,000 open sessions" in refusal.json()["detail"]
    assert server.api("POST", "/sessions", {}, by=session.token).status_code == 429
    ask = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert (
        server.http.post(f"{server.url}/mcp", json=ask, headers={"Authorization": f"Bearer {key}"}).status_code == 429
    )
    assert "open sessions" in Conversation(server, "opening").shell("ls").denial
    until(lambda: Scrape(server)("limit_refusals_total", agent="opening", limit="open_sessions") == 4)
    recorded = server.inside(lambda: list(models.Event.objects.filter(kind="session.refused").values_list("data")))
    assert recorded == [[{"agent": "opening", "limit": limits.OPEN_SESSIONS}]]

    assert session.call("py_echo")["state"] == "succeeded"
    assert server.api("POST", "/sessions", {}, by=own_key(server, "opening")).is_success
    server.inside(lambda: models.Session.objects.update(seen_at=timezone.now() - timedelta(hours=25)))
    until(lambda: server.api("POST", "/sessions", {}, by=key).is_success)


def plans():
    """The database's plans for the look-ups of unknown outcomes, of denials and of an error code."""
    with db.connection.cursor() as cursor:
        is_sqlite = db.connection.vendor == "sqlite"
        if not is_sqlite:
            cursor.execute("ANALYZE tooling_receipt")
        explain = "EXPLAIN QUERY PLAN " if is_sqlite else "EXPLAIN "
        cursor.execute(explain + admission._find_unknown(1), ["doubtful", "", "absent"] * 3)
        unknown = str(cursor.fetchall())
    denials = models.Receipt.objects.filter(state="denied", fingerprint="a", finished_at__gt=timezone.now())
    return unknown + denials.explain() + ReceiptFilters(error="timeout")._scan("")[0].explain()


def test_indexes_serve_the_look_ups_that_admission_and_the_error_filter_make(server):
    held = hold(server.session("doubtful"), 1)
    server.inside(copies.of_receipt, held["id"], 2000, state="unknown")
    server.inside(copies.of_receipt, held["id"], 2000, state="denied", finished_at=timezone.now())
    found = server.inside(plans)
    assert "receipt_by_state" not in found
    assert "Seq Scan" not in found
    assert all(f"receipt_{name}" in found for name in ("unknown_call", "unknown_edit", "denied", "by_error")), found
    assert "session_id=?" in found or "Index Cond: (session_id" in found or "receipt_unknown_session" in found
