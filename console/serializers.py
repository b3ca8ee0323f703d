"""Receipts, events and catalogs as JSON: for the API, for downloads, and for a page's raw view."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from pydantic import Field

from tooling.config import snapshot_store
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.models import Event, Receipt, Revision
from tooling.models.ledger import Via
from tooling.provenance import origins
from tooling.sessions import catalogs

Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


def _iso(moment: datetime | None) -> str | None:
    return moment.isoformat() if moment else None


@dataclass
class ErrorOut:
    """Why a call did not succeed."""

    code: str
    message: str


@dataclass
class OriginOut:
    """Where one value of a call came from."""

    path: str
    value: Annotated[str, Field(description="Redacted.")]
    kind: Annotated[str, Field(description="target, link, or address. An address needs no source.")]
    source: Annotated[str, Field(description="user, trusted_result, untrusted_result or nowhere.")]
    receipt: Annotated[str | None, Field(description="Of that result.")] = None
    tool: str | None = None
    passage: Annotated[str | None, Field(description="The text around it in an untrusted result.")] = None


@dataclass
class ProvenanceOut:
    """Where a call's targets, links and addresses came from."""

    traced: bool
    values: list[OriginOut]
    left_out: Annotated[int, Field(description="How many more values the call has.")]


@dataclass(kw_only=True)
class ReceiptOut:
    """The record of one call."""

    id: str
    state: str
    via: Annotated[
        str,
        Field(description="mcp, api or hook. With hook the application ran the call, and the outcome is its report."),
    ]
    tool: str
    upstream: str | None
    arguments: Annotated[Json, Field(description="Redacted.")]
    result: Annotated[
        Json | None, Field(description="An MCP tool result: masked for its session, also redacted for people.")
    ]
    masked: Annotated[dict[str, int] | None, Field(description="How many values were masked in its answer, by kind.")]
    error: ErrorOut | None
    session: str
    revision: int
    agent: str
    user: Annotated[str | None, Field(description="The agent's claim.")]
    person: Annotated[str | None, Field(description="Whom Toolcrib verified. Null on a shared key.")]
    key: Annotated[str | None, Field(description="The id of the key that made the call. Null on older receipts.")]
    key_label: str | None
    by_session_token: Annotated[
        bool | None, Field(description="Whether a session's token made the call. `key` then opened that session.")
    ]
    parent: str | None
    manifest: str | None
    effect: str | None
    rule: str | None
    rule_version: int | None
    version: Annotated[int, Field(description="The version of the arguments. Each edit raises it.")]
    approver: Annotated[str | None, Field(description="The last person to approve or deny it.")]
    reconciler: Annotated[str | None, Field(description="The person who settled its unknown outcome.")]
    approval: Json | None
    attempts: int
    call_id: str | None
    trace_id: str | None
    created_at: Timestamp
    expires_at: Timestamp | None
    finished_at: Timestamp | None
    link: str
    events: Annotated[list[Json] | None, Field(description="Present when a person reads one receipt.")] = None
    provenance: Annotated[ProvenanceOut | None, Field(description="Present when a person gets one receipt.")] = None


def receipt_document(receipt: Receipt) -> Json:
    """Serialise a receipt, without its events and its provenance.

    `ReceiptOut` is also the OpenAPI schema, so the two cannot differ. It is a dataclass because every call's response
    passes through here, and Pydantic would validate and copy the arguments and the result.
    """
    has_error = receipt.error_code and not receipt.is_open
    can_expire = receipt.state == State.HELD or (receipt.state == State.QUEUED and receipt.via == Via.HOOK)
    out = ReceiptOut(
        id=receipt.id,
        state=receipt.state,
        via=receipt.via,
        tool=receipt.tool,
        upstream=receipt.upstream or None,
        arguments=receipt.arguments,
        result=receipt.result,
        masked=receipt.masked,
        error=ErrorOut(receipt.error_code, receipt.error_message) if has_error else None,
        session=receipt.session_id,
        revision=receipt.revision,
        agent=receipt.agent,
        user=receipt.user,
        person=receipt.person,
        key=receipt.key_id,
        key_label=receipt.key_label or None,
        by_session_token=receipt.by_session_token,
        parent=receipt.parent,
        manifest=receipt.manifest_id or None,
        effect=receipt.effect or None,
        rule=receipt.rule or None,
        rule_version=receipt.rule_version or None,
        version=receipt.version,
        approver=receipt.last_approver,
        reconciler=receipt.reconciler,
        approval=receipt.approval,
        attempts=receipt.attempt,
        call_id=receipt.call_id or None,
        trace_id=receipt.trace_id or None,
        created_at=receipt.created_at.isoformat(),
        expires_at=_iso(receipt.due_at) if can_expire else None,
        finished_at=_iso(receipt.finished_at),
        link=receipt.link,
    )
    document = vars(out)
    document["error"] = vars(out.error) if out.error else None
    del document["events"], document["provenance"]
    return document


def provenance_document(receipt: Receipt) -> Json:
    """Serialise a receipt's provenance for a person. This searches earlier results, so it is too slow for a list."""
    found = origins.explain_receipt(snapshot_store.get_fresh(), receipt)
    values = [vars(OriginOut(**origin)) for origin in found["values"]]
    return {"traced": found["traced"], "values": values, "left_out": found["left_out"]}


def event_document(event: Event) -> Json:
    return {"at": _iso(event.at), "kind": event.kind, "actor": event.actor or None, "data": event.data}


def catalog_document(revision: Revision) -> Json:
    """Serialise one revision of a session's catalog, with every tool's and group's reason."""
    catalog = catalogs.load(revision.catalog_id)
    sizes = Counter(group for entry in catalog.entries for group in entry.groups)
    listed = Counter(group for entry in catalog.listed for group in entry.groups)
    return {
        "revision": revision.number,
        "cause": revision.cause,
        "author": revision.author,
        "entries": [
            {
                "tool": e.name,
                "visible": e.visible,
                "reason": e.reason.as_json(),
                "manifest": e.manifest or None,
                "groups": e.groups,
            }
            for e in catalog.entries
        ],
        "groups": [
            {"name": name, "tools": sizes[name], "visible": listed[name], "reason": reason and reason.as_json()}
            for name, reason in catalog.groups.items()
        ],
    }
