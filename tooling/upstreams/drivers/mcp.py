"""The driver for MCP servers."""

import time
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from mcp_types import MISSING_REQUIRED_CLIENT_CAPABILITY, URL_ELICITATION_REQUIRED
from opentelemetry.trace import Span

from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import NoAnswer, NotSent, UpstreamError
from tooling.core.jsontext import Json
from tooling.core.python_tools import Pending
from tooling.core.snapshot import Offer
from tooling.models import Receipt
from tooling.runtime import group_commit, mailbox
from tooling.telemetry import spans
from tooling.upstreams import connections, forwarding
from tooling.upstreams.back_channel import BackChannel
from tooling.upstreams.client_info import NOT_ATTACHED
from tooling.upstreams.drivers.base import Attempt, Driver, ToolListing
from tooling.upstreams.mcp import BeforeSending, Route, StillStarting, is_question

# Errors that a client acts on, which it could not if they came as a failed tool's text.
FOR_THE_CLIENT = (MISSING_REQUIRED_CLIENT_CAPABILITY, URL_ELICITATION_REQUIRED)
LONGEST_POLL_MS = 3_600_000
QUICK_START_SECONDS = 2.0  # A start that takes longer moves the call's deadline, at the cost of two commits.


class McpDriver(Driver):
    async def list_tools(self, route: Route, timeout: float) -> ToolListing:
        start_seconds = route.spec.start_seconds
        listing = await connections.pool().list_tools(route, timeout - start_seconds, start_seconds)
        tools = [{"definition": definition} for definition in listing.tools]
        return ToolListing(tools, Offer(listing.stateful, listing.instructions, listing.capabilities))

    async def call(self, attempt: Attempt, before_sending: BeforeSending) -> Json | Pending:
        if attempt.client is None:
            return await _ToolCall(attempt, None, before_sending).run()
        receipt = attempt.receipt
        takes_roots = connections.takes_roots(attempt.snapshot, receipt.upstream)
        channel = BackChannel(
            attempt.client, receipt.id, attempt.seconds_left, roots=takes_roots, masks=lambda: attempt.masks
        )
        try:
            with channel:
                return await _ToolCall(attempt, channel, before_sending).run()
        except UpstreamError as error:
            match error.rpc:
                case {"data": {"requiredCapabilities": {"roots": _}}} if not takes_roots:
                    message = "The upstream needs roots, and its configuration lacks `roots = true`."
                    raise UpstreamError(message) from None
                case {"code": code} if code in FOR_THE_CLIENT:
                    mailbox.publish(receipt.id, {"error": channel.mask(error.rpc or {})})
            raise

    async def cancel(self, receipt: Receipt, handle: Any) -> None:
        await forwarding.cancel_task(receipt.upstream, receipt.session_id, handle)

    async def close(self) -> None:
        await connections.pool().close()

    def list_timeout(self, spec: UpstreamSpec) -> float:
        return spec.start_seconds + (30 if spec.command else 10)

    def remedy(self, spec: UpstreamSpec) -> str:
        if spec.command:
            return "Run its command by hand, or correct `command` and `env`"
        return "Start it, or correct `url` and `headers`"

    def error_output(self, upstream: str) -> str:
        return connections.pool().stderr(upstream)

    def span(self, attempt: Attempt) -> AbstractContextManager[Span]:
        return spans.upstream(attempt.receipt, attempt.manifest, attempt.snapshot)


