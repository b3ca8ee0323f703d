"""`toolcrib database`: back up, restore, copy, and rotate the secret key."""

import os
from pathlib import Path

import djclick as click
from django.conf import settings
from tqdm import tqdm

from console import home
from console.management.bootstrap import at_home, reporting_refusals
from console.management.verify_output import verify_database
from tooling.config.apply import COMMAND_LINE
from tooling.operations import backup


@click.group()
def command() -> None:
    """Back up, restore and move the database, and rotate its secret key."""


def _key_is_in_environment() -> bool:
    return bool(os.environ.get("TOOLCRIB_SECRET_KEY"))


@command.command("backup")
@click.argument("file", type=Path)
@at_home
def back_up(file: Path) -> None:
    """Copy the SQLite database to FILE, as of one moment. A server may be running."""
    backup.back_up(file, COMMAND_LINE)
    key = "TOOLCRIB_SECRET_KEY" if _key_is_in_environment() else settings.HOME / "secret.key"
    click.echo(f"Backed up to {file}. It opens only with today's secret key, so keep a copy of {key} apart from it.")


@command.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
def restore(file: Path | None) -> None:
    """Restore the backup FILE into a home that has its secret key and no database.

    Calls that were waiting are cancelled, since they may have run after the backup was made, and the ledger is
    verified. After pg_restore, run this without FILE.
    """
    home.ensure()
    with reporting_refusals():
        if file:
            backup.put_back(file)
        else:
            backup.must_be_put_back()
    _resume()


@at_home
def _resume() -> None:
    """Cancel the restored database's waiting calls, and verify its ledger."""
    click.echo(f"Restored. Waiting calls cancelled: {backup.resume_restored(COMMAND_LINE)}.")
    verify_database()


@command.command("copy-to")
@click.argument("url")
@at_home
def copy_to(url: str) -> None:
    """Copy the SQLite database to the empty PostgreSQL database at URL. Stop the server first."""
    with tqdm(total=backup.size(), unit=" rows", disable=None, leave=False) as bar:
        backup.copy_to(url, COMMAND_LINE, bar.update)
    click.echo("Copied. Set TOOLCRIB_DATABASE_URL to that URL, keep the secret key, and run `toolcrib ledger verify`.")


@command.command("rotate-key")
@at_home
def rotate_key() -> None:
    """Replace the secret key. If TOOLCRIB_SECRET_KEY holds it, the new one is printed, only this once."""
    printed = _key_is_in_environment()
    backup.rotate_key(COMMAND_LINE, click.echo if printed else None)
    todo = "Set TOOLCRIB_SECRET_KEY to this key, and restart" if printed else "Replaced secret.key. Restart"
    click.echo(f"{todo} every server and worker. Earlier backups still need the old key.", err=True)
