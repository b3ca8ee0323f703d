"""`toolcrib connect`: set up the coding agents on this machine. The work is in `console.laptop`."""

import djclick as click

from console.laptop import program


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> None:
    """Add the gateway's MCP entry and hooks to this machine's coding agents."""
    program.main(["connect", *words])
