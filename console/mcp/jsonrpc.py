"""One JSON-RPC request from an MCP client, and the shape of its answer in that client's era."""

import importlib.metadata
from dataclasses import dataclass
from typing import Any

from console.auth import Principal
from console.server.http import Exchange
from tooling import sessions
from tooling.core import jsontext
from tooling.core.errors import NotFound
from tooling.core.jsontext import Json
from tooling.models import Session
from tooling.runtime import large_values
from tooling.upstreams.client_info import LEVELS

META = "io.modelcontextprotocol/"
TASKS = META + "tasks"
SERVER = {"name": "toolcrib", "title": "Toolcrib", "version": importlib.metadata.version("toolcrib")}
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
MISSING_CAPABILITY = -32021
PING_SECONDS = 15
DEFAULT_REVISION = "2025-03-26"  # what MCP says to assume of a client that names none


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Any = None, *, status: int | None = None) -> None:
        super().__init__(message)
        self.error = {"code": code, "message": message, **({} if data is None else {"data": data})}
        self.status = status


def mapping(value: Any) -> Json:
    """Return the value if it is an object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def notification(method: str, params: Json | None = None) -> Json:
    return {"jsonrpc": "2.0", "method": method, **({"params": params} if params else {})}


@dataclass
class Request:
    exchange: Exchange
    who: Principal
    id: str | int | None
    method: str
    params: Json
    modern: bool
    _negotiated: str | None = None  # by the session's handshake

    @property
    def revision(self) -> str:
        """The client's revision of MCP. Those before 2025-06-18 name it only in `initialize`."""
        return self.exchange.headers.get("mcp-protocol-version") or self._negotiated or DEFAULT_REVISION

    @property
    def meta(self) -> Json:
        return mapping(self.params.get("_meta"))

    def text(self, name: str) -> str:
        """Return a parameter that must be a string."""
        if not isinstance(value := self.params.get(name), str):
            raise RpcError(INVALID_PARAMS, f"{self.method} needs {name}, a string.")
        return value

    @property
    def log_level(self) -> str | None:
        level = self.meta.get(META + "logLevel")
        if level is not None and level not in LEVELS:
            raise RpcError(INVALID_PARAMS, f"{META}logLevel must be one of: {', '.join(LEVELS)}.")
        return level

    def refuse_cursor(self) -> None:
        if self.params.get("cursor") is not None:
            raise RpcError(INVALID_PARAMS, "The list comes in one page, so there is no cursor.")

    async def session(self, *, fresh: bool = False) -> Session:
        """Return a token's own session, or the one of a handshake, or else the key's standing session."""
        headers = self.exchange.headers
        claimed = None if self.modern else headers.get("mcp-session-id")
        if known := claimed or self.who.session_id:
            session = await self.who.session(known, fresh=fresh)
            if session.credential_id != self.who.credential.id:
                raise NotFound("There is no such session.")
        else:
            name, user = headers.get("toolcrib-session", ""), headers.get("toolcrib-user", "")
            session = await sessions.standing(self.who.credential, name, user)
            if fresh:
                session = await sessions.get(session.id, fresh=True)
        self._negotiated = session.client.get("protocolVersion")
        return await sessions.in_use(session)

    async def encode(self, result: Json | bytes) -> bytes:
        """Return the JSON-RPC response that carries this result."""
        if isinstance(result, dict):
            if self.modern:
                meta = {**mapping(result.get("_meta")), META + "serverInfo": SERVER}
                result = {"resultType": "complete", **result, "_meta": meta}
            result = await large_values.encode(result, self.who.caller)
        return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (jsontext.encode(self.id), result)

    @property
    def cache_hints(self) -> Json:
        """Tells a modern client not to cache: lists differ by session, and a refresh can change one at any time."""
        return {"ttlMs": 0, "cacheScope": "private"} if self.modern else {}
