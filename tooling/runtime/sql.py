"""Raw SQL helpers for the call path, where building ORM queries would cost more than everything else."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from django.db import connections, models

from tooling.core import jsontext
from tooling.models.fields import JsonText

ROWS_A_STATEMENT = 16

Row = tuple[tuple[str, ...], list[Any]]  # columns, and their values as stored


class _Thread(threading.local):
    def __init__(self) -> None:
        self.connection = connections["default"]
        self.postponed: dict[str, list[Row]] | None = None  # by table; None outside `batching_inserts`


_thread = _Thread()


def rows(statement: str, *values: Any) -> list[tuple[Any, ...]]:
    """Run a query and return all of its rows."""
    connection = connections["default"]
    adapt = connection.ops.adapt_datetimefield_value
    with connection.cursor() as cursor:
        cursor.execute(statement, [adapt(value) if type(value) is datetime else value for value in values])
        return list(cursor.fetchall())


def direct(statement: str, *values: Any) -> Any:
    """Run a statement on the driver's own connection and return the cursor. Django's wrappers would double the cost."""
    if _thread.postponed:
        _insert_postponed(statement)
    return _run(statement, values)


def rows_before_batch(statement: str, *values: Any) -> list[tuple[Any, ...]]:
    """Run a query that no row from `insert_later` in this transaction could match, and leave those rows waiting."""
    return list(_run(statement, values).fetchall())


def _run(statement: str, values: Sequence[Any]) -> Any:
    connection = _thread.connection
    if connection.connection is None:
        connection.ensure_connection()
    with connection.wrap_database_errors:
        if connection.vendor == "sqlite":
            # Write datetimes as Django does: in UTC, with no offset.
            plain = [v.astimezone(UTC).isoformat(" ")[:-6] if type(v) is datetime else v for v in values]
            return connection.connection.execute(_with_question_marks(statement), plain)
        return connection.connection.execute(statement, values)


@functools.lru_cache(maxsize=512)
def _with_question_marks(statement: str) -> str:
    return statement.replace("%s", "?")


def execute(statement: str, *values: Any) -> int:
    """Run a statement and return how many rows it changed."""
    return int(direct(statement, *values).rowcount)


@functools.cache
def _json_columns(model: type[models.Model]) -> frozenset[str]:
    return frozenset(field.attname for field in model._meta.fields if isinstance(field, JsonText))


def _stored(model: type[models.Model], values: Mapping[str, Any]) -> list[Any]:
    """Return the values as they are stored, with those of JSON columns serialised."""
    as_json = _json_columns(model)
    return [jsontext.dumps(value) if name in as_json and value is not None else value for name, value in values.items()]


@functools.lru_cache(maxsize=1024)
def _insert(table: str, names: tuple[str, ...], count: int = 1) -> str:
    columns = ", ".join(f'"{name}"' for name in names)
    row = f"({', '.join(['%s'] * len(names))})"
    return f"INSERT INTO {table} ({columns}) VALUES {', '.join([row] * count)}"


@functools.cache
def _update(model: type[models.Model], names: tuple[str, ...], where: tuple[str, ...]) -> str:
    changes = [f'"{name}" = %s' for name in names]
    conditions = [f'"{name}" = %s' for name in where]
    return f"UPDATE {model._meta.db_table} SET {', '.join(changes)} WHERE {' AND '.join(conditions)}"


def insert(model: type[models.Model], values: Mapping[str, Any]) -> None:
    """Insert one row. The model's defaults are not applied."""
    execute(_insert(model._meta.db_table, tuple(values)), *_stored(model, values))


def insert_later(model: type[models.Model], values: Mapping[str, Any]) -> None:
    """Like `insert`, but within `batching_inserts` the row waits to share a statement with others."""
    if _thread.postponed is None or _thread.connection.savepoint_ids:  # A savepoint's rollback must undo it.
        insert(model, values)
    else:
        _thread.postponed.setdefault(model._meta.db_table, []).append((tuple(values), _stored(model, values)))


@contextmanager
def batching_inserts() -> Iterator[None]:
    """Postpone `insert_later`'s rows until the block ends, or until a statement names their table.

    Each statement costs a round trip, and a wait for Python's interpreter lock. Use this inside a transaction.
    """

    def before_orm_statement(execute: Callable[..., Any], statement: str, *rest: Any) -> Any:
        _insert_postponed(None if statement.startswith("SAVEPOINT") else statement)
        return execute(statement, *rest)

    _thread.postponed = {}
    try:
        with _thread.connection.execute_wrapper(before_orm_statement):
            yield
        _insert_postponed(None)
    finally:
        _thread.postponed = None


def _insert_postponed(statement: str | None) -> None:
    """Insert, in order, the waiting rows of the tables that a statement names, or with None of all tables."""
    postponed = _thread.postponed or {}
    for table in [table for table in postponed if statement is None or table in statement]:
        for names, alike in itertools.groupby(postponed.pop(table), key=operator.itemgetter(0)):
            while some := list(itertools.islice(alike, ROWS_A_STATEMENT)):
                _run(_insert(table, names, len(some)), [value for _, values in some for value in values])


def update(model: type[models.Model], values: Mapping[str, Any], **where: Any) -> bool:
    """Update the rows whose columns equal `where`, and return whether there were any."""
    return execute(_update(model, tuple(values), tuple(where)), *_stored(model, values), *where.values()) > 0
