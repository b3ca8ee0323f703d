"""What must hold for any bytes that reach our parsers. Each target has a check, and inputs to start from."""

import contextlib
import io
import json
import random
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tooling.core import hash_chain, jsontext, verification
from tooling.core.errors import AttemptError, RequestError
from tooling.core.hooks import arguments, payloads
from tooling.core.hooks.clients import Client
from tooling.upstreams.mcp import framing

EXPORT = (Path(__file__).parent / "export.jsonl").read_bytes()
STRANGER = Ed25519PrivateKey.from_private_bytes(bytes(32))
STRANGER_FINGERPRINT = hash_chain.fingerprint(STRANGER.public_key())
ODD_VALUES = [
    None, True, 0, -1, 1.5, 1e308, 10**30, "", "1", "\0", "\ud800", "\x1b[2J", "~", "C:\\", "..", [], {}, [[]], [None],
    [""], [1, 2], {"": {}}, "a", "{}",
]  # fmt: skip


def _places(value):
    """Yield every container in a JSON value, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _with_odd_values(value, data):
    """Replace or drop some of a value's parts. Changing bytes seldom gives valid JSON with a field of another type."""
    chance = random.Random(data)
    for _ in range(chance.randint(1, 3)):
        if places := list(_places(value)):
            container, key = chance.choice(places)
            if chance.random() < 0.15:
                del container[key]
            else:
                container[key] = json.loads(json.dumps(chance.choice(ODD_VALUES)))
    return value


def _events(chunks):
    async def stream():
        for chunk in chunks:
            yield chunk

    async def read():
        return [event async for event in framing.events(stream())]

    try:
        read().send(None)  # Nothing in it waits, so it needs no event loop.
    except StopIteration as end:
        return end.value


def event_stream(data):
    """The events do not depend on where the network splits the stream."""
    whole = _events([data])
    for size in (1, 3):
        assert _events([data[start : start + size] for start in range(0, len(data), size)]) == whole
    for event in whole:
        framing.message_in(event)


def json_rpc(data):
    """Any line becomes a message that can be encoded, and a reply gives a result or one of our errors."""
    lines = [data, framing.OversizedFragment(data)]
    with contextlib.suppress(ValueError):
        lines.append(json.dumps(_with_odd_values(jsontext.loads(data), data)).encode())
    for line in lines:
        message = framing.parse(line)
        assert sum(key in message for key in ("method", "result", "error")) >= 1
        jsontext.encode(message)
        if "method" not in message:
            with contextlib.suppress(AttemptError):
                assert isinstance(framing.result(message, 1), dict)


def hook_payload(data):
    """Any object is refused with a request error, or gives a call that can be stored."""
    try:
        found = [jsontext.loads(data), _with_odd_values(jsontext.loads(data), data)]
    except ValueError:
        return
    for payload in (one for one in found if isinstance(one, dict)):
        with contextlib.suppress(RequestError):
            hook = payloads.read(list(Client)[len(data) % len(Client)], payload)
            call = arguments.call_of(hook, arguments.resolve(hook, hook.start_folder))
            jsontext.encode([call.identity, arguments.gateway_tool(hook)])


def _records(file):
    return [json.loads(line) for line in file.splitlines() if line.strip()]


def _signed_by_a_stranger(data):
    """Anyone can sign a file, so a good signature does not mean that its fields are sound."""
    header = _records(EXPORT)[0] | {"key": STRANGER.public_key().public_bytes_raw().hex()}
    return b"".join(verification.signed_lines([_with_odd_values(header, data)], STRANGER))


def export_file(data):
    """Any file is refused or reported on, in printable words, and only the real one is intact under its key."""
    edited = b"".join(jsontext.encode(record) + b"\n" for record in _with_odd_values(_records(EXPORT), data))
    for file in (data, edited, _signed_by_a_stranger(data)):
        try:
            report = verification.verify_file(io.BufferedReader(io.BytesIO(file)))
        except RequestError as error:
            assert str(error).isprintable()
            continue
        assert all(fault.isprintable() for fault in report.faults)
        assert f"{report.session}{report.exported_at}".isprintable()
        assert report.fault_count or report.key == STRANGER_FINGERPRINT or _records(file) == _records(EXPORT)


_MESSAGES = [
    b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}',
    b'{"jsonrpc":"2.0","id":"1","error":{"code":-32601.0,"message":"no","data":[]}}',
    b'[{"method":"ping","id":2,"params":{}},{"result":{},"id":1}]',
    b'{"jsonrpc":"2.0","method":"notifications/progress","params":{"progress":1}}',
]
_ADDITIONS = {"links": {"a": ["/b"]}, "project": "/p", "timeout": 60, "outage": {"id": "x" * 16, "at": 1, "ran": True}}
_INPUT = {
    "command": ["ls", "*** Add File: a"],
    "workdir": "a",
    "paths": ["a"],
    "pattern": "../*",
    "glob": "*",
    "url": "u",
}
_HOOKS = [
    *(
        {"session_id": "s", "cwd": "/p", "tool_name": tool, "tool_input": _INPUT, "toolcrib": _ADDITIONS}
        for tool in ("Bash", "Glob", "apply_patch", "WebFetch", "mcp__toolcrib__a")
    ),
    {"sessionId": "s", "toolName": "view", "toolArgs": '{"path":"a"}', "toolResult": {"resultType": "failure"}},
    {"session_id": "s", "tool_name": "run_shell_command", "tool_response": {"llmContent": "\nExit Code: 1\n"}},
    {"conversation_id": "s", "hook_event_name": "postToolUse", "tool": "Shell", "tool_output": '{"exitCode":1}'},
    {"sessionID": "s", "workspace_roots": ["C:\\p"], "parts": [{"type": "text", "text": "hello"}]},
]
TARGETS = {
    "event-stream": (event_stream, [b"\xef\xbb\xbfevent: message\r\nid: 1\rdata: %b\n\n: x\n" % m for m in _MESSAGES]),
    "json-rpc": (json_rpc, _MESSAGES),
    "hook-payload": (hook_payload, [json.dumps(hook).encode() for hook in _HOOKS]),
    "export-file": (export_file, [EXPORT]),
}
