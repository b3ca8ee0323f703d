"""Many copies of a command take turns to start."""

import asyncio

from tests.support.server import in_thread
from tooling.upstreams.mcp import process


async def turns(limit, count):
    """Ask for so many turns. Return each one's wait, its `started` future and its `ending` event."""
    starts = [(asyncio.get_running_loop().create_future(), asyncio.Event()) for _ in range(count)]
    return [(asyncio.create_task(limit.wait_for_turn(*start)), *start) for start in starts]


async def begun(starts):
    for _ in range(20):
        await asyncio.sleep(0)
    return [wait.done() for wait, *_ in starts]


def test_a_turn_passes_on_when_a_process_has_started_and_an_ended_connection_takes_none(monkeypatch):
    monkeypatch.setattr(process, "STARTS_AT_ONCE", 2)
    monkeypatch.setattr(process, "TURN_SECONDS", 600)

    async def check():
        starts = await turns(process.StartLimit(), 5)
        assert await begun(starts) == [True, True, False, False, False]
        starts[2][2].set()
        assert await begun(starts) == [True, True, True, False, False]
        starts[0][1].set_result(None)
        assert await begun(starts) == [True, True, True, True, False]

    in_thread(check())


def test_starts_that_hang_do_not_keep_the_rest_waiting(monkeypatch):
    monkeypatch.setattr(process, "TURN_SECONDS", 0.01)

    async def check():
        starts = await turns(process.StartLimit(), process.STARTS_AT_ONCE * 3)
        _, waiting = await asyncio.wait([wait for wait, *_ in starts], timeout=20)
        assert not waiting

    in_thread(check())
