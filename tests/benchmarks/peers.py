"""The upstream that the benchmarks call, and the peer that they compare with. Each runs as a program of its own."""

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
    {"upstream": _serve_upstream, "fastmcp": _serve_fastmcp}[sys.argv[1]](*sys.argv[2:])
