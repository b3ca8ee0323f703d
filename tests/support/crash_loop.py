"""Kill a server again and again under load, then have `crash_checks` compare its ledger with what really ran."""

import itertools
import json
import random
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

from tests.support import crash_checks
from tests.support.crash_checks import HOOK_BUDGET, LABEL, SESSION_BUDGET, Observations, Stored, result_text
from tests.support.fakes.mcp_server import META, http_upstream
from tests.support.hooks import Conversation
from tests.support.server import ERAS, Session, Toolcrib, lines, until

# With the most passes that each is given before the kill.
POINTS = {
    "before_accept": 20, "after_accept": 20, "after_claim": 3, "before_send": 20, "after_send": 20, "after_settle": 20,
    "in_seal": 1,
}  # fmt: skip
CALLERS = [(keyed, held) for keyed in (True, False) for held in (False, False, True)]
OPEN = ("held", "queued", "running")
PEOPLE = ("ann", "bob")
# Sessions are short, so that kills keep meeting a first label and the end of a budget.
CALLS_A_SESSION = 6


def run(folder, kills, seed):
    """Gives the violated guarantees, and counts of what happened."""
    writes, requests, tokens = (Path(folder) / name for name in ("writes.log", "requests.log", "tokens"))
    tokens.write_text("\n".join(map(crash_checks.token_of, ("admin", *PEOPLE))))
    observed, over = Observations(), threading.Event()
    with (
        http_upstream("--log", writes, "--access-log", requests, "--token", f"@{tokens}") as url,
        Toolcrib(folder, _config(url), users={name: ["member", "team"] for name in PEOPLE}) as server,
    ):
        keys = _connect_people(server)
        server.stop()
        with ThreadPoolExecutor(len(CALLERS) + 2) as threads:
            load = Load(server, keys, observed, over)
            work = [threads.submit(load.write, number, seed) for number in range(len(CALLERS))]
            work.append(threads.submit(load.converse))
            work.append(threads.submit(_approve, server, observed, work.copy()))
            try:
                _kill(server, kills, random.Random(seed))
                server.start()
            finally:
                over.set()
        for done in work:
            done.result()
        until(lambda: not _open_calls(server), 30)
        observed.writes.update(json.loads(line)["key"] for line in lines(writes))
        observed.tokens = _tokens_by_call(requests)
        faults, counts = crash_checks.compare(observed, Stored(all_receipts(server), *server.inside(_labels_and_spent)))
        verified = server.run("ledger", "verify", check=False)
        return faults + [verified.stdout + verified.stderr] * bool(verified.returncode), counts


def _config(url):
    personal = {"per_person": True, "headers": {"Authorization": "Bearer ${person:TOKEN}"}}
    write, shell = {"tools": ["store_write"]}, {"tools": ["local_shell"]}
    return {
        "upstreams": {
            "store": {"url": url, "labels": [LABEL], **personal},
            "local": {"hooks": True, "labels": [LABEL]},
        },
        "agents": {"clerk": {"groups": ["store", "local"], "people": ["team"], "on_unknown": "continue"}},
        "rules": {
            "plain": {"action": "allow"},
            "held": write | {"when": "args.key.startsWith('held')", "action": "ask"},
            "held-command": shell | {"when": "args.command.startsWith('held')", "action": "ask"},
            "leak": write | {"when": f"args.key.endsWith('leak') && '{LABEL}' in session.labels", "action": "deny"},
            "session": write | {"budget": f"{SESSION_BUDGET}/day", "amount": "args.value", "per": "session"},
            "person": write | {"budget": "100000000/day", "amount": "args.value", "per": "person"},
            "commands": shell | {"budget": f"{HOOK_BUDGET}/day", "per": "session"},
        },
    }


def _connect_people(server):
    """Store each person's own token for the upstream, and give their keys."""
    for name in ("admin", *PEOPLE):
        body = {"secrets": {"TOKEN": crash_checks.token_of(name)}}
        server.api("PUT", "/me/connections/store", body, by=name).raise_for_status()
    server.post("/upstreams/store/sync")
    return {name: server.inside(_personal_key, name) for name in PEOPLE}


def _personal_key(name):
    from tooling.accounts import credentials

    return credentials.issue("agent", "clerk", "test", user=name)


def _labels_and_spent():
    """The sessions that have the label, and what each person's budget will count against their next call."""
    from tooling.ledger.counters import GIVEN_BACK
    from tooling.models import BudgetTotal, BudgetUse, SessionLabel

    def spent(key):
        given_back = BudgetUse.objects.filter(key=key, at=GIVEN_BACK).values_list("amount", flat=True)
        return (int(BudgetTotal.objects.get(key=key).spent) - sum(given_back)) / 1_000_000

    labelled = list(SessionLabel.objects.filter(name=LABEL).values_list("root_id", flat=True))
    return labelled, {name: spent(f"person/person:{name}") for name in PEOPLE}


def _open_calls(server):
    """A hook's receipt whose answer was lost stays `running` until its deadline, since no report will come."""
    receipts = (receipt for state in OPEN for receipt in all_receipts(server, state=state))
    return [receipt for receipt in receipts if (receipt["via"], receipt["state"]) != ("hook", "running")]


def _tokens_by_call(log):
    calls = (request for request in map(json.loads, lines(log)) if request.get("method") == "tools/call")
    return {call["params"]["arguments"]["key"]: call["token"].removeprefix("Bearer ") for call in calls}


