"""The API's bodies and answers."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tooling.core.jsontext import Json

Provider = Literal["openai", "openai-responses", "anthropic", "gemini"]
Format = Literal["mcp", Provider]
Wait = Annotated[float, Field(ge=0, le=3600, description="Seconds to wait for the call to end.")]


class Body(BaseModel):
    """A misspelt key is an error: `group` for `groups` would otherwise give a child everything."""

    model_config = ConfigDict(extra="forbid")


class SessionIn(Body):
    label: str | None = None
    user: str | None = None
    parent: str | None = None
    groups: list[str] | None = Field(None, description="Keep only these of the parent's, or the agent's, groups.")


class SessionOut(BaseModel):
    id: str
    token: str


class ToolsOut(BaseModel):
    tools: list[Json]


class MessagesIn(Body):
    messages: list[Any]


class ActivateIn(Body):
    group: str


class ActivationOut(BaseModel):
    matched_groups: list[str]
    activated_groups: list[str]
    active_groups: list[str]
    revision: int


class SearchIn(Body):
    query: str
    limit: int = Field(10, ge=1, le=100)


class ReasonOut(BaseModel):
    code: str
    text: str
    remedy: str
    evidence: Json = {}


class UnavailableOut(BaseModel):
    name: str
    reason: ReasonOut


class SearchOut(ActivationOut, ToolsOut):
    unavailable_tools: list[UnavailableOut]


class CallIn(Body):
    tool: str
    arguments: Any = Field({}, description="A JSON object.")
    wait: Wait = 30


class TurnIn(Body):
    format: Provider
    message: Any = Field(description="The provider's assistant turn.")
    wait: Wait = 30


class ErrorOut(BaseModel):
    code: str
    message: str


class ReceiptOut(BaseModel):
    id: str
    state: str
    tool: str
    arguments: Json = Field(description="Redacted.")
    result: Json | None = Field(description="An MCP tool result: the true one for its session, redacted for people.")
    error: ErrorOut | None
    session: str
    revision: int
    agent: str
    user: str | None
    parent: str | None
    manifest: str | None
    effect: str | None
    rule: str | None
    rule_version: int | None
    version: int = Field(description="Of the arguments. Each edit raises it.")
    approver: str | None
    approval: Json | None
    attempts: int
    call_id: str | None
    trace_id: str | None
    created_at: datetime
    expires_at: datetime | None
    finished_at: datetime | None
    link: str
    events: list[Json] | None = Field(None, description="For people, on one receipt.")


class ReceiptsOut(BaseModel):
    items: list[ReceiptOut]
    next: str | None


class TurnOut(BaseModel):
    messages: list[Json]
    receipts: list[ReceiptOut | None] = Field(description="Null for a call that the gateway was too busy to take.")


class EntryOut(BaseModel):
    tool: str
    visible: bool
    reason: ReasonOut
    manifest: str | None
    groups: list[str]


class GroupOut(BaseModel):
    name: str
    tools: int
    visible: int
    reason: ReasonOut | None


class CatalogOut(BaseModel):
    revision: int
    cause: str
    author: str
    entries: list[EntryOut]
    groups: list[GroupOut]


class DriftOut(BaseModel):
    added: list[str]
    removed: list[str]
    changed: list[str]


class RevisionOut(BaseModel):
    revision: int


class NoteIn(Body):
    note: str | None = None


class ApproveIn(NoteIn):
    arguments: Json | None = Field(None, description="An edit of the redacted arguments. Leave masks as they are.")
    version: int | None = Field(None, description="The version of the arguments that was shown.")
    for_session: bool = Field(False, description="Also allow this tool, under this rule, for the rest of the session.")


class ReconcileIn(Body):
    applied: bool = Field(strict=True)
    note: str


class VerdictOut(BaseModel):
    check: str
    ok: bool
    detail: str


class PauseIn(NoteIn):
    kind: Literal["agent", "tool", "upstream", "writes"]
    name: str = ""


class PauseOut(BaseModel):
    kind: str
    name: str
    by: str
    note: str


class PausesOut(BaseModel):
    items: list[PauseOut]
