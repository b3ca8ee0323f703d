"""Multiply a real receipt or session by bulk SQL. Run these with `server.inside`. The copies do not verify."""

import copy
import uuid

from django.db import transaction

from tooling import models
from tooling.core import ids


def _copies(row, count, changes):
    made = [copy.copy(row) for _ in range(count)]
    for one in made:
        vars(one).update(id=ids.new(row.id[:3]), **changes())
    for start in range(0, count, 1000):
        with transaction.atomic():
            type(row).objects.bulk_create(made[start : start + 1000])


def of_receipt(receipt_id, count, **changes):
    row = models.Receipt.objects.get(id=receipt_id)
    _copies(row, count, lambda: {"fingerprint": uuid.uuid4().hex, "caller": None, "idempotency_key": None} | changes)


def of_session(session_id, count, **changes):
    _copies(models.Session.objects.get(id=session_id), count, lambda: {"token_digest": None} | changes)
