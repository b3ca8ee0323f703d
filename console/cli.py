"""The `toolcrib` program."""

import sys

from console.laptop import program as laptop


def main() -> None:
    """Run a command. A hook must start fast, so the laptop's commands are chosen before click or Django is imported."""
    if sys.argv[1:2] and sys.argv[1] in laptop.COMMANDS:
        laptop.main(sys.argv[1:])
    else:
        from console.management import program

        program.main()
