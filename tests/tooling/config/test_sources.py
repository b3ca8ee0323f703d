"""Which entries are a file's, and what becomes of people's edits when it is applied again."""

import json
import os
import pty
import subprocess
import tomllib

import pytest

from tests.support.prometheus import Scrape
from tests.support.server import Toolcrib
from tooling import models
from tooling.config import apply

pytestmark = pytest.mark.long

ALLOW_ALL = '[rules.NAME-all]\nagents = ["NAME"]\naction = "allow"\n'
AGENT = '[agents.NAME]\ngroups = ["session", "workspace"]\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("sources"), {}) as server:
        yield server


class Team:
    """One test's files. NAME in a file's text stands for a name of the test's own."""

    def __init__(self, server, folder, name):
        self.server, self.folder, self.name = server, folder, name

    def write(self, release, text, *, source=True):
        file = self.folder / release / "toolcrib.toml"
        file.parent.mkdir(exist_ok=True)
        file.write_text(('source = "NAME"\n' * source + text).replace("NAME", self.name))
        return file

    def apply(self, release, text, *flags, source=True, status=0):
        done = self.server.run("apply", self.write(release, text, source=source), *flags, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return (done.stdout + done.stderr).replace(f"{self.name}", "NAME")

    def edit(self, actor, kind, entry, suffix=""):
        key = kind, self.name + suffix
        self.server.inside(lambda: apply.apply_edits({key: entry}, actor).version)

    def stored(self, kind, suffix=""):
        return tomllib.loads(self.server.inside(apply.export_toml)).get(kind, {}).get(self.name + suffix)


@pytest.fixture
def team(server, tmp_path_factory):
    team = Team(server, tmp_path_factory.mktemp("releases"), f"team{os.urandom(3).hex()}")
    yield team
    names = server.inside(lambda: {kind: [row.name for row in m.objects.all()] for kind, m in models.ENTRIES.items()})
    removals = {(kind, name): None for kind in names for name in names[kind]}
    server.inside(lambda: apply.apply_edits(removals, apply.COMMAND_LINE).version)
    server.inside(lambda: models.ConfigSource.objects.all().delete())


def test_a_source_keeps_its_entries_from_one_folder_to_the_next(team):
    team.apply("rel1", AGENT + ALLOW_ALL, source=False)
    assert team.apply("rel1", AGENT + ALLOW_ALL) == "No changes.\n"
    assert team.apply("rel2", AGENT) == "- [rules.NAME-all]\nApplied 1 change.\n"


def test_a_file_with_no_source_names_what_it_leaves_behind_and_its_advice_works_afterwards(team):
    team.apply("rel1", AGENT + ALLOW_ALL, source=False)
    assert "leaves these in force" in team.apply("rel2", AGENT, "--strict", source=False, status=1)
    said = team.apply("rel2", AGENT, source=False)
    assert "leaves these in force: [rules.NAME-all]" in said
    assert team.stored("rules", "-all")
    team.apply("rel2", AGENT, *said.partition("apply it again with")[2].split()[:2], source=False)
    assert not team.stored("rules", "-all")
    assert "No entry belongs to nowhere" in team.apply("rel2", AGENT, "--replaces", "nowhere", status=1)


def test_apply_lists_each_edit_that_it_undoes_and_no_other(team):
    team.apply("rel1", AGENT + ALLOW_ALL)
    team.edit("maria", "agents", {"groups": ["session"]})
    team.edit("omar", "agents", {"groups": ["session"], "description": "Committed."})
    team.edit("lena", "rules", None, "-all")
    team.edit("noor", "agents", {"hold": 5}, "-new")
    text = AGENT + 'description = "Committed."\n' + ALLOW_ALL + "[agents.NAME-new]\n"
    said = team.apply("rel2", text, "--strict", status=1)
    assert team.stored("agents")["groups"] == ["session"]
    assert "[agents.NAME]: this undoes the edit of groups by maria on 20" in said
    assert "[rules.NAME-all]: this undoes the removal by lena on 20" in said
    assert "[agents.NAME-new]: this undoes the edit of hold by noor on 20" in said
    assert "omar" not in said
    assert team.apply("rel2", text).count("this undoes") == 3


def test_an_edit_that_was_committed_is_the_files_to_change(team):
    team.apply("rel1", AGENT)
    team.edit("maria", "agents", {"groups": ["session"]})
    assert team.apply("rel2", '[agents.NAME]\ngroups = ["session"]', "--strict") == "No changes.\n"
    assert "maria" not in team.apply("rel3", AGENT, "--strict")


def test_a_retyped_secret_counts_as_an_edit_and_is_never_printed(team):
    entry = {"url": "http://127.0.0.1:9/", "enabled": False, "headers": {"Authorization": "Bearer dummy-second-77"}}
    text = '[upstreams.NAME]\nurl = "http://127.0.0.1:9/"\nenabled = false\nheaders.Authorization = "Bearer dummy-1"'
    team.apply("rel1", text)
    team.edit("maria", "upstreams", entry)
    said = team.apply("rel2", text)
    assert "undoes the edit of the secret upstreams.NAME.headers.Authorization by maria" in said
    page = team.server.console().get("/config").text
    assert "A secret must be typed again" in page
    assert "dummy" not in said + page


@pytest.mark.parametrize(
    ("text", "warning"),
    [("", "removes everything"), (AGENT + '[rules.NAME]\ntools = ["nothing_*"]\naction = "deny"', "matches no tool")],
)
def test_strict_refuses_what_would_only_warn(team, text, warning):
    team.apply("rel1", AGENT)
    assert warning in team.apply("rel2", text, "--strict", status=1)
    assert team.stored("agents")
    assert warning in team.apply("rel2", text)


def test_strict_lets_a_new_upstream_and_its_rule_arrive_together(team):
    text = '[upstreams.NAME]\nurl = "http://127.0.0.1:9/"\n[rules.NAME]\ntools = ["NAME_pay"]\naction = "ask"'
    assert "Note: [rules.NAME]: NAME_pay cannot be checked until" in team.apply("rel1", text, "--strict", "--dry-run")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('source = "two words"', "source: write up to 64"),
        ('locked = "yes"', "locked: write true or false"),
        ('[agents.NAME]\nsource = "late"', "move it above the first table"),
        ('[tests]\nname = "one"', "start each test with [[tests]]"),
    ],
)
def test_a_wrong_top_level_is_explained(team, text, fault):
    assert fault in team.apply("rel1", text, source=False, status=1)


