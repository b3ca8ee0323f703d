"""The commands of `toolcrib` as one click group. Each is also a `manage.py` command."""

import importlib
import os
import pkgutil
import sys

import click
import django
from django.core.management import execute_from_command_line

from console.management import commands

# Loading the settings would create a home, which these may not need.
WITHOUT_SETTINGS = ("apply", "connect", "demo", "hook", "schema", "stdio", "test")


def _use_our_settings() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"


class _Commands(click.Group):
    """Loads each command from `management/commands/` when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        """Import a command, after setting Django up if the command needs it."""
        if name not in self.list_commands(ctx):
            return None
        if name not in WITHOUT_SETTINGS:
            _use_our_settings()
            django.setup()
        command: click.Command = importlib.import_module(f"{commands.__name__}.{name}").command
        # Django's own options belong to manage.py.
        command.params = [p for p in command.params if p.expose_value or p.name == "help"]
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="toolcrib")
def _toolcrib() -> None:
    """A gateway and console between AI agents and their tools."""


def main() -> None:
    _toolcrib(prog_name="toolcrib")


def manage() -> None:
    _use_our_settings()
    execute_from_command_line(sys.argv)
