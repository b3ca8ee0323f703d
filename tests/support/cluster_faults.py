"""One fault after another in a cluster under load, judged afterwards by the upstream's own log of writes."""

import itertools
import json
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
import psycopg
import redis

from tests.support import crash_checks, crash_loop
from tests.support.fakes.mcp_server import http_upstream
from tests.support.prometheus import Scrape
from tests.support.raw_mcp_client import RawMcpClient
from tests.support.server import ending, lines, text, until
from tooling.runtime import locks

CALLERS = list(itertools.product(("plain", "held"), ("keyed", "keyless"), ("a", "b")))
MOST_CALLS, PAUSE = 200, 0.7  # of each caller
NOT_RUN = ("failed", "cancelled")


def config(url):
    """Besides a stdio upstream `pipe` and a rule that allows everything."""
    return {
        "upstreams": {
            "store": {"url": url},
            "stuck": {"url": url, "deadline": 3},
        },
        "agents": {"clerk": {"groups": ["store", "stuck", "pipe"], "on_unknown": "continue", "hold": 2}},
        "rules": {
            "echoes": {"tools": ["store_echo"], "action": "allow", "rate": "100/minute"},
            "held": {"tools": ["store_write"], "when": "args.key.startsWith('held')", "action": "ask"},
        },
    }


class Load:
    """Callers that re-send each write until it is answered, and move to the other server when theirs fails them."""

    def __init__(self, cluster):
        self.cluster, self.observed, self.over = cluster, crash_checks.Observations(), threading.Event()

    @contextmanager
    def running(self):
        sessions = [self.cluster.a.session("clerk") for _ in CALLERS]
        with ThreadPoolExecutor(len(CALLERS) + 1) as threads:
            callers = [
                threads.submit(self._call, session, *who) for session, who in zip(sessions, CALLERS, strict=True)
            ]
            approver = threads.submit(self._approve, callers)
            try:
                yield self
            finally:
                self.over.set()
        for work in (*callers, approver):
            work.result()

    def goes_on(self):
        """Wait until every caller has had a new write answered."""
        before = self._answered()
        until(lambda: min((self._answered() - before)[who] for who in CALLERS) >= 2, 40)

    def _answered(self):
        return Counter(tuple(name.split("-")[:3]) for name in list(self.observed.answers))

    def _call(self, session, *who):
        urls = [self.cluster.a.url, self.cluster.b.url][:: 1 if who[2] == "a" else -1]
        for serial in range(MOST_CALLS):
            name, give_up = "-".join([*who, str(serial)]), time.monotonic() + 90
            raw_client = RawMcpClient(self.cluster.a, session.token, "modern", urls=urls)
            while not (answer := self._attempt(raw_client, name)):
                assert time.monotonic() < give_up, f"{name} was never answered"
                self.observed.resends[name] += 1
                time.sleep(0.2)
            self.observed.answers[name] = answer
            if self.over.wait(PAUSE):
                return

    def _attempt(self, raw_client, name):
        meta = {"toolcrib/idempotency-key": name} if "keyed" in name else {}
        call = raw_client.message(
            "tools/call", name="store_write", arguments={"key": name, "seconds": 0.05}, _meta=meta
        )
        with suppress(httpx2.TransportError):
            if (response := raw_client.post(call)).status_code != 503:
                result = json.loads(response.text.strip().splitlines()[-1].removeprefix("data:"))["result"]
                id, state = result["_meta"]["toolcrib/receipt"].values()
                said = result["content"][0]["text"] if state == "succeeded" else None  # A replay adds a note after it.
                return None if state in crash_loop.OPEN else (id, state, said)
        return None

    def _approve(self, callers):
        server = self.cluster.a
        while not all(caller.done() for caller in callers):
            with suppress(httpx2.TransportError):
                for receipt in server.api("GET", "/receipts?state=held").json().get("items", ()):
                    if server.api("POST", f"/receipts/{receipt['id']}/approve", by="approver").is_success:
                        self.observed.approved.add(receipt["id"])
            time.sleep(0.2)


def started(session, tool, log, **arguments):
    receipt = session.call(tool, arguments, wait=0)
    until(lambda: any(arguments["key"] in line for line in lines(log)))
    return receipt


def restart_the_services(cluster, load):
    everyone = cluster.processes()
    cluster.postgres.kill()
    cluster.postgres.start()
    load.goes_on()
    assert cluster.processes() == everyone
    cluster.redis.process.send_signal(signal.SIGSTOP)
    try:
        load.goes_on()  # Approved calls too, with a broker that hangs
    finally:
        cluster.redis.kill()
    load.goes_on()  # and with none at all.
    cluster.redis.start()


