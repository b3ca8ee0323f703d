"""Raw SQL helpers for the call path, where building ORM queries would cost more than everything else."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

from django.db import connections, models

from tooling.core import jsontext
from tooling.models.fields import JsonText

ROWS_A_STATEMENT = 16
ROWS_AN_UPSERT = 500

T = TypeVar("T")
Row = tuple[tuple[str, ...], list[Any]]  # columns, and their values as stored


@dataclass
class _Batch:
    """What `batching` has postponed, and what it remembers."""

    inserts: dict[str, list[Row]] = field(default_factory=dict)  # by table
    statements: dict[Hashable, tuple[str, Sequence[Any]]] = field(default_factory=dict)
    remembered: dict[Hashable, Any] = field(default_factory=dict)

    def insert_before(self, statement: str | None) -> None:
        """Insert, in order, the waiting rows of the tables that a statement names, or with None of all tables."""
        for table in [table for table in self.inserts if statement is None or table in statement]:
            for names, alike in itertools.groupby(self.inserts.pop(table), key=operator.itemgetter(0)):
                while some := list(itertools.islice(alike, ROWS_A_STATEMENT)):
                    _run(_insert(table, names, len(some)), [value for _, values in some for value in values])

    def flush(self) -> None:
        self.insert_before(None)
        for statement, values in self.statements.values():
            _run(statement, values)
        self.statements.clear()
        self.remembered.clear()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.connection = connections["default"]
        self.batch: _Batch | None = None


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
    if batch := _thread.batch:
        batch.insert_before(statement)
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
            return connection.connection.execute(statement.replace("%s", "?"), plain)
        return connection.connection.execute(statement, values)


def execute(statement: str, *values: Any) -> int:
    """Run a statement and return how many rows it changed."""
    return int(direct(statement, *values).rowcount)


def upsert(statement: str, new_rows: Sequence[Sequence[Any]]) -> None:
    """Run an INSERT, which has `{values}` where its rows go. No two of the rows may conflict with each other.

    SQLite's `executemany` would wait for Python's interpreter lock after each row, while it holds up every writer.
    """
    for start in range(0, len(new_rows), ROWS_AN_UPSERT):
        some = new_rows[start : start + ROWS_AN_UPSERT]
        execute(statement.format(values=_placeholders(len(some[0]), len(some))), *itertools.chain(*some))


def _placeholders(columns: int, count: int) -> str:
    return ", ".join([f"({', '.join(['%s'] * columns)})"] * count)


@functools.cache
def _json_columns(model: type[models.Model]) -> frozenset[str]:
    return frozenset(column.attname for column in model._meta.fields if isinstance(column, JsonText))


def _stored(model: type[models.Model], values: Mapping[str, Any]) -> list[Any]:
    """Return the values as they are stored, with those of JSON columns serialised."""
    as_json = _json_columns(model)
    return [jsontext.dumps(value) if name in as_json and value is not None else value for name, value in values.items()]


@functools.lru_cache(maxsize=1024)
def _insert(table: str, names: tuple[str, ...], count: int = 1) -> str:
    columns = ", ".join(f'"{name}"' for name in names)
    return f"INSERT INTO {table} ({columns}) VALUES {_placeholders(len(names), count)}"


@functools.cache
def _update(model: type[models.Model], names: tuple[str, ...], where: tuple[str, ...]) -> str:
    changes = [f'"{name}" = %s' for name in names]
    conditions = [f'"{name}" = %s' for name in where]
    return f"UPDATE {model._meta.db_table} SET {', '.join(changes)} WHERE {' AND '.join(conditions)}"


def insert(model: type[models.Model], values: Mapping[str, Any]) -> None:
    """Insert one row. The model's defaults are not applied."""
    execute(_insert(model._meta.db_table, tuple(values)), *_stored(model, values))


def update(model: type[models.Model], values: Mapping[str, Any], **where: Any) -> bool:
    """Update the rows whose columns equal `where`, and return whether there were any."""
    return execute(_update(model, tuple(values), tuple(where)), *_stored(model, values), *where.values()) > 0


@contextmanager
def batching() -> Iterator[None]:
    """Let the writes of one transaction share statements, through the functions below.

    Each statement costs a round trip, and a wait for Python's interpreter lock.
    """
    batch = _thread.batch = _Batch()

    def before_orm_statement(execute: Callable[..., Any], statement: str, *rest: Any) -> Any:
        if statement.startswith("SAVEPOINT"):
            batch.flush()
        batch.insert_before(statement)
        return execute(statement, *rest)

    try:
        with _thread.connection.execute_wrapper(before_orm_statement):
            yield
        batch.flush()
    finally:
        _thread.batch = None


def _open_batch() -> _Batch | None:
    return None if _thread.connection.savepoint_ids else _thread.batch  # A savepoint's rollback must undo its writes.


def insert_later(model: type[models.Model], values: Mapping[str, Any]) -> None:
    """Like `insert`, but in a batch the row waits for the end, or for a statement that names its table."""
    if batch := _open_batch():
        batch.inserts.setdefault(model._meta.db_table, []).append((tuple(values), _stored(model, values)))
    else:
        insert(model, values)


def read_once(key: Hashable, read: Callable[[], T]) -> T:
    """Return what `read` gives. A batch calls it only once for each key."""
    batch = _open_batch()
    remembered = batch.remembered if batch else {}
    if key not in remembered:
        remembered[key] = read()
    return cast(T, remembered[key])


def write_once(key: Hashable, value: object, statement: str, *values: Any) -> None:
    """Run a statement that stores what `read_once` reads under this key. A batch runs only the last, at its end."""
    if batch := _open_batch():
        batch.remembered[key] = value
        batch.statements[key] = statement, values
    else:
        execute(statement, *values)


def forget_reads() -> None:
    """Make `read_once` read again, after a write that could change its answers."""
    if batch := _thread.batch:
        batch.remembered = {key: batch.remembered[key] for key in batch.statements}
