"""Replay the ledger's recent calls under a changed configuration."""

import functools
import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast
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

    rows = receipts.order_by("id").values_list(
        *("id", "created_at", "agent", "tool_key", "state", "error_code"),
        *("session_id", "session__label", "user", "session__parent", "person"),
        Cast("arguments", TextField()),  # Most are never parsed.
        Cast("approval", TextField()),
        *("version", "step", "key_id", "in_doubt"),
        # As text, since only a few calls need these times, and parsing them all would slow every replay.
        *(Cast(name, TextField()) for name in ("started_at", "finished_at")),
    )
    for row in rows[:MOST_CALLS].iterator(200):
        id, at, agent, key, state, code, session, label, user, parent, name, arguments, approval = row[:13]
        version, step, key_id, in_doubt, started, finished = row[13:]
        edit = None
        if version > 1:  # The rules judged what the agent sent, and not what an approver made of it.
            edit = _seconds(started or finished, at), arguments
            arguments = jsontext.dumps(jsontext.loads(approval)["edit"]["original"])
        was_admitted = state != State.REFUSED or step > 0
        reached_rules = state != State.REFUSED or code in _REFUSALS_BY_RULES
        was_denied = state in (State.DENIED, State.EXPIRED) or code == "denied"
        failed = not was_denied and (state == State.FAILED or (was_admitted and state in NOT_RUN and not in_doubt))
        yield Recorded(
            *(id, at.timestamp(), agent, key if reached_rules else "", arguments),
            (SessionFacts(session, label, user or ""), *lineage(parent)),
            person(name),
            key_id or "",
            was_admitted and '"needs"' in (approval or ""),
            _seconds(finished, at) if failed else math.inf,
            _seconds(finished, at) if was_denied else math.inf,
            edit,
        )


def _seconds(stored: str | None, default: datetime) -> float:
    """Return the time of a column that was read as text. SQLite's has no zone, and is in UTC."""
    at = datetime.fromisoformat(stored) if stored else default
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp()
