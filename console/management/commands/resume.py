import djclick as click

from console.management.home import at_home
from tooling import pauses, worlds
from tooling.configuration import COMMAND_LINE


@click.command()
@click.argument("kind", type=click.Choice(pauses.KINDS), default="writes")
@click.argument("name", default="")
@at_home
def command(kind: str, name: str) -> None:
    """Lift a pause."""
    if not worlds.latest().pauses:
        click.echo("Nothing is paused.")
        return
    pauses.resume(kind, name, COMMAND_LINE)
    click.echo("Resumed.")
