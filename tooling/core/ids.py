"""Prefixed ids that sort by time, so that a primary key is also a cursor and a time index."""

import re
import secrets
import time
from datetime import UTC, datetime

ID = re.compile(r"[a-z]{3}_[0-9a-f]{25}")


def new(prefix: str) -> str:
    """Return a new id: the prefix, the time in microseconds, and random digits."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"


def floor(prefix: str, moment: datetime) -> str:
    """Return the lowest id that could be made at `moment`."""
    return f"{prefix}_{min(max(int(moment.timestamp() * 1e6), 0), 16**13 - 1):013x}"


def microseconds(id: str) -> int:
    """Return when an id was made, in microseconds since the epoch."""
    return int(id.partition("_")[2][:13], 16)


def time_of(id: str) -> datetime:
    """Return when an id was made."""
    return datetime.fromtimestamp(microseconds(id) / 1e6, UTC)
