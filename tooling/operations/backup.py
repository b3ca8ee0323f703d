"""Operations on the whole database: backup, restore, copying to PostgreSQL, and rotating the secret key."""

import os
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import environ
from django import db
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor

from tooling import approvals
from tooling.calls import recovery
from tooling.core import receipt_states
from tooling.core.errors import Conflict, RequestError
from tooling.ledger import events, sealing
from tooling.models import Installation, Process, Receipt
from tooling.runtime import encryption, leases, sql

COPY_ROWS = 200


def _create_private(path: Path) -> Path:
    """Replace `path` with an empty file that only its owner can read."""
    path.unlink(missing_ok=True)
    path.touch(mode=0o600)
    return path


def _fsync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file to fill, and rename it to `path` once it is complete and on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        try:
            yield _create_private(partial)
            _fsync(partial)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RequestError(f"{path} cannot be written: {error.strerror}.") from None


def back_up(path: Path, actor: str) -> None:
    """Write a consistent copy of the SQLite database to a new file. A server may be running."""
    if connection.vendor != "sqlite":
        raise RequestError(
            'Back up PostgreSQL with its own tool: pg_dump --format=custom -f FILE "$TOOLCRIB_DATABASE_URL"'
        )
    if path.exists():
        raise Conflict(f"{path} exists. Name a new file.")
    with _new_file(path) as partial:
        sealing.seal()
        sql.execute("VACUUM INTO %s", str(partial.resolve()))
    events.record("database.backed_up", {"file": path.name}, actor=actor, subject="database")


def put_back(backup: Path) -> None:
    """Make a backup this home's database. Call this before anything else opens the database."""
    if connection.vendor != "sqlite":
        raise RequestError("Restore PostgreSQL with pg_restore, then run this command without a file.")
    path = Path(connection.settings_dict["NAME"])
    if path.exists() or path.with_name(f"{path.name}-wal").exists():
        raise Conflict(f"This home has a database. Restore into a new home, or move {path}* away first.")
    try:
        with closing(sqlite3.connect(f"{backup.resolve().as_uri()}?mode=ro", uri=True)) as source:
            (wrapped,) = source.execute("SELECT data_key FROM tooling_installation").fetchone()
            encryption.unwrap(wrapped)
            with _new_file(path) as partial, closing(sqlite3.connect(partial)) as target:
                source.backup(target)
                target.executescript("DELETE FROM tooling_process")  # Those processes serve the original database.
    except sqlite3.Error as error:
        raise RequestError(f"{backup} is not a whole backup of Toolcrib: {error}.") from None


def must_be_put_back() -> None:
    """Raise unless there is a restored database. Call this before migrating, which makes an empty one look restored."""
    if connection.vendor == "sqlite":
        if not Path(connection.settings_dict["NAME"]).exists():
            raise RequestError("This home has no database. Name the backup to restore.")
    elif Installation._meta.db_table not in connection.introspection.table_names():
        raise RequestError("This database holds no backup of Toolcrib. Run pg_restore first.")


def _must_be_stopped() -> None:
    """Raise if any server or worker holds a lease on this database."""
    leases.remove_expired()
    if Process.objects.exists():
        raise Conflict("A server or worker is using this database. Stop it first. If it is dead, wait 15 seconds.")


def resume_restored(actor: str) -> int:
    """Cancel the calls that were waiting when the backup was made, since they may have run. Return how many."""
    _must_be_stopped()
    why = "The database was restored from a backup. This call may have run after the backup was made: check first."
    with transaction.atomic():
        recovery.recover()
        waiting = [
            receipt.id
            for receipt in Receipt.objects.filter(state__in=receipt_states.OPEN).order_by("-id")  # inner calls first
            if receipt.can_be_cancelled
        ]
        for receipt_id in waiting:
            approvals.cancel(receipt_id, actor, why)
        events.record("database.restored", {"cancelled": len(waiting)}, actor=actor, subject="database")
    sealing.seal()
    return len(waiting)


