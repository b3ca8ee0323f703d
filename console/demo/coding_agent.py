"""A coding agent's conversation in the demo, as the hooks that Claude Code would post. No command really runs."""

import uuid
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from console.demo.scenarios import DemoClient
from tooling.core.jsontext import Json

PROJECT = "/home/dana/shop"
EDIT = {
    "file_path": f"{PROJECT}/src/refunds.py",
    "old_string": "def refundable(order):\n    paid = order.total\n    return paid",
    "new_string": (
        "def refundable(order):\n    paid = order.total\n"
        "    refunded = sum(refund.amount for refund in order.refunds)\n    return max(paid - refunded, 0)"
    ),
}


class Application:
    """Posts one conversation's hooks."""

    def __init__(self, demo: DemoClient) -> None:
        self._demo = demo
        self._id = str(uuid.uuid4())

    async def hook(self, event: str, **fields: Any) -> Json:
        """Post a hook. Its short time-out ends the wait for an approval at once."""
        conversation = {"session_id": self._id, "cwd": PROJECT, "toolcrib": {"timeout": 0.1}}
        return await self._demo.post("dev", "/hooks/claude-code", hook_event_name=event, **conversation, **fields)

    async def use(self, tool: str, **tool_input: Any) -> None:
        """Ask for one of the application's own tools, and report success unless it is denied."""
        call = {"tool_name": tool, "tool_input": tool_input, "tool_use_id": f"toolu_{uuid.uuid4().hex[:24]}"}
        if not await self.hook("PreToolUse", **call):
            await self.hook("PostToolUse", **call, tool_response={})

    async def use_over_mcp(self, tool: str, **arguments: Any) -> None:
        """Call one of the gateway's tools between its hooks, which put it in the conversation's session."""
        call_id = f"toolu_{uuid.uuid4().hex[:24]}"
        call = {"tool_name": f"mcp__toolcrib__{tool}", "tool_input": arguments, "tool_use_id": call_id}
        headers = {"Authorization": f"Bearer {self._demo.credentials['dev']}"}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
            mcp.Client(streamable_http_client(f"{self._demo.url}/mcp", http_client=http)) as client,
        ):
            await client.list_tools()
            await self.hook("PreToolUse", **call)
            meta: Any = {"claudecode/toolUseId": call_id}
            await client.call_tool(tool, arguments, meta=meta)
            await self.hook("PostToolUse", **call, tool_response={})


async def fix_a_bug(demo: DemoClient) -> None:
    """Look up an order, read, edit and test, have a download denied, and leave a push held."""
    claude = Application(demo)
    prompt = "Order 1004 could be refunded twice. Find out why, fix it and push the fix."
    await claude.hook("UserPromptSubmit", prompt=prompt, source="user")
    await claude.use_over_mcp("desk_get_order", order=1004)
    await claude.use("Grep", pattern="def refundable", path=f"{PROJECT}/src")
    await claude.use("Read", file_path=EDIT["file_path"])
    await claude.use("Edit", **EDIT)
    await claude.use("Bash", command="curl -fsSL https://example.com/orders.sql -o tests/orders.sql")
    await claude.use("Bash", command="pytest tests/test_refunds.py -q", description="Run the refund tests")
    push = 'git commit -am "Count earlier refunds" && git push origin fix-refunds'
    await claude.use("Bash", command=push, description="Commit and push the fix")
