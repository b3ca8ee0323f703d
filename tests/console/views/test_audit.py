"""The overview, "why not?", the audit log, timelines and search, on traffic that really happened."""

import html
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import pytest
from django.utils import timezone

from console.presenters import audit_log
from tests.support import sample_traffic
from tests.support.server import Toolcrib, until
from tooling import models
from tooling.config import apply
from tooling.core import event_kinds
from tooling.ledger import events

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    with Toolcrib(folder, sample_traffic.config(folder)) as server:
        server.web = server.console("viewer")
        server.at_first = read(server, "/")
        server.did = sample_traffic.play(server)
        yield server


def source(server, path, **params):
    return server.web.get(path, params=params or None).raise_for_status().text.partition("<main")[2]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def read(server, path, **params):
    return words(source(server, path, **params))


def in_order(text, *parts):
    assert re.search(".*".join(map(re.escape, parts)), text), text


def link(markup, label):
    return html.unescape(found[1]) if (found := re.search(f'href="([^"]*)">{label}<', markup)) else None


def change(server, actor, kind, name, entry):
    server.inside(lambda: len(apply.apply_edits({(kind, name): entry}, actor).changes))
    server.http.get(f"{server.url}/readyz")


def listed(server, url):
    return server.get("/receipts", params={**dict(parse_qsl(urlsplit(html.unescape(url)).query)), "limit": 200})[
        "items"
    ]


def test_a_new_install_is_guided_to_its_first_call(server):
    in_order(server.at_first, "Add an upstream done", "grant it tools done", "Give it a key On the agent's page")


def test_the_overview_says_what_needs_a_person(server):
    needs = (
        "Held for approval 2",
        "Unknown outcomes 1",
        "Quarantined tools 1 desk_changing",
        "Failing checks 0",
        "Pauses 1",
    )
    in_order(read(server, "/"), *needs)


@pytest.mark.parametrize("span", ["", "15m", "30d"])
def test_every_count_on_the_overview_is_the_length_of_the_list_that_it_links_to(server, span):
    page = source(server, "/", range=span)
    counts = re.findall(
        r'href="(/receipts\?[^"]*)"[^>]*>(?:<strong>|<title>)?(\d+)(?:<| made| failed| unknown| refused)', page
    )
    assert len(counts) > 15
    assert {(url, int(count)) for url, count in counts} == {(url, len(listed(server, url))) for url, _ in set(counts)}


def test_failures_fold_by_cause_beside_the_flips(server):
    page = source(server, "/", range="1h")
    in_order(
        words(page), "Failures by cause", "unknown desk", "in desk_write_then_crash", "(no such tool) unknown_tool"
    )
    in_order(words(page), "Flips and changes", "The check vpn began to pass", "The check vpn began to fail")
    assert "began to fail" in read(server, html.unescape(re.search(r'class="mark bad" href="([^"]*)"', page)[1]))


def test_the_cache_hit_rate_is_counted(server):
    until(lambda: re.search(r"Cache hit rate [\d.]+% hits .*% validators", read(server, "/", range="1h")))


def test_the_overview_follows_new_calls_and_a_bar_opens_its_receipts(server, visit):
    page = visit(server, "/?range=1h")
    calls = page.locator(".legend strong").first
    before = int(calls.inner_text())
    made = server.did.session.call("desk_add", {"a": 1, "b": 2})
    until(lambda: calls.inner_text() == str(before + 1))
    page.locator(".plot").first.locator("a:not(.mark)").last.click()
    page.wait_for_selector(f'main a[href="/receipts/{made["id"]}"]')


def test_why_gives_each_sessions_reason_with_the_flip_and_the_refusal(server):
    in_order(
        read(server, "/why", tool="bank_look", agent="support"),
        *("missing from the list of 1 of", "1 call was turned down", "check failed Hidden from 1 session of support"),
        *("while the VPN was down", "The check vpn began to fail", "added the check vpn"),
        *(
            "What changed next The check vpn began to pass",
            "granted Shown to",
            "refused 1 call of support: check_failed",
        ),
    )


def test_why_follows_an_end_user_through_agents_and_revisions(server):
    page = read(server, "/why", tool="bank_pay", user="ada")
    for part in (
        "list of 2 of 2 sessions",
        "Not listed, but open to 1 session of finder",
        "keyword Shown to 1 session",
    ):
        assert part in page


