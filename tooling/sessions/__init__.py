"""Sessions and what they see: catalogs, search, resources and prompts."""

from tooling.sessions.ending import end, end_idle
from tooling.sessions.lifecycle import (
    activate,
    activate_by_hand,
    active_groups,
    drift,
    get,
    in_use,
    load,
    preview,
    refresh,
    refresh_if_told_to,
    revise,
    save_uses,
    standing,
    start,
)

__all__ = [
    "activate",
    "activate_by_hand",
    "active_groups",
    "drift",
    "end",
    "end_idle",
    "get",
    "in_use",
    "load",
    "preview",
    "refresh",
    "refresh_if_told_to",
    "revise",
    "save_uses",
    "standing",
    "start",
]