def freeze_inside_a_transaction(cluster, session):
    """The server stops just before it is given the lock that every call under its agent's rate needs."""
    with psycopg.connect(cluster.url) as connection:
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [locks.number_of("echoes/clerk")])
        threading.Thread(target=session.call, args=("store_echo", {"text": "late"}), daemon=True).start()
        until(lambda: cluster.rows("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
        session.server.process.send_signal(signal.SIGSTOP)
    assert cluster.rows("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND granted")


def kill_and_freeze(cluster, log):
    """Server b freezes with a write under way and a session's connection. Meanwhile other processes fail too."""
    a, b = cluster.a, cluster.b
    here, there = cluster.session("clerk")
    assert [text(side.call("pipe_counter")["result"]) for side in (there, here)] == ["1", "2"]
    killed = started(here, "store_write", log, key="killed", seconds=600)
    frozen = started(there, "store_write", log, key="frozen", seconds=14)  # Its answer comes during the freeze.
    freeze_inside_a_transaction(cluster, there)
    cluster.workers[1].kill()
    a.restart(signal.SIGKILL)
    hung = started(here, "stuck_write", log, key="hung", seconds=600)
    forwarded = here.call("pipe_counter", wait=0, key="third")  # With no key it could be taken for a re-send.
    assert here.outcome(killed)["state"] == "unknown"
    assert ending(here.outcome(hung)) == ("unknown", "timeout")
    assert here.call("store_echo", {"text": "under the rate"})["state"] == "succeeded"
    assert here.outcome(frozen, wait=40)["state"] == "unknown"
    count, note = text(here.outcome(forwarded)["result"]).splitlines()
    assert count == "1"
    assert "remembered for this session is gone" in note

    b.process.send_signal(signal.SIGCONT)
    assert text(there.call("pipe_counter", key="fourth")["result"]) == "2"  # Its old connection would say 3.
    until(lambda: a.receipt(frozen["id"])["events"][-1]["kind"] == "call.late_outcome")
    assert a.receipt(frozen["id"])["state"] == "unknown"


def passes_through_celery(cluster):
    """A consumer marks a message as unacknowledged when it takes it."""
    session = cluster.b.session("clerk")
    with redis.Redis.from_url(cluster.redis.url, socket_timeout=20) as client:
        until(lambda: client.info()["blocked_clients"] == 3, 40)  # Every live process listens again.
        with client.monitor() as monitor:
            held = session.call("store_write", {"key": "held-last"}, wait=0)
            cluster.b.post(f"/receipts/{held['id']}/approve", by="approver")
            commands = (seen["command"] for seen in itertools.islice(monitor.listen(), 2000))
            assert any(command.startswith("HSET unacked") and held["id"] in command for command in commands)
    assert session.outcome(held)["state"] == "succeeded"
    swept_at = Scrape(cluster.a)("last_sweep_timestamp_seconds")
    until(lambda: Scrape(cluster.a)("last_sweep_timestamp_seconds") > swept_at)


def violations(server, observed, log):
    receipts = [receipt for receipt in crash_loop.all_receipts(server) if receipt["tool"].endswith("_write")]
    # A call that says it did not run is left out, so that a write by it counts as one with no receipt.
    not_run = {receipt["id"] for receipt in receipts if receipt["state"] in NOT_RUN}
    observed.answers = {name: answer for name, answer in observed.answers.items() if answer[0] not in not_run}
    observed.writes.update(json.loads(line)["key"] for line in lines(log))
    stored = crash_checks.Stored([receipt for receipt in receipts if receipt["id"] not in not_run], [], {})
    return crash_checks.compare(observed, stored, crash_checks.OF_WRITES)


def run(cluster, log):
    """Gives the violated guarantees, and counts of what happened. The cluster is left with one worker fewer."""
    with http_upstream("--log", log) as url:
        cluster.a.apply(**config(url))
        with Load(cluster).running() as load:
            load.goes_on()
            restart_the_services(cluster, load)
            try:
                kill_and_freeze(cluster, log)
            finally:
                cluster.b.process.send_signal(signal.SIGCONT)
            load.goes_on()
        passes_through_celery(cluster)
        until(lambda: not any(cluster.b.get(f"/receipts?state={state}")["items"] for state in crash_loop.OPEN))
        return violations(cluster.a, load.observed, log)
