"""Writes that share statements in a batch behave as they would one by one."""

import pytest
from django.db import transaction

from tests.support.server import PYTHON_TOOLS, Toolcrib
from tooling import models
from tooling.ledger import answer_tracking, events
from tooling.runtime import sql

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {"upstreams": {"py": PYTHON_TOOLS}, "agents": {"bot": {"groups": ["py"]}}}
    with Toolcrib(tmp_path_factory.mktemp("batching"), config | {"rules": {"all": {"action": "allow"}}}) as server:
        yield server


def test_postponed_rows_keep_their_order_and_are_seen_by_queries_and_undone_by_savepoints(server):
    def record():
        def kinds():
            return list(
                models.Event.objects.filter(kind__startswith="test.").order_by("id").values_list("kind", flat=True)
            )

        with transaction.atomic():
            with sql.batching():
                events.record("test.first")
                with transaction.atomic():
                    events.record("test.undone")
                    inside = kinds()
                    transaction.set_rollback(True)
                events.record("test.second")
                counted = sql.direct("SELECT COUNT(*) FROM tooling_event WHERE kind = 'test.second'").fetchall()[0][0]
                for number in range(40):
                    events.record(f"test.{number}")
            found = inside, counted, kinds()
            transaction.set_rollback(True)
        return found

    last = [f"test.{number}" for number in range(40)]
    assert server.inside(record) == [["test.first", "test.undone"], 1, ["test.first", "test.second", *last]]


def test_a_batch_sees_that_an_answer_was_lost_earlier_in_it(server):
    receipt_id = server.session("bot").call("py_echo", {"value": "once"})["id"]

    def look():
        resend = models.Receipt.objects.get(id=receipt_id)
        with transaction.atomic(), sql.batching(), answer_tracking.admitting(resend):
            sql.update(models.Receipt, {"caller": None}, id=receipt_id)
            before = answer_tracking.find_duplicates(resend)
            answer_tracking.set_undelivered(receipt_id)
            return before, [found for found, _ in answer_tracking.find_duplicates(resend)]

    assert server.inside(look) == [[], [receipt_id]]
