"""A parts supplier's REST API: an ordinary web application, which knows nothing of Toolcrib."""

import asyncio
import socket
import threading
from pathlib import Path

from aiohttp import web

PARTS = {
    "BV-150": {"sku": "BV-150", "name": "Bench vice", "price": 160},
    "SL-060": {"sku": "SL-060", "name": "Spirit level", "price": 11},
    "TW-200": {"sku": "TW-200", "name": "Torque wrench", "price": 54},
}
FIRST_ORDER = 501


class Supplier:
    """The API's handlers, and the orders that it has taken."""

    def __init__(self) -> None:
        self._orders: dict[str, dict[str, object]] = {}

    async def description(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(Path(__file__).with_name("supplier_api.yaml"))

    async def list_parts(self, request: web.Request) -> web.Response:
        wanted = request.query.get("q", "").lower()
        return web.json_response({"parts": [part for part in PARTS.values() if wanted in str(part["name"]).lower()]})

    async def get_part(self, request: web.Request) -> web.Response:
        part = PARTS.get(request.match_info["sku"])
        return web.json_response(part) if part else _not_found("part")

    async def create_order(self, request: web.Request) -> web.Response:
        order = await request.json()
        if order.get("sku") not in PARTS:
            return _not_found("part")
        id = FIRST_ORDER + len(self._orders)
        self._orders[str(id)] = order | {"id": id, "status": "placed"}
        return web.json_response(self._orders[str(id)], status=201)

    async def cancel_order(self, request: web.Request) -> web.Response:
        if not (order := self._orders.get(request.match_info["id"])):
            return _not_found("order")
        order["status"] = "cancelled"
        return web.json_response(order)


def _not_found(thing: str) -> web.Response:
    return web.json_response({"error": f"There is no such {thing}."}, status=404)


def start() -> int:
    """Serve the API from a thread until the process ends, and return its port."""
    supplier = Supplier()
    app = web.Application()
    app.router.add_get("/openapi.yaml", supplier.description)
    app.router.add_get("/v1/parts", supplier.list_parts)
    app.router.add_get("/v1/parts/{sku}", supplier.get_part)
    app.router.add_post("/v1/orders", supplier.create_order)
    app.router.add_delete("/v1/orders/{id}", supplier.cancel_order)
    listener = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        web.run_app(app, sock=listener, loop=asyncio.new_event_loop(), handle_signals=False, print=None)

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])
