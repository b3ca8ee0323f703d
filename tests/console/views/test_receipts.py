import csv
import io
import itertools
import json
import re
from unittest import mock

import pytest

from console import filters
from tests.support.fakes.mcp_server_tools import PNG
from tests.support.server import PYTHON_TOOLS, Toolcrib, stdio_upstream

CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS, "up": stdio_upstream(isolation="shared")},
    "agents": {name: {"groups": ["py", "up", "code"]} for name in ("bot", "other")},
    "rules": {"free": {"tools": ["up_*", "py_hang"], "action": "allow", "when": "1 < 2"}},
}
MARKUP = "<img src=x onerror=alert(1)>\u202e"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {"TOOLCRIB_TRACE_URL": "https://traces.example/{trace_id}"}
    with Toolcrib(tmp_path_factory.mktemp("receipts"), CONFIG, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def console(server):
    return server.console()


def page_of(console, receipt):
    answer = console.get(f"/receipts/{receipt['id']}")
    assert answer.status_code == 200
    return answer.text


def listed(page):
    return re.findall(r'class="name" href="/receipts/(\w+)"', page)


def test_a_receipt_shows_its_contract_and_the_rule_as_it_was(server, console):
    session, trace = server.session("bot"), "ab" * 16
    call = {"tool": "up_write", "arguments": {"key": "k", "value": {"password": "hunter2hunter2"}}}
    receipt = session.post("calls", call, headers={"traceparent": f"00-{trace}-{'cd' * 8}-01"})
    server.apply(rules={"free": CONFIG["rules"]["free"] | {"when": "2 < 3"}})
    page = page_of(console, receipt)
    for part in (
        "wrote k",
        "1 &lt; 2",
        "version 1",
        f"https://traces.example/{trace}",
        f"/sessions/{session.id}?revision=1",
    ):
        assert part in page
    assert '<mark class="redacted"' in page
    assert "hunter2" not in page
    assert console.get(f"/receipts/{receipt['id']}/raw").json() == server.receipt(receipt["id"])


def test_only_plain_pictures_are_shown_as_pictures(server, console):
    def image(kind, data):
        return {"type": "image", "mimeType": kind, "data": data}

    content = [image("image/png", PNG), image("image/svg+xml", "PHN2Zy8+"), image("image/png", '" onerror="x')]
    receipt = server.session("bot").call("up_raw", {"body": f'"result": {json.dumps({"content": content})}'})
    assert re.findall(r'<img class="returned" src="([^"]*)"', page_of(console, receipt)) == [
        f"data:image/png;base64,{PNG}"
    ]


def test_an_agents_text_stays_text_in_every_state(server, console):
    session = server.session("bot", user=MARKUP, label=MARKUP)
    value = {MARKUP: [MARKUP, {"a": {"b": {"c": {"d": MARKUP}}}}], "long": list(range(200))}
    held = session.call("py_append", {"path": "unused", "line": value}, wait=0)
    receipts = [
        held,
        session.call("py_echo", {"value": value}),
        session.call(MARKUP),
        session.call("py_hang", {"path": MARKUP}),
    ]
    assert [receipt["state"] for receipt in receipts] == ["held", "succeeded", "refused", "unknown"]
    for path in (f"/inbox/{held['id']}", "/receipts", "/reconcile", *(f"/receipts/{r['id']}" for r in receipts)):
        page = console.get(path).text
        assert "<img src=x" not in page, path
        assert "\u202e" not in page, path
        assert "U+202E" in page, path


def test_the_time_axis_and_both_versions_of_an_edit(server, console, tmp_path):
    session = server.session("bot")
    held = session.call("py_append", {"path": str(tmp_path / "f"), "line": "as asked"}, wait=0)
    edit = {"choice": "edit", "version": 1, "arguments": json.dumps(held["arguments"] | {"line": "as edited"})}
    for wrong, status in (
        ({"version": ""}, 422),
        ({"version": 2}, 409),
        ({"arguments": "[]"}, 422),
        ({"choice": ""}, 422),
    ):
        assert console.post(f"/inbox/{held['id']}/decide", data=edit | wrong).status_code == status
    assert console.post(f"/inbox/{held['id']}/decide", data=edit).headers["location"] == f"/receipts/{held['id']}"
    session.outcome(held)
    page = page_of(console, held)
    assert all(words in page for words in ("as asked", "as edited", "Approved by admin"))
    bars = re.findall(r'<span>([\w ]+)</span>\s*<svg[^>]*><rect x="([\d.]+)%" width="([\d.]+)%"', page)
    assert [title for title, *_ in bars] == ["Approval wait", "Queue wait", "Upstream"]
    assert float(bars[0][1]) == pytest.approx(0, abs=0.02)
    assert float(bars[2][1]) + float(bars[2][2]) == pytest.approx(100, abs=0.02)


def test_a_script_and_its_calls_link_to_each_other_and_are_cancelled_together(server, console):
    code = "call_tool('py_append', {'path': 'unused'})"
    session = server.session("bot")
    script = session.call("execute_code", {"code": code}, wait=0)
    [inner] = server.held(session=session.id)
    assert inner["id"] in listed(page_of(console, script))
    assert f'href="/receipts/{script["id"]}"' in page_of(console, inner)
    assert server.console("approver").post(f"/receipts/{script['id']}/cancel").status_code == 403
    console.post(f"/receipts/{script['id']}/cancel")
    assert [server.receipt(r["id"])["state"] for r in (script, inner)] == ["cancelled"] * 2


def test_any_pair_of_filters_finds_the_same_a_batch_at_a_time(server):
    for agent, user in itertools.product(("bot", "other"), ("u1", "u2")):
        session = server.session(agent, user=user)
        for tool, arguments in (("py_echo", {"value": 'a "needle" 100%'}), ("py_echo", {}), ("nothing", {})) * 2:
            session.call(tool, arguments)
        for line in "ab":
            server.post(f"/receipts/{session.call('py_append', {'path': 'unused', 'line': line}, wait=0)['id']}/deny")
    everything = server.get("/receipts?limit=200")["items"]
    middle = everything[10]["created_at"]
    tests = {
        ("agent", "other"): lambda r: r["agent"] == "other",
        ("user", "u1"): lambda r: r["user"] == "u1",
        ("tool", "py_echo"): lambda r: r["tool"] == "py_echo",
        ("state", "refused"): lambda r: r["state"] == "refused",
        ("session", session.id): lambda r: r["session"] == session.id,
        ("upstream", "py"): lambda r: r["tool"].startswith("py_"),
        ("approver", "admin"): lambda r: r["approver"] == "admin",
        ("error", "unknown_tool"): lambda r: r["tool"] in ("nothing", MARKUP),
        ("q", '"NEEDLE" 100%'): lambda r: "needle" in str(r["arguments"]),
        ("until", middle): lambda r: r["created_at"] <= middle,
    }

    def newest(chosen, cursor):
        with mock.patch.object(filters, "SCAN_ROWS", 3):
            rows, cursor = filters.ReceiptFilters(**chosen).newest(cursor, 4, seconds=0)
        return [row.id for row in rows], cursor

    for pair in itertools.combinations_with_replacement(tests, 2):
        found, cursor = [], ""
        while cursor is not None:
            ids, cursor = server.inside(newest, dict(pair), cursor)
            found += ids
        assert found == [r["id"] for r in everything if all(tests[one](r) for one in pair)], pair


def test_the_list_pages_searches_large_results_and_names_a_bad_filter(server, console):
    session = server.session("bot")
    large = session.call("up_big", {"size": 200_000})
    made = [session.call("py_echo")["id"] for _ in range(51)]
    first = console.get("/receipts", params={"session": session.id, "tool": "py_echo"}).text
    older = re.search(r'href="([^"]+)">Older', first)[1].replace("&amp;", "&")
    assert listed(first) + listed(console.get(f"/receipts{older}").text) == made[::-1]
    assert listed(console.get("/receipts?q=xxxxxxxx").text) == [large["id"]]
    assert "the rest is folded" in page_of(console, large)
    for bad in ("state=lost", "since=yesterday", "cursor=x"):
        answer = console.get(f"/receipts?{bad}")
        assert answer.status_code == 422
        assert f"{bad.split('=')[0]}: " in answer.text
    assert console.get("/receipts?since=0001-01-01T00:00%2B14:00&until=9999-12-31T23:59-12:00").status_code == 200


def test_exports_hold_every_match_and_no_formula(server, console):
    session = server.session("bot", user="=1+1")
    names = ["@SUM(A1)", " -2", "+3", "\t4", 'Zoë, "a"\nb']
    made = [session.call(name) for name in names] + [session.call("up_big", {"size": 300_000})]
    made += [session.call("py_echo") for _ in range(200)]
    answer = console.get("/receipts.csv", params={"session": session.id})
    assert answer.headers["transfer-encoding"] == "chunked"
    rows = list(csv.DictReader(io.StringIO(answer.content.decode("utf-8-sig"))))[::-1]
    assert [row["id"] for row in rows] == [receipt["id"] for receipt in made]
    assert [row["tool"] for row in rows[:5]] == ["'@SUM(A1)", "' -2", "'+3", "'\t4", names[4]]
    assert rows[0]["user"] == "'=1+1"
    [line] = console.get("/receipts.jsonl", params={"session": session.id, "tool": "up_big"}).text.splitlines()
    assert json.loads(line)["user"] == "=1+1"
    assert json.loads(line)["result"] == made[5]["result"]
