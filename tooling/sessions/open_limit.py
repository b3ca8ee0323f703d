"""Limit the sessions that one agent, or one person's use of it, keeps open."""

import threading
import time
from dataclasses import dataclass
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from tooling.core import limits
from tooling.core.errors import Busy
from tooling.ledger import events
from tooling.models import Session
from tooling.models.sessions import is_open
from tooling.runtime.cache import Cache
from tooling.telemetry import metrics

# Many clients never end a session. Counting their old ones would in time lock out an agent that does nothing wrong.
USED_WITHIN = timedelta(hours=24)
RECOUNT_SECONDS = 1  # Counting many sessions costs more than opening one.
EVENT_SECONDS = 60


@dataclass
class _Count:
    sessions: int = 0
    recount_at: float = 0  # by the monotonic clock
    next_event_at: float = 0


class OpenLimit:
    """Counts open sessions in the database every second, and those that this process opens in between."""

    def __init__(self) -> None:
        self._counts: Cache[_Count] = Cache("open_sessions", 4096)
        self._lock = threading.Lock()

    def count_or_refuse(self, new: Session) -> None:
        """Count a session that is about to be stored, or raise Busy. Call this outside its transaction."""
        count = self._counts.make((new.agent, new.person), _Count)
        if time.monotonic() >= count.recount_at:
            recent = Session.objects.filter(is_open(), seen_at__gt=timezone.now() - USED_WITHIN)
            count.sessions = recent.filter(agent=new.agent, person=new.person).count()
            count.recount_at = time.monotonic() + RECOUNT_SECONDS
        with self._lock:
            if count.sessions < limits.OPEN_SESSIONS:
                count.sessions += 1
                return
        metrics.limit_refusals.add(new.agent, "open_sessions")
        if time.monotonic() >= count.next_event_at:
            count.next_event_at = time.monotonic() + EVENT_SECONDS
            data = {"agent": new.agent, "limit": limits.OPEN_SESSIONS} | ({"person": new.person} if new.person else {})
            with transaction.atomic():
                events.record("session.refused", data, subject=f"agents.{new.agent}")
        raise Busy(
            f"{limits.holder(new.agent, new.person)} is at its limit of {limits.OPEN_SESSIONS:,} open sessions that"
            " were used in the last 24 hours, so none was opened. End those that are finished, or use one again."
        )


current = OpenLimit()
