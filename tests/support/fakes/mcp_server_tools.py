"""The fixture upstream's tools."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
READ_ONLY = {"annotations": {"readOnlyHint": True}}
SUM = {"type": "object", "properties": {"sum": {"type": "number"}}, "required": ["sum"]}
QUESTIONS = {
    "elicitation/create": {
        "message": "What is your name?",
        "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
    },
    "sampling/createMessage": {
        "messages": [{"role": "user", "content": {"type": "text", "text": "Say hello."}}],
        "maxTokens": 10,
    },
    "roots/list": {},
}
TOOLS = {}


class RpcError(Exception):
    """Code, message and optional data."""


class InputRequired(Exception):
    """The fields of an `input_required` result."""


class Crash(Exception):
    """Drop the reply. Over streamable HTTP, arguments give a status, body and headers to send instead."""


def text(value, **fields):
    return {"content": [{"type": "text", "text": value}], **fields}


def tool(fields=(), into=TOOLS, /, **types):
    """Register a tool. Each keyword is an argument with its JSON type; `?` marks an optional one."""

    def register(function):
        properties = {name: {"type": kind.rstrip("?")} if kind.rstrip("?") else {} for name, kind in types.items()}
        required = [name for name, kind in types.items() if not kind.endswith("?")]
        schema = {"type": "object", "properties": properties, "required": required}
        definition = {"name": function.__name__, "description": function.__doc__, "inputSchema": schema}
        into[function.__name__] = definition | dict(fields), function
        return function

    return register


def record(call, arguments):
    if call.server.options.log:
        with Path(call.server.options.log).open("a") as log:
            log.write(json.dumps(arguments) + "\n")


@tool(READ_ONLY, text="string")
def echo(call, **arguments):
    """Say the text back."""
    return text(arguments["text"])


@tool(READ_ONLY | {"outputSchema": SUM}, a="number", b="number")
def add(call, a, b):
    """Add two numbers."""
    return text(str(a + b), structuredContent={"sum": a + b})


@tool()
def image(call):
    """Give a picture of one pixel."""
    return {"content": [{"type": "image", "data": PNG, "mimeType": "image/png"}]}


@tool(size="integer")
def big(call, size):
    """Give a text of this many characters."""
    return text("x" * size)


@tool(READ_ONLY, seconds="number", log_size="integer?")
def slow_read(call, seconds, log_size=0):
    """Wait, reporting progress three times."""
    if log_size:
        call.notify("message", level="info", data="x" * log_size)
    for step in (1, 2, 3):
        if "progressToken" in call.meta:
            call.notify("progress", progressToken=call.meta["progressToken"], progress=step, total=3)
        if call.cancelled.wait(seconds / 3):
            call.server.cancellations += 1
            break
    return text("done")


@tool(key="string", value="?", seconds="number?")
def write(call, **arguments):
    """Store a value, then wait."""
    record(call, arguments)
    time.sleep(arguments.get("seconds", 0))
    return text(f"wrote {arguments['key']}")


@tool(key="string", status="integer?", location="string?")
def write_then_crash(call, **arguments):
    """Store a value, then drop the reply, or send an HTTP status in its place."""
    record(call, arguments)
    if "status" in arguments:
        raise Crash(arguments["status"], b"Oops", {"Location": arguments.get("location", "/")})
    raise Crash


@tool()
def fail(call):
    """Fail as a tool."""
    return text("It did not work.", isError=True)


@tool()
def counter(call):
    """Add one to the count of this connection or MCP session."""
    call.peer.count += 1
    return text(str(call.peer.count))


@tool(name="string")
def env(call, name, backwards=False):
    """Give an environment variable."""
    return text(os.environ.get(name, "")[:: -1 if backwards else 1])  # The gateway does not mask a reversed secret.


@tool()
def headers(call, backwards=False, **_):
    """Give the request's HTTP headers as JSON, with names in lower case."""
    return text(json.dumps(call.headers)[:: -1 if backwards else 1])


@tool(method="string?", seconds="number?")
def ask(call, method="elicitation/create", seconds=0):
    """Put an elicitation, sampling or roots request to the client, and give its answer as JSON."""
    time.sleep(seconds)
    return text(json.dumps(call.ask(method, QUESTIONS[method])))


@tool()
def log(call):
    """Log at the levels debug, info and error."""
    if not call.modern or "io.modelcontextprotocol/logLevel" in call.meta:
        for level in ("debug", "info", "error"):
            call.notify("message", level=level, data=f"{level} line")
    return text("logged")


@tool(seconds="number?")
def task(call, seconds=0):
    """Answer with a task that ends after a while, where the client takes tasks."""
    if "io.modelcontextprotocol/tasks" not in (call.capabilities or {}).get("extensions", {}):
        return text("task done")
    name, ends, stamp = f"task-{next(call.server.numbers)}", time.time() + seconds, "2026-01-01T00:00:00Z"
    fields = {"taskId": name, "status": "working", "createdAt": stamp, "lastUpdatedAt": stamp}
    fields |= {"ttlMs": 60_000, "pollIntervalMs": 50}

    def look(cancel):
        if fields["status"] == "working" and cancel:
            fields["status"] = "cancelled"
            record(call, {"key": f"cancelled a task of {seconds:g} s"})
        elif fields["status"] == "working" and time.time() >= ends:
            fields.update(status="completed", result=text("task done"))
        return fields

    call.server.tasks[name] = look
    return {"resultType": "task", **fields}


@tool(body="string")
def raw(call, body):
    """Reply with these members after the id, verbatim, such as `"result": {}`."""
    return f'{{"jsonrpc": "2.0", "id": {json.dumps(call.id)}, {body}}}'.encode()


@tool(child="boolean?", stderr="string?", forget="boolean?")
def inspect(call, child=False, stderr="", forget=False):
    """Give what the server sees, as JSON. It can also start a stubborn child, write to stderr or forget sessions."""
    seen = {"pid": os.getpid(), "cwd": str(Path.cwd()), "meta": call.meta, "capabilities": call.capabilities}
    seen |= {"cancellations": call.server.cancellations, "sessions": len(call.server.sessions)}
    if child:
        seen["child"] = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 60"]).pid
    print(stderr, end="", file=sys.stderr, flush=True)
    if forget:
        call.server.sessions.clear()
    return text(json.dumps(seen))
