"""Prepares a home directory and its database, so that every command works on a new one."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

import click
import filelock
from django import db
from django.apps import apps
from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder

from console import home
from tooling.core.errors import RequestError
from tooling.ledger import sealing
from tooling.runtime import encryption

P = ParamSpec("P")
R = TypeVar("R")
MIGRATION_LOCK = 0x746F6F6C


def migrate() -> None:
    """Create or migrate the database under a lock, and check that the secret key opens it."""
    home.ensure()
    connection = db.connections["default"]
    with filelock.FileLock(settings.HOME / "setup.lock", mode=0o600):
        if connection.vendor == "sqlite":
            # Touch the file only if it is new: closing any handle on a file drops this process's locks on it.
            path = Path(connection.settings_dict["NAME"])
            if not path.exists():
                path.touch(mode=0o600)
        else:  # The file lock does not reach other hosts. This one is released with the connection.
            connection.cursor().execute("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK])
        if not _is_up_to_date(connection):
            _run_migrations(connection)
        encryption.data_key()
        connection.close()


def _is_up_to_date(connection: BaseDatabaseWrapper) -> bool:
    """Compare the applied migrations with the files' names, which is much quicker than importing the files."""
    on_disk = {
        (app.label, module.name)
        for app in apps.get_app_configs()
        for module in pkgutil.iter_modules([str(Path(app.path) / "migrations")])
    }
    return on_disk == set(MigrationRecorder(connection).applied_migrations())


def _run_migrations(connection: BaseDatabaseWrapper) -> None:
    executor = MigrationExecutor(connection)
    unknown = executor.loader.applied_migrations.keys() - executor.loader.disk_migrations.keys()
    if newer := {name for app, name in unknown if app == "tooling"}:
        raise RequestError(f"A newer release of Toolcrib has migrated this database ({max(newer)}). Upgrade this one.")
    targets = executor.loader.graph.leaf_nodes()
    if executor.migration_plan(targets):
        executor.migrate(targets)


@contextlib.contextmanager
def reporting_refusals() -> Iterator[None]:
    """Turn a request error or a database error into a message and a non-zero exit."""
    try:
        yield
    except RequestError as problem:
        raise click.ClickException(str(problem)) from None
    except db.DatabaseError as error:
        raise click.ClickException(f"The database cannot be used: {error}") from None


def at_home(command: Callable[P, R]) -> Callable[P, R]:
    """Decorate a command to migrate the database before it, and seal the ledger after it."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with reporting_refusals():
            migrate()
            result = command(*args, **kwargs)
            with contextlib.suppress(db.Error):  # The command has succeeded, even if sealing fails.
                sealing.seal()  # There may be no server to do it.
            return result

    return run
