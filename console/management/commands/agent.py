import djclick as click

from console.management import credentials
from console.management.home import at_home
from tooling import keys
from tooling.configuration import COMMAND_LINE


@click.group()
def command() -> None:
    """Make keys for agents."""


@command.command()
@click.argument("name")
@credentials.label
@credentials.days
@at_home
def key(name: str, label: str, days: int | None) -> None:
    """Print a new key for the agent NAME. It is shown only this once."""
    click.echo(keys.issue("agent", name, COMMAND_LINE, label=label, expires_at=keys.expiry(days)))
