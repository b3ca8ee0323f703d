"""The API's request bodies (`…In`) and responses (`…Out`). A receipt's shape is in `console/serializers.py`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from console.serializers import ReceiptOut as ReceiptOut
from tooling.core.catalog import CatalogEntry
from tooling.core.jsontext import Json
from tooling.core.reasons import Reason

Provider = Literal["openai", "openai-responses", "anthropic", "gemini"]
Format = Literal["mcp", Provider]
Wait = Annotated[float, Field(ge=0, le=3600, description="Seconds to wait for the call to end.")]


class Body(BaseModel):
    """A request body that rejects unknown keys. Otherwise `group` for `groups` would give a child everything."""

    model_config = ConfigDict(extra="forbid")


class SessionIn(Body):
    """A session to open."""

    label: str | None = None
    user: str | None = None
    parent: str | None = None
    groups: list[str] | None = Field(None, description="Keep only these of the parent's, or the agent's, groups.")


class SessionOut(BaseModel):
    """A new session, and the token that acts for it."""

    id: str
    token: str


class ToolsOut(BaseModel):
    """Tool definitions, in the format that was asked for."""

    tools: list[Json]


class MessagesIn(Body):
    """Conversation messages to search for keywords."""

    messages: list[Any]


class ActivateIn(Body):
    """The group to activate."""

    group: str


class ActivationOut(BaseModel):
    """The groups that matched, those newly activated, and all that are active."""

    matched_groups: list[str]
    activated_groups: list[str]
    active_groups: list[str]
    revision: int


class SearchIn(Body):
    """A search for tools."""

    query: str = Field(description="Only its first 2,000 characters are used.")
    limit: int = Field(10, ge=1, le=100)


class ReasonOut(BaseModel):
    """Why a tool is shown or hidden, and what to do about it."""

    code: str
    text: str
    remedy: str
    evidence: Json = {}

    @classmethod
    def of(cls, reason: Reason) -> "ReasonOut":
        return cls.model_construct(**reason.as_json())


class UnavailableOut(BaseModel):
    """A tool that matched and cannot be used."""

    name: str
    reason: ReasonOut


class SearchOut(ActivationOut, ToolsOut):
    """The tools that a search found, and the groups that it activated."""

    unavailable_tools: list[UnavailableOut]
    semantic: bool = Field(description="Whether embeddings took part in the ranking.")


class CallIn(Body):
    """A call to one tool."""

    tool: str
    arguments: Any = Field({}, description="A JSON object.")
    wait: Wait = 30


class TurnIn(Body):
    """A model's turn, whose tool calls are to be run."""

    format: Provider
    message: Any = Field(description="The provider's assistant turn.")
    wait: Wait = 30


class ReceiptsOut(BaseModel):
    """One page of receipts, and the cursor of the next."""

    items: list[ReceiptOut]
    next: str | None


class TurnOut(BaseModel):
    """The messages to send back to the model, and each call's receipt."""

    messages: list[Json]
    receipts: list[ReceiptOut | None] = Field(description="Null for a call that the gateway was too busy to take.")


class EntryOut(BaseModel):
    """One tool of a catalog."""

    tool: str
    visible: bool
    reason: ReasonOut
    manifest: str | None
    groups: list[str]

    @classmethod
    def of(cls, entry: CatalogEntry) -> "EntryOut":
        return cls.model_construct(
            tool=entry.name,
            visible=entry.visible,
            reason=ReasonOut.of(entry.reason),
            manifest=entry.manifest or None,
            groups=list(entry.groups),
        )


class GroupOut(BaseModel):
    """One group of a catalog, with its numbers of tools."""

    name: str
    tools: int
    visible: int
    reason: ReasonOut | None


class CatalogOut(BaseModel):
    """One revision of a session's catalog."""

    revision: int
    cause: str
    author: str
    entries: list[EntryOut]
    groups: list[GroupOut]


class DriftOut(BaseModel):
    """The tools that a refresh would add, remove and change."""

    added: list[str]
    removed: list[str]
    changed: list[str]


class RevisionOut(BaseModel):
    """A session's current revision."""

    revision: int


class RefreshManyIn(Body):
    """The sessions to refresh."""

    sessions: dict[str, str | None] = Field(
        min_length=1,
        max_length=200,
        description="By id, the `drift.catalog` that was seen. Null takes whatever a refresh gives.",
    )


class RefreshedOut(BaseModel):
    """The sessions that were refreshed, and those that had ended, do not exist or have other drift by now."""

    refreshed: list[str]
    skipped: list[str]


class NoteIn(Body):
    """An optional note for the ledger."""

    note: str | None = None


class ApproveIn(NoteIn):
    """An approval, perhaps with edited arguments."""

    arguments: Json | None = Field(None, description="An edit of the redacted arguments. Leave masks as they are.")
    version: int | None = Field(None, description="The version of the arguments that was shown.")
    for_session: bool = Field(
        False, description="Also allow this tool, under this rule, in this session for 15 minutes."
    )


class AlwaysAllowIn(NoteIn):
    """An approval that also writes a rule."""

    version: int | None = Field(None, description="The version of the arguments that was shown.")


class ReconcileIn(Body):
    """Whether a write with an unknown outcome was applied, and how that is known."""

    applied: bool = Field(strict=True)
    note: str


class VerdictOut(BaseModel):
    """The result of a probe."""

    check: str
    ok: bool
    detail: str


class PauseIn(NoteIn):
    """What to pause or resume."""

    kind: Literal["agent", "person", "tool", "upstream", "writes"]
    name: str = ""


class ResumeIn(PauseIn):
    """The pause to lift."""

    version: str | None = Field(None, description="Lift it only if it still has this version.")


class PauseOut(BaseModel):
    """One pause in force."""

    kind: str
    name: str
    by: str
    note: str
    version: str = Field(description="Changes with who paused, and why.")


class PausesOut(BaseModel):
    """All pauses in force."""

    items: list[PauseOut]
