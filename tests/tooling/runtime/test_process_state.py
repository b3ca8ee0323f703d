"""The objects that hold a process's state, each built on its own with no server."""

import asyncio
import subprocess
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django import db
from django.utils import timezone

from tests.support import transport
from tests.support.server import until
from tooling.core.errors import Unavailable
from tooling.models import Process
from tooling.runtime import db_watchdog, leases, mailbox, task_queue
from tooling.runtime.db_watchdog import Watchdog
from tooling.runtime.group_commit import CommitOutcomeUnknown, GroupCommitWriter
from tooling.runtime.task_queue import Task, TaskQueue
from tooling.upstreams.mcp.reaper import Reaper

anyio_backend = transport.anyio_backend


@pytest.fixture
def process_table():
    with db.connection.schema_editor() as editor:
        editor.create_model(Process)
    yield
    with db.connection.schema_editor() as editor:
        editor.delete_model(Process)
    db.connection.close()


async def go_silent(watchdog, ticks=db_watchdog.SILENT_TICKS):
    for _ in range(ticks):
        await watchdog.tick()


@pytest.mark.anyio
async def test_an_outage_begins_once_and_ends_at_the_next_success():
    watchdog = Watchdog()
    outages = []
    watchdog.on_outage(lambda: outages.append("began"))
    await go_silent(watchdog, db_watchdog.SILENT_TICKS - 1)
    assert not watchdog.db_unavailable
    await go_silent(watchdog)
    assert watchdog.db_unavailable
    assert outages == ["began"]
    watchdog.record_success()
    await watchdog.tick()
    assert not watchdog.db_unavailable


@pytest.mark.anyio
async def test_a_write_that_raises_fails_no_other_write():
    writer = GroupCommitWriter(Watchdog())
    release = threading.Event()
    writes = asyncio.gather(
        writer.commit(release.wait), writer.commit(int, "bad"), writer.commit(int, "2"), return_exceptions=True
    )
    await asyncio.sleep(0)
    release.set()
    _, bad, good = await writes
    assert isinstance(bad, ValueError)
    assert good == 2


@pytest.mark.anyio
async def test_an_outage_leaves_only_the_running_batch_in_doubt():
    watchdog = Watchdog()
    writer = GroupCommitWriter(watchdog)
    started, release = threading.Event(), threading.Event()

    def hang():
        started.set()
        release.wait()

    running = asyncio.create_task(writer.commit(hang))
    await asyncio.to_thread(started.wait)
    queued = asyncio.create_task(writer.commit(int))
    await asyncio.sleep(0)
    await go_silent(watchdog)
    release.set()
    outcomes = await asyncio.gather(running, queued, writer.commit(int), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [CommitOutcomeUnknown, Unavailable, Unavailable]


def test_a_lease_is_unsafe_after_a_freeze_and_starts_a_new_epoch_if_it_was_removed(process_table, tmp_path):
    clock = SimpleNamespace(now=1000)
    lease = leases.Lease("prc_a", tmp_path, Watchdog(), lambda: clock.now)
    lease.join()
    assert lease.is_safe()
    assert not lease.has_peers
    clock.now += leases.LEASE.total_seconds()
    assert not lease.is_safe()
    lease.heartbeat()
    assert lease.epoch == 1
    Process.objects.all().delete()
    lease.heartbeat()
    assert lease.epoch == 2


def test_after_an_outage_peers_get_time_to_renew(process_table, tmp_path):
    clock = SimpleNamespace(now=1000)
    lease = leases.Lease("prc_a", tmp_path, Watchdog(), lambda: clock.now)
    Process.objects.create(id="prc_b")
    Process.objects.update(seen_at=timezone.now() - timedelta(minutes=1))
    lease.join()
    clock.now += 60
    lease.heartbeat()
    for _ in range(leases.STEADY_SECONDS + 1):
        lease.remove_expired()
        clock.now += 1
        lease.heartbeat()
    assert lease.has_peers
    lease.remove_expired()
    lease.heartbeat()
    assert not lease.has_peers


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_peer_with_a_wrong_clock_keeps_its_lease_only_while_it_renews_it(process_table, tmp_path, hours):
    clock = SimpleNamespace(now=1000)
    lease = leases.Lease("prc_b", tmp_path, Watchdog(), lambda: clock.now)
    Process.objects.create(id="prc_a")
    lease.join()

    def pass_seconds(count, renewing):
        for _ in range(count):
            if renewing:
                Process.objects.filter(id="prc_a").update(seen_at=timezone.now() + timedelta(hours=hours))
            clock.now += 1
            lease.heartbeat()
            lease.remove_expired()
        return lease.is_leader(), Process.objects.filter(id="prc_a").exists()

    assert pass_seconds(30, renewing=True) == (False, True)
    assert pass_seconds(leases.LEADER_SILENCE_SECONDS, renewing=False) == (True, True)
    assert pass_seconds(1, renewing=True) == (False, True)
    Process.objects.filter(id="prc_a").update(is_stopping=True)
    assert pass_seconds(1, renewing=True) == (True, True)
    assert pass_seconds(leases.LEASE.seconds, renewing=False) == (True, True)
    assert pass_seconds(1, renewing=False) == (True, False)


def test_a_message_waits_for_a_subscriber_and_goes_only_to_the_newest(tmp_path):
    messages = mailbox.Mailbox(leases.Lease("prc_a", tmp_path, Watchdog()))
    older, newer = [], []
    messages.publish("topic", {"n": 0}, ttl=-1)
    messages.publish("topic", {"n": 1})
    with messages.subscribe("topic", older.append):
        with messages.subscribe("topic", newer.append):
            messages.publish("topic", {"n": 2})
        messages.publish("topic", {"n": 3})
    assert older == [{"n": 1}, {"n": 3}]
    assert newer == [{"n": 2}]


def enabled_queue(send_task, **tasks):
    runners = {task_queue.celery_name(name): SimpleNamespace(run=run) for name, run in tasks.items()}
    queue = TaskQueue(SimpleNamespace(send_task=send_task, tasks=runners))
    queue.enabled = True
    return queue


def test_tasks_behind_a_slow_broker_are_bounded_and_not_repeated():
    sent = []
    release = threading.Event()

    def send_task(name, ids, **options):
        sent.append(ids[0])
        release.wait()

    queue = enabled_queue(send_task)
    try:
        queue.enqueue(Task.RUN_CALL, "first")
        until(lambda: sent)
        for number in range(3 * task_queue.MAX_WAITING):
            queue.enqueue(Task.RUN_CALL, str(number // 2))
    finally:
        release.set()
    until(lambda: len(sent) > task_queue.MAX_WAITING)
    queue.enqueue(Task.RUN_CALL, "last")
    until(lambda: sent[-1] == "last")
    assert sent == ["first", *map(str, range(task_queue.MAX_WAITING)), "last"]


def test_with_the_broker_down_every_task_but_a_sweep_runs_here():
    ran = []

    def send_task(name, ids, **options):
        raise ConnectionRefusedError

    queue = enabled_queue(send_task, sweep=ran.append, probe=ran.append)
    queue.enqueue(Task.SWEEP, "3")
    queue.enqueue(Task.PROBE, "a check")
    until(lambda: "a check" in ran)
    assert ran == ["a check"]


def test_the_reaper_leaves_a_released_process_alone():
    reaper = Reaper()
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as child:
        reaper.watch(child.pid)
        reaper.release(child.pid)  # This waits for the shell to exit.
        alive = child.poll() is None
        child.kill()
    assert alive
