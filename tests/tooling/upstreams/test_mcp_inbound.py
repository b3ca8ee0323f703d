"""An upstream's notifications and questions reach the caller that they belong to, and nobody else."""

import asyncio

import pytest

from tests.support import transport
from tests.support.fakes.mcp_server_full import full_upstream
from tests.support.fakes.mcp_server_tools import QUESTIONS
from tests.support.transport import Agent, call, seen
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import NoAnswer, UpstreamError
from tooling.upstreams.mcp import Route, protocol

pytestmark = pytest.mark.anyio
anyio_backend, pool, routes = transport.anyio_backend, transport.pool, transport.routes


@pytest.mark.parametrize(
    "kind",
    [
        "stdio-modern",
        "stdio-handshake",
        "sse",
        "http-modern",
        "http-handshake",
        "http-modern SDK",
        "http-handshake SDK",
    ],
)
async def test_progress_logs_and_questions_reach_each_sessions_caller(pool, routes, kind, monkeypatch):
    kind, _, by_sdk = kind.partition(" ")
    if by_sdk:
        monkeypatch.setattr(protocol, "DIRECT_POST_METHODS", ())
    route, loud, quiet = routes(kind), Agent("a", log_level="info", progress=True), Agent("b")

    async def work(caller):
        await call(pool, route, "slow_read", caller.name, seconds=0, caller=caller)
        await call(pool, route, "log", caller.name, caller=caller)
        for method in QUESTIONS:
            answer = await seen(pool, route, caller.name, tool="ask", method=method, caller=caller)
            assert answer == {"from": caller.name}

    await asyncio.gather(work(loud), work(quiet))
    assert loud.notices == [
        *(("notifications/progress", {"progress": step, "total": 3}) for step in (1, 2, 3)),
        *(("notifications/message", {"level": level, "data": f"{level} line"}) for level in ("info", "error")),
    ]
    assert quiet.notices == []
    assert loud.questions == quiet.questions == [{"method": name, "params": QUESTIONS[name]} for name in QUESTIONS]


async def ask_together(pool, route):
    await pool.connect(route, None, 10)
    return await asyncio.gather(*(seen(pool, route, tool="ask", seconds=0.1, caller=Agent(name)) for name in "ab"))


@pytest.mark.parametrize("kind", ["stdio-modern", "http-modern", "http-handshake"])
async def test_a_shared_connection_that_can_tell_its_callers_apart(pool, routes, kind):
    assert await ask_together(pool, routes(kind)) == [{"from": "a"}, {"from": "b"}]


async def test_a_shared_connection_that_cannot_tell_refuses(pool, routes):
    route = routes("stdio-handshake")
    assert await seen(pool, route, tool="ask", caller=Agent("alone")) == {"from": "alone"}
    first, second = await ask_together(pool, route)
    assert "no caller is known" in first.get("refused", second.get("refused"))["message"]
    assert first != {"from": "b"}
    assert second != {"from": "a"}

    # The question of a call that was given up must not go to whoever calls next.
    with pytest.raises(NoAnswer):
        await call(pool, route, "ask", seconds=0.15, timeout=0.05, caller=Agent("gone"))
    await call(pool, route, "slow_read", seconds=0.25, caller=(bystander := Agent("next")))
    assert bystander.questions == []


@pytest.mark.parametrize(("caller", "why"), [(None, "no caller"), (Agent(capabilities=()), "takes no questions")])
async def test_a_question_that_nobody_can_answer_is_refused(pool, routes, caller, why):
    assert why in (await seen(pool, routes("http-handshake"), "s", tool="ask", caller=caller))["refused"]["message"]
    with pytest.raises(UpstreamError, match=why):
        await call(pool, routes("http-modern"), "ask", caller=caller)


async def test_only_the_callers_own_capabilities_are_declared(pool, routes):
    old, new, rooted = routes("http-handshake"), routes("http-modern"), Agent(capabilities=["roots", "experimental"])
    assert (await seen(pool, old, "a", caller=rooted))["capabilities"] == {"roots": {}}
    assert (await seen(pool, old, "b"))["capabilities"] == {}
    assert list((await seen(pool, old, None, caller=rooted))["capabilities"]) == ["elicitation", "sampling"]
    assert list((await seen(pool, new, caller=rooted))["capabilities"]) == ["roots", "extensions"]
    assert list((await seen(pool, new))["capabilities"]) == ["extensions"]


async def test_a_burst_of_list_changes_counts_twice(pool):
    route = Route("stormy", UpstreamSpec(**full_upstream("--era", "handshake")))
    await call(pool, route, "announce", name="tools", times=50)
    await transport.until(lambda: len(pool.changed) > 1)
    assert pool.changed == ["stormy"] * 2


async def test_rounds_of_input_are_bounded(pool, routes):
    caller = Agent()
    body = '"result": {"resultType": "input_required", "inputRequests": {"k": {"method": "roots/list"}}}'
    with pytest.raises(NoAnswer, match="limit of 32 rounds"):
        await call(pool, routes("http-modern"), "raw", body=body, caller=caller)
    assert len(caller.questions) == 32
