"""Check configuration. Every message names the entry and the fix."""

import difflib
import itertools
from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from tooling.core import budgets, cel, cel_lint, globs, notifications, rules
from tooling.core.argument_reads import ArgumentIndex
from tooling.core.config_schema import BUILTIN_GROUPS, KINDS, NAME, REFERENCE, NotificationSpec, RuleSpec
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json
from tooling.core.people import SELF
from tooling.core.provenance import warnings as provenance_warnings
from tooling.core.snapshot import ConfigSnapshot

_KEY_LENGTH = 512  # PostgreSQL indexes about 2,700 bytes, and a character takes up to four.


class BadConfiguration(RequestError):
    """The configuration was rejected. `faults` has one message for each mistake."""

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = list(faults)
        super().__init__("\n".join(self.faults))


class Undecided(str):
    """A warning that says only that something cannot be checked yet."""


def nearest(word: str, choices: Iterable[str], otherwise: str) -> str:
    """Suggest the choice that is closest to a misspelt word, or return `otherwise`."""
    close = difflib.get_close_matches(word, list(choices), 1)
    return f"did you mean {close[0]}?" if close else otherwise


def _is_storable(key: str) -> bool:
    return len(key) <= _KEY_LENGTH and "\0" not in key


def shape_faults(kind: str, name: str, entry: Json) -> Iterator[str]:
    """Yield what is wrong with one entry, without looking at any other."""
    where = f"[{kind}.{name}]"
    if kind != "tools" and not NAME.fullmatch(name):
        yield f"{where}: a name takes up to 64 letters, digits, _ and -"
    if kind == "tools" and not _is_storable(name):
        yield f"{where}: a tool's name takes up to {_KEY_LENGTH} characters, and no NUL"
    for table in ("headers", "env"):  # A secret is stored under its key's name.
        if isinstance(entry.get(table), dict) and not all(map(_is_storable, entry[table])):
            yield f"{where} {table}: a name takes up to {_KEY_LENGTH} characters, and no NUL"
    if kind in ("upstreams", "groups") and name in BUILTIN_GROUPS:
        yield f"{where}: that name is reserved for a built-in group; choose another"
    try:
        spec = KINDS[kind].model_validate(entry)
    except ValidationError as error:
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden" and key in ("source", "locked"):
                yield f"{where}: {key} belongs to the whole file, so move it above the first table"
            elif fault["type"] == "extra_forbidden":
                known = KINDS[kind].model_fields
                yield f"{where}: there is no key {key}; " + nearest(key, known, f"use {', '.join(known)}")
            else:
                text = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
                yield f"{where} {key}: {text}" if key else f"{where}: {text}"
        return
    for key, source in (("when", spec.when), ("amount", spec.amount)) if isinstance(spec, RuleSpec) else ():
        try:
            if source is not None:
                cel_lint.check(source)
        except cel.BadCondition as error:
            yield f"{where} {key}: {error}"
    if isinstance(spec, NotificationSpec):
        yield from (f"{where} {fault}" for fault in notifications.faults(spec))


def reference_faults(snapshot: ConfigSnapshot) -> Iterator[str]:
    """Yield a message for each group, check or secret that is named but does not exist."""
    for name, agent in snapshot.agents.items():
        for group in agent.groups:
            if group not in snapshot.group_names:
                fix = nearest(group, snapshot.group_names, f"add [groups.{group}] or [upstreams.{group}]")
                yield f"[agents.{name}] groups: there is no group {group}; {fix}"
    for name, spec in snapshot.groups.items():
        if bool(spec.tools) == (name in snapshot.upstreams):
            fix = (
                f"{name} is also an upstream, and so a group already. Give one of the two another name, "
                "or use exclude in place of tools to narrow the upstream's own group"
                if spec.tools
                else 'a new group needs patterns, as in ["files_read_*"]'
            )
            yield f"[groups.{name}] tools: {fix}"
        for check in spec.checks:
            if check not in snapshot.checks:
                fix = nearest(check, snapshot.checks, f"add [checks.{check}]")
                yield f"[groups.{name}] checks: there is no check {check}; {fix}"
    for kind, entries in (
        ("upstreams", snapshot.upstreams),
        ("checks", snapshot.checks),
        ("notices", snapshot.notices),
    ):
        for name, entry in entries.items():
            for secret in filter(None, (found["secret"] for found in REFERENCE.finditer(entry.model_dump_json()))):
                if secret not in snapshot.secrets or not secret.startswith(f"{kind}.{name}."):
                    yield f"[{kind}.{name}]: it has no stored secret {secret}; write the value or a ${{VARIABLE}}"


