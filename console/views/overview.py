"""The first page: what needs a person now, then how the calls of a chosen range went."""

import html
import time
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models import Count, Min
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.utils.html import strip_tags

from console.presenters import held_calls
from console.presenters.charts import Axis
from console.presenters.events import EventSummary
from console.presenters.traffic import Traffic
from console.views.base import PageRequest, page
from tooling.config import snapshot_store
from tooling.core import time_buckets
from tooling.core.errors import RequestError
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot
from tooling.core.time_buckets import RANGES
from tooling.models import Credential, Event, Person, Receipt
from tooling.models.accounts import CredentialKind
from tooling.operations import rollups

MARKED_KINDS = ("check.flipped", "config.changed", "pause.set", "pause.lifted")
MARKS = 500  # the most changes to draw on a chart
FEWEST_PERIODS = 12


class AttentionItem(NamedTuple):
    """A count of things that need a person, linked to their list."""

    number: int
    label: str
    link: str
    tone: str
    names: str = ""
    oldest: datetime | None = None


class Mark(NamedTuple):
    """A marker above a chart, for a period in which something changed."""

    x: str
    tone: str
    title: str
    link: str


def _attention_items(snapshot: ConfigSnapshot, person: Person) -> list[AttentionItem]:
    """Count what needs a person now."""
    waiting = Receipt.objects.filter(state__in=(State.HELD, State.UNKNOWN)).values_list("state")
    waiting = waiting.exclude(id__in=held_calls.self_decided(person).others)
    by_state = {
        state: (count, datetime.fromtimestamp(time_buckets.seconds(first), UTC))
        for state, count, first in waiting.annotate(Count("id"), Min("id"))
    }
    held, held_since = by_state.get(State.HELD, (0, None))
    unknown, unknown_since = by_state.get(State.UNKNOWN, (0, None))
    quarantined = [tool.name for tool in snapshot.tools.values() if tool.quarantined]
    quarantined_url = reverse("tools-list", query={"state": "quarantined"})
    failing = [name for name, verdict in snapshot.verdicts.items() if not verdict.ok]
    paused = [pause.target or pause.what for pause in snapshot.pauses]
    instructing = sorted(snapshot.quarantined_instructions)
    review_url = reverse("upstreams-changes", args=instructing) if len(instructing) == 1 else reverse("upstreams-list")
    instructions = AttentionItem(
        len(instructing), "Quarantined instructions", review_url, "wait", ", ".join(instructing[:5])
    )
    return [
        AttentionItem(held, "Held for approval", reverse("inbox"), "wait", oldest=held_since),
        AttentionItem(unknown, "Unknown outcomes", reverse("reconcile"), "doubt", oldest=unknown_since),
        AttentionItem(len(quarantined), "Quarantined tools", quarantined_url, "wait", ", ".join(quarantined[:5])),
        *([instructions] if instructing else []),
        AttentionItem(len(failing), "Failing checks", reverse("checks-list"), "bad", ", ".join(failing[:5])),
        AttentionItem(len(paused), "Pauses", reverse("pauses-list"), "wait", ", ".join(paused[:5])),
    ]


def _default_range(first: str, last: str) -> str:
    """Choose a day, or less if the first receipt is newer than that, or more if the last one is older."""
    now = time.time()
    age = max(min(now - time_buckets.seconds(first), 23 * 3600), now - time_buckets.seconds(last))
    return next((name for name, span in RANGES.items() if span.starts(now)[0] <= now - age), "30d")


def _from_first_call(starts: range, first: str) -> range:
    """Drop the empty periods before the first receipt, so that a new installation's calls fill the charts."""
    empty = (time_buckets.seconds(first) - starts[0]) // starts.step - 1
    return starts[min(max(empty, 0), len(starts) - FEWEST_PERIODS) :]


def _marks(axis: Axis, changes: list[Event]) -> list[Mark]:
    """Return one marker for each period in which something changed."""
    by_start = defaultdict[int, list[Event]](list)
    step = axis.starts.step
    for event in changes:
        by_start[int(event.at.timestamp()) // step * step].append(event)
    marks = []
    for start in (start for start in axis.starts if start in by_start):
        events = by_start[start]
        # Name a check that began to fail, if there is one, and otherwise prefer any flip.
        lead = EventSummary(min(events, key=lambda event: (event.kind != "check.flipped", bool(event.data.get("ok")))))
        since, until = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}" for at in (start, start + step))
        title = html.unescape(strip_tags(lead.sentence)) + (f" And {len(events) - 1} more." if events[1:] else "")
        link = f"{reverse('audit')}?since={since}&until={until}"
        marks.append(Mark(f"{axis.x(start + step / 2):.2f}%", lead.tone, title, link))
    return marks


def _first_steps(snapshot: ConfigSnapshot) -> dict[str, object]:
    """Work out which set-up steps are done, for an installation that has seen no call."""
    keyed = Credential.objects.filter(kind=CredentialKind.AGENT, revoked_at=None, agent__in=list(snapshot.agents)[:500])
    agent = keyed.values_list("agent", flat=True).first()
    done = [bool(snapshot.upstreams), bool(snapshot.agents), agent is not None, False]
    return {"done": done, "next": done.index(False), "agent": agent or next(iter(snapshot.agents), "")}


@page(Right.OWN)
def overview(request: PageRequest) -> HttpResponse:
    """Show the overview, or the set-up steps if there has been no call yet."""
    if Right.READ not in request.user.rights:
        return HttpResponseRedirect(reverse("me"))
    snapshot = snapshot_store.get_fresh()
    receipt_ids = Receipt.objects.values_list("id", flat=True)
    first, last = receipt_ids.first(), receipt_ids.last()
    asked = request.GET.get("range", "")
    if asked and asked not in RANGES:
        raise RequestError(f"There is no such range. Choose one of {', '.join(RANGES)}.")
    upstream, group = request.GET.get("upstream", "").strip(), request.GET.get("group", "")
    if group not in ("", "upstream", "tool"):
        raise RequestError("Failures are grouped by upstream or by tool.")
    if first is None or last is None:
        return render(
            request,
            "overview/first_steps.html",
            {"needs": _attention_items(snapshot, request.user), **_first_steps(snapshot)},
        )
    chosen = asked or _default_range(first, last)
    figures = rollups.read(RANGES[chosen], upstream)
    since = datetime.fromtimestamp(figures.starts[0], UTC)
    traffic = Traffic(figures if asked else figures._replace(starts=_from_first_call(figures.starts, first)))
    # Only a change has a subject, so the index on subjects skips the many decisions on calls.
    changed = Event.objects.filter(notable=True, subject__gt="", kind__in=MARKED_KINDS).values("id")
    changes = list(Event.objects.filter(id__in=changed, at__gte=since).order_by("-at", "-id")[:MARKS])
    failures, other_causes = traffic.failures(by_tool=group == "tool")
    context = {
        "needs": _attention_items(snapshot, request.user),
        "ranges": RANGES,
        "chosen": chosen,
        "upstream": upstream,
        "upstreams": sorted({*snapshot.upstreams, upstream} - {""}),
        "by_tool": group == "tool",
        "since": since,
        "every": 3 if RANGES[chosen].step <= 60 else 20,
        "behind": figures.behind,
        "traffic": traffic,
        "times": traffic.axis.ticks(),
        "marks": _marks(traffic.axis, changes),
        "changes": [EventSummary(event) for event in changes[:6]],
        "failures": failures,
        "other_causes": other_causes,
    }
    return render(request, "overview/overview.html", context)
