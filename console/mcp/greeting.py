"""What a client is told first."""

from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS

from console.mcp import rpc
from console.mcp.rpc import Request
from tooling import sessions
from tooling.core import jsontext
from tooling.core.jsontext import Json

CAPABILITIES = {"tools": {"listChanged": True}}
DECLARED_BYTES = 8192


async def initialize(request: Request) -> Json:
    asked, headers = request.text("protocolVersion"), request.exchange.headers
    version = asked if asked in HANDSHAKE_PROTOCOL_VERSIONS else HANDSHAKE_PROTOCOL_VERSIONS[-1]
    if request.who.session_id:
        session = await request.session()
    else:
        declared = {key: rpc.mapping(request.params.get(key)) for key in ("capabilities", "clientInfo")}
        client = {key: value for key, value in declared.items() if len(jsontext.encode(value)) < DECLARED_BYTES}
        session, _ = await sessions.start(
            request.who.credential,
            "handshake",
            label=headers.get("toolcrib-session", ""),
            user=headers.get("toolcrib-user", ""),
            client={"protocolVersion": version, **client},
        )
    request.exchange.extra_headers["mcp-session-id"] = session.id
    return {"protocolVersion": version, "capabilities": CAPABILITIES, "serverInfo": rpc.SERVER}


async def discover(request: Request) -> Json:
    capabilities = {**CAPABILITIES, "extensions": {rpc.TASKS: {}}}
    return {"supportedVersions": list(MODERN_PROTOCOL_VERSIONS), "capabilities": capabilities, **request.cache_hints}


async def ping(request: Request) -> Json:
    if "mcp-session-id" in request.exchange.headers:
        await request.session()
    return {}
