"""MCP's tasks extension. A task is a receipt, under the same id."""

import asyncio
import contextlib

from django.utils import timezone

from console.mcp import caller, results, rpc
from console.mcp.rpc import Request, RpcError
from tooling import answers, approvals, gateway, lines, runtime
from tooling.core.errors import Conflict, NotFound
from tooling.core.jsontext import Json
from tooling.gateway import Accepted
from tooling.ledger.receipts import TRUE_RESULT_LIFE
from tooling.models import Receipt
from tooling.models.ledger import LOST
from tooling.telemetry import spans


def declared(request: Request) -> bool:
    extensions = rpc.mapping(request.meta.get(rpc.META + "clientCapabilities")).get("extensions")
    return request.modern and rpc.TASKS in rpc.mapping(extensions)


def describe(receipt: Receipt) -> Json:
    updated = receipt.finished_at or receipt.started_at or receipt.created_at
    kept_until = (receipt.finished_at or timezone.now()) + TRUE_RESULT_LIFE
    return {
        "taskId": receipt.id,
        "status": "working" if receipt.is_open else "cancelled" if receipt.state == "cancelled" else "completed",
        **({"statusMessage": answers.progress_text(receipt)} if receipt.is_open else {}),
        "createdAt": receipt.created_at.isoformat(),
        "lastUpdatedAt": updated.isoformat(),
        "ttlMs": int((kept_until - receipt.created_at).total_seconds() * 1000),
        "pollIntervalMs": 1000,
        "_meta": results.receipt_meta(receipt),
    }


async def _receipt(request: Request) -> Receipt:
    if not declared(request):
        needed: Json = {"requiredCapabilities": {"extensions": {rpc.TASKS: {}}}}
        raise RpcError(rpc.MISSING_CAPABILITY, "Declare the tasks extension to use it.", needed)
    session = await request.session()
    with contextlib.suppress(NotFound):
        if gateway.belongs_to(receipt := await runtime.blocking(approvals.find, request.text("taskId")), session):
            return receipt
    raise RpcError(rpc.INVALID_PARAMS, "There is no such task.")


async def get(request: Request) -> Json:
    receipt = await _receipt(request)
    spans.answering(receipt, earlier=True)
    task = describe(receipt)
    if task["status"] == "completed":
        result = await results.tool_result(Accepted(receipt, earlier=receipt.caller == LOST), modern=True)
        task["result"] = {"resultType": "complete", **result}
    elif receipt.state == "running" and (question := await _question(request, receipt)):
        # Keys must differ over a task's life, and an update must say which question it answers.
        asked = {f"{question['question']}:{key}": value for key, value in question["requests"].items()}
        task |= {"status": "input_required", "inputRequests": asked}
    return task


async def _question(request: Request, receipt: Receipt) -> Json | None:
    session, news = await request.session(), asyncio.Event()
    attachment = caller.Attachment(request, session, await caller.declared(request, session))
    if attachment.caller.capabilities:
        with attachment.to(receipt.id, news.set, late=True), contextlib.suppress(TimeoutError):
            await asyncio.wait_for(news.wait(), lines.repeat_seconds())
    return attachment.question


async def update(request: Request) -> Json:
    receipt = await _receipt(request)
    for name, response in rpc.mapping(request.params.get("inputResponses")).items():
        question, _, key = name.partition(":")
        lines.answer(receipt.id, question, {key: response})
    return {}


async def cancel(request: Request) -> Json:
    receipt = await _receipt(request)
    with contextlib.suppress(Conflict):  # Cancelling is a wish: the next `tasks/get` says what became of it.
        await runtime.blocking(approvals.cancel, receipt.id)
    return {}
