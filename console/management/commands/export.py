import djclick as click

from console.management.home import at_home
from tooling import configuration


@click.command()
@at_home
def command() -> None:
    """Print the configuration as TOML. Secrets stay out, as references."""
    click.echo(configuration.export(), nl=False)
