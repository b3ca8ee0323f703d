"""The upstream that the benchmarks call, and the peer that they compare with. Each runs as a program of its own."""

import asyncio
import functools
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

FASTMCP = "fastmcp==4.2.10"
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string", "maxLength": 1000}, "amount": {"type": "number", "minimum": 0}},
    "required": ["text", "amount"],
    "additionalProperties": False,
}
BULK_RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "any", "description": "Take anything.", "inputSchema": {"type": "object"}}]},
}
BULK_ON_STDIO = {"command": sys.executable, "args": ["-P", __file__, "stdio"]}


@contextmanager
def _running(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            process.url = f"http://127.0.0.1:{port}/mcp"
            yield process
        finally:
            process.kill()


def upstream(tools=1):
    """The official SDK's server, with the tool `store` and so many in all."""
    return _running(sys.executable, "-P", __file__, "upstream", str(tools))


def bulk_upstream():
    """A server that costs little itself. Its tool `any` takes anything, and gives `result_bytes` of rows."""
    return _running(sys.executable, "-P", __file__, "bulk")


def rows(size):
    """Rows that take about this many bytes as JSON."""
    return [
        {"id": 100_000 + n, "name": f"Customer {n:06}", "city": "Lisbon", "total": 12.5, "tags": ["a", "b"]}
        for n in range(size // 95)
    ]


def fastmcp(url):
    """In an environment of its own, with the same event loop and HTTP parser as Toolcrib."""
    find = ["uv", "tool", "run", "-q", "--compile-bytecode", "--python", sys.executable, "--from", FASTMCP]
    find += ["--with", "uvicorn[standard]", "python", "-c", "import sys; print(sys.executable)"]
    return _running(subprocess.check_output(find, text=True).strip(), "-P", __file__, "fastmcp", url)


def _serve_upstream(count, port):
    import mcp_types as types
    import uvicorn
    from mcp.server.lowlevel import Server

    names = ["store", *(f"tool_{n}" for n in range(1, int(count)))]
    tools = [types.Tool(name=n, description=f"Keep a text and an amount in {n}.", input_schema=SCHEMA) for n in names]

    async def list_tools(context, params):
        return types.ListToolsResult(tools=tools)

    async def call_tool(context, params):
        return types.CallToolResult(content=[types.TextContent(type="text", text=params.arguments["text"])])

    server = Server(
        "bench", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=lambda name: SCHEMA
    )
    uvicorn.run(
        server.streamable_http_app(json_response=True), port=int(port), log_level="error", timeout_keep_alive=3600
    )


@functools.cache
def _result_with_rows(size):
    return json.dumps({"content": [], "structuredContent": {"rows": rows(size)}}).encode()


def _bulk_reply(body):
    """Return the reply to a message, or None for a notification. The message is not parsed, to save the time."""
    request_id, method = (re.search(pattern, body[:200]) for pattern in (rb'"id":\s*(\d+)', rb'"method":\s*"(.*?)"'))
    if not request_id:
        return None
    if method[1] == b"tools/call":
        size = re.search(rb'"result_bytes":\s*(\d+)', body[:300])
        result = _result_with_rows(int(size[1]) if size else 0)
    else:
        result = json.dumps(BULK_RESULTS.get(method[1].decode(), {})).encode()
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (request_id[1], result)


def _serve_bulk(port):
    """Streamable HTTP at /mcp, and the older HTTP+SSE at /sse."""
    from aiohttp import web

    streams = []
    for size in (1_500_000, 15_000_000):
        _result_with_rows(size)

    async def answer(request):
        reply = _bulk_reply(await request.read())
        return web.Response(body=reply, content_type="application/json") if reply else web.Response(status=202)

    async def open_stream(request):
        streams.append(stream := web.StreamResponse(headers={"Content-Type": "text/event-stream"}))
        await stream.prepare(request)
        await stream.write(b"event: endpoint\ndata: /messages/%d\n\n" % (len(streams) - 1))
        await asyncio.Event().wait()

    async def answer_on_stream(request):
        if reply := _bulk_reply(await request.read()):
            await streams[int(request.match_info["stream"])].write(b"data: %b\n\n" % reply)
        return web.Response(status=202)

    application = web.Application(client_max_size=10_000_000)
    application.add_routes(
        [web.post("/mcp", answer), web.get("/sse", open_stream), web.post("/messages/{stream}", answer_on_stream)]
    )
    web.run_app(application, host="127.0.0.1", port=int(port), print=None)


def _serve_bulk_on_stdio():
    for line in sys.stdin.buffer:
        if reply := _bulk_reply(line):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.flush()


def _serve_fastmcp(url, port):
    """Tuned: one connected client for all calls, JSON answers and no logging."""
    import os

    import uvloop

    os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"
    from fastmcp import Client
    from fastmcp.server.providers.proxy import FastMCPProxy

    async def serve():
        async with Client(url) as client:
            proxy = FastMCPProxy(client_factory=lambda: client)
            await proxy.run_http_async(port=int(port), json_response=True, log_level="error", show_banner=False)

    uvloop.run(serve())


if __name__ == "__main__":
    programs = {
        "upstream": _serve_upstream,
        "bulk": _serve_bulk,
        "stdio": _serve_bulk_on_stdio,
        "fastmcp": _serve_fastmcp,
    }
    programs[sys.argv[1]](*sys.argv[2:])
