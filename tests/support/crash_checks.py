"""Compare the ledger of a server that was killed many times with what its callers and its upstream saw."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.server import text

LABEL = "private"
SESSION_BUDGET = 8  # in the writes' `value`
HOOK_BUDGET = 4  # in commands
MAY_HAVE_RUN = ("succeeded", "unknown")


@dataclass
class Observations:
    """What was seen outside the gateway. A write is named by its `key` argument, and a command by its text."""

    answers: dict = field(default_factory=dict)  # of writes: the receipt's id and state, and the result's text
    people: dict = field(default_factory=dict)  # who made each write
    commands: dict = field(default_factory=dict)  # the receipt's id of each that was run and reported
    resends: Counter = field(default_factory=Counter)
    approved: set = field(default_factory=set)
    writes: Counter = field(default_factory=Counter)  # from the upstream's log
    tokens: dict = field(default_factory=dict)  # with which each write reached the upstream


class Stored(NamedTuple):
    """What the gateway has kept."""

    receipts: list  # oldest first
    labelled: list  # the ids of the sessions that have the label
    spent: dict  # by person


def token_of(person):
    return f"upstream-token-of-{person}"


def result_text(receipt):
    return text(receipt["result"]) if receipt.get("state") == "succeeded" and receipt["result"] else None


def _name(receipt):
    return receipt["arguments"]["command" if receipt["via"] == "hook" else "key"]


def _of_writes(stored):
    return [receipt for receipt in stored.receipts if receipt["via"] != "hook"]


def _has_run(observed, receipt):
    if receipt["via"] == "hook":
        return observed.commands.get(_name(receipt)) == receipt["id"]
    return receipt["state"] != "refused" and observed.writes[_name(receipt)] > 0


def _writes(observed, stored):
    by_call = defaultdict(list)
    for receipt in _of_writes(stored):
        if receipt["state"] != "refused":  # A refusal whose answer was lost may be made again.
            by_call[_name(receipt)].append(receipt["state"])
    for name in sorted(by_call.keys() | observed.writes.keys()):
        states, times = by_call[name], observed.writes[name]
        if not states.count("succeeded") <= times <= states.count("succeeded") + states.count("unknown"):
            yield f"{name} was written {times} times, and its receipts say {states}"
        if len(states) > 1:
            yield f"{name} was accepted again: {states}"


def _answers(observed, stored):
    by_id = {receipt["id"]: receipt for receipt in stored.receipts}
    for name, (id, state, result) in observed.answers.items():
        kept = by_id.get(id, {})
        if (kept.get("state"), result_text(kept)) != (state, result):
            yield f"{name} was answered {state} with {result!r}, and its receipt is {kept}"
        elif state == "refused":
            if kept["error"]["code"] != ("denied_by_rule" if name.endswith("leak") else "over_budget"):
                yield f"{name} was refused for no good reason: {kept['error']}"
        elif state not in MAY_HAVE_RUN or result not in (None, f"wrote {name}"):
            yield f"{name} was answered {state} with {result!r}"


def _commands(observed, stored):
    kept = {receipt["id"]: (_name(receipt), receipt["state"]) for receipt in stored.receipts}
    for name, id in observed.commands.items():
        if kept.get(id) != (name, "succeeded"):
            yield f"{name} was run and reported, and its receipt says {kept.get(id)}"


def _approvals(observed, stored):
    approvers = {receipt["id"]: receipt["approver"] for receipt in stored.receipts}
    for id in observed.approved:
        if approvers.get(id) != "approver":
            yield f"The approval of {id} was lost"
    for receipt in stored.receipts:
        if _name(receipt).startswith("held") and _has_run(observed, receipt) and not receipt["approver"]:
            yield f"{_name(receipt)} ran with no approval"


def _credentials(observed, stored):
    for name, person in observed.people.items():
        if observed.writes[name] and observed.tokens.get(name) != token_of(person):
            yield f"{name} was made by {person}, and sent with the token {observed.tokens.get(name)}"


def _budgets(observed, stored):
    """A session's budget is reached, and must hold. A person's is shared by callers, and must add up exactly."""
    ran, counted, by_person = Counter(), Counter(), Counter()
    for receipt in stored.receipts:
        session, amount = receipt["session"], receipt["arguments"].get("value", 1)
        limit = HOOK_BUDGET if receipt["via"] == "hook" else SESSION_BUDGET
        if _has_run(observed, receipt):
            ran[session] += amount
            if ran[session] > limit:
                yield f"{session} spent {ran[session]} of a budget of {limit}"
        if receipt["via"] == "hook":
            continue
        if receipt["state"] in MAY_HAVE_RUN:
            counted[session] += amount
            by_person[receipt["person"]] += amount
        elif receipt["error"] and receipt["error"]["code"] == "over_budget" and counted[session] + amount <= limit:
            yield f"{_name(receipt)} was refused, though {limit - counted[session]} of its budget was left"
    for person, spent in stored.spent.items():
        if spent != by_person[person]:
            yield f"The budget of {person} counts {spent:g}, and their receipts add up to {by_person[person]}"


def _labels(observed, stored):
    due = set()
    for receipt in stored.receipts:
        if _has_run(observed, receipt):
            if _name(receipt).endswith("leak") and receipt["session"] in due:
                yield f"{_name(receipt)} ran, though its session's label should have stopped it"
            due.add(receipt["session"])
    for session in sorted(due - set(stored.labelled)):
        yield f"The label of {session} was lost"


OF_WRITES = (_writes, _answers, _approvals)
ALL = (*OF_WRITES, _commands, _credentials, _budgets, _labels)


def compare(observed, stored, checks=ALL):
    """Gives the violated guarantees, and counts of what happened."""
    faults = [fault for check in checks for fault in check(observed, stored)]
    counts = Counter(
        calls=len(observed.answers),
        commands=len(observed.commands),
        resends=observed.resends.total(),
        approvals=len(observed.approved),
    )
    counts["labelled sessions"] = len(stored.labelled)
    for receipt in stored.receipts:
        if receipt["state"] == "refused":
            counts[f"refused: {receipt['error']['code']}"] += 1
        else:
            counts[f"{'commands ' if receipt['via'] == 'hook' else ''}{receipt['state']}"] += 1
    return faults, counts
