"""API routes for upstreams: how each stands, and a test of an address before it is saved."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Self

from ninja import Query, Router
from pydantic import Field, model_validator

from console.api import entries
from console.api.admin import ADMIN, READER, ByName, Page, Text, threaded
from console.api.base import ApiRequest, problems
from console.api.schemas import Body
from console.presenters import operations, states
from tooling import models
from tooling.config import snapshot_store
from tooling.core.config_schema import OAuthSpec
from tooling.core.errors import AttemptError, NotFound, SignInNeeded
from tooling.core.snapshot import ConfigSnapshot, PauseKind, Tool, upstream_check
from tooling.upstreams import trials

router = Router()


@dataclass
class UpstreamOut:
    """An upstream, its state, and its numbers of tools."""

    name: str
    state: Annotated[str, Field(description="up, down, syncing, disabled or sign_in_needed.")]
    paused: bool
    error: Annotated[str | None, Field(description="Of the last sync, which may be failing within the grace.")]
    synced_at: datetime | None
    tools: int
    quarantined: int
    rejected: int
    instructions_change: Annotated[str | None, Field(description="quarantined or rejected, if its instructions are.")]
    entry: entries.StoredEntryOut | None


@dataclass
class UpstreamSettingsOut:
    """An upstream's settings, without the values of its headers and variables."""

    url: str | None
    openapi: str | None
    include: list[str]
    exclude: list[str]
    command: str | None
    args: list[str]
    module: str | None
    hooks: bool
    keep_results: bool
    keep_prompts: bool
    on_outage: str
    headers: list[str]
    env: list[str]
    oauth: Annotated[str | None, Field(description="The grant: browser or client_credentials.")]
    trust_annotations: bool
    trusted: bool
    labels: list[str]
    on_change: str
    deadline: float
    isolation: str


@dataclass
class UpstreamDetailOut(UpstreamOut):
    """An upstream with its settings, the agents that reach it, and what it says about itself."""

    settings: UpstreamSettingsOut
    servers: Annotated[list[str], Field(description="Where an API's accepted operations are sent.")]
    agents: list[str]
    stateful: bool
    instructions: Annotated[str, Field(description="The accepted ones, which agents get.")]
    stderr: str


class TrialIn(Body):
    """An MCP server or a REST API to connect to, with the keys of an `[upstreams.NAME]` entry."""

    url: Text | None = None
    openapi: Text | None = None
    headers: dict[str, str] = {}
    oauth: OAuthSpec | None = None
    include: list[str] = ["*"]
    exclude: list[str] = []
    trust_annotations: bool = False

    @model_validator(mode="after")
    def _is_unicode(self) -> Self:
        """Refuse a lone surrogate, which JSON can carry and a configuration file cannot."""
        if re.search(r"[\ud800-\udfff]", json.dumps(self.model_dump(), ensure_ascii=False)):
            raise ValueError("a value holds half of a surrogate pair")
        if not (self.url or self.openapi):
            raise ValueError("give url, openapi or both")
        return self


@dataclass
class TrialOut:
    """The tools that a server offered, or why it could not be asked."""

    ok: bool
    tools: list[str]
    error: str | None = None
    sign_in_needed: bool = False
    details: list[trials.TrialTool] = field(default_factory=list)
    servers: list[str] = field(default_factory=list)
    tags: dict[str, int] = field(default_factory=dict)
    left_out: int = 0


def _describer(snapshot: ConfigSnapshot) -> Callable[[str], UpstreamOut]:
    """Return a function that describes any upstream without a further query."""
    tools = defaultdict[str, list[Tool]](list)
    for tool in snapshot.tools.values():
        tools[tool.upstream].append(tool)
    synced = dict(models.Upstream.objects.values_list("name", "synced_at"))
    errors = dict(models.Verdict.objects.exclude(last_error="").values_list("name", "last_error"))
    stored = entries.stored("upstreams")
    changes = dict.fromkeys(snapshot.quarantined_instructions, "quarantined")
    changes |= dict.fromkeys(snapshot.rejected_instructions, "rejected")
    return lambda name: UpstreamOut(
        name=name,
        state=states.of_upstream(snapshot, name)[0].lower().replace("-", "_").replace(" ", "_"),
        paused=snapshot.pause_of(PauseKind.UPSTREAM, name) is not None,
        error=errors.get(upstream_check(name)),
        synced_at=synced.get(name),
        tools=len(tools[name]),
        quarantined=sum(tool.quarantined for tool in tools[name]),
        rejected=sum(bool(tool.rejected_by) for tool in tools[name]),
        instructions_change=changes.get(name),
        entry=stored.get(name),
    )


@router.get("", auth=READER, response=Page[UpstreamOut], openapi_extra=problems())
@threaded
def list_upstreams(request: ApiRequest, query: Query[ByName]) -> Page[UpstreamOut]:
    snapshot = snapshot_store.get_fresh()
    return query.page(snapshot.upstreams, _describer(snapshot))


@router.get("/{name}", auth=READER, response=UpstreamDetailOut, openapi_extra=problems())
@threaded
def get_upstream(request: ApiRequest, name: str) -> UpstreamDetailOut:
    """Return an upstream. `GET /tools?group=NAME` lists its tools."""
    snapshot = snapshot_store.get_fresh()
    if name not in snapshot.upstreams:
        raise NotFound("There is no such upstream.")
    spec, offer = snapshot.upstreams[name], snapshot.offers.get(name)
    groups = {name, *(g for tool in snapshot.tools.values() if tool.upstream == name for g in snapshot.groups_of(tool))}
    settings = UpstreamSettingsOut(
        url=spec.url,
        openapi=spec.openapi,
        include=spec.include,
        exclude=spec.exclude,
        command=spec.command,
        args=spec.args,
        module=spec.module,
        hooks=spec.hooks,
        keep_results=spec.keep_results,
        keep_prompts=spec.keep_prompts,
        on_outage=spec.on_outage,
        headers=list(spec.headers),
        env=list(spec.env),
        oauth=spec.oauth.grant if spec.oauth else None,
        trust_annotations=spec.trust_annotations,
        trusted=spec.trusted,
        labels=spec.labels,
        on_change=spec.on_change,
        deadline=spec.deadline_seconds,
        isolation=spec.isolation,
    )
    return UpstreamDetailOut(
        **vars(_describer(snapshot)(name)),
        settings=settings,
        servers=operations.servers(snapshot, name),
        agents=[agent for agent, granted in snapshot.agents.items() if groups.intersection(granted.groups)],
        stateful=bool(offer and offer.stateful),
        instructions=offer.instructions if offer else "",
        stderr=models.Upstream.objects.filter(name=name).values_list("stderr", flat=True).first() or "",
    )


@router.post("/{name}/test", auth=ADMIN, response=TrialOut, openapi_extra=problems())
@threaded
def test_upstream(request: ApiRequest, name: str, body: TrialIn) -> TrialOut:
    """Connect to a server and list its tools, without saving it. No stored setting or secret is used."""
    try:
        trial = trials.of_entry(name, body.model_dump(exclude_defaults=True), request.auth.actor)
    except AttemptError as failure:
        return TrialOut(False, [], str(failure), isinstance(failure, SignInNeeded))
    return TrialOut(
        ok=True,
        tools=[tool.name for tool in trial.tools],
        details=trial.tools,
        servers=trial.servers,
        tags=dict(trial.tags),
        left_out=trial.left_out,
    )
