"""The commands of `toolcrib` as one click group. Each is also a `manage.py` command.

Django is imported only once a command is chosen, so that `toolcrib --help` is quick.
"""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator

import click

SUMMARIES = {
    "agent": "Make keys for agents.",
    "apply": "Apply a configuration file, all or nothing.",
    "connect": "Add the gateway's MCP entry and hooks to this machine's coding agents.",
    "database": "Back up, restore and move the database, and rotate its secret key.",
    "demo": "Run a real upstream and scripted agents, in a temporary home.",
    "doctor": "Check the database, broker, workers, upstreams and exporter.",
    "export": "Print the configuration as TOML.",
    "hook": "Send a coding agent's hook to the gateway, and print the answer.",
    "import": "Take the servers from an MCP client's own FILE.",
    "ledger": "Verify, export, follow and prune the ledger.",
    "pause": "Pause an agent, a person, a tool or an upstream, or else all writes.",
    "resume": "Lift a pause.",
    "schema": "Print the JSON Schema of the configuration file, for editors.",
    "serve": "Run the gateway and the console.",
    "stdio": "Bridge an MCP client that can only launch a command.",
    "test": "Check a configuration file, and run its policy tests.",
    "user": "Add people, and make their tokens.",
    "worker": "Run approved calls, polls, probes and maintenance, and serve no HTTP.",
}
# These can be imported without Django's settings and models, which take most of a command's start.
WITHOUT_SETTINGS = ("apply", "connect", "demo", "hook", "schema", "stdio", "test")


def _use_our_settings(command: str) -> None:
    """Select the settings. Our commands create the home only once they need it; Django's do so on loading them."""
    from console import home

    os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
    home.is_put_off = command in SUMMARIES


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Turn off garbage collection for the block, then exempt what it made. Imported objects never become garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Commands(click.Group):
    """Loads each command from `management/commands/` when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUMMARIES.items()))

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        """Import a command, after setting Django up if the command needs it."""
        if name not in SUMMARIES:
            return None
        with _without_collecting():
            if name not in WITHOUT_SETTINGS:
                import django

                _use_our_settings(name)
                django.setup()
            command: click.Command = importlib.import_module(f"console.management.commands.{name}").command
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
    from django.core.management import execute_from_command_line

    _use_our_settings(sys.argv[1] if sys.argv[1:] else "")
    execute_from_command_line(sys.argv)
