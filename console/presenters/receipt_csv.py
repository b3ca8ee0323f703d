"""Receipts as CSV that a spreadsheet opens safely and whole."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo

from tooling.core import approval_record, jsontext
from tooling.models import Receipt

# Scripts may read columns by position, so a new one goes at the end.
COLUMNS = (
    "id", "created_at", "finished_at", "state", "agent", "user", "session_id", "tool", "effect", "rule", "rule_version",
    "approver", "error_code", "error_message", "upstream_ms", "trace_id", "arguments",
    "created_at_local", "finished_at_local", "time_zone", "upstream", "approved_by", "reconciler", "matched_in",
    "matched_text", "key_id", "key_label", "person", "via",
)  # fmt: skip
CELL_UNITS = 32_000  # Excel's limit is 32,767 UTF-16 code units. The rest is room for `CUT_MARK`.
CUT_MARK = "…[cut: the JSON Lines export has all of it]"
MATCH_CONTEXT = 60  # characters on each side of the searched text
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def lines(receipts: Iterable[Receipt], zone: tzinfo, searched: str) -> Iterator[bytes]:
    """Yield the header, then a line for each receipt. `searched` is the text filter, if there is one."""
    yield f"\ufeff{','.join(COLUMNS)}\r\n".encode()  # Excel needs the byte-order mark to read UTF-8.
    for receipt in receipts:
        derived = _derived(receipt, zone, searched)
        values = (derived[name] if name in derived else getattr(receipt, name) for name in COLUMNS)
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
        yield line.getvalue().encode()


def _derived(receipt: Receipt, zone: tzinfo, searched: str) -> dict[str, str | None]:
    """Return the columns that are not attributes of the receipt."""
    matches = dict(_matches(receipt, searched)) if searched else {}
    return {
        "approver": receipt.last_approver,
        "approved_by": ", ".join(approval_record.voters(receipt.approval)),
        "created_at_local": _local(receipt.created_at, zone),
        "finished_at_local": _local(receipt.finished_at, zone),
        "time_zone": str(zone),
        "matched_in": ", ".join(matches),
        "matched_text": next(iter(matches.values()), ""),
    }


def _local(moment: datetime | None, zone: tzinfo) -> str:
    """Format a time with no offset, since a spreadsheet reads one with an offset as text."""
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}" if moment else ""


def _matches(receipt: Receipt, searched: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each part of a receipt that holds the searched text, with the text round its first match."""
    as_json = jsontext.dumps(searched)[1:-1]
    result = receipt.stored_result
    for name, text, wanted in (
        ("arguments", jsontext.dumps(receipt.arguments), as_json),
        ("result", "" if result is None else jsontext.dumps(result), as_json),
        ("error_message", receipt.error_message, searched),
        ("tool", receipt.tool, searched),
    ):
        if found := re.search(re.escape(wanted), text, re.IGNORECASE):
            start, end = max(found.start() - MATCH_CONTEXT, 0), found.end() + MATCH_CONTEXT
            yield name, ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
    yield from ((name, searched) for name in ("id", "session_id") if getattr(receipt, name) == searched)


def _cell(value: object) -> object:
    """Convert a value to a CSV cell."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, dict):
        value = jsontext.dumps(value)
    if not isinstance(value, str):
        return value
    # The apostrophe stops a spreadsheet from running the text as a formula.
    return _fitted(f"'{value}" if _FORMULA.match(value) else value)


def _fitted(text: str) -> str:
    """Cut text that is too long for a cell, and mark the cut."""
    if len(text) <= CELL_UNITS // 2:
        return text
    kept = text[:CELL_UNITS].encode("utf-16-le")[: 2 * CELL_UNITS].decode("utf-16-le", "ignore")
    return text if kept == text else kept + CUT_MARK
