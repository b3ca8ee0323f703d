"""Pages fold large arguments and results, and hide nothing from an approver."""

import json
import re

import pytest

from console.templatetags import exact_values
from tests.support.hooks import Conversation
from tests.support.server import Toolcrib, stdio_upstream

pytestmark = pytest.mark.long
CONFIG = {
    "upstreams": {"up": stdio_upstream(isolation="shared"), "local": {"hooks": True}},
    "agents": {"dev": {"groups": ["up", "local"], "hold": 0}},
    "rules": {"free": {"tools": ["up_big", "up_raw"], "action": "allow"}},
}
ROWS = [{"id": number, "name": f"row {number}"} for number in range(20_000)]
SMALL_PAGE = 200_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("large"), CONFIG) as server:
        yield server


def test_an_approver_sees_a_short_argument_behind_a_huge_one_and_can_read_it_all(server, visit):
    arguments = {"value": {"rows": [*ROWS[:9000], "<b>\u202e", *ROWS[9000:]], "cc": "eve@example.com"}, "key": "last"}
    session = server.session("dev")
    held = session.call("up_write", arguments, wait=0)
    for path in ("/inbox", "/receipts", f"/receipts/{held['id']}", f"/sessions/{session.id}/timeline"):
        assert len(server.console().get(path).raise_for_status().content) < SMALL_PAGE, path
    page = visit(server, f"/inbox/{held['id']}")
    shown = page.get_by_role("group", name="Arguments").inner_text()
    assert all(part in shown for part in ("eve@example.com", "last", "A list of 20,001 items", "characters are folded"))
    whole = server.console().get(page.get_by_role("link", name="Read all").get_attribute("href"))
    assert whole.headers["content-type"].startswith("text/plain")
    assert "<b>\\u202e" in whole.text
    assert whole.json() == arguments
    page.get_by_role("link", name="Load all the arguments").click()
    assert json.loads(page.locator("#edited").input_value()) == arguments


def test_an_edit_leaves_the_large_original_folded_and_readable(server):
    arguments = {"key": "k", "value": "x" * 500_000}
    held = server.session("dev").call("up_write", arguments, wait=0)
    server.post(f"/receipts/{held['id']}/approve", {"arguments": {"key": "k"}, "version": 1})
    assert len(server.console().get(f"/receipts/{held['id']}").content) < SMALL_PAGE
    assert server.console().get(f"/receipts/{held['id']}/raw?part=original").json() == arguments
    assert server.console().get(f"/receipts/{held['id']}/raw?part=other").status_code == 404


def test_a_large_write_by_a_coding_agent_still_names_its_file(server):
    answer = Conversation(server).before("Write", {"content": "line\n" * 100_000, "file_path": "/home/dev/shop/a.py"})
    page = server.console().get(f"/inbox/{answer.id}").text
    assert len(page) < SMALL_PAGE
    assert "/home/dev/shop/a.py" in page
    assert "498,500 of 500,000 characters are folded" in page


def test_a_large_result_says_its_size_and_can_be_read_whole(server):
    result = {"content": [], "structuredContent": {"rows": ROWS}}
    receipt = server.session("dev").call("up_raw", {"body": f'"result": {json.dumps(result)}'})
    page = server.console().get(f"/receipts/{receipt['id']}").text
    assert len(page) < 2 * SMALL_PAGE
    assert re.search(r"The result is [\d.]+\sKB as JSON. This page shows 100,000 characters", page)
    whole = server.console().get(f"/receipts/{receipt['id']}/raw?part=result").json()
    assert whole["structuredContent"] == {"rows": ROWS}


@pytest.mark.parametrize(
    "padding",
    [
        {"body": "\u200b" * 90_000},
        {"k" * 500_000: 1},
        {f"key{number}": "x" * 1000 for number in range(300)},
        {f"key{number}": number for number in range(5000)},
        {"body": [[["x" * 300] * 20] * 20] * 20},
        {"body": {"a": {"b": {"c": {"d": {"e": ROWS}}}}}},
    ],
)
def test_no_shape_of_padding_makes_a_large_page_or_hides_an_arguments_name(padding):
    html = exact_values.html(padding | {"recipient": "<eve>"})
    assert len(html) < SMALL_PAGE
    assert 'class="folded"' in html
    assert all(name[:100] in html for name in (*padding, "recipient"))
    assert "&lt;eve&gt;" in html or len(padding) > 1000