def _tables() -> list[Any]:
    return apps.get_models(include_auto_created=True)


def size() -> int:
    """Count the rows of every table."""
    return sum(table._base_manager.count() for table in _tables())


def _connect(url: str) -> BaseDatabaseWrapper:
    """Connect to a PostgreSQL database, under the alias `target`."""
    if not url.startswith(("postgres://", "postgresql://")):
        raise RequestError("The target must be a PostgreSQL URL, as in postgres://USER:PASSWORD@HOST/DATABASE.")
    try:
        target = environ.Env.db_url_config(url)
        target["OPTIONS"] = {"connect_timeout": 5, **target.get("OPTIONS", {})}
        db.connections.settings["target"] = db.connections.configure_settings({"default": target})["default"]
        db.connections["target"].ensure_connection()
    except (ImproperlyConfigured, ValueError) as error:
        raise RequestError(
            f"The target cannot be used ({error}). It needs a database's name, and toolcrib[postgres]."
        ) from None
    return db.connections["target"]


def copy_to(url: str, actor: str, advance: Callable[[int], object]) -> None:
    """Copy this SQLite database to an empty PostgreSQL one, all or nothing."""
    if connection.vendor != "sqlite":
        raise RequestError("This home is already on PostgreSQL. Move it with pg_dump and pg_restore.")
    _must_be_stopped()
    target = _connect(url)
    if target.introspection.table_names():
        raise Conflict("The target database has tables. Give it an empty one.")
    events.record("database.copied", {"to": target.settings_dict["NAME"]}, actor=actor, subject="database")
    sealing.seal()
    try:
        # The transaction on SQLite keeps every writer out until the copy is complete.
        with transaction.atomic(), transaction.atomic("target"), target.wrap_database_errors:
            _fill(target, advance)
    except db.DatabaseError as error:
        raise RequestError(f"Nothing was copied: {str(error).strip()}") from None


def _fill(target: BaseDatabaseWrapper, advance: Callable[[int], object]) -> None:
    """Create the target's tables, copy every row, and reset its sequences."""
    executor = MigrationExecutor(target)
    executor.migrate(executor.loader.graph.leaf_nodes())
    with target.cursor() as cursor:
        # The tables come in no useful order, and a migration may have made the checks of foreign keys immediate.
        cursor.execute("SET CONSTRAINTS ALL DEFERRED")
        for table in _tables():
            _copy(table, cursor, advance)
        for statement in (*target.ops.sequence_reset_sql(no_style(), _tables()), "ANALYZE"):
            cursor.execute(statement)


def _copy(table: Any, target: Any, advance: Callable[[int], object]) -> None:
    """Copy one table's rows with PostgreSQL's COPY."""
    name = table._meta.db_table
    columns = ", ".join(f'"{field.column}"' for field in table._meta.concrete_fields)
    with connection.cursor() as source, target.copy(f"COPY {name} ({columns}) FROM STDIN") as copy:
        source.execute(f"SELECT {columns} FROM {name}")
        while rows := source.fetchmany(COPY_ROWS):
            for row in rows:
                copy.write_row(row)
            advance(len(rows))


def rotate_key(actor: str, tell: Callable[[str], object] | None) -> None:
    """Wrap the data key with a new secret key, and pass that key to `tell` or, without one, write it to secret.key."""
    new = secrets.token_urlsafe(48)
    file = settings.HOME / "secret.key"
    spare = file.with_name("secret.key.new")
    # Hand over or store the new key before the database depends on it, so that a crash cannot lose it.
    if tell:
        tell(new)
    else:
        _create_private(spare).write_text(new)
        _fsync(spare)
    with transaction.atomic():
        Installation.objects.update(data_key=encryption.wrap(encryption.data_key(), new))
        events.record("database.key_rotated", actor=actor, subject="database")
    if not tell:
        spare.replace(file)
