"""`toolcrib hook`: send a coding agent's hook to the gateway. The work is in `console.laptop`."""

import djclick as click

from console.laptop import program


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> None:
    """Send a coding agent's hook to the gateway, and print the answer."""
    program.main(["hook", *words])
