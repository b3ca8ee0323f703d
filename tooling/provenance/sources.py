"""Store and look up the values that have a trusted source in a session. Only keyed hashes are kept."""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import transaction
from django.utils import timezone

from tooling.core.jsontext import Json
from tooling.core.provenance import trust
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import raw_rows
from tooling.models import Receipt, Session, ValueSource
from tooling.runtime import encryption, sql

# A session keeps this many hashes of its user's words, and as many of results. Then the oldest sources go.
HASHES_PER_SESSION = 50_000
SMALLEST_SIZE = 50  # A source counts as this many at least, which bounds the number of rows too.
KEPT_AFTER_END = timedelta(days=8)  # Replay looks back for a week.
_HASH_BYTES = 8


class Source(NamedTuple):
    """What vouches for a value."""

    receipt_id: str | None  # None for the user's words


def hashed(root_id: str, tokens: Iterable[str]) -> list[bytes]:
    """Return each token's hash. The same value hashes differently in unrelated sessions."""
    keyed = hashlib.blake2b(root_id.encode(), key=encryption.key_for("provenance"), digest_size=_HASH_BYTES)
    found = []
    for token in tokens:
        one = keyed.copy()
        one.update(token.encode(errors="surrogatepass"))
        found.append(one.digest())
    return found


def _row(session: Session, name: str, tokens: Collection[str], **fields: Any) -> ValueSource:
    hashes = b"".join(sorted(hashed(session.root_id, tokens)))  # Sorted, so that their order says nothing.
    return ValueSource(session_id=session.id, name=name, size=max(len(tokens), SMALLEST_SIZE), hashes=hashes, **fields)


def of_result(
    snapshot: ConfigSnapshot, session: Session, receipt: Receipt, sent: Json, result: Json
) -> ValueSource | None:
    """Return the unsaved source for a result, or None if it vouches for nothing."""
    trusted = trust.for_tool(snapshot, receipt.tool_key)
    if trusted is None or not (tokens := trust.vouched_by_result(result, trusted, sent)):
        return None
    return _row(session, receipt.id, tokens, tool_key=receipt.tool_key, trust_version=trusted.version)


def add_user_words(session: Session, texts: Sequence[str]) -> None:
    """Let these messages vouch for values. A child's are its parent's words, and so vouch for nothing."""
    if session.parent_id or not texts:
        return
    # Agents send the whole conversation each time, and only its end can stay within the bound.
    by_name = {
        encryption.fingerprint([session.id, text]): text for text in texts[-HASHES_PER_SESSION // SMALLEST_SIZE :]
    }
    known = dict(ValueSource.objects.filter(session=session, tool_key="").values_list("name", "size"))
    rows: list[ValueSource] = []
    room = HASHES_PER_SESSION
    for name, text in reversed(by_name.items()):
        row = None if name in known else _row(session, name, trust.vouched_by_text(text))
        room -= row.size if row else known[name]
        if room < 0:
            break
        rows += filter(None, [row])
    if rows:
        with transaction.atomic():
            store(rows[::-1])


def store(rows: Sequence[ValueSource]) -> None:
    """Store one session's sources of one kind, and drop its oldest past the bound. Call this inside a transaction."""
    for row in rows:
        sql.execute(
            "INSERT INTO tooling_valuesource (session_id, name, tool_key, trust_version, size, at, hashes)"
            " VALUES (%s, %s, %s, %s, %s, %s, %s) ON CONFLICT DO NOTHING",
            *(row.session_id, row.name, row.tool_key, row.trust_version, row.size, timezone.now(), row.hashes),
        )
    sql.execute(
        "DELETE FROM tooling_valuesource WHERE id IN (SELECT id FROM ("
        "SELECT id, SUM(size) OVER (ORDER BY id DESC) AS newer FROM tooling_valuesource"
        f" WHERE session_id = %s AND tool_key {'<>' if rows[0].tool_key else '='} '') AS sources WHERE newer > %s)",
        rows[0].session_id,
        HASHES_PER_SESSION,
    )


def find(
    snapshot: ConfigSnapshot, session: Session, tokens: Collection[str], before: datetime | None = None
) -> dict[str, Source]:
    """Return the source of each token that has one in the session or its ancestors. The user's words come first."""
    wanted = dict(zip(array("Q", b"".join(hashed(session.root_id, tokens))), tokens, strict=True))
    found: dict[str, Source] = {}
    lineage = [session.id, *session.ancestors]
    statement = (
        "SELECT name, tool_key, trust_version, hashes FROM tooling_valuesource"
        f" WHERE session_id IN ({raw_rows.marks(lineage)}) {'AND at <= %s' if before else ''}"
        " ORDER BY tool_key <> '', id"
    )
    for name, tool_key, version, hashes in sql.rows(statement, *lineage, *filter(None, [before])) if wanted else ():
        if tool_key and not ((trusted := trust.for_tool(snapshot, tool_key)) and trusted.version == version):
            continue
        for one in wanted.keys() & array("Q", bytes(hashes)):
            found[wanted.pop(one)] = Source(name if tool_key else None)
        if not wanted:
            break
    return found


def drop_old() -> None:
    """Delete the sources of sessions that ended a while ago."""
    cut_off = timezone.now() - KEPT_AFTER_END
    old = ValueSource.objects.filter(at__lt=cut_off, session__ended_at__lt=cut_off).values("pk")
    ValueSource.objects.filter(pk__in=old[:2000]).delete()