def on_a_terminal(server, file, answer, meanwhile=lambda: None):
    """Give the exit status of `apply`, and what it printed."""
    ours, its = pty.openpty()
    command = [server.python, "-m", "console", "apply", file]
    with subprocess.Popen(command, env=server.env, stdin=its, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        printed = b""
        while b"[y/N]" not in printed:
            printed += (more := run.stdout.read1())
            assert more, printed
        meanwhile()
        os.write(ours, answer)
        printed += run.stdout.read()
    os.close(ours), os.close(its)
    return run.returncode, printed.decode()


@pytest.mark.long
def test_on_a_terminal_it_asks_first_and_undoes_only_what_it_showed(team):
    team.apply("rel1", AGENT)
    team.edit("maria", "agents", {"groups": ["session"]})
    file = team.write("rel2", AGENT)
    status, printed = on_a_terminal(team.server, file, b"\n")
    assert (status, "by maria" in printed) == (1, True)
    status, printed = on_a_terminal(team.server, file, b"y\n", lambda: team.edit("omar", "agents", {}))
    assert (status, "has changed since version" in printed, team.stored("agents")) == (1, True, {})
    assert on_a_terminal(team.server, file, b"y\n")[0] == 0
    assert team.stored("agents")["groups"] == ["session", "workspace"]


def test_on_a_terminal_a_file_that_is_a_pipe_is_applied(team):
    ours, its = pty.openpty()
    reading, writing = os.pipe()
    os.write(writing, team.write("rel1", AGENT).read_bytes())
    os.close(writing)
    team.server.run("apply", f"/dev/fd/{reading}", stdin=its, pass_fds=[reading])
    os.close(ours), os.close(its), os.close(reading)
    assert team.stored("agents")


def test_an_import_is_an_edit_and_hides_no_earlier_one(team):
    client = team.folder / "mcp.json"
    client.write_text(json.dumps({"mcpServers": {f"{team.name}-web": {"command": "true", "disabled": True}}}))
    team.edit("maria", "agents", {"attended": False})
    team.server.run("import", client, "--agent", team.name)
    said = team.apply("rel1", '[agents.NAME]\n[upstreams.NAME-web]\ncommand = "true"\nenabled = false')
    assert "undoes the edit of attended by maria" in said
    assert "undoes the edit of groups by (command line)" in said
    assert f"[upstreams.{team.name}-web] runs code or reads the host" in team.server.console().get("/config").text
    again = team.server.run("import", client, "--agent", team.name)
    assert f"The next `toolcrib apply` of the source {team.name} will overwrite this" in again.stderr


def test_the_console_shows_a_difference_then_the_undone_edit_and_restores_it_once(team, visit):
    server, name = team.server, team.name
    team.apply("rel1", AGENT)
    team.edit("maria", "agents", {"groups": ["session"]})
    page = visit(server, f"/agents/{name}")
    assert tomllib.loads(page.inner_text("[data-differs] pre[id]")) == {"agents": {name: {"groups": ["session"]}}}
    assert Scrape(server)("config_entries_differing") == 1

    team.apply("rel2", AGENT.replace("]\n", "]\nhold = 5\n", 1))
    page.reload()
    assert page.locator("[data-differs]").count() == 0
    page.click("text=See it, or restore it")
    card = f'[data-undone="agents.{name}"]'
    assert "maria had changed groups" in page.inner_text(card)
    stale = visit(server, "/config")
    page.click(f"{card} button")
    page.wait_for_selector("text=admin restored it")
    assert team.stored("agents") == {"hold": 5, "groups": ["session"]}
    stale.click(f"{card} button")
    assert "nothing left to restore" in stale.inner_text(".toast.error")
    page.goto(f"/audit?subject=agents.{name}")
    assert f"applied the source {name}, which undid an edit of the agent {name} by maria" in page.inner_text("main")


def test_a_locked_source_is_read_only_in_the_console_but_can_be_paused_and_unlocked(team):
    server, name = team.server, team.name
    team.apply("rel1", "locked = true\n" + AGENT + ALLOW_ALL)
    admin = server.console()
    for path in (f"/agents/{name}", f"/rules/{name}-all"):
        assert "Read-only here: its file has" in (page := admin.get(path).text)
        assert ">Edit" not in page
    refused = [
        admin.get(f"/edit/agent/{name}"),
        admin.post(f"/remove/agent/{name}", data={"version": 1}),
        admin.post(f"/rules/{name}-all/remove", data={"version": 1}),
    ]
    assert {(answer.status_code, f"locked by the source {name}" in answer.text) for answer in refused} == {(403, True)}
    assert server.post("/pause", {"kind": "agent", "name": name})["items"]
    server.post("/resume", {"kind": "agent", "name": name})
    team.apply("rel2", AGENT + ALLOW_ALL)
    assert admin.get(f"/edit/agent/{name}").status_code == 200
