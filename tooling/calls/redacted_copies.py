"""Build the copies of a call's arguments, precheck findings and result that the ledger keeps."""

from collections.abc import Sequence
from typing import Any

from tooling.core import redaction, visibility
from tooling.core.jsontext import Json
from tooling.core.masks import MARKER
from tooling.core.snapshot import ConfigSnapshot
from tooling.core.validation import too_deep
from tooling.runtime import secret_values
from tooling.upstreams.drivers import Attempt


def arguments(snapshot: ConfigSnapshot, tool_key: str, value: Any) -> Json:
    """Return the arguments with secrets and the tool's `redact` paths masked."""
    if not isinstance(value, dict) or too_deep(value):
        return {"[not kept]": "They could not be read, so they could not be redacted."}
    return dict(secret_values.redactor(snapshot).value(value, paths(snapshot, tool_key)))


def paths(snapshot: ConfigSnapshot, tool_key: str) -> Sequence[str]:
    """Return the tool's `redact` paths."""
    tool = snapshot.tools.get(tool_key)
    return snapshot.setting(tool).redact if tool else ()


def arguments_by_tool_name(snapshot: ConfigSnapshot, name: str, value: Any) -> Json:
    """Return the arguments of a call that reached no tool, masked as those of the tool that it was meant for."""
    is_wrapped = name == "call_tool" and isinstance(value, dict)
    meant = value.get("name") if is_wrapped else name
    key = next((tool.key for tool in snapshot.tools.values() if meant in (tool.name, tool.full_name)), "")
    redacted = arguments(snapshot, key, value)
    if is_wrapped and redacted.get("arguments"):
        redacted["arguments"] = arguments(snapshot, key, None if meant == "call_tool" else redacted["arguments"])
    return redacted


def finding(attempt: Attempt, found: Any) -> Any:
    """Return what a precheck said or found, masked wherever it repeats an argument that the ledger masks."""
    snapshot = attempt.snapshot
    key = attempt.receipt.tool_key
    redactor = secret_values.redactor(snapshot)
    if found is None or visibility.always_asks(attempt.manifest):  # A dynamic tool's approver must see all its source.
        return redactor.value(found)
    masked = redaction.masked_values(attempt.arguments, arguments(snapshot, key, attempt.arguments))
    return secret_values.masker(snapshot, attempt.masks).value(redactor.value(found, paths(snapshot, key), masked))


def result(attempt: Attempt, unredacted: Json, as_json: str = "") -> Json:
    """Return the tool result masked, also wherever it repeats an argument that the ledger masks."""
    receipt = attempt.receipt
    masked = set(attempt.masked_values or ())
    if attempt.arguments != receipt.arguments:
        masked.update(redaction.masked_values(attempt.arguments, receipt.arguments))
    if masked and attempt.mask_counts:  # Where such an argument is repeated, a part of it may be masked already.
        partly_masked = map(secret_values.masker(attempt.snapshot, attempt.masks).text, list(masked))
        masked.update(text for text in partly_masked if not MARKER.fullmatch(text))
    redactor = secret_values.redactor(attempt.snapshot)
    return redactor.result(unredacted, paths(attempt.snapshot, receipt.tool_key), masked, as_json)
