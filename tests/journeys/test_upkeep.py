"""Two processes on PostgreSQL: which does the upkeep, how they wake each other, and what they lock."""

import signal
from contextlib import ExitStack

import psycopg
import pytest
from mcp.client.oauth import StoreKey

from tests.support.cluster import Cluster, on_another_host
from tests.support.server import PYTHON_TOOLS, Toolcrib, stdio_upstream, until
from tests.support.services import Postgres
from tooling import models
from tooling.accounts import credentials, users
from tooling.config import snapshot_store
from tooling.ledger import events
from tooling.runtime import concurrency, wakeups
from tooling.upstreams.oauth_store import TokenStore

pytestmark = pytest.mark.long

CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS, "pipe": stdio_upstream()},
    "agents": {"bot": {"groups": ["py", "pipe"]}},
    "rules": {
        "pipe": {"tools": ["pipe_*"], "action": "allow"},
        "brief": {"tools": ["py_refund"], "action": "ask", "expires": 1},
    },
}
LISTENERS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """`a` is the older, and so the leader."""
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        env = {"TOOLCRIB_DATABASE_URL": postgres.new_database(), "TOOLCRIB_SECRET_KEY": "the same dummy secret on both"}
        a = stack.enter_context(Toolcrib(tmp_path_factory.mktemp("upkeep"), CONFIG, env=env))
        b = on_another_host(a, "b")
        stack.callback(b.stop)
        b.start()
        yield Cluster(a=a, b=b)


def wakeups_during(pair, work):
    with psycopg.connect(pair.url, autocommit=True) as connection:
        connection.execute(f"LISTEN {wakeups.CHANNEL}")
        work()
        return {name for heard in connection.notifies(timeout=0.5) for name in heard.payload.split()[1:]}


def test_a_handed_over_call_wakes_both_processes_and_a_plain_call_wakes_none(pair):
    here, there = pair.session("bot")
    there.call("pipe_counter")
    until(lambda: {"handed_over", "receipts"} <= wakeups_during(pair, lambda: here.call("pipe_counter")))
    assert wakeups_during(pair, lambda: [session.call("py_echo") for session in (here, there)]) == set()


def test_calls_are_handed_over_without_the_listeners_which_then_reconnect(pair):
    here, there = pair.session("bot")
    there.call("pipe_counter")
    before = set(pair.rows(LISTENERS))
    assert pair.rows(f"SELECT pg_terminate_backend(pid) FROM ({LISTENERS}) AS listeners") == [(True,)] * 2
    assert here.call("pipe_counter")["state"] == "succeeded"
    until(lambda: len(set(pair.rows(LISTENERS)) - before) == 2)


def test_sealing_and_oauth_records_do_not_wait_for_a_change_of_configuration(pair):
    with psycopg.connect(pair.url) as change:
        change.execute("UPDATE tooling_installation SET generation = generation")
        pair.a.inside(lambda: events.record("test") and None)
        until(lambda: pair.rows("SELECT MAX(id) = (SELECT MAX(last) FROM tooling_seal) FROM tooling_event")[0][0], 12)
        assert pair.a.inside(store_an_oauth_record)


def store_an_oauth_record():
    return concurrency.run(
        TokenStore().compare_and_set(StoreKey(kind="pending_authorization", id="a"), None, "{}", None)
    )


def test_a_revoked_key_or_a_new_approver_reloads_no_tool(pair):
    def change():
        credentials.issue("agent", "bot", "admin")
        first = snapshot_store.get_fresh()
        credentials.revoke(models.Credential.objects.latest("id").id, "admin")
        second = snapshot_store.get_fresh()
        users.add("newcomer", "approver", "admin")
        third = snapshot_store.get_fresh()
        return {
            "same tools": first.tools is second.tools is third.tools,
            "same credentials": first.serial == second.serial,
            "same catalogs": [first.content_serial == later.content_serial for later in (second, third)],
        }

    assert pair.a.inside(change) == {"same tools": True, "same credentials": False, "same catalogs": [True, False]}


def test_the_other_process_takes_over_from_a_frozen_leader_before_its_lease_ends(pair):
    _, there = pair.session("bot")
    pair.a.process.send_signal(signal.SIGSTOP)
    try:
        assert there.outcome(there.call("py_refund", {"amount": 5}, wait=0))["state"] == "expired"
        assert len(pair.processes()) == 2
    finally:
        pair.a.process.send_signal(signal.SIGCONT)
