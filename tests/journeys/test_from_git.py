"""The story of docs/git.md, with that page's own file."""

import json
import re
import subprocess

import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.server import ROOT, Toolcrib, ending, until
from tooling import models

pytestmark = pytest.mark.long

# The mock upstream has no tool refund, so its tool add stands in.
DOCUMENTED = re.search(r"```toml\n(.*?)```", (ROOT / "docs/git.md").read_text(), re.S)[1]
FILE = DOCUMENTED.replace("billing_refund", "billing_add").replace("amount", "a")
ALLOW_ALL = '\n[rules.everything]\naction = "allow"\n'
TOKEN = "dummy-billing-token-4471"


@pytest.fixture
def server(tmp_path):
    with http_upstream("--token", TOKEN) as url, Toolcrib(tmp_path, {}, env={"BILLING_TOKEN": TOKEN}) as server:
        server.billing = url
        yield server


def checkout(server, name, text):
    (folder := server.folder / name).mkdir()
    (file := folder / "toolcrib.toml").write_text(text.replace("https://billing.example.com/mcp", server.billing))
    return file


def in_ci(server, *words):
    """Run a command with a token and no home. Give its exit status and what it printed."""
    home = server.folder / "no home"
    env = {"TOOLCRIB_HOME": str(home), "TOOLCRIB_DATABASE_URL": "", "TOOLCRIB_TOKEN": server.tokens["admin"]}
    done = server.run(*words, env=env, check=False)
    assert not home.exists()
    return done.returncode, done.stdout + done.stderr


def deploy(server, file, *flags):
    return in_ci(server, "apply", file, "--url", server.url, *flags)


def read_until_killed(server, kind):
    """Follow the feed until an event of this kind, and then kill the reader. Give what it had stored."""
    command = [server.python, "-m", "console", "ledger", "tail", "--follow"]
    with subprocess.Popen(command, env=server.env, stdout=subprocess.PIPE) as reader:
        stored = [json.loads(reader.stdout.readline())]
        while stored[-1]["kind"] != kind:
            stored.append(json.loads(reader.stdout.readline()))
        reader.kill()
    return stored


def test_a_team_checks_deploys_edits_deploys_again_and_ships_the_events(server, visit):
    server.run("apply", checkout(server, "rel1", FILE + ALLOW_ALL))  # It reads a variable, so it starts on the host.
    session = server.session("support")
    assert ending(session.call("billing_write", {"key": "one"})) == ("succeeded", None)

    careless = checkout(server, "pull-1", FILE.replace("> 100", "> 1000"))
    for status, said in (in_ci(server, "test", careless), deploy(server, careless)):
        assert (status, "big refunds wait" in said, "the rule refunds allows it" in said) == (1, True, True), said
    second = checkout(server, "rel2", FILE)
    assert in_ci(server, "test", second)[0] == 0
    status, said = deploy(server, second, "--dry-run", "--strict")
    assert (status, "- [rules.everything]" in said, "1 would now be held" in said) == (0, True, True), said

    assert deploy(server, second, "--strict") == (0, "- [rules.everything]\n1 policy test passed.\nApplied 1 change.\n")
    held = session.call("billing_write", {"key": "two"}, wait=0)
    server.post(f"/receipts/{held['id']}/approve", by="approver")
    assert session.outcome(held)["state"] == "succeeded"
    shipped = read_until_killed(server, "call.approved")

    page = visit(server, "/edit/agent/support")
    page.locator("[name=groups][value=billing]").uncheck()
    page.click("button:text-is('Save')")
    page.wait_for_selector("text=differs from its file")
    assert ending(session.call("billing_add", {"a": 1, "b": 2})) == ("refused", "not_granted")
    page.goto("about:blank")  # or its next poll could find the server stopped
    server.stop()
    server.start("--config", second)
    assert ending(session.call("billing_add", {"a": 1, "b": 2})) == ("refused", "not_granted")

    third = checkout(server, "rel3", FILE.replace("> 100", "> 200"))
    status, said = deploy(server, third, "--strict")
    assert (status, "this undoes the edit of groups by admin" in said) == (1, True), said
    assert deploy(server, third)[0] == 0
    assert ending(session.call("billing_add", {"a": 150, "b": 2})) == ("succeeded", None)
    page.goto("/config")
    page.click("button:text-is('Restore')")
    page.wait_for_selector("text=admin restored it")
    assert ending(session.call("billing_add", {"a": 150, "b": 3})) == ("refused", "not_granted")

    ledger = server.inside(lambda: list(models.Event.objects.order_by("id").values_list("id", flat=True)))

    def resume():
        printed = server.run("ledger", "tail", "--after", shipped[-1]["cursor"]).stdout
        shipped.extend(map(json.loads, printed.splitlines()))
        return shipped[-1]["id"] >= ledger[-1]

    until(resume)
    assert [item["id"] for item in shipped][: len(ledger)] == ledger
    assert [item["kind"] for item in shipped if item["kind"] in ("config.undone", "config.restored")] == [
        "config.undone",
        "config.restored",
    ]
    assert TOKEN not in json.dumps(shipped)
