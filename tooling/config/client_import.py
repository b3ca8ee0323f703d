"""Put the servers of an MCP client's own configuration behind the gateway, and make an agent that has them."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tooling.config import apply, snapshot_store
from tooling.core import globs, jsontext, secret_detection
from tooling.core.client_configs import Imported
from tooling.core.config_schema import REFERENCE
from tooling.core.jsontext import Json
from tooling.models import Agent, Upstream
from tooling.runtime import secret_values

# The keys that a client's file sets. A second import leaves an admin's other settings alone.
_IMPORTED_KEYS = {
    "url",
    "openapi",  # No client sets it, but with it the same `url` is another kind of server.
    "transport",
    "headers",
    "oauth",
    "command",
    "args",
    "env",
    "cwd",
    "include",
    "exclude",
    "enabled",
}


class Outcome(NamedTuple):
    """What an import changed, and what the admin may still need to do."""

    report: apply.Report
    unset: list[str]  # the variables that the servers need, and that have no value
    untrusted: list[str]  # the upstreams whose read-only annotations are ignored


def import_servers(imported: Imported, origin: str, agent: str, trusted: Mapping[str, bool]) -> Outcome:
    """Add or update the upstreams, and grant them to the agent.

    Nothing is removed, because the servers are about to be deleted from the client's file.
    """
    rows = Upstream.objects.in_bulk()
    edits: dict[tuple[str, str], Json] = {}
    names: dict[str, str] = {}
    for wanted, entry in imported.upstreams.items():
        others = {*names.values(), *imported.upstreams} - {wanted}
        choices = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
        name = next(n for n in choices if n not in others and _may_use_name(n, entry, rows.get(n), origin))
        names[wanted] = name
        trust = {"trust_annotations": trusted[wanted]} if wanted in trusted else {}
        if (row := rows.get(name)) is None:
            edits["upstreams", name] = entry | {"roots": True} | trust  # It had the client's roots before.
        elif row.origin == origin:
            kept = {key: value for key, value in row.spec.items() if key not in _IMPORTED_KEYS}
            edits["upstreams", name] = kept | entry | _restrictions(row.spec, entry) | trust
        elif trust:
            edits["upstreams", name] = row.spec | trust
    agent_spec = Agent.objects.filter(name=agent).values_list("spec", flat=True).first() or {"refresh": "auto"}
    edits["agents", agent] = agent_spec | {
        "groups": list(dict.fromkeys([*agent_spec.get("groups", ()), *names.values()]))
    }
    references = REFERENCE.finditer(jsontext.dumps(imported.upstreams))
    needed = sorted({found["variable"] for found in references if found["variable"] and found["default"] is None})
    unset = [name for name in needed if not secret_values.variable(name)]
    report = apply.apply_edits(edits, apply.COMMAND_LINE, origin=origin)
    untrusted = [name for name in names.values() if not report.after.upstreams[name].trust_annotations]
    return Outcome(report, unset, untrusted)


def _restrictions(stored: Json, imported: Json) -> Json:
    """Return the settings that keep a second import from allowing what the stored entry does not."""
    restrictions: Json = {}
    if stored.get("enabled") is False:
        restrictions["enabled"] = False
    if stored.get("exclude"):
        restrictions["exclude"] = list(dict.fromkeys([*stored["exclude"], *imported.get("exclude", ())]))
    if "include" in stored:
        wanted = imported.get("include", ["*"])
        both = [name for name in stored["include"] if globs.any_match(name, wanted)]
        both += [name for name in wanted if globs.any_match(name, stored["include"])]
        restrictions["include"] = list(dict.fromkeys(both))
    return restrictions


def _may_use_name(name: str, entry: Json, row: Upstream | None, origin: str) -> bool:
    """Return whether the name is free, came from this file earlier, or belongs to an identical server."""
    snapshot = snapshot_store.get_fresh()
    if row is None or row.origin == origin:
        return row is not None or name not in snapshot.groups
    spec, literals = secret_detection.extract("upstreams", name, entry)
    return (
        all(spec.get(key) == row.spec.get(key) for key in _IMPORTED_KEYS)
        and literals.items() <= snapshot.secrets.items()
    )
