"""The official SDK's server as the upstream, since it checks the wire format more strictly than the fixture does."""

import asyncio
import socket
from typing import Annotated

import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import Field

from tests.support import transport
from tests.support.transport import Agent, call, said, until
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import UpstreamError
from tooling.upstreams.mcp import Route, protocol

pytestmark = pytest.mark.anyio
anyio_backend, pool = transport.anyio_backend, transport.pool


class Events(EventStore):
    def __init__(self):
        self.stored = []

    async def store_event(self, stream_id, message):
        self.stored.append((stream_id, message))
        return str(len(self.stored))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.stored[int(last_event_id) - 1][0]
        for number, (stream_id, message) in enumerate(self.stored, 1):
            if number > int(last_event_id) and stream_id == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


@pytest.fixture(params=[protocol.DIRECT_POST_METHODS, ()], ids=["lean", "by the SDK"])
async def served(request, pool, monkeypatch):
    monkeypatch.setattr(protocol, "DIRECT_POST_METHODS", request.param)
    mcp, runs, scopes = MCPServer("strict", log_level="CRITICAL"), [], []

    @mcp.tool()
    async def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})], ctx: Context) -> str:
        await ctx.report_progress(1, 2)
        return region

    @mcp.tool()
    async def hang_up(ctx: Context) -> str:
        runs.append(1)
        await ctx.close_sse_stream()
        return f"run {len(runs)}"

    inner = mcp.streamable_http_app(event_store=Events(), retry_interval=50)

    async def app(scope, receive, send):
        async def send_cookie(message):
            cookie = [(b"set-cookie", b"who=a")] if message["type"] == "http.response.start" else []
            await send({**message, "headers": [*message.get("headers", ()), *cookie]})

        scopes.append(scope)
        await inner(scope, receive, send_cookie)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        yield f"http://localhost:{listener.getsockname()[1]}/mcp/", scopes  # The last slash is redirected away.
        await pool.close()
        server.should_exit = True
        await serving


async def test_both_eras(pool, served):
    url, scopes = served
    for era in ("auto", "handshake"):
        route, caller = Route(era, UpstreamSpec(url=url, protocol=era)), Agent(progress=True)
        schema = (await pool.list_tools(route, 5)).tools[0]["inputSchema"]
        result = await call(pool, route, "locate", region="Zürich ", schema=schema, caller=caller)
        assert result["structuredContent"] == {"result": "Zürich "}
        assert set(result) == {"content", "structuredContent", "isError"}
        assert [params["progress"] for _, params in caller.notices] == [1]
    assert await said(pool, route, "hang_up") == "run 1"
    assert any(b"last-event-id" in dict(scope.get("headers", ())) for scope in scopes)
    assert any(b"cookie" in dict(scope.get("headers", ())) for scope in scopes)
    with pytest.raises(UpstreamError, match="Mcp-Param-Region"):
        await call(pool, Route("auto", UpstreamSpec(url=url)), "locate", region="no schema, so no header")