def warnings(snapshot: ConfigSnapshot) -> dict[str, list[str]]:
    """Return, by entry, what is allowed but probably a mistake, such as a deny rule that matches no tool."""
    names = sorted({tool.full_name for tool in snapshot.tools.values()})
    wanted = {f"rules.{rule.name}": rule.spec.tools for rule in snapshot.rules}
    wanted |= {f"groups.{name}": [*spec.tools, *spec.exclude] for name, spec in snapshot.groups.items()}
    wanted |= {f"tools.{name}": [name] for name in snapshot.settings}
    distinct = {pattern for patterns in wanted.values() for pattern in patterns}
    index = globs.Globs((pattern, [pattern]) for pattern in distinct)
    matched = {pattern for name in names for pattern in index.matches(name)}
    unsynced = [name for name in snapshot.upstreams if name not in snapshot.offers]
    found: dict[str, list[str]] = {entry: [] for entry in wanted}
    for entry, patterns in wanted.items():
        for pattern in (pattern for pattern in patterns if pattern not in matched):
            waiting = [name for name in unsynced if globs.could_start_with(pattern, f"{name}_")]
            if not waiting:
                found[entry].append(
                    f"{pattern} matches no tool; " + nearest(pattern, names[:2000], "check its spelling")
                )
            elif entry.startswith("rules."):
                found[entry].append(
                    Undecided(f"{pattern} cannot be checked until the upstream {waiting[0]} has synced")
                )
    arguments = ArgumentIndex(snapshot, snapshot.rules)
    for rule in snapshot.rules:
        found[f"rules.{rule.name}"] += arguments.warnings(rule)
        if snapshot.agents and not any(rule.covers(agent) for agent in snapshot.agents):
            found[f"rules.{rule.name}"].append("agents matches no agent")
        if (rule.spec.approvers or rule.spec.quorum > 1) and rules.unmet(
            [rule.need(SELF)], {SELF: None, **snapshot.approvers}
        ):
            found[f"rules.{rule.name}"].append("too few people can give this approval")
    for entry, text in (
        *_people_warnings(snapshot),
        *_overlap_warnings(snapshot),
        *_redacted_amount_warnings(snapshot),
        *provenance_warnings.find_mistakes(snapshot),
    ):
        found.setdefault(entry, []).append(text)
    known = {name for person, groups in snapshot.approvers.items() for name in (person, *groups)}
    for name, notification in snapshot.notices.items():
        found[f"notices.{name}"] = [
            f"no approver is in the group {group}; " + nearest(group, known, "check its spelling")
            for group in notification.approvers
            if group not in known
        ]
        found[f"notices.{name}"] += notifications.secret_warnings(notification, snapshot.secrets)
    return {entry: texts for entry, texts in found.items() if texts}


def _redacted_amount_warnings(snapshot: ConfigSnapshot) -> Iterator[tuple[str, str]]:
    for tool in snapshot.tools.values() if any(rule.spec.amount for rule in snapshot.rules) else ():
        paths = [path.split(".") for path in snapshot.setting(tool).redact]
        covering = {rule for agent in snapshot.agents for rule in snapshot.rules_for(agent, tool)} if paths else ()
        for rule in covering:
            if budgets.amount_reads(rule, paths):
                text = f"its amount reads an argument that {tool.full_name} redacts, and its totals can reveal it"
                yield f"rules.{rule.name}", text


def _people_warnings(snapshot: ConfigSnapshot) -> Iterator[tuple[str, str]]:
    """Yield each agent whose approvers cannot be had, or that no person can use although a group of it needs one."""
    for name, agent in snapshot.agents.items():
        person = SELF if agent.people else ""
        if agent.approvers and rules.unmet([rules.default_ask(agent).need(person)], {SELF: None, **snapshot.approvers}):
            fix = "; @self needs people" if SELF in agent.approvers else ""
            yield f"agents.{name}", f"nobody can give the approval that approvers names{fix}"
        for group in agent.groups if not agent.people else ():
            if snapshot.group(group).people:
                yield f"agents.{name}", f"the group {group} is only for some people, and this agent has no people"


def _overlap_warnings(snapshot: ConfigSnapshot) -> Iterator[tuple[str, str]]:
    """Yield each group that is only for some people, if an agent gives one of its tools to everyone by another."""
    limited = {name for name, spec in snapshot.groups.items() if spec.people}
    if not limited:
        return
    examples = {tuple(snapshot.groups_of(tool)): tool.full_name for tool in snapshot.tools.values()}
    for name, agent in snapshot.agents.items():
        overlaps: dict[tuple[str, str], str] = {}
        for holding, tool in examples.items():
            granted = set(holding).intersection(agent.groups)
            overlaps |= dict.fromkeys(itertools.product(granted & limited, granted - limited), tool)
        for (group, other), tool in sorted(overlaps.items()):
            text = f"people does not limit {tool}: the agent {name} also has it through the group {other}"
            yield f"groups.{group}", f"{text}; exclude it there"
