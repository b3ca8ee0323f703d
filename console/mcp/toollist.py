"""`tools/list`. The stored bytes go out with no parsing and no encoding."""

import asyncio

from console.mcp import rpc
from console.mcp.rpc import Request
from tooling import catalogs
from tooling.caches import Cache
from tooling.core import jsontext
from tooling.core.jsontext import Json

_for_handshake: Cache[bytes] = Cache("handshake_tool_list", 32 * 1024 * 1024, len)


async def list_tools(request: Request) -> bytes:
    request.refuse_cursor()
    session = await request.session(fresh=True)
    if request.modern:
        envelope = {"resultType": "complete", **request.cache_hints, "_meta": {rpc.META + "serverInfo": rpc.SERVER}}
        return b'{"tools":%b,%b' % (await catalogs.served_to(session), jsontext.encode(envelope)[1:])
    return _for_handshake.get(session.catalog_id) or _for_handshake.put(
        session.catalog_id, await asyncio.to_thread(_older_list, await catalogs.served_to(session))
    )


def _older_list(served: bytes) -> bytes:
    return jsontext.encode({"tools": [_older(tool) for tool in jsontext.loads(served)]})


def _older(tool: Json) -> Json:
    """Handshake clients reject a whole list for one null or one output that is no object."""
    kept = {name: value for name, value in tool.items() if value is not None}
    if kept.get("outputSchema", {}).get("type") != "object":
        kept.pop("outputSchema", None)
    # The gateway polls an upstream's task itself, so its client must not try to ask for one.
    if rpc.mapping(kept.get("execution")).get("taskSupport", "forbidden") != "forbidden":
        del kept["execution"]
    return kept
