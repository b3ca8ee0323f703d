"""API routes that read rules. `PUT /config` changes them, and `GET /audit?subject=rules.NAME` has their history."""

from dataclasses import dataclass

from ninja import Query, Router
from pydantic import Field

from console.api import entries
from console.api.admin import READER, ByName, Page, threaded
from console.api.base import ApiRequest, problems
from console.presenters import rule_balances
from tooling.config import snapshot_store
from tooling.core import globs, rule_preview
from tooling.core.config_schema import RuleSpec
from tooling.core.errors import NotFound

router = Router()


@dataclass
class RuleOut:
    """A rule as it is now."""

    name: str
    settings: RuleSpec
    entry: entries.StoredEntryOut | None


@dataclass
class RuleDetailOut(RuleOut):
    """A rule, the tools that it covers, what is probably a mistake in it, and what is left of its budget."""

    tools: list[str]
    warnings: list[str]
    balances: list[rule_balances.BalanceOut]


class RuleFilters(ByName):
    tool: str = Field("", description="Only the rules that cover the tool of this full name.")


@router.get("", auth=READER, response=Page[RuleOut], openapi_extra=problems())
@threaded
def list_rules(request: ApiRequest, query: Query[RuleFilters]) -> Page[RuleOut]:
    rules, stored = snapshot_store.get_fresh().rules, entries.stored("rules")
    found = {rule.name: rule.spec for rule in rules if not query.tool or globs.any_match(query.tool, rule.spec.tools)}
    return query.page(found, lambda name: RuleOut(name, found[name], stored.get(name)))


@router.get("/{name}", auth=READER, response=RuleDetailOut, openapi_extra=problems())
@threaded
def get_rule(request: ApiRequest, name: str) -> RuleDetailOut:
    snapshot = snapshot_store.get_fresh()
    rule = next((rule for rule in snapshot.rules if rule.name == name), None)
    if rule is None:
        raise NotFound("There is no such rule.")
    spec = rule.spec
    tools = [tool.full_name for tool in rule_preview.covered(snapshot, spec)]
    warnings = list(rule_preview.warnings(snapshot, name, spec))
    return RuleDetailOut(name, spec, entries.stored("rules").get(name), tools, warnings, rule_balances.of(rule))