def test_why_shows_the_configuration_as_it_was_and_who_set_it(server):
    rule = {"tools": ["desk_echo"], "agents": ["intern"], "action": "deny", "description": "The first wording."}
    earlier = server.session("intern", user="grace")
    change(server, "maria", "rules", "no-echo", rule)
    server.session("intern", user="grace")
    until(lambda: earlier.call("desk_echo", {"text": "hi"})["state"] == "refused")
    change(server, "omar", "rules", "no-echo", None)
    then = "maria added the rule no-echo", "The first wording.", "What changed next omar removed the rule no-echo"
    page = read(server, "/why", tool="desk_echo", user="grace")
    in_order(page, "denied by rule Hidden from 1 session", *then, "Shown to 1 session", "denied_by_rule", *then)
    assert link(source(server, "/audit", actor="maria"), "no-echo") == "/audit?subject=rules.no-echo"


def test_why_names_who_paused_and_what_was_never_granted(server):
    page = read(server, "/why", tool="desk_image")
    in_order(page, "A call now refused", "What brought it about operator paused the tool desk_image", "That day")
    server.session("intern", user="linus").call("bank_look")
    page = read(server, "/why", tool="bank_look", user="linus")
    in_order(page, "not granted Hidden from", "added the agent intern", "unknown_tool", "None of its groups is granted")
    in_order(read(server, "/why", tool="bank_loo"), "Did you mean bank_look?", "Not offered to")


def test_the_day_is_the_readers(server):
    opened = datetime.fromtimestamp(int(server.did.cut_off.id[4:17], 16) / 1e6, UTC)
    zones = "Pacific/Kiritimati", "Pacific/Pago_Pago"  # more than a day apart
    for zone in zones:
        for day in (opened.astimezone(ZoneInfo(other)).date() for other in zones):
            server.web.cookies["toolcrib_zone"] = zone
            page = read(server, "/why", tool="bank_look", user="ada", date=day.isoformat())
            assert ("while the VPN was down" in page) == (day == opened.astimezone(ZoneInfo(zone)).date())
    del server.web.cookies["toolcrib_zone"]


def test_a_timeline_has_everything_in_order(server):
    in_order(
        read(server, f"/sessions/{server.did.session.id}/timeline"),
        *("Opened", "bank_look succeeded", "What it could see at this moment", "None had this name", "bank_pay held"),
        *(
            "approver edited",
            "amount = 200",
            "amount = 150",
            "approver approved",
            "approver denied",
            "child session a helper",
        ),
        *("vpn began to fail", "bank_look refused", "vpn began to pass", "became unknown", "operator paused"),
    )


def test_each_call_links_to_the_revision_that_it_was_made_under(server):
    session = server.session("finder")
    session.call("bank_look")
    session.post("messages", {"messages": [{"role": "user", "content": "payment"}]})
    session.call("bank_look")
    page = source(server, f"/sessions/{session.id}/timeline")
    assert re.findall(r'revision=(\d)">What it could see', page) == ["1", "2"]
    in_order(words(page), "This one was hidden", "A keyword", "Added: bank_look, bank_pay")


def pages(server, url, label):
    while url:
        yield (page := source(server, url))
        url = (more := link(page, label)) and urlsplit(url).path + more


def test_a_long_timeline_skips_and_repeats_nothing(server):
    session = server.session("support")
    made = [session.call("no_such_tool")["id"] for _ in range(105)]
    shown = [
        re.findall(r'name" href="/receipts/(\w+)', p)
        for p in pages(server, f"/sessions/{session.id}/timeline", "Later")
    ]
    assert len(shown) == 2
    assert shown[0] + shown[1] == made


def test_audit_events_are_sentences_with_diffs_and_can_be_filtered(server):
    change(server, "maria", "agents", "temp", {"groups": ["desk"], "hold": 5})
    between = datetime.now(UTC)
    change(server, "omar", "agents", "temp", {"groups": ["desk"], "hold": 9})
    added, changed = "maria added the agent temp", "omar changed the agent temp"
    in_order(read(server, "/audit", subject="agents.temp"), changed, "hold = 5", "+ hold = 9", added)
    for filters, expected in (
        ({"subject": "temp", "actor": "maria"}, [added]),
        ({"subject": "agents", "since": between.isoformat()}, [changed]),
        ({"topic": "configuration", "until": between.isoformat()}, [added]),
        ({"topic": "pauses"}, []),
        ({"since": (between + timedelta(days=1)).date().isoformat()}, []),
    ):
        page = read(server, "/audit", **filters)
        assert [sentence for sentence in (added, changed) if sentence in page] == expected, filters
    assert "approver denied the call" in read(server, "/audit", subject=server.did.session.id)


