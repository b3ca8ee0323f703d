"""Scenarios for `isolation.py`: costly conditions, and large arguments and results."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2

from tests.benchmarks import peers

MB = 1_000_000


@contextmanager
def _caller(bench, **rule):
    """Yield a function that sends a call to the tool `bulk_any` so many times at once, and words the outcomes."""
    server = bench.server
    with peers.bulk_upstream() as upstream:
        server.apply(
            upstreams={"bulk": {"url": upstream.url}},
            agents={"noisy": {"groups": ["bulk"], "hold": 1 if rule.get("action") == "ask" else 55}},
            rules={
                "bulk": {"tools": ["bulk_*"], "action": "allow"},
                "tried": {"tools": ["bulk_*"], **rule} if rule else None,
            },
        )
        headers = {"Authorization": f"Bearer {server.key('noisy')}", "Content-Type": "application/json"}
        headers["MCP-Protocol-Version"] = "2025-11-25"

        def send(body):
            answer = httpx2.post(f"{server.url}/mcp", content=body, headers=headers, timeout=300, verify=False)
            state = re.search(rb'"state":"(\w+)"', answer.content[-400:])
            return state[1].decode() if state else f"HTTP {answer.status_code}"

        def prepare(arguments, count=1):
            call = {"name": "bulk_any", "arguments": arguments | {"number": "NUMBER"}}
            body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}).encode()
            bodies = [body.replace(b"NUMBER", b"%d" % number) for number in range(count)]

            def run():
                with ThreadPoolExecutor(count) as threads:
                    return ", ".join(f"{n} {state}" for state, n in Counter(threads.map(send, bodies)).items())

            return run

        assert prepare({"to": [], "allowed": []})() == ("1 held" if rule.get("action") == "ask" else "1 succeeded")
        yield prepare


def _scenario(bench, arguments, count=1, **rule):
    with _caller(bench, **rule) as prepare:
        run = prepare(arguments, count)
        yield
        return run()


def _addresses(count):
    return [f"user{number}@example.com" for number in range(count)]


def filtered_addresses(bench):
    """Sends 10,000 addresses to a rule with `filter`"""
    when = "size(args.to.filter(a, a.endsWith('@example.com'))) < size(args.to)"
    return (yield from _scenario(bench, {"to": _addresses(10_000)}, when=when, action="deny"))


def nested_exists(bench):
    """Sends 50,000 items to a nested `exists`"""
    when = "args.to.exists(a, args.to.exists(b, a == b + '.'))"
    return (yield from _scenario(bench, {"to": _addresses(50_000)}, when=when, action="deny"))


def many_costly_conditions(bench):
    """Sends 5,000 items to a nested `exists`, 8 times at once"""
    when = "args.to.exists(a, args.to.exists(b, a == b + '.'))"
    return (yield from _scenario(bench, {"to": _addresses(5_000)}, 8, when=when, action="deny"))


def structured_argument(bench):
    """Sends one 3 MB structured argument"""
    return (yield from _scenario(bench, {"rows": peers.rows(3 * MB)}))


def held_structured_argument(bench):
    """The same, and it is held"""
    return (yield from _scenario(bench, {"rows": peers.rows(3 * MB)}, action="ask"))


def structured_result(bench):
    """Gets one 15 MB structured result"""
    return (yield from _scenario(bench, {"result_bytes": 15 * MB}))


def many_text_arguments(bench):
    """Makes 32 calls at once, with 3 MB text arguments"""
    return (yield from _scenario(bench, {"text": "Some words. " * (MB // 4)}, 32))


def many_results(bench):
    """Makes 32 calls at once, with 1.5 MB structured results"""
    return (yield from _scenario(bench, {"result_bytes": 3 * MB // 2}, 32))


def many_largest_results(bench):
    """Makes 32 calls at once, with 15 MB structured results"""
    return (yield from _scenario(bench, {"result_bytes": 15 * MB}, 32))


def many_structured_arguments(bench):
    """Makes 16 calls at once, with 2.5 MB structured arguments"""
    return (yield from _scenario(bench, {"rows": peers.rows(5 * MB // 2)}, 16))


def many_medium_values(bench):
    """Makes 200 calls at once, with the most rows in each argument and result that do not count as large"""
    return (yield from _scenario(bench, {"result_bytes": 24_000, "rows": peers.rows(24_000)}, 200))


def many_small_calls(bench):
    """Makes 200 small calls at once"""
    return (yield from _scenario(bench, {}, 200))
