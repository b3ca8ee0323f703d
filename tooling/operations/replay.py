"""Replay the ledger's recent calls under a changed configuration."""

import functools
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import Case, IntegerField, JSONField, Q, QuerySet, TextField, When
from django.db.models.functions import Cast, JSONArray
from django.utils import timezone

from tooling.core import budgets, ids, jsontext, rule_replay
from tooling.core.authorization import SessionFacts
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.receipt_states import NOT_RUN, State
from tooling.core.replay_simulation import Recorded
from tooling.core.rule_replay import Replay
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Person, Receipt, Session
from tooling.operations.replay_history import LedgerHistory

PERIOD = timedelta(days=7)
MOST_CALLS = 100_000
# A call that was refused for any other reason would have been refused whatever the rules said.
_REFUSALS_BY_RULES = ("denied_by_rule", "approval_unreachable", "rate_limited", "over_budget", "denied")


def of_recent_calls(before: ConfigSnapshot, after: ConfigSnapshot) -> Replay:
    """Count the calls of the last week, up to MOST_CALLS, that `after` would decide differently from `before`."""
    start = timezone.now() - PERIOD
    week = Receipt.objects.filter(id__gte=ids.floor("rcp", start))
    past_the_limit = list(week.order_by("-id").values_list("id", "created_at")[MOST_CALLS : MOST_CALLS + 1])
    calls, earlier = week, Receipt.objects.filter(id__lt=ids.floor("rcp", start))
    for last_left_out, at in past_the_limit:
        calls, earlier, start = week.filter(id__gt=last_left_out), Receipt.objects.filter(id__lte=last_left_out), at
    window = max((budgets.limit(rule)[1] for rule in (*before.rules, *after.rules) if rule.spec.budget), default=0)
    earlier = earlier.filter(id__gte=ids.floor("rcp", start - timedelta(seconds=window)))
    history = LedgerHistory()
    found = rule_replay.replay(before, after, _recorded(calls), history, _recorded(earlier) if window else ())
    found.period = "the last {}" if past_the_limit else "last week's {}"
    return found


def _recorded(receipts: QuerySet[Receipt]) -> Iterator[Recorded]:
    @functools.cache
    def lineage(session_id: str | None) -> tuple[SessionFacts, ...]:
        session = Session.objects.filter(id=session_id).first() if session_id else None
        if session is None:
            return ()
        return SessionFacts(session.id, session.label, session.user), *lineage(session.parent_id)

    @functools.cache
    def person(name: str | None) -> PersonFacts:
        found = Person.objects.filter(username=name).first() if name else None
        return found.facts if found else NOBODY

    is_plain = Q(state=State.SUCCEEDED, approval__isnull=True)
    rows = receipts.order_by("id").values_list(
        *("id", "created_at", "agent", "tool_key", "session_id", "session__label", "user", "session__parent"),
        *("person", "key_id"),
        Cast("arguments", TextField()),  # Most are never parsed.
        Case(When(~is_plain, then=JSONArray(*map(_as_text, _Ending._fields))), output_field=JSONField()),
    )
    for row in rows[:MOST_CALLS].iterator(200):
        id, at, agent, key, session, label, user, parent, name, key_id, arguments, ending = row
        sessions = (SessionFacts(session, label, user or ""), *lineage(parent))
        call = Recorded(id, at.timestamp(), agent, key, arguments, sessions, person(name), key_id or "")
        yield _with_ending(call, _Ending(*ending), at) if ending else call


class _Ending(NamedTuple):
    """The columns, as text, of a call that was held or did not succeed. Most calls need none of them."""

    state: str
    error_code: str
    approval: str | None
    version: str
    step: str
    in_doubt: str
    started_at: str | None
    finished_at: str | None


def _as_text(column: str) -> Cast:
    return Cast(Cast(column, IntegerField()) if column == "in_doubt" else column, TextField())


def _with_ending(call: Recorded, ending: _Ending, at: datetime) -> Recorded:
    """Add whether the call reached the rules, was held or edited, and gave its amounts back."""
    state, code = ending.state, ending.error_code
    if state == State.REFUSED and code not in _REFUSALS_BY_RULES:
        call = call._replace(tool_key="")
    if int(ending.version) > 1:  # The rules judged what the agent sent, and not what an approver made of it.
        original = jsontext.dumps(jsontext.loads(ending.approval or "")["edit"]["original"])
        call = call._replace(
            arguments=original, edit=(_seconds(ending.started_at or ending.finished_at, at), call.arguments)
        )
    was_admitted = state != State.REFUSED or int(ending.step) > 0
    if state in (State.DENIED, State.EXPIRED) or code == "denied":
        call = call._replace(denied_at=_seconds(ending.finished_at, at))
    elif state == State.FAILED or (was_admitted and state in NOT_RUN and not int(ending.in_doubt)):
        call = call._replace(failed_at=_seconds(ending.finished_at, at))
    was_held = was_admitted and '"needs"' in (ending.approval or "")
    return call._replace(was_held=was_held, was_denied=state == State.DENIED)


def _seconds(stored: str | None, default: datetime) -> float:
    """Return the time of a column that was read as text. SQLite's has no zone, and is in UTC."""
    at = datetime.fromisoformat(stored) if stored else default
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp()
