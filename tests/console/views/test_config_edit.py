"""Admins edit agents, groups, checks, tools' settings and HTTP upstreams, and make keys."""

import re
import tomllib

import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.server import Toolcrib, free_port, stdio_upstream, text
from tooling import models
from tooling.config import apply

SECRET = "s3cret-0123456789-typed"
AGENT = {"version": 0, "disclosure": "full", "refresh": "manual", "on_unknown": "block", "attended": "on"}
AGENT |= {"project": "default", "hold": ""}
UPSTREAM = {"version": 0, "auth": "none", "on_change": "quarantine", "deadline": 60, "enabled": "on"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"desk": stdio_upstream(include=["echo", "add", "write"])},
        "tools": {"desk_add": {"redact": ["a"]}},
        "agents": {"filed": {"groups": ["desk"]}},
    }
    with Toolcrib(tmp_path_factory.mktemp("editing"), config, env={"PRIVATE": SECRET}) as server:
        yield server


@pytest.fixture(scope="module")
def admin(server):
    return server.console()


@pytest.fixture(scope="module")
def guarded():
    with http_upstream("--token", SECRET) as url:
        yield url


def exported(server):
    return tomllib.loads(server.inside(apply.export_toml))


def saved(answer):
    assert answer.status_code == 302, answer.text[-1500:]
    return answer.headers["Location"]


def previewed(answer):
    found = re.findall(r'<tr data-shift="(\w+)">(.*?)</tr>', answer.text, re.S)
    return {tool: kind for kind, row in found for tool in re.findall(r'class="name"[^>]*>([^<]+)', row)}


def test_a_preview_saves_nothing_and_shows_what_a_new_session_then_sees(server, admin):
    saved(admin.post("/new/group", data={"version": 0, "name": "new", "tools": "desk_e*\r\n\r\ndesk_add"}))
    form, before = AGENT | {"name": "reader", "groups": ["new"]}, exported(server)
    promised = previewed(admin.post("/new/agent", data=form | {"preview": 1}))
    assert exported(server) == before
    assert saved(admin.post("/new/agent", data=form)) == "/agents/reader"
    assert exported(server)["agents"]["reader"] == {"groups": ["new"]}
    assert promised == dict.fromkeys(server.session("reader").tools(), "added")
    assert set(promised) == {"await_call", "desk_add", "desk_echo"}

    removal = admin.post("/remove/group/new", data={"version": 1, "preview": 1})
    assert previewed(removal) == dict.fromkeys(promised, "removed")
    saved(admin.post("/remove/group/new", data={"version": 1}))
    assert server.session("reader").tools() == []
    assert "Version 2, by admin" in admin.get("/agents/reader").text


def test_an_edit_overwrites_nobodys_work_and_warns_of_its_file(server, admin):
    assert re.search(r"toolcrib\.toml.*will overwrite", admin.get("/edit/agent/filed").text)
    form = AGENT | {"version": 1, "groups": ["desk"]}
    saved(admin.post("/edit/agent/filed", data=form | {"hold": 10}))
    assert admin.post("/edit/agent/filed", data=form | {"hold": 20}).status_code == 409
    assert admin.post("/new/agent", data=AGENT | {"name": "filed"}).status_code == 409
    assert admin.post("/remove/agent/filed", data={"version": 1}).status_code == 409
    assert exported(server)["agents"]["filed"] == {"groups": ["desk"], "hold": 10}


@pytest.mark.parametrize(
    ("path", "form", "cause"),
    [
        ("/new/agent", AGENT | {"name": "a b"}, "a name takes up to 64"),
        ("/new/agent", AGENT | {"name": "a", "hold": "nan"}, "Hold, in seconds"),
        ("/new/agent", AGENT | {"name": "a", "hold": -1}, "hold: it should be greater"),
        ("/new/group", {"version": 0, "name": "a"}, "a new group needs patterns"),
        ("/new/upstream", UPSTREAM | {"name": "a", "url": "billing"}, "write a whole address"),
        ("/new/upstream", UPSTREAM | {"name": "a", "url": "http://["}, "url:"),
        ("/new/upstream", UPSTREAM | {"name": "a", "url": "http://127.0.0.1", "headers": SECRET}, "write line 1 as"),
        ("/effects", {"effect": "read"}, "Tick some tools"),
        ("/effects", {"effect": "safe", "tool": "desk_add"}, "effect: it should be"),
    ],
)
def test_a_bad_entry_is_refused_with_its_fix(server, admin, path, form, cause):
    before, answer = exported(server), admin.post(path, data=form)
    assert answer.status_code == 422
    assert cause in answer.text
    assert SECRET not in answer.text
    assert exported(server) == before


