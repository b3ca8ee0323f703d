"""The list of rules, and one rule with its versions."""

import functools
from typing import NamedTuple

import tomli_w
from django.http import HttpResponse
from django.shortcuts import render

from console.presenters import paging, rule_balances
from console.views import config_edit
from console.views.base import PageRequest, page
from tooling import models
from tooling.config import snapshot_store
from tooling.core import config_validation, globs, rule_preview
from tooling.core.config_changes import Change
from tooling.core.config_schema import RuleSpec
from tooling.core.errors import NotFound
from tooling.core.roles import Right
from tooling.core.rules import Rule

VERSIONS_LISTED = 50

_warnings = functools.lru_cache(maxsize=1)(config_validation.warnings)


class Version(NamedTuple):
    """One version of a rule, with the lines that it changed."""

    number: int
    event: models.Event
    lines: list[str]


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List the rules that match the filters: deny first, then ask, allow, and those that only limit or mask."""
    snapshot = snapshot_store.get_fresh()
    text = request.GET.get("q", "").strip().lower()
    tool = request.GET.get("tool", "").strip()
    found = [
        rule
        for rule in snapshot.rules
        if (not tool or globs.any_match(tool, rule.spec.tools))
        and text in " ".join([rule.name, rule.spec.description, rule.spec.when or "", *rule.spec.agents]).lower()
    ]
    found.sort(key=lambda rule: ("deny", "ask", "allow", None).index(rule.spec.action))
    rules = paging.by_number(request, found)
    rows = [(rule, _warnings(snapshot).get(f"rules.{rule.name}", ())) for rule in rules]
    return render(request, "rules/index.html", {"rules": rules, "rows": rows, "any": bool(snapshot.rules)})


def _version(name: str, event: models.Event) -> Version:
    change = Change("rules", name, event.data["before"], event.data["after"])
    return Version(event.data["version"], event, [line.strip() for line in change.lines()][1:])


@page(Right.READ)
def show(request: PageRequest, name: str) -> HttpResponse:
    """Show one version of a rule. A removed rule keeps its page, because receipts cite it."""
    standing = config_edit.entry_context("rules", name)
    row = standing["entry"]
    wanted = request.GET.get("version", "")
    changes = models.Event.objects.filter(notable=True, subject=f"rules.{name}", kind="config.changed").order_by("-id")
    versions = [_version(name, event) for event in changes[:VERSIONS_LISTED]]
    if not (row or versions):
        raise NotFound(f"There is no rule {name}.")
    if row and wanted in ("", str(row.version)):
        number, entry = row.version, row.spec
    else:
        kept = (event.data for event in changes.iterator() if event.data["after"])
        data = next((data for data in kept if wanted in ("", str(data["version"]))), None)
        if data is None:
            raise NotFound(f"The ledger has no version {wanted[:20]} of the rule {name}.")
        number, entry = data["version"], data["after"]
    snapshot = snapshot_store.get_fresh()
    spec = RuleSpec.model_validate(entry)
    current = row is not None and number == row.version
    context = {
        "name": name,
        "row": row,
        "spec": spec,
        "number": number,
        "current": current,
        "versions": versions,
        "tools": rule_preview.covered(snapshot, spec),
        "warnings": rule_preview.warnings(snapshot, name, spec) if current else (),
        "balances": rule_balances.of(Rule(name, number, spec)) if current else (),
        "toml": tomli_w.dumps({"rules": {name: entry}}),
    }
    return render(request, "rules/show.html", standing | context)
