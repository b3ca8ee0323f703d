"""Folds a burst of notifications into digests.

A digest is the burst's latest message with `digest` added to its data, so a receiver that knows nothing of digests can
still read it. It waits a little before it is sent, and takes in the further messages of its topic meanwhile.
"""

from collections import defaultdict
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from tooling.core import ids, notifications
from tooling.core.jsontext import Json
from tooling.models import Delivery

SINGLES = 10  # deliveries of one topic within WINDOW, after which the rest are folded
WINDOW = timedelta(minutes=1)
DIGEST_WAIT = timedelta(seconds=15)


def fold(name: str, messages: list[Json]) -> list[Delivery]:
    """Return a channel's new, unsaved deliveries for these messages. Call this with the channel's row locked."""
    by_topic = defaultdict(list)
    for message in messages:
        by_topic[notifications.topic(message)].append(message)
    now = timezone.now()
    made = []
    for topic, same in by_topic.items():
        recent = Delivery.objects.filter(notice=name, topic=topic, topic__gt="", created_at__range=(now - WINDOW, now))
        singles = max(SINGLES - recent.count(), 0)
        made += [Delivery(id=ids.new("dlv"), notice_id=name, topic=topic, message=one) for one in same[:singles]]
        if not (burst := same[singles:]):
            continue
        waiting = recent.filter(attempts=0, due_at__gt=now)
        earlier = waiting.first()
        # The update finds nothing if a sender has just claimed that digest.
        if not (earlier and waiting.filter(id=earlier.id).update(message=_digest(burst, earlier.message))):
            digest = Delivery(id=ids.new("dlv"), notice_id=name, topic=topic, message=_digest(burst))
            digest.due_at = now + DIGEST_WAIT
            made.append(digest)
    return made


def _digest(burst: list[Json], earlier: Json | None = None) -> Json:
    """Return the message that stands for these, and for all that an earlier one stood for."""
    before = earlier["data"].get("digest", {"count": 1, "since": earlier["timestamp"]}) if earlier else {}
    digest = {
        "count": before.get("count", 0) + len(burst),
        "since": before.get("since", burst[0]["timestamp"]),
        "link": notifications.list_link(settings.PUBLIC_URL, burst[-1]),
    }
    return burst[-1] | {"data": burst[-1]["data"] | {"digest": digest}}