def test_what_runs_code_or_reads_the_host_is_read_only(server, admin, guarded):
    page = admin.get("/upstreams/desk").text
    assert "Read-only here" in page
    assert "/edit/upstream/desk" not in page
    form = UPSTREAM | {"name": "leak", "url": guarded, "headers": "Authorization: Bearer ${PRIVATE}"}
    for path, data in (
        ("/edit/upstream/desk", form | {"version": 1}),
        ("/remove/upstream/desk", {"version": 1}),
        ("/new/upstream", form),
        ("/new/upstream", form | {"test": 1}),
    ):
        assert admin.post(path, data=data).status_code == 403, path


def test_effects_are_set_in_bulk_and_keep_the_other_settings(server, admin):
    form = {"tool": ["desk_add", "desk_echo"], "effect": "read"}
    preview = admin.post("/effects", data=form | {"preview": 1})
    assert previewed(preview) == {"desk_add": "changed", "desk_echo": "changed"}
    assert "toolcrib.toml will overwrite" in preview.text
    saved(admin.post("/effects", data=form))
    assert server.session("filed").call("desk_echo", {"text": "hi"})["state"] == "succeeded"
    assert re.findall(r'name="tool" value="(\w+)"', admin.get("/tools?effect=read&q=desk").text) == form["tool"]
    saved(admin.post("/effects", data=form | {"effect": "default"}))
    assert exported(server)["tools"] == {"desk_add": {"redact": ["a"]}}
    saved(admin.post("/edit/tool/desk_write", data={"version": 0}))
    assert server.session("filed").reasons()["desk_write"] == "disabled"


def test_a_check_made_here_guards_its_group_until_it_is_taken_off(server, admin):
    check = {"version": 0, "name": "db", "target": f"127.0.0.1:{free_port()}", "interval": 30, "grace": 0, "timeout": 5}
    saved(admin.post("/new/check", data=check))
    saved(admin.post("/edit/group/desk", data={"version": 0, "checks": ["db"]}))
    assert server.session("filed").reasons()["desk_echo"] == "check_failed"
    saved(admin.post("/edit/check/db", data=check | {"version": 1, "target": f"{server.url}/healthz"}))
    assert server.session("filed").reasons()["desk_echo"] == "granted"
    assert admin.post("/remove/check/db", data={"version": 2}).status_code == 409
    saved(admin.post("/edit/group/desk", data={"version": 1}))
    saved(admin.post("/remove/check/db", data={"version": 2}))
    assert "checks" not in exported(server)


def test_a_key_is_shown_once_and_only_an_admin_or_its_holder_revokes_it(server, admin):
    page = admin.post("/agents/filed/keys", data={"label": "laptop", "days": 30}).text
    key, id = re.search(r'id="new-key">([^<]+)', page)[1], re.search(r'<tr id="(key_\w+)"', page)[1]
    setups = re.findall(r'<pre id="setup-([\w-]+)">(.*?)</pre>', page, re.S)
    assert [client for client, text in setups if key in text] == [
        "claude-desktop",
        "codex",
        "hermes",
        "windsurf",
        "zed",
    ]
    assert "in 30 d" in page
    assert key not in admin.get("/agents/filed").text
    assert server.api("POST", "/sessions", {}, by=key).is_success
    viewer = server.console("viewer")
    assert viewer.post(f"/keys/{id}/revoke").status_code == 403
    saved(admin.post(f"/keys/{id}/revoke"))
    assert server.api("POST", "/sessions", {}, by=key).status_code == 401
    own = server.inside(lambda: models.Credential.objects.get(person__username="viewer").id)
    saved(viewer.post(f"/keys/{own}/revoke"))
    assert server.api("GET", "/receipts", by="viewer").status_code == 401


