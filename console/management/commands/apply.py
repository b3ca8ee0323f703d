from pathlib import Path

import djclick as click

from console.management.home import at_home
from console.management.reports import show
from tooling import configuration


@click.command()
@click.argument("file", type=Path)
@click.option("--dry-run", is_flag=True, help="Print what would change, replay last week's calls, and change nothing.")
@at_home
def command(file: Path, dry_run: bool) -> None:
    """Apply a configuration file, all or nothing."""
    show(configuration.apply_file(file, dry_run=dry_run), dry_run=dry_run)
