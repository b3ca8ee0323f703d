"""Build the masked copy of a call's result or error, which is what the agent receives."""

from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.core.masks import Masker, output_schema
from tooling.runtime import secret_values
from tooling.telemetry import metrics
from tooling.upstreams.connections import NOTE
from tooling.upstreams.drivers import Attempt

_NO_STRUCTURED_CONTENT = (
    f"{NOTE}the call succeeded, so do not repeat it. Its result holds values that must be masked, and no masked form "
    "fits the tool's output schema. It is therefore given as text only, and marked as an error."
)


def _masker(attempt: Attempt) -> Masker:
    """Return a masker for the configured secrets and the kinds that the call's rules name."""
    return secret_values.masker(attempt.snapshot, attempt.masks)


def result(attempt: Attempt, given: Json) -> Json:
    """Return the tool result masked, or the same object if it has nothing to mask."""
    masker = _masker(attempt)
    masked = masker.message(given)
    if masked is given:
        return given
    _count(attempt, masker)
    attempt.result_with_markers = masked
    schema = attempt.manifest.served.get("outputSchema")
    original, structured = given.get("structuredContent"), masked.get("structuredContent")
    if schema is None or structured == original:
        return masked
    try:
        return masked | {"structuredContent": output_schema.fit(original, structured, schema)}
    except output_schema.CannotFit:
        return _as_text_only(masked)


def _as_text_only(masked: Json) -> Json:
    """Move the structured content into the text. Clients accept a result that lacks it only as an error."""
    structured = masked.pop("structuredContent")
    content = list(masked.get("content", ()))
    if not any(_holds(block, structured) for block in content):
        content.append({"type": "text", "text": jsontext.dumps(structured)})
    if not masked.get("isError"):
        content.append({"type": "text", "text": _NO_STRUCTURED_CONTENT})
    return masked | {"content": content, "isError": True}


def _holds(block: Json, structured: object) -> bool:
    try:
        return bool(jsontext.loads(block["text"]) == structured)
    except (ValueError, KeyError, TypeError):
        return False


def error(attempt: Attempt, message: str) -> str:
    """Return an error's message masked."""
    masker = _masker(attempt)
    masked = masker.text(message)
    _count(attempt, masker)
    return masked


def _count(attempt: Attempt, masker: Masker) -> None:
    attempt.mask_counts = masker.counts
    for kind, count in attempt.mask_counts.items():
        metrics.masked_values.add(kind, amount=count)
