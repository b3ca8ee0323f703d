"""`--help`, and the other uses of `toolcrib` that need no home."""

import importlib
import os
import pkgutil

import pytest

from console.management import commands, program
from tests.support.fork_server import Forked

pytestmark = pytest.mark.long


def test_the_list_of_commands_has_each_commands_own_first_sentence():
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    loaded = {name: importlib.import_module(f"{commands.__name__}.{name}").command for name in names}
    assert {name: command.get_short_help_str(200) for name, command in loaded.items()} == program.SUMMARIES


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        *((f"{name} --help", 0, "usage:") for name in ("", "agent key", *program.SUMMARIES)),
        ("agent key", 2, "missing argument"),
        ("ledger verify empty.jsonl", 1, "error:"),
    ],
)
def test_it_makes_no_home(tmp_path, words, status, says):
    (tmp_path / "empty.jsonl").touch()
    env, log = {**os.environ, "TOOLCRIB_HOME": str(tmp_path / "home")}, tmp_path / "log"
    assert Forked(words.split(), env, tmp_path, log, log).wait() == status
    assert says in log.read_text().lower()
    assert not (tmp_path / "home").exists()
