import djclick as click

from console.management.home import at_home
from tooling import keys, people
from tooling.configuration import COMMAND_LINE
from tooling.core.errors import NotFound
from tooling.models import Person
from tooling.models.people import ROLES


@click.group()
def command() -> None:
    """Add people, and make their tokens."""


@command.command()
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(list(ROLES)))
@click.option("--group", "groups", multiple=True, help="An approver group to join. May be repeated.")
@at_home
def add(name: str, role: str, groups: tuple[str, ...]) -> None:
    """Add a user, and print their one-time password."""
    click.echo(people.add(name, role, COMMAND_LINE, groups))


@command.command()
@click.argument("name")
@click.option("--metrics", is_flag=True, help="Make it good for /metrics alone. NAME is then just a label.")
@at_home
def token(name: str, metrics: bool) -> None:
    """Print a new API token for the user NAME. It is shown only this once."""
    click.echo(keys.issue("metrics" if metrics else "user", name, COMMAND_LINE, label=name if metrics else ""))


@command.command()
@click.argument("name")
@at_home
def password(name: str) -> None:
    """Print a new one-time password for a user who has lost theirs."""
    if (person := Person.objects.filter(username=name).first()) is None:
        raise NotFound(f"There is no user {name}.")
    click.echo(people.set_password(person, COMMAND_LINE))