def _kill(server, kills, chance):
    """Each named point in turn, with a kill at a random moment after every second one."""
    points = itertools.cycle(POINTS)
    for number in range(kills):
        if number % 3 == 2:
            server.start()
            time.sleep(chance.uniform(0, 0.5))
            server.stop(signal.SIGKILL)
            continue
        point = next(points)
        fault = {"TOOLCRIB_TEST_KILL_AT": f"{point}:{chance.randint(1, POINTS[point])}"}
        server.process = server.spawn("serve", "--port", server.port, env=fault)
        assert server.process.wait(90) == -signal.SIGKILL, server.log


class Load:
    """The callers. Each re-sends a request until it is answered, and goes on until the kills are `over`."""

    def __init__(self, server, keys, observed, over):
        self.server, self.keys, self.observed, self.over = server, keys, observed, over

    def write(self, number, seed):
        """Make writes in one session after another. A session's last write is one that its label must stop."""
        (keyed, held), chance = CALLERS[number], random.Random(f"{seed}/{number}")
        person, send = PEOPLE[number % len(PEOPLE)], _with_key if keyed else _without_key
        for serial in itertools.count():
            session = self._answered("", _open_session, self.server, self.keys[person])
            for step in (*range(CALLS_A_SESSION - 1), "leak"):
                name = f"{'held' if held else 'plain'}-{'keyed' if keyed else 'keyless'}-{number}-{serial}-{step}"
                amount = 0 if step == "leak" else chance.randint(1, 3)
                arguments = {"key": name, "value": amount, "seconds": chance.choice([0, 0.01, 0.05])}
                self.observed.people[name] = person
                self.observed.answers[name] = self._answered(name, _ended, send, session, arguments)
            self._answered("", self.server.api, "DELETE", f"/sessions/{session.id}", by=session.token)
            if self.over.is_set():
                return

    def converse(self):
        """Be a coding agent: ask before each command, count it as run if nothing objects, and report it."""
        for serial in itertools.count():
            conversation = Conversation(self.server, key=self.keys[PEOPLE[0]])
            for step in range(HOOK_BUDGET + 1):
                name = f"{'held' if step == 1 else 'plain'}-command-{serial}-{step}"
                call = {"tool_name": "Bash", "tool_input": {"command": name}, "tool_use_id": uuid.uuid4().hex}
                id, may_run = self._answered(name, _before_command, conversation, call)
                if may_run:
                    self.observed.commands[name] = id
                    self._answered(name, _post_hook, conversation, "PostToolUse", call)
            if self.over.is_set():
                return

    def _answered(self, name, send, *args, **kwargs):
        give_up = None
        while True:
            try:
                if answer := send(*args, **kwargs):
                    return answer
                self.observed.resends[name] += bool(name)
            except httpx2.ConnectError:
                pass
            except httpx2.TransportError:
                self.observed.resends[name] += bool(name)
            give_up = give_up or (self.over.is_set() and time.monotonic() + 40)
            assert not give_up or time.monotonic() < give_up, f"{name or send} was never answered"
            time.sleep(0.1)


def _open_session(server, key):
    return Session(server, server.post("/sessions", {}, by=key))


def _ended(send, session, arguments):
    answer = send(session, arguments)
    return None if answer[1] in OPEN else answer


def _before_command(conversation, call):
    """The receipt's id and whether the command may run, or None if the agent is to ask again."""
    response = conversation.post("PreToolUse", **call).raise_for_status()
    if "toolcrib-error" in response.headers or "waits for a person" in response.text:
        return None
    return response.headers["toolcrib-receipt"], response.json() == {}


def _post_hook(conversation, event, fields):
    return conversation.post(event, **fields).is_success


def _with_key(session, arguments):
    receipt = session.call("store_write", arguments, key=arguments["key"])
    return receipt["id"], receipt["state"], result_text(receipt)


def _without_key(session, arguments):
    meta = {META + "protocolVersion": ERAS["modern"], META + "clientCapabilities": {}}
    params = {"name": "store_write", "arguments": arguments, "_meta": meta}
    headers = {
        "Authorization": f"Bearer {session.token}", "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": ERAS["modern"], "Mcp-Method": "tools/call", "Mcp-Name": "store_write",
    }  # fmt: skip
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    response = session.server.http.post(f"{session.server.url}/mcp", json=request, headers=headers)
    result = json.loads(response.text.strip().splitlines()[-1].removeprefix("data:"))["result"]
    receipt = result["_meta"]["toolcrib/receipt"]
    return receipt["id"], receipt["state"], result["content"][0]["text"] if receipt["state"] == "succeeded" else None


def _approve(server, observed, callers):
    while not all(caller.done() for caller in callers):
        try:
            for receipt in server.get("/receipts?state=held")["items"]:
                if server.api("POST", f"/receipts/{receipt['id']}/approve", by="approver").is_success:
                    observed.approved.add(receipt["id"])
        except httpx2.TransportError:
            pass
        time.sleep(0.05)


def all_receipts(server, **filters):
    found, cursor = [], ""
    while cursor is not None:
        page = server.get("/receipts", params={"limit": 200, "cursor": cursor, **filters})
        found, cursor = found + page["items"], page["next"]
    return found[::-1]
