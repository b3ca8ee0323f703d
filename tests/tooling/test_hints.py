import threading
from types import SimpleNamespace

from tests.support.server import until
from tooling import hints


def test_hints_behind_a_slow_broker_are_bounded_and_not_repeated(monkeypatch):
    sent, free = [], threading.Event()

    def send_task(name, ids, **options):
        sent.append(ids[0])
        free.wait()

    monkeypatch.setattr(hints, "current_app", SimpleNamespace(send_task=send_task))
    monkeypatch.setattr(hints, "enabled", True)
    try:
        hints.send("run_call", "first")
        until(lambda: sent)
        for number in range(3 * hints.MOST_WAITING):
            hints.send("run_call", str(number // 2))
    finally:
        free.set()
        hints._sender.submit(int).result()
    assert sent == ["first", *map(str, range(hints.MOST_WAITING))]
