"""API routes for tools: their list, one in detail, and their effects."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from django.http import HttpResponse
from ninja import Query, Router
from pydantic import Field

from console import config_outcome
from console.api import entries, quarantine
from console.api.admin import ADMIN, READER, ByName, Page, Text, threaded
from console.api.base import ApiRequest, answer, problems
from console.api.config import AppliedOut
from console.api.schemas import Body, ReasonOut
from console.presenters import tool_lookup, tool_provenance
from tooling import models
from tooling.config import snapshot_store
from tooling.config.changeset import ChangeSet
from tooling.config.files import Applied
from tooling.core import endpoints, globs
from tooling.core.config_schema import ConfigurableEffect, ToolSpec
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.sessions import previews

router = Router()
MANIFESTS = 20


@dataclass
class ToolOut:
    """A tool, and whether it can be used."""

    name: str
    full_name: Annotated[str, Field(description="As rules, groups and `[tools]` know it.")]
    key: str
    upstream: str
    effect: str | None
    manifest: str | None
    groups: list[str]
    state: Annotated[str, Field(description="usable, not_offered, or the code of `reason`.")]
    reason: Annotated[ReasonOut | None, Field(description="Why no agent can use it.")]


@dataclass
class ManifestOut:
    """One version of a tool."""

    id: str
    definition: Json
    effect: str
    deadline: float
    created_at: datetime


@dataclass
class OperationOut:
    """Where an OpenAPI tool's calls are sent."""

    method: str
    path: str
    server: str


@dataclass
class AgentReasonOut:
    """Why an agent's new session would show or hide a tool."""

    agent: str
    reason: ReasonOut


@dataclass
class ToolDetailOut(ToolOut):
    """A tool with its definition, settings, rules and latest manifests."""

    definition: Json | None
    operation: OperationOut | None
    settings: ToolSpec | None
    provenance: tool_provenance.ToolProvenance | None
    entry: entries.StoredEntryOut | None
    rules: list[str]
    agents: list[AgentReasonOut]
    quarantined: quarantine.QuarantinedOut | None
    manifests: list[ManifestOut]


class ToolFilters(ByName):
    q: str = Field("", description="Words in its name or description.")
    group: str = Field("", description="A group or an upstream.")
    effect: Literal[ConfigurableEffect, ""] = ""
    state: tool_lookup.StateFilter = ""


class EffectsIn(Body):
    """New effects for some tools."""

    effects: dict[Text, ConfigurableEffect | None] = Field(
        min_length=1, description="By listed name. Null leaves it to the upstream's settings."
    )
    shown: dict[Text, ConfigurableEffect] = Field({}, description="Change nothing unless they still have these.")
    dry_run: bool = False


def _described(snapshot: ConfigSnapshot, key: str, names: tuple[str, str, str], manifest: Manifest | None) -> ToolOut:
    """Describe a tool, given its listed name, full name and upstream. It may no longer be in the snapshot."""
    tool = snapshot.tools.get(key)
    unavailable = previews.unavailable_reasons(snapshot).get(key)
    name, full_name, upstream = names
    return ToolOut(
        name=name,
        full_name=full_name,
        key=key,
        upstream=upstream,
        effect=manifest.effect if manifest else None,
        manifest=manifest.id if manifest else None,
        groups=list(snapshot.groups_of(tool)) if tool else [],
        state=tool_lookup.state_of(unavailable) if tool else "not_offered",
        reason=ReasonOut.of(unavailable) if unavailable else None,
    )


@router.get("", auth=READER, response=Page[ToolOut], openapi_extra=problems())
@threaded
def list_all_tools(request: ApiRequest, query: Query[ToolFilters]) -> Page[ToolOut]:
    """List the tools by upstream and name, apart from dynamic ones."""
    snapshot = snapshot_store.get_fresh()
    found = tool_lookup.matching(snapshot, q=query.q, group=query.group, effect=query.effect, state=query.state)

    def describe(key: str) -> ToolOut:
        tool = snapshot.tools[key]
        return _described(snapshot, key, (tool.name, tool.full_name, tool.upstream), tool.manifest)

    return query.page((tool.key for tool in found), describe)


@router.patch("", auth=ADMIN, response=AppliedOut, openapi_extra=problems(409))
@threaded
def set_effects(request: ApiRequest, body: EffectsIn) -> HttpResponse:
    """Set the effects of some tools, all or nothing, and return the change of configuration."""
    changeset = ChangeSet()
    changeset.set_effects({name: effect or "" for name, effect in body.effects.items()}, body.shown)
    report = changeset.apply(request.auth.actor, dry_run=body.dry_run)
    applied = Applied(report, warnings=report.warnings, notes=report.notes)
    return answer(config_outcome.of_file(applied, dry_run=body.dry_run))


@router.get("/{path:name}", auth=READER, response=ToolDetailOut, openapi_extra=problems())
@threaded
def get_tool(request: ApiRequest, name: str, key: str = "") -> ToolDetailOut:
    """Return a tool by its listed or full name. `key` chooses among tools that share a name."""
    snapshot = snapshot_store.get_fresh()
    row = tool_lookup.find(name, key)
    tool = snapshot.tools.get(row.key)
    manifest = snapshot_store.manifests([row.manifest_id]).get(row.manifest_id or "")
    rules = snapshot.rules if row.upstream != "capabilities" else ()
    reasons = previews.by_agent(snapshot, tool) if tool else {}
    history = models.Manifest.objects.filter(tool_key=row.key).order_by("-created_at")[:MANIFESTS]
    endpoint = endpoints.of_manifest(snapshot, manifest)
    return ToolDetailOut(
        **vars(_described(snapshot, row.key, (row.name, row.full_name, row.upstream), manifest)),
        definition=manifest.definition if manifest else None,
        operation=OperationOut(*endpoint) if endpoint else None,
        settings=snapshot.settings.get(row.full_name),
        provenance=tool_provenance.of(snapshot, tool) if tool else None,
        entry=entries.stored("tools").get(row.full_name),
        rules=[rule.name for rule in rules if globs.any_match(row.full_name, rule.spec.tools)],
        agents=[AgentReasonOut(agent, ReasonOut.of(reason)) for agent, reason in reasons.items()],
        quarantined=quarantine.described(row) if tool and row.quarantined else None,
        manifests=[ManifestOut(m.id, m.definition, m.effect, m.deadline, m.created_at) for m in history],
    )