@dataclass
class _ToolCall:
    """The requests of one attempt: a `tools/call`, or a poll of the task that it was answered with."""

    attempt: Attempt
    client: BackChannel | None
    before_sending: BeforeSending

    async def run(self) -> Json | Pending:
        if self.attempt.receipt.parked:
            return await self._poll()
        await self._wait_for_start()
        manifest = self.attempt.manifest
        params: Json = {"name": manifest.binding["tool"], "arguments": self.attempt.arguments}
        if manifest.definition.get("execution") == {"taskSupport": "required"}:
            params["task"] = {"ttl": int(manifest.deadline * 1000)}
        schema = manifest.definition["inputSchema"] if manifest.mirrors_headers else None
        result = await self._request("tools/call", params, schema)
        return _pending(result) if result.get("resultType") == "task" else result

    async def _wait_for_start(self) -> None:
        """Open the connection if there is none. A slow start counts against `start_timeout`, not the deadline."""
        attempt = self.attempt
        receipt = attempt.receipt
        target = attempt.snapshot, receipt.upstream, receipt.session_id
        spec = attempt.snapshot.upstreams.get(receipt.upstream)
        deadline = receipt.deadline_at
        if not (spec and spec.start_seconds and deadline) or await connections.is_open(*target):
            return
        began = time.monotonic()
        with suppress(StillStarting):
            await connections.connect(*target, min(QUICK_START_SECONDS, attempt.seconds_left), self.client)
            return
        # The connection keeps to `start_timeout` by itself, but a fall-back or another copy's end may come first.
        longest = 2 * spec.start_seconds + QUICK_START_SECONDS
        await _move_deadline(receipt, deadline + timedelta(seconds=longest))  # Or recovery would take the call back.
        try:
            await connections.connect(*target, longest, self.client)
        except NotSent:
            receipt.deadline_at = deadline  # A retry gets no extra time.
            raise
        waited = time.monotonic() - began
        await _move_deadline(receipt, deadline + timedelta(seconds=waited))
        if self.client:
            self.client.extend(waited)

    async def _request(self, method: str, params: Json, input_schema: Json | None = None) -> Json:
        attempt = self.attempt
        return await connections.request(
            attempt.snapshot,
            attempt.receipt.upstream,
            attempt.receipt.session_id,
            method,
            params,
            timeout=attempt.seconds_left,
            caller=self.client,
            input_schema=input_schema,
            before_sending=self.before_sending,
        )

    async def _poll(self) -> Json | Pending:
        task_id = {"taskId": self.attempt.handle}
        task = await self._request("tasks/get", task_id)
        cause = task.get("status")
        questions = task.get("inputRequests") if task.get("status") == "input_required" else None
        if isinstance(questions, dict) and questions and all(map(is_question, questions.values())):
            try:
                responses = await self._ask(questions)
            except UpstreamError as unanswered:
                # The upstream may ignore a cancellation, so the task's own status still decides the outcome.
                await self._request("tasks/cancel", task_id)
                task = await self._request("tasks/get", task_id)
                cause = f"cancelled. {unanswered}" if task.get("status") == "cancelled" else task.get("status")
            else:
                await self._request("tasks/update", task_id | {"inputResponses": responses})

        match task:
            case {"status": "completed", "result": {"content": list()} as result}:
                return {key: value for key, value in result.items() if key != "resultType"}
            case {"status": "failed" | "cancelled"}:
                if isinstance(error := task.get("error"), dict):
                    cause = error.get("message")
                raise UpstreamError(f"The upstream's task ended: {cause}", "tool_error")
        return _pending(task | task_id)

    async def _ask(self, questions: dict[str, Json]) -> dict[str, Json]:
        if self.client is None:
            raise UpstreamError(NOT_ATTACHED)
        return await self.client.ask({key: {"params": {}, **question} for key, question in questions.items()})


async def _move_deadline(receipt: Receipt, deadline: datetime) -> None:
    await group_commit.commit(Receipt.objects.filter(id=receipt.id, step=receipt.step).update, deadline_at=deadline)
    receipt.deadline_at = deadline


def _pending(task: Json) -> Pending:
    if not isinstance(task.get("taskId"), str):
        raise NoAnswer("The upstream answered with a task that has no id.")
    interval = task.get("pollIntervalMs", task.get("pollInterval"))
    if isinstance(interval, int) and 0 < interval < LONGEST_POLL_MS:
        return Pending(task["taskId"], interval / 1000)
    return Pending(task["taskId"])
