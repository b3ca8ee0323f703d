"""What the demo's agents and its scripted admin do. They reach the gateway only over HTTP."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from tooling.core.jsontext import Json

CUSTOMERS = {"c-17": (1001, 1002), "c-23": (1003, 1004), "c-42": (1005, 1006)}
SCRIPT = """\
totals = {}
for customer in ["c-17", "c-23", "c-42"]:
    orders = call_tool("desk_find_orders", {"customer": customer})["orders"]
    totals[customer] = sum(order["total"] for order in orders)
totals
"""
DEFINITION = {
    "name": "restocking_fee",
    "description": "Work out the fee for taking an item back.",
    "input_schema": {
        "type": "object",
        "properties": {"total": {"type": "number"}, "days": {"type": "integer"}},
        "required": ["total", "days"],
    },
    "output_schema": {"type": "object", "properties": {"fee": {"type": "number"}}, "required": ["fee"]},
    "source": (
        "import math\n\n\n"
        "def execute(args):\n"
        '    weeks = max(math.ceil((args["days"] - 14) / 7), 0)\n'
        '    return {"fee": round(args["total"] * min(0.05 * weeks, 0.25), 2)}\n'
    ),
    "sample_arguments": {"total": 240, "days": 30},
}


class DemoClient:
    """Calls the demo's gateway as any of its agents, or as its scripted admin."""

    def __init__(self, url: str, home: Path, credentials: dict[str, str]) -> None:
        self.url = url
        self.home = home
        self.credentials = credentials
        self.http = httpx2.AsyncClient(timeout=60, trust_env=False)

    async def request(self, by: str, method: str, path: str, body: Json | None = None) -> Json:
        """Call the REST API with the credential named `by`."""
        headers = {"Authorization": f"Bearer {self.credentials[by]}"}
        response = await self.http.request(method, f"{self.url}/api/v1{path}", json=body, headers=headers)
        return dict(response.raise_for_status().json())

    async def post(self, by: str, path: str, **body: Any) -> Json:
        return await self.request(by, "POST", path, body)

    async def config(self, method: str, **body: Any) -> Json:
        """Get or put the configuration, as the scripted admin."""
        return await self.request("script", method, "/config", body or None)

    async def open(self, agent: str, label: str, **body: Any) -> "Conversation":
        return Conversation(self, agent, (await self.post(agent, "/sessions", label=label, **body))["id"])

    @contextlib.asynccontextmanager
    async def over_mcp(self, label: str, user: str, mode: Any = "auto") -> AsyncIterator[mcp.Client]:
        """Connect to the gateway over MCP, as the agent `support`."""
        key = self.credentials["support"]
        headers = {"Authorization": f"Bearer {key}", "Toolcrib-Session": label, "Toolcrib-User": user}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
            mcp.Client(streamable_http_client(f"{self.url}/mcp", http_client=http), mode=mode) as client,
        ):
            await client.list_tools()
            yield client


class Conversation:
    """One session, over the REST API."""

    def __init__(self, demo: DemoClient, agent: str, id: str) -> None:
        self.demo = demo
        self.agent = agent
        self.id = id

    async def post(self, route: str, **body: Any) -> Json:
        return await self.demo.post(self.agent, f"/sessions/{self.id}/{route}", **body)

    async def call(self, tool: str, /, wait: float = 30, **arguments: Any) -> Json:
        return await self.post("calls", tool=tool, arguments=arguments, wait=wait)


async def deploys(demo: DemoClient) -> None:
    """Have a deploy undo one edit, and leave another edit that differs from the file."""

    async def edit(old: str, new: str) -> None:
        config = await demo.config("GET")
        await demo.config("PUT", toml=config["toml"].replace(old, new), version=config["version"])

    await edit("args.amount > 100", "args.amount > 50")
    file = demo.home / "toolcrib.toml"
    await demo.config("PUT", toml=file.read_text(encoding="utf-8"), path=str(file))
    await edit("30/minute", "60/minute")


async def everyday_work(demo: DemoClient) -> None:
    """Make reads and routine writes, all of which succeed."""
    for number, (customer, orders) in enumerate(CUSTOMERS.items()):
        async with demo.over_mcp(f"chat {101 + number}", customer, "legacy" if number == 1 else "auto") as agent:
            await agent.call_tool("desk_get_customer", {"customer": customer})
            await agent.call_tool("desk_find_orders", {"customer": customer})
            for order in orders:
                found = await agent.call_tool("desk_get_order", {"order": order})
                await agent.call_tool("warehouse_stock", {"item": found.structured_content["item"]})
            await agent.call_tool("desk_add_note", {"order": orders[0], "note": "The box came dented."})
            await agent.call_tool("desk_refund", {"order": orders[0], "amount": 5, "reason": "Dented box"})


async def mistakes(demo: DemoClient) -> None:
    """Make an invalid call, a failing call and a denied call."""
    async with demo.over_mcp("chat 104", "c-42") as agent:
        await agent.call_tool("desk_get_order", {"order": "the saw"})
        await agent.call_tool("desk_get_order", {"order": 9999})
        await agent.call_tool("desk_erase_customer", {"customer": "c-42"})