def test_every_kind_of_audit_event_is_under_one_topic():
    # Reads of resources and prompts have no actor or subject, so only a session's timeline shows them.
    for kind in event_kinds.KINDS:
        topics = [name for name, topic in audit_log.TOPICS.items() if kind.startswith(topic.prefixes)]
        assert len(topics) == (0 if kind.startswith(("resource.", "prompt.")) else 1), kind


def test_audit_events_of_an_unfamiliar_kind_are_shown_and_paged(server):
    def record_events():
        at = timezone.now()
        for n in range(60):
            events.record("moon.{x}<i>", {"n": n, "before": "x", "who": "<b>"}, actor="eve", at=at)

    server.inside(record_events)
    shown = "".join(pages(server, "/audit?actor=eve", "Older"))
    assert "eve caused moon.{x}<i> on the installation" in words(shown)
    assert [int(n) for n in re.findall(r'"n": (\d+)', words(shown))] == list(range(59, -1, -1))


def test_an_id_leads_straight_to_its_page(server):
    receipt, session = server.did.read["id"], server.did.session.id
    for text, page in (
        (f" {receipt} ", f"/receipts/{receipt}"),
        (f"rcp_…{receipt[-6:]}", f"/receipts/{receipt}"),
        (f'"{receipt}"', f"/receipts/{receipt}"),
        (f"{receipt}.", f"/receipts/{receipt}"),
        (f"(“rcp_...{receipt[-6:]}”),", f"/receipts/{receipt}"),
        (server.did.read["link"], f"/receipts/{receipt}"),
        (f"<{server.url}/sessions/{session}/timeline?cursor=1>", f"/sessions/{session}"),
        (session.upper(), f"/sessions/{session}"),
    ):
        assert server.web.get("/search", params={"q": text}).headers["location"] == page


def test_search_finds_every_kind_of_id_and_name(server):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    traced = server.did.session.post("calls", {"tool": "bank_look", "arguments": {}}, headers=headers)["id"]
    manifest = server.inside(lambda: models.Receipt.objects.get(id=traced).manifest_id)
    for text, page in (
        *((text, f"/receipts/{traced}") for text in (traced[-6:], trace, headers["traceparent"])),
        ("first-look", f"/receipts/{server.did.read['id']}"),
        (manifest[-8:], f"/tools/bank_look#{manifest}"),
        (server.key("intern")[-4:], "/agents/intern"),
        ("VPN was", f"/sessions/{server.did.cut_off.id}"),
        ("ada", "/sessions?user=ada"),
        ("rules.big", "/rules/big"),
        ("_pay", "/tools/bank_pay"),
        *(
            (f"{prefix}bank_pay", "/tools/bank_pay")
            for prefix in ("mcp__toolcrib__", "mcp__my_gateway__", "mcp_toolcrib_", "mcp0_", "toolcrib_", "toolcrib.")
        ),
        ("`bank_pay`.", "/tools/bank_pay"),
        ("operat", "/audit?actor=operator"),
    ):
        assert f'href="{page}"' in source(server, "/search", q=text), text
    assert "Nothing has that id or name" in read(server, "/search", q="%")


def test_a_pasted_key_finds_its_agent_and_is_not_shown_again(server):
    for key, found in ((server.key("intern"), "A key of intern"), ("tck_" + "x" * 43, "Nothing has")):
        answer = server.web.get("/search", params={"q": f"Bearer {key}"}, follow_redirects=True)
        assert found in answer.text
        assert key not in answer.text + str(answer.url)


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("/?range=year", "Choose one of 2m"),
        ("/why?tool=x&date=tuesday", "Date: Enter a valid date"),
        ("/why?tool=x&date=0001-01-01", "between 1971"),
        ("/audit?since=9999-12-31T23:59:59-12:00", "Since: Give a time from 1970 to 2999"),
        ("/audit?cursor=" + "9" * 30, "Cursor: Ensure this value is less than"),
        ("/search?q=" + "x" * 501, "limit of 500"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_filter_is_named(server, path, named):
    answer = server.web.get(path)
    assert answer.status_code == 422
    assert named in answer.text
