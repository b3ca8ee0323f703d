"""`serve --config`: a restart is no edit, and a bad file stops no working gateway."""

import tomllib
from unittest import mock

import pytest

from tests.support.prometheus import Scrape
from tests.support.server import Toolcrib
from tooling import models
from tooling.config import apply, files, sources, startup
from tooling.core import secret_detection

pytestmark = pytest.mark.long

FILE = """\
source = "prod"
[checks.vpn]
file = "vpn.up"
[groups.notes]
tools = ["notes_*"]
[agents.bot]
groups = ["session", "workspace"]
"""


@pytest.fixture
def server(tmp_path):
    server = Toolcrib(tmp_path, {})
    yield server
    server.__exit__()


def release(server, name, text=FILE):
    (folder := server.folder / name).mkdir(exist_ok=True)
    (folder / "toolcrib.toml").write_bytes(text.encode())
    return folder / "toolcrib.toml"


def started_with(server, file):
    """Give the configuration after a start."""
    server.inside(lambda: bool(startup.apply_if_changed(file)))
    return tomllib.loads(server.inside(apply.export_toml))


def edit(server, name, entry):
    server.inside(lambda: apply.apply_edits({("agents", name): entry}, "maria").version)


def test_an_unchanged_file_undoes_nothing_however_it_is_saved_and_wherever_it_lies(server):
    started_with(server, release(server, "rel1"))
    edit(server, "bot", {"groups": ["session"]})
    moved = release(server, "rel2", "\ufeff# A comment.\r\n" + FILE.replace("\n", "\r\n"))
    stored = started_with(server, moved)
    assert stored["agents"]["bot"] == {"groups": ["session"]}
    assert stored["checks"]["vpn"]["file"] == str(moved.with_name("vpn.up"))
    assert started_with(server, release(server, "rel3", FILE + "hold = 5"))["agents"]["bot"]["groups"][1] == "workspace"


def test_a_restart_does_not_roll_back_a_later_deploy_but_a_deploy_can(server):
    first, second = release(server, "rel1"), release(server, "rel2", FILE + "hold = 5")
    started_with(server, first)
    server.run("apply", second)
    assert started_with(server, first)["agents"]["bot"]["hold"] == 5
    server.run("apply", same := release(server, "rel3"))
    assert started_with(server, first)["checks"]["vpn"]["file"] == str(same.with_name("vpn.up"))
    started_with(server, second)
    assert "hold" not in started_with(server, first)["agents"]["bot"]


def test_a_formatter_that_sorts_keys_changes_nothing(server):
    started_with(server, release(server, "rel1", "[agents.bot]\nhold = 5\nattended = true"))
    edit(server, "bot", {"hold": 6})
    stored = started_with(server, release(server, "rel1", "[agents.bot]\nattended = true\nhold = 5"))
    assert stored["agents"]["bot"] == {"hold": 6}


def test_a_restart_does_not_roll_back_a_deploy_that_replaced_the_file(server):
    first = release(server, "rel1", '[agents.bot]\n[rules.all]\naction = "allow"')
    started_with(server, first)
    server.run("apply", release(server, "rel2"), "--replaces", first)
    assert "rules" not in started_with(server, first)
    assert server.inside(lambda: [source.name for source in sources.in_force()]) == ["prod"]


def test_starting_with_an_earlier_file_that_has_no_source_is_a_rollback(server):
    first = release(server, "rel1", "[agents.bot]\nhold = 1\n[agents.old]")
    started_with(server, first)
    assert started_with(server, release(server, "rel2", "[agents.bot]\nhold = 2"))["agents"]["bot"] == {"hold": 2}
    assert started_with(server, first)["agents"]["bot"] == {"hold": 1}


def test_a_restart_on_a_refused_file_does_not_roll_back_the_deploy_that_followed(server):
    started_with(server, release(server, "rel1"))
    edit(server, "by-hand", {"groups": ["notes"]})
    refused = release(server, "rel2", 'source = "prod"\n[agents.bot]')

    def start():
        with pytest.raises(startup.StartedWithoutFile):
            startup.apply_if_changed(refused)

    server.inside(start)
    server.run("apply", release(server, "rel3", FILE + "hold = 5"))
    edit(server, "by-hand", None)
    assert started_with(server, refused)["agents"]["bot"]["hold"] == 5


def test_the_first_start_after_an_upgrade_undoes_nothing(server):
    web = '[upstreams.web]\nurl = "http://127.0.0.1:9/"\nenabled = false\nheaders.X-Team = "platform"\n'
    file = release(server, "rel1", FILE.partition("\n")[2] + web)

    def apply_as_the_first_release():  # It stored every header's value as a secret.
        with mock.patch.object(secret_detection, "is_secret_header", return_value=True):
            files.apply_file(file)

    server.inside(apply_as_the_first_release)
    edit(server, "bot", {"groups": ["session"]})

    def upgrade():
        from django.db import connection
        from django.db.migrations.executor import MigrationExecutor
        from django.db.migrations.state import ProjectState

        models.ConfigSource.objects.all().delete()
        loader = MigrationExecutor(connection).loader
        declare = loader.get_migration("tooling", "0006_config_sources").operations[-1].code
        declare(ProjectState.from_apps(models.ConfigSource._meta.apps).apps, connection.schema_editor())

    server.inside(upgrade)
    assert started_with(server, file)["agents"]["bot"] == {"groups": ["session"]}
    file.write_text(file.read_text().replace('[checks.vpn]\nfile = "vpn.up"\n', ""))
    done = server.run("apply", file)
    assert "- [checks.vpn]" in done.stdout
    assert "the edit of groups by maria" in done.stderr


def test_a_bad_file_stops_a_first_start_and_later_is_shown_in_the_log_the_console_and_a_metric(server):
    broken = release(server, "rel0", "[agents.bot")
    assert "not valid TOML" in server.run("serve", "--port", server.port, "--config", broken, check=False).stderr
    started_with(server, release(server, "rel1"))
    edit(server, "by-hand", {"groups": ["notes"]})
    dropped = release(server, "rel2", FILE.replace('[groups.notes]\ntools = ["notes_*"]\n', ""))
    server.start("--config", dropped)
    cause = "[agents.by-hand] groups: there is no group notes"
    assert cause in server.log
    assert server.session("bot").call("session_status")["state"] == "succeeded"
    assert "could not be applied when it started" in server.console("viewer").get("/inbox").text
    assert cause in server.console("viewer").get("/config").text
    assert Scrape(server)("config_file_refused") == 1

    edit(server, "by-hand", None)
    server.run("apply", dropped)
    assert Scrape(server)("config_file_refused") == 0
    assert "could not be applied" not in server.console("viewer").get("/inbox").text