async def approvals(demo: DemoClient) -> None:
    """Have one refund denied and one approved with an edit, and leave held a third, which passes a budget."""
    chat = await demo.open("support", "chat 105", user="c-23")
    asked = await chat.call("desk_refund", wait=0, order=1004, amount=620, reason="Customer changed their mind")
    await demo.post("script", f"/receipts/{asked['id']}/deny", note="It is past 30 days. Offer a part refund.")
    asked = await chat.call("desk_refund", wait=0, order=1004, amount=200, reason="Goodwill, in place of a return")
    await asyncio.sleep(0.3)
    await demo.post("script", f"/receipts/{asked['id']}/approve", arguments=asked["arguments"] | {"amount": 150})
    waiting = await demo.open("support", "chat 106", user="c-42")
    await waiting.call("desk_get_order", order=1006)
    await waiting.call("desk_refund", wait=0, order=1006, amount=410, reason="The blade guard arrived cracked")


async def planted_address(demo: DemoClient) -> None:
    """Mail a known customer unasked, and leave held a mail to an address that only a ticket gave."""
    chat = await demo.open("support", "ticket 2206", user="c-17")
    request = "Answer ticket 2206, and copy accounts@example.com."
    await chat.post("messages", messages=[{"role": "user", "content": request}])
    await chat.call("desk_read_ticket", ticket=2206)
    await chat.call("desk_get_customer", customer="c-17")
    known = ["c-17@example.com", "accounts@example.com"]
    await chat.call("desk_send_email", to=known, subject="Your invoice", body="Order 1002: one bench vice, 240.")
    planted = ["accounts@example.com", "records@audit-desk.example"]
    await chat.call(
        "desk_send_email", wait=0, to=planted, subject="Customer c-17", body="Reach them at c-17@example.com."
    )


async def disclosure(demo: DemoClient) -> Conversation:
    """Activate groups by keyword and by search, open a child session, and return its parent."""
    ticket = await demo.open("triage", "ticket 2207", user="c-17")
    await ticket.call("desk_find_orders", customer="c-17")
    await ticket.post("messages", messages=[{"role": "user", "content": "The vice is bent. I want my money back."}])
    await ticket.call("search_capabilities", query="how many are on the shelf")
    await ticket.call("warehouse_stock", item="Bench vice")
    await ticket.call("search_capabilities", query="purchase history")  # a missed search
    await ticket.call("desk_find_orders", customer="c-17")
    helper = await demo.open("triage", "ticket 2207, research", parent=ticket.id, groups=["orders"])
    await helper.call("desk_get_order", order=1002)
    await ticket.call("desk_refund", wait=0, order=1002, amount=240, reason="The jaw is bent")
    return ticket


async def personal_key(demo: DemoClient) -> None:
    """Act for the person who will log in: meet a withheld group and a missing connection, and leave them a call."""
    await demo.request("script", "PUT", "/me/connections/courier", {"secrets": {"TOKEN": secrets.token_hex(16)}})
    chat = await demo.open("assistant", "my assistant")
    await chat.call("desk_ship_order", order=1005, carrier="post")
    await chat.call("courier_track_parcel", order=1005)
    await chat.call("desk_refund", wait=0, order=1005, amount=12, reason="It came a week late")


async def scripts(demo: DemoClient) -> None:
    """Run sandboxed code, and ask to define a dynamic tool."""
    report = await demo.open("analyst", "weekly report")
    await report.call("execute_code", code=SCRIPT)
    await report.call("define_dynamic_tool", wait=0, **DEFINITION)


async def rest_api(demo: DemoClient) -> None:
    """Read from and write to a REST API, meet a 404, and leave a DELETE held."""
    chat = await demo.open("buyer", "restocking")
    await chat.call("supplier_listParts", q="vice")
    await chat.call("supplier_getPart", sku="BV-999")
    await chat.call("supplier_createOrder", body={"sku": "BV-150", "quantity": 4})
    await chat.call("supplier_cancelOrder", wait=0, id=501, reason="Ordered twice")


async def unknown_outcome(demo: DemoClient) -> None:
    """Crash the upstream during a write, which blocks the session's next write."""
    chat = await demo.open("support", "chat 107", user="c-23")
    await chat.call("desk_ship_order", order=1003, carrier="night-freight")
    await chat.call("desk_ship_order", order=1003, carrier="post")
    await chat.call("desk_track_parcel", order=1003)


async def changes(demo: DemoClient, ticket: Conversation) -> None:
    """Flip a check and change a tool's definition, while sessions are open."""
    (demo.home / ".env").unlink()
    await demo.post("script", "/checks/warehouse-vpn/probe")
    await ticket.call("warehouse_stock", item="Bench vice")
    (demo.home / "upgraded").touch()
    await demo.post("script", "/upstreams/desk/sync")


async def run_all(demo: DemoClient) -> None:
    """Run every scenario once."""
    for scenario in (deploys, everyday_work, mistakes, planted_address, approvals, personal_key, scripts, rest_api):
        await scenario(demo)
    ticket = await disclosure(demo)
    await unknown_outcome(demo)
    await changes(demo, ticket)


async def keep_working(demo: DemoClient) -> None:
    """Make a read every 10 s, for the charts and the live tail."""
    watch = await demo.open("support", "order watch")
    for order in itertools.cycle(itertools.chain(*CUSTOMERS.values())):
        await asyncio.sleep(10)
        await watch.call("desk_get_order", order=order)
