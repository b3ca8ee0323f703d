"""Build the answer to a `tools/call`."""

import contextlib

from console.mcp import jsonrpc
from console.mcp.jsonrpc import Request
from tooling.calls import results
from tooling.calls.call import Accepted
from tooling.config import snapshot_store
from tooling.core import jsontext, limits, mcp_results
from tooling.core.jsontext import Json
from tooling.models import Receipt
from tooling.runtime import large_values
from tooling.runtime.large_values import Stage


def receipt_meta(receipt: Receipt) -> Json:
    return {"toolcrib/receipt": {"id": receipt.id, "state": receipt.state}}


def model_call_id(request: Request) -> str | None:
    """Return the id that Claude Code or Codex gives the model's call, if the request has one."""
    found = request.meta.get("claudecode/toolUseId") or request.meta.get("callId")
    return jsontext.storable(found) if isinstance(found, str) and len(found) <= limits.LABEL_CHARACTERS else None


def client_call_id(request: Request) -> str | None:
    """Return the model's id for the call, if it is one by which a re-send can be told."""
    found = model_call_id(request)
    return found if found and len(found) >= limits.SHORTEST_CALL_ID else None


def _with_json_text(content: list[Json], structured: object) -> list[Json]:
    """Return the blocks with the structured content added as text, unless the tool gave it that way too."""
    for block in content:
        with contextlib.suppress(ValueError):
            if isinstance(block.get("text"), str) and jsontext.loads(block["text"]) == structured:
                return content
    return [*content[:-1], {"type": "text", "text": jsontext.dumps(structured)}, content[-1]]


async def tool_result(request: Request, accepted: Accepted) -> Json:
    """Return the answer to a call, in the form that this client takes."""
    receipt = accepted.receipt
    result = dict(await results.answer(accepted, request.exchange.connection))
    meta = receipt_meta(receipt)
    if accepted.is_replay:
        meta["toolcrib/replayed"] = True
    result["_meta"] = jsonrpc.mapping(result.get("_meta")) | meta
    hides_text = "claudecode/toolUseId" in request.meta or "callId" in request.meta
    if accepted.is_replay and hides_text and "structuredContent" in result:
        # These applications show the model structured content in place of the text, which would hide the note. A result
        # that lacks the structured content which its tool promised is valid only as an error.
        result["content"] = _with_json_text(result["content"], result.pop("structuredContent"))
        manifest = await snapshot_store.manifest(receipt.manifest_id)
        if manifest and "outputSchema" in manifest.served:
            result["isError"] = True
    if jsontext.is_large(result):  # For an older client, structured content is written out as text.
        return await large_values.run(
            Stage.ENCODING, request.who.caller, mcp_results.tool_result, result, request.revision
        )
    return mcp_results.tool_result(result, request.revision)
