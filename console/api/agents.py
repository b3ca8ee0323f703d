"""API routes that read agents. `PUT /config` changes them, and their keys are in `keys.py`."""

from dataclasses import dataclass

from ninja import Query, Router

from console.api import entries
from console.api.admin import READER, ByName, Page, threaded
from console.api.base import ApiRequest, problems
from console.api.schemas import EntryOut
from tooling.config import snapshot_store
from tooling.core.config_schema import AgentSpec
from tooling.core.errors import NotFound
from tooling.core.snapshot import ConfigSnapshot, PauseKind
from tooling.sessions import previews

router = Router()


@dataclass
class AgentOut:
    """An agent, and the rules that cover it."""

    name: str
    paused: bool
    rules: list[str]
    settings: AgentSpec
    entry: entries.StoredEntryOut | None


@dataclass
class AgentDetailOut(AgentOut):
    """An agent, with the catalog that its next session would get."""

    catalog: list[EntryOut]


def _described(snapshot: ConfigSnapshot, name: str, stored: dict[str, entries.StoredEntryOut]) -> AgentOut:
    rules = [rule.name for rule in snapshot.rules if rule.covers(name)]
    paused = snapshot.pause_of(PauseKind.AGENT, name) is not None
    return AgentOut(name, paused, rules, snapshot.agents[name], stored.get(name))


@router.get("", auth=READER, response=Page[AgentOut], openapi_extra=problems())
@threaded
def list_agents(request: ApiRequest, query: Query[ByName]) -> Page[AgentOut]:
    snapshot, stored = snapshot_store.get_fresh(), entries.stored("agents")
    return query.page(snapshot.agents, lambda name: _described(snapshot, name, stored))


@router.get("/{name}", auth=READER, response=AgentDetailOut, openapi_extra=problems())
@threaded
def get_agent(request: ApiRequest, name: str) -> AgentDetailOut:
    snapshot = snapshot_store.get_fresh()
    if name not in snapshot.agents:
        raise NotFound("There is no such agent.")
    catalog = [EntryOut.of(entry) for entry in previews.new_session(snapshot, name).entries]
    return AgentDetailOut(**vars(_described(snapshot, name, entries.stored("agents"))), catalog=catalog)
