"""Scenarios for `isolation.py`: large values by the other ways in, and through the other kinds of upstream."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2

from tests.benchmarks import peers
from tests.support.server import PYTHON_TOOLS

MB = 1_000_000
AT_ONCE = 16
WORDS = " ".join(f"word{number}" for number in range(3 * MB // 11))


def _scenario(bench, path, body, *, upstream=lambda url: {"url": url}, count=AT_ONCE, has_key=True, **sections):
    """Post a body so many times at once. `SESSION` in the path is a session, and `NUMBER` differs in each body."""
    server = bench.server
    with peers.bulk_upstream() as bulk:
        server.apply(
            upstreams={
                "bulk": upstream(bulk.url),
                "local": {"hooks": True, "keep_results": True, "keep_prompts": True},
            },
            agents={"noisy": {"groups": ["bulk", "local"]}},
            rules={"bulk": {"tools": ["bulk_*"], "action": "allow"}} | sections.pop("rules", {}),
            **sections,
        )
        url = f"{server.url}/api/v1{path.replace('SESSION', server.session('noisy').id)}"
        headers = {"Authorization": f"Bearer {server.key('noisy')}"} if has_key else {}
        steps = [json.dumps(step).encode() for step in (body if isinstance(body, list) else [body])]

        def send(number):
            for step in steps:
                content = step.replace(b"NUMBER", b"%d" % number)
                answer = httpx2.post(url, content=content, headers=headers, timeout=300, verify=False)
            has_failed = b'"error":{"code"' in answer.content or b'"deny"' in answer.content
            return f"HTTP {answer.status_code}{' with an error' if has_failed else ''}"

        yield
        return _at_once(count, send)


def _at_once(count, send):
    with ThreadPoolExecutor(count) as threads:
        return ", ".join(f"{n} {outcome}" for outcome, n in Counter(threads.map(send, range(count))).items())


def _calls(bench, arguments, tool="bulk_any", **options):
    body = {"tool": tool, "arguments": arguments, "wait": 120}
    return (yield from _scenario(bench, "/sessions/SESSION/calls", body, **options))


def _turns(bench, arguments, **options):
    call = {"id": "call", "type": "function", "function": {"name": "bulk_any", "arguments": json.dumps(arguments)}}
    body = {"format": "openai", "message": {"role": "assistant", "tool_calls": [call]}, "wait": 120}
    return (yield from _scenario(bench, "/sessions/SESSION/turns", body, **options))


def _hook(event, **fields):
    return {"hook_event_name": event, "session_id": "one", "cwd": "/srv", "tool_use_id": "toolu_call_NUMBER", **fields}


def _rows_argument():
    return {"number": "NUMBER", "rows": peers.rows(5 * MB // 2)}


def _sse(url):
    return {"url": url.replace("/mcp", "/sse"), "transport": "sse"}


def api_arguments(bench):
    """Makes 16 calls at once through the API, with 2.5 MB structured arguments"""
    return (yield from _calls(bench, _rows_argument()))


def turn_arguments(bench):
    """The same, as a model's turns"""
    return (yield from _turns(bench, _rows_argument()))


def stdio_arguments(bench):
    """The same, to a stdio upstream"""
    return (yield from _calls(bench, _rows_argument(), upstream=lambda _: peers.BULK_ON_STDIO))


def sse_arguments(bench):
    """The same, to an HTTP+SSE upstream"""
    return (yield from _calls(bench, _rows_argument(), upstream=_sse))


def python_values(bench):
    """The same, to a Python tool that gives them back"""
    return (yield from _calls(bench, {"value": _rows_argument()}, "bulk_echo", upstream=lambda _: PYTHON_TOOLS))


def traced_arguments(bench):
    """The same, to a tool with `targets`"""
    return (yield from _calls(bench, _rows_argument(), tools={"bulk_any": {"targets": ["number"]}}))


def turn_result(bench):
    """Gets one 15 MB structured result in a model's turn"""
    return (yield from _turns(bench, {"result_bytes": 15 * MB}, count=1))


def stdio_result(bench):
    """The same, in a call to a stdio upstream"""
    return (yield from _calls(bench, {"result_bytes": 15 * MB}, upstream=lambda _: peers.BULK_ON_STDIO, count=1))


def sse_result(bench):
    """The same, to an HTTP+SSE upstream"""
    return (yield from _calls(bench, {"result_bytes": 15 * MB}, upstream=_sse, count=1))


def trusted_results(bench):
    """Gets 16 results of 1.5 MB at once, which are masked and trusted"""
    sections = {"tools": {"bulk_any": {"trusted": True}}, "rules": {"hide": {"mask": ["secrets", "card", "email"]}}}
    return (yield from _calls(bench, {"result_bytes": 3 * MB // 2, "number": "NUMBER"}, **sections))


def messages(bench):
    """Sends 16 messages of 3 MB at once, as the user's words"""
    body = {"messages": [{"role": "user", "content": f"NUMBER {WORDS}"}]}
    return (yield from _scenario(bench, "/sessions/SESSION/messages", body))


def prompt_hooks(bench):
    """The same, in prompt hooks"""
    return (yield from _scenario(bench, "/hooks/claude-code", _hook("UserPromptSubmit", prompt=f"NUMBER {WORDS}")))


def tool_hooks(bench):
    """Sends the hooks of 16 tool calls at once, with 1.5 MB of input and of result"""
    rows = peers.rows(3 * MB // 2)
    fields = {"tool_name": "Import", "tool_input": {"number": "NUMBER", "rows": rows}}
    steps = [_hook("PreToolUse", **fields), _hook("PostToolUse", tool_response={"rows": rows}, **fields)]
    return (yield from _scenario(bench, "/hooks/claude-code", steps))


def patch_hooks(bench):
    """Sends 16 hooks at once, each with a patch of 100,000 files"""
    patch = "".join(f"*** Add File: {number}.txt\n" for number in range(100_000))
    body = _hook("PreToolUse", tool_name="apply_patch", tool_input={"command": f"NUMBER\n{patch}"})
    return (yield from _scenario(bench, "/hooks/codex", body))


def hooks_without_key(bench):
    """Sends 16 hooks of 2.5 MB at once, with no credential"""
    body = _hook("PreToolUse", tool_name="Import", tool_input=_rows_argument())
    return (yield from _scenario(bench, "/hooks/claude-code", body, has_key=False))


def reading_a_receipt(bench):
    """Reads a receipt with a 15 MB result, 8 times at once"""
    server = bench.server
    with peers.bulk_upstream() as bulk:
        rules = {"bulk": {"tools": ["bulk_*"], "action": "allow"}}
        server.apply(upstreams={"bulk": {"url": bulk.url}}, agents={"noisy": {"groups": ["bulk"]}}, rules=rules)
        session = server.session("noisy")
        path = f"/receipts/{session.call('bulk_any', {'result_bytes': 15 * MB})['id']}"
        yield
        return _at_once(8, lambda _: f"HTTP {server.api('GET', path, by=session.token).status_code}")
