"""Choose between the two commands, and import only the one that was asked for."""

import sys

COMMANDS = ("connect", "hook")
USAGE = """\
Usage: toolcrib connect URL [--dry-run] [--undo] [--managed]
       toolcrib hook CLIENT
"""


def main(words: list[str]) -> None:
    """Run a command, and exit with its status."""
    if words[:1] == ["hook"]:
        from console.laptop import hook

        hook.main(words[1:])
    elif words[:1] == ["connect"]:
        from console.laptop import connect

        sys.exit(connect.main(words[1:]))
    else:
        wants_help = words in (["-h"], ["--help"])
        (sys.stdout if wants_help else sys.stderr).write(USAGE)
        sys.exit(0 if wants_help else 2)