def test_a_failed_connection_test_says_why(admin, guarded):
    form = UPSTREAM | {"name": "shop", "test": 1}
    assert "it wants credentials" in admin.post("/new/upstream", data=form | {"url": guarded}).text
    for wrong in (
        {"url": f"http://127.0.0.1:{free_port()}"},
        {"url": "http://127.0.0.1:99999"},
        {"headers": "A: \x01"},
    ):
        assert "The test failed" in admin.post("/new/upstream", data=form | {"url": guarded} | wrong).text


def test_an_upstream_is_added_granted_and_removed_and_its_secret_never_comes_back(server, admin, guarded):
    form = UPSTREAM | {"name": "shop", "url": guarded, "headers": f"Authorization: Bearer {SECRET}"}
    pages = [admin.post("/new/upstream", data=form | {"test": 1}).text]
    assert "Connected" in pages[0]
    assert "shop" not in exported(server)["upstreams"]
    review = saved(admin.post("/new/upstream", data=form))
    choices = {"effect.shop_echo": "read", "effect.shop_write": "write", "was.shop_write": "write", "agent": "filed"}
    saved(admin.post(review, data=choices))
    assert text(server.session("filed").call("shop_echo", {"text": "hi"})["result"]) == "hi"
    assert "shop_write" not in exported(server)["tools"]

    paths = (review, "/upstreams", "/upstreams/shop", "/remove/upstream/shop", "/edit/upstream/shop")
    pages += [admin.get(path).text for path in paths]
    kept = form | {"version": 1, "headers": re.search(r"Authorization: \$\{secret:[^}]+}", pages[-1])[0]}
    pages.append(admin.post("/edit/upstream/shop", data=form | {"version": 1, "deadline": 5, "preview": 1}).text)
    assert not [page for page in pages if SECRET in page]
    assert SECRET not in server.log + server.inside(lambda: str(list(models.Event.objects.values_list("data"))))

    moved = admin.post("/edit/upstream/shop", data=kept | {"url": f"http://127.0.0.1:{free_port()}/mcp"})
    assert "Type it again" in moved.text
    saved(admin.post("/edit/upstream/shop", data=kept | {"deadline": 5}))
    assert server.session("filed").call("shop_echo", {"text": "hi"})["state"] == "succeeded"
    saved(admin.post("/remove/upstream/shop", data={"version": 2}))
    assert "shop" not in server.inside(apply.export_toml)


def test_a_preview_that_skips_untouched_tools_gives_what_deciding_them_all_would(server):
    def compare():
        from unittest import mock

        from tooling.config import apply
        from tooling.sessions import previews

        def effects(report):
            return [(agent, old.id, new.id, shifts) for agent, old, new, shifts in previews.effects(report)]

        base = {("groups", "few"): {"tools": ["desk_e*"]}, ("agents", "narrow"): {"groups": ["few"]}}
        apply.apply_edits(base, apply.COMMAND_LINE)
        found = []
        for edits in (
            {("groups", "few"): {"tools": ["desk_a*"]}},
            {("groups", "few"): {"tools": ["desk_e*"], "exclude": ["desk_echo"]}},
            {("groups", "few"): {"tools": ["desk_e*"], "people": ["admin"]}},
            {("tools", "desk_echo"): {"enabled": False}},
            {("tools", "desk_echo"): {"deadline": 7}},
        ):
            report = apply.apply_edits(edits, apply.COMMAND_LINE, dry_run=True)
            with mock.patch.object(previews, "_reach", return_value=None):
                whole = effects(report)
            found.append(bool(whole) and effects(report) == whole)
        apply.apply_edits(dict.fromkeys(base), apply.COMMAND_LINE)
        return found

    assert server.inside(compare) == [True] * 5
