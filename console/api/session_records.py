"""Sessions as people read them. The routes are in `sessions.py`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from console import filters
from console.api.admin import ById
from console.presenters import provenance
from tooling.core.jsontext import Json
from tooling.models import Session
from tooling.models.sessions import SessionKind
from tooling.sessions import drifted


class SessionFilters(ById):
    """Conditions on sessions. An empty one matches everything."""

    agent: filters.StrippedText = ""
    user: filters.Text = ""
    person: filters.StrippedText = Field("", description="The verified person.")
    parent: filters.StrippedText = ""
    state: Literal["open", "ended", ""] = ""
    since: filters.Moment | None = None
    until: filters.Moment | None = None
    drift: bool = Field(False, description="Only the open sessions that a refresh would change.")
    tool: filters.StrippedText = Field("", description="Only those with drift in this tool.")
    upstream: filters.StrippedText = Field("", description="Only those with drift in this upstream's tools.")
    check: filters.StrippedText = Field("", description="Only those with drift that is due to this check.")


@dataclass
class PendingDriftOut:
    """The tools that a refresh would add, remove and change, and the catalog that it would give."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    catalog: Annotated[str, Field(description="Send this with a refresh, to bind it to the drift that was seen.")]


@dataclass
class ConversationOut:
    """A coding agent's conversation, as its hooks describe it."""

    application: str
    id: Annotated[str, Field(description="The application's own id for it.")]
    project: str
    listing_session: Annotated[str | None, Field(description="The MCP session that lists its tools.")]


@dataclass
class SessionRecordOut:
    """One conversation of an agent."""

    id: str
    agent: str
    user: Annotated[str | None, Field(description="The agent's claim.")]
    person: Annotated[str | None, Field(description="Whom Toolcrib verified. Null on a shared key.")]
    label: str
    kind: Annotated[str, Field(description="api, handshake, standing or conversation.")]
    conversation: ConversationOut | None
    client: Annotated[Json | None, Field(description="The `clientInfo` that an MCP client declared.")]
    key: str
    parent: str | None
    state: Annotated[str, Field(description="open, ended, key_revoked, key_expired or person_deactivated.")]
    revision: int
    listed: int
    hidden: int
    drift: PendingDriftOut | None
    created_at: datetime
    seen_at: datetime
    ended_at: datetime | None


@dataclass
class LabelOut:
    """A label of a session, and what brought it."""

    name: str
    origin: Annotated[str, Field(description="The tool, or the upstream of a resource or a prompt.")]
    receipt: Annotated[str | None, Field(description="The call that brought it. Null for a resource or a prompt.")]
    session: Annotated[str, Field(description="The session that gained it, which may be a relative of this one.")]
    at: datetime


@dataclass
class SessionDetailOut(SessionRecordOut):
    """A session with its labels."""

    labels: list[LabelOut]


def _drift(session: Session, finder: drifted.DriftFinder) -> PendingDriftOut | None:
    if session.status != "open" or not (found := finder.of(session)).changes:
        return None
    added, removed, changed = (
        [change.name for change in found.changes if change.kind == kind] for kind in ("added", "removed", "changed")
    )
    return PendingDriftOut(added, removed, changed, found.fresh.id)


def _conversation(session: Session) -> ConversationOut | None:
    if session.kind != SessionKind.CONVERSATION:
        return None
    found = session.conversation
    return ConversationOut(found.client, found.client_id, found.project, found.listing_session_id)


def described(session: Session, finder: drifted.DriftFinder) -> SessionRecordOut:
    return SessionRecordOut(
        id=session.id,
        agent=session.agent,
        user=session.user or None,
        person=session.person or None,
        label=session.label,
        kind=session.kind,
        conversation=_conversation(session),
        client=session.client.get("clientInfo"),
        key=session.credential_id,
        parent=session.parent_id,
        state=session.status,
        revision=session.revision,
        listed=session.catalog.listed,
        hidden=session.catalog.hidden,
        drift=_drift(session, finder),
        created_at=session.created_at,
        seen_at=session.seen_at,
        ended_at=session.ended_at,
    )


def in_detail(session: Session) -> SessionDetailOut:
    labels = [
        LabelOut(one.name, one.origin, one.receipt_id, one.session_id, one.at) for one in provenance.labels_of(session)
    ]
    return SessionDetailOut(**vars(described(session, drifted.DriftFinder())), labels=labels)
