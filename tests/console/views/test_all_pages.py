"""Every page that a link leads to, on a server that has seen real and awkward traffic."""

import re
from importlib.resources import files

import pytest

from tests.benchmarks import seed_data
from tests.support import browser as chromium
from tests.support import crawl, home_setup, sample_traffic
from tests.support.server import Toolcrib

AXE = (files("axe_playwright_python") / "axe.min.js").read_text()
# The side bar is the same everywhere, and so is looked at on the overview alone.
FINDINGS = """async (only) => {
  const serious = (found) => ["serious", "critical"].includes(found.impact);
  const usual = axe._audit.rules.filter((rule) => rule.enabled && !rule.tags.includes("experimental"));
  const rules = only ?? usual.filter(serious).map((rule) => rule.id);
  const context = {exclude: location.pathname === "/" ? [] : [".side"]};
  const {violations} = await axe.run(context, {resultTypes: ["violations"], preload: false, runOnly: rules});
  return violations.filter(serious).map((found) => `${found.id}: ${found.nodes[0].html}`);
}"""
BY_LOOKS = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]  # what a theme or a width can change
# The most that each may make. The login and the base layout take five.
QUERIES = {
    "/me": 14, "/me/sessions": 7, "/me/receipts": 6, "/connections": 8, "/searches": 8,
    "/": 15, "/account": 6, "/agents": 7, "/agents/*": 12, "/audit": 8, "/checks": 8, "/checks/*": 12, "/config": 16,
    "/dynamic": 9, "/dynamic/*/*": 14, "/edit/agent/*": 11, "/edit/check/*": 11, "/edit/group/*": 11,
    "/edit/tool/*": 11, "/edit/upstream/*": 11, "/groups": 6, "/groups/*": 10, "/inbox": 16, "/inbox/*": 17, "/keys": 6,
    "/login": 4, "/new/agent": 6, "/new/check": 6, "/new/group": 6, "/new/notice": 5, "/new/rule": 7,
    "/new/upstream": 6, "/notices": 7, "/notices/*": 11, "/pauses": 7, "/people": 9, "/people/*": 9, "/receipts": 8,
    "/receipts/*": 15, "/reconcile": 7, "/remove/agent/*": 13, "/remove/check/*": 13, "/remove/group/*": 13,
    "/remove/tool/*": 13, "/remove/upstream/*": 16, "/rules": 6, "/rules/*": 11, "/rules/*/edit": 11, "/search": 22,
    "/sessions": 10, "/sessions/*": 16, "/sessions/*/diff": 10, "/sessions/*/drift": 8, "/sessions/*/served": 8,
    "/sessions/*/timeline": 15, "/tools": 6, "/tools/*": 14, "/upstreams": 8, "/upstreams/*": 11,
    "/upstreams/*/changes": 8, "/upstreams/*/review": 7, "/why": 21,
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every_page")
    with Toolcrib(folder, sample_traffic.config(folder)) as server:
        server.did = sample_traffic.play(server)
        server.pages, server.missed = crawl.crawl(server, sample_traffic.pages(server.did))
        yield server


def samples(server):
    """The seeds, and the first whole page of each other route."""
    seen = set()
    for page in server.pages:
        if page.is_whole and (page.route not in seen or not page.found_on) and page.status == 200:
            seen.add(page.route)
            yield page


def test_links_reach_every_route_and_none_is_broken(server):
    assert [page for page in server.pages if page.status >= 400] == []
    assert server.missed == set()


@pytest.mark.timeout(400)
@pytest.mark.long
def test_no_page_has_a_script_error_a_csp_violation_an_axe_finding_or_an_overflow(server, visit):
    page, faults = visit(server, "/login"), {}
    page.add_init_script(AXE)
    page.add_init_script('addEventListener("htmx:beforeSwap", (event) => axe._running && event.preventDefault())')
    for url, *_ in samples(server):
        page.emulate_media(color_scheme="light")
        page.set_viewport_size({"width": 1360, "height": 900})
        page.goto(url)
        found = []
        for look, rules in (("light", None), ("dark, on a phone", BY_LOOKS)):
            found += [f"{look}: {finding[:200]}" for finding in page.evaluate(FINDINGS, rules)]
            found += [f"{look}: too wide"] * page.evaluate("document.documentElement.scrollWidth > innerWidth")
            page.emulate_media(color_scheme="dark")
            page.set_viewport_size(chromium.PHONE)
        found += ["markup became an element"] * page.locator("img[src=x]").count()
        if found or page.faults:
            faults[url] = found + page.faults
            page.faults.clear()
    assert not faults, "\n".join(f"{url[:100]}: {fault}" for url, each in faults.items() for fault in each)


def grow(server, times):
    """More of everything that a page lists."""
    session, names = server.did.session, [f"more-{times}-{n}" for n in range(times)]
    server.apply(
        agents={name: {"groups": ["desk"]} for name in names},
        groups={name: {"tools": ["desk_*"]} for name in names},
        rules={name: {"tools": ["desk_image"], "action": "ask"} for name in names},
    )
    for n, name in enumerate(names):
        server.inside(home_setup.add_user, name, "viewer", [])
        session.child(label=name)
        held = [session.call("bank_pay", {"amount": amount + n, "note": name}, wait=0) for amount in (500, 600)]
        server.post(f"/receipts/{held[0]['id']}/deny")
        session.call("desk_add", {"a": name})
        sample_traffic.flip(server, up=False)
        sample_traffic.flip(server, up=True)
    seed_data.fill(server, receipts=150 * times, sessions=25 * times, days=0.5)


def test_each_page_makes_a_fixed_number_of_queries(server):
    shop = seed_data.config()
    server.apply(upstreams=shop["upstreams"], agents=shop["agents"] | server.config["agents"])
    routes = {page.url: "/" + re.sub("<.*?>", "*", page.route) for page in samples(server)}
    grow(server, 1)
    few = server.inside(crawl.count_queries, list(routes))
    grow(server, 4)
    many = server.inside(crawl.count_queries, list(routes))
    assert {url: (few[url], many[url]) for url in routes if many[url] > few[url]} == {}
    most = {route: max(many[url] for url in routes if routes[url] == route) for route in sorted(routes.values())}
    assert not (over := {route: count for route, count in most.items() if count > QUERIES.get(route, 0)}), str(over)
