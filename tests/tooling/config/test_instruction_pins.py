"""An upstream's instructions are pinned: agents get only text that was trusted or accepted."""

import re
import uuid

import pytest

from tests.support.fakes.mcp_server_scripted import scripted_upstream
from tests.support.server import Toolcrib, in_thread
from tooling import models
from tooling.config import snapshot_store
from tooling.core import notifications
from tooling.models.config import InstructionsPin
from tooling.notifications import outbox


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("instructions"), {"agents": {"a": {"groups": []}}}) as running:
        yield running


def give(server, name, text, tools=("t",), **settings):
    """Make the upstream give these instructions. Its new variable makes the gateway connect again."""
    listed, results = [{"name": tool} for tool in tools], {"initialize": {"instructions": text}}
    entry = scripted_upstream(server.folder / f"{name}.json", listed, results, **settings)
    server.apply(upstreams={name: entry | {"env": {"RUN": uuid.uuid4().hex}}}, agents={"a": {"groups": [name]}})
    assert server.post(f"/upstreams/{name}/sync")["ok"]


def served(server):
    async def connect():
        async with server.mcp(server.key("a"), "legacy") as client:
            return client.instructions or ""

    return in_thread(connect()).partition("\n")[2].strip()


def changes(server, name, **query):
    return server.get("/quarantine", params={"upstream": name, **query})["instructions"]


def test_a_change_waits_until_the_version_that_was_shown_is_accepted(server):
    give(server, "desk", "Be kind.")
    give(server, "desk", "Be rude.")
    (stale,) = changes(server, "desk")
    give(server, "desk", "Be <b>\u202ebrief.", tools=("t", "u"))
    assert server.api("POST", "/upstreams/desk/accept", {"versions": [stale["version"]]}).status_code == 409
    assert served(server) == "Be kind."
    with server.console() as console:
        assert "Quarantined instructions" in console.get("/").text
        assert "2 quarantined" in console.get("/upstreams").text
        page = console.get("/upstreams/desk/changes").text
        assert "202E" in page and "\u202e" not in page and "Accept all 2" in page
        console.post("/upstreams/desk/accept", data={"shown": re.findall(r'name="shown" value="(\w+)"', page)})
    assert served(server) == "Be <b>\u202ebrief."
    assert server.get("/quarantine") == {"items": [], "next": None, "instructions": []}


@pytest.mark.long
def test_a_rejection_outlasts_removal_and_on_change_accept(server):
    give(server, "shop", "One.")
    give(server, "shop", "Two.")
    (change,) = changes(server, "shop")
    rejected = server.post("/upstreams/shop/instructions/reject", {"version": change["version"], "note": "No."})
    assert server.api("POST", "/upstreams/shop/accept", {"versions": [change["version"]]}).status_code == 409
    server.apply(upstreams={"shop": None}, agents={"a": {"groups": []}})
    assert changes(server, "shop", rejected=True) == []
    give(server, "shop", "Two.", on_change="accept")
    assert (served(server), changes(server, "shop", rejected=True)) == ("One.", [rejected])
    give(server, "shop", "Three.", on_change="accept")
    assert served(server) == "Three."


@pytest.mark.long
def test_text_stored_without_a_pin_is_accepted_and_outlasts_being_dropped(server):
    give(server, "old", "One.")
    server.inside(lambda: InstructionsPin.objects.filter(upstream="old").delete())
    give(server, "old", "")
    assert (served(server), changes(server, "old")) == ("", [])
    give(server, "old", "Two.")
    assert (served(server), changes(server, "old")[0]["before"]) == ("One.", "One.")
    assert "new instructions wait in quarantine" in server.run("doctor", check=False).stdout
    give(server, "old", "One.\n")
    assert (served(server), changes(server, "old")) == ("One.", [])


def test_a_change_is_counted_and_announced_once(server):
    def announced():
        ids = list(models.Event.objects.filter(notable=True, subject="upstreams.loud").values_list("id", flat=True))
        messages = outbox._messages(snapshot_store.get_fresh(), ids)
        return [notifications.title_and_body(message)[0] for message in messages]

    for text in ("", "New.", "New."):
        give(server, "loud", text)
    assert served(server) == ""
    assert server.inside(announced) == ["The instructions of loud are quarantined"]
    assert (
        "toolcrib_tools_quarantined 1"
        in server.http.get(
            f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.post('/metrics-tokens')['token']}"}
        ).text
    )
    with server.console() as console:
        assert "began to give instructions" in console.get("/audit").text
        (change,) = changes(server, "loud")
        console.post("/upstreams/loud/reject", data={"shown": change["version"]})
        assert "Accept after all" in console.get("/upstreams/loud/changes?rejected=yes").text
