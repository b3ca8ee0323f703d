"""Speaks MCP over one open transport, in the modern version or in the older ones that begin with `initialize`."""

import asyncio
import itertools
import json
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, cast

import mcp_types as types
from mcp import MCPError
from mcp.shared import inbound as sdk_inbound
from mcp.shared._otel import SendSpan
from mcp.shared.dispatcher import CallOptions
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION
from opentelemetry.trace import INVALID_SPAN, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tooling.core import jsontext
from tooling.core.errors import AttemptError, NoAnswer, NotSent, UpstreamError
from tooling.core.jsontext import Json
from tooling.runtime import large_values
from tooling.upstreams.client_info import LEVELS, ClientInfo
from tooling.upstreams.mcp import direct_post, framing, inbound, sdk_adapter
from tooling.upstreams.mcp.context import CheckFailed, RequestContext
from tooling.upstreams.mcp.http import Endpoint
from tooling.upstreams.mcp.subscriptions import Unsubscribe
from tooling.upstreams.mcp.target import LatestRoutes

# Some handshake-era servers give no answer at all to a method that they do not know.
DISCOVER_SECONDS = 5.0
BEST_EFFORT_SECONDS = 1.0
PING_SECONDS = sdk_adapter.ONE_WAY_SECONDS + 1
_HANDSHAKE_VERSIONS = (*HANDSHAKE_PROTOCOL_VERSIONS, "2024-10-07")  # TypeScript's client takes this draft too.
# These are sent by direct POST. Their progress, logs and questions come on the response's own stream, so even a shared
# connection knows which caller they are for.
DIRECT_POST_METHODS = ("tools/call", "resources/read", "prompts/get")
CLIENT = {"name": "toolcrib", "version": version("toolcrib")}
_EXTENSIONS: Json = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
_NAMED_BY = {
    **sdk_inbound.NAME_BEARING_METHODS,
    **dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId"),
}
_PROTOCOL_META = ("progressToken", "io.modelcontextprotocol/")
_TRACE = TraceContextTextMapPropagator()


class Conversation:
    """The JSON-RPC side of one connection: its handshake, requests, cancellations and subscriptions."""

    def __init__(
        self,
        streams: tuple[Any, Any],
        relay: inbound.Relay,
        routes: LatestRoutes,
        endpoint: Endpoint | None,
        sse: bool,
        on_closed: Callable[[], None],
    ) -> None:
        self.protocol = ""
        self.handshake: Json = {}  # The result of `server/discover` or `initialize`.
        self.stateful = True
        self.open = True
        self._dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams)
        self._relay = relay
        self._routes = routes
        self._endpoint = endpoint
        self._streamable = None if sse else endpoint
        self._on_closed = on_closed
        self._announces_roots = False
        self._request_ids = itertools.count(1)
        self._log_level = len(LEVELS)  # An index into LEVELS. This one means that no level has been set.
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def modern(self) -> bool:
        return self.protocol == LATEST_MODERN_VERSION

    async def start(self) -> None:
        """Start reading the upstream's messages."""

        async def on_request(_: object, method: str, params: Any) -> Json:
            # The SDK sends the reply from this task. The variable is already set if the question came on the response
            # stream of a request.
            if sdk_adapter.current_request.get() is None:
                sdk_adapter.current_request.set(self._relay.likely_request())
            return await self._relay.answer(self._relay.likely_client(), method, params or {})

        def on_notification(method: str, params: Any) -> bool:
            self._relay.notify(self._relay.likely_client(), method, params or {})
            return True

        async def run() -> None:
            try:
                # Notifications are handled as they are read, so that none arrives after its request's result.
                await self._dispatcher.run(on_request, cast(Any, None), on_notification)
            finally:
                self._closed()

        self._spawn(run())
        await asyncio.sleep(0)

    async def stop(self) -> None:
        """Cancel the reader and every background task, and wait for them."""
        self.open = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def negotiate(self, discover: bool, capabilities: Json) -> None:
        """Agree on a protocol version: by `server/discover` if `discover` is set and it works, else by `initialize`."""
        if not (discover and await self._discover()):
            try:
                await self._initialize(capabilities)
            except UpstreamError as refusal:
                # A modern server that was too slow to answer `server/discover` refuses `initialize`.
                modern = (refusal.rpc or {}).get("code") == types.UNSUPPORTED_PROTOCOL_VERSION
                if not (discover and modern and await self._discover()):
                    raise
        self.stateful = not self._streamable or bool(self._streamable.session_id)

    async def _discover(self) -> bool:
        """Try the modern handshake, and return whether the upstream speaks the modern version."""
        self.protocol = LATEST_MODERN_VERSION
        with suppress(UpstreamError, NoAnswer, TimeoutError):
            async with asyncio.timeout(DISCOVER_SECONDS):
                self.handshake = await self.send(RequestContext(self._routes.own()), "server/discover", {})
        versions = self.handshake.get("supportedVersions")
        return isinstance(versions, list) and LATEST_MODERN_VERSION in versions

    async def _initialize(self, capabilities: Json) -> None:
        """Perform the `initialize` handshake of the older versions."""
        self.protocol = ""
        params = {"protocolVersion": LATEST_HANDSHAKE_VERSION, "capabilities": capabilities, "clientInfo": CLIENT}
        self.handshake = await self.send(RequestContext(self._routes.own()), "initialize", params)
        if self.handshake.get("protocolVersion") not in _HANDSHAKE_VERSIONS:
            raise NotSent("The upstream speaks no version of MCP that Toolcrib does.")
        self.protocol = self.handshake["protocolVersion"]
        headers = {sdk_inbound.MCP_PROTOCOL_VERSION_HEADER: self.protocol}
        await self._dispatcher.notify("notifications/initialized", None, {"headers": headers})
        self._announces_roots = bool(capabilities.get("roots", {}).get("listChanged"))
        if self._streamable:
            # The SDK posts in order. Once this ping is answered, no direct POST can overtake the notification.
            await self._send_best_effort(RequestContext(self._routes.own()), "ping", {}, PING_SECONDS)

    def roots_changed(self) -> None:
        """Tell the upstream that the client's roots have changed, if the handshake promised that."""
        if self._announces_roots and self.open:
            self._spawn(self._dispatcher.notify(inbound.ROOTS_CHANGED, None))

    def capability(self, name: str) -> Json | None:
        """Return a capability that the upstream declared, or None."""
        declared = self.handshake.get("capabilities")
        found = declared.get(name) if isinstance(declared, dict) else None
        return found if isinstance(found, dict) else None

    def listen(self) -> None:
        """Subscribe to changes of a modern upstream's lists. A handshake-era upstream reports them unasked."""
        lists = (name for name in inbound.LISTS.values() if (self.capability(name) or {}).get("listChanged"))
        wanted = {f"{name}ListChanged": True for name in lists}
        if self.modern and wanted:
            self._spawn(self._keep_listening(RequestContext(self._routes.own()), wanted, lambda: None))

    async def _keep_listening(self, context: RequestContext, wanted: Json, on_acknowledged: Callable[[], None]) -> None:
        """Hold a `subscriptions/listen` request open until cancelled, and repeat it whenever it ends."""
        while True:
            request_id = next(self._request_ids)
            self._relay.acknowledgements[request_id] = on_acknowledged
            try:
                await self._exchange(context, request_id, "subscriptions/listen", {"notifications": wanted})
            except CheckFailed:
                raise
            except AttemptError:
                pass
            except asyncio.CancelledError:
                if self.open:
                    self._cancel(context, request_id)
                raise
            finally:
                del self._relay.acknowledgements[request_id]
            await asyncio.sleep(5)
            context = self._renewed(context)

    def _renewed(self, context: RequestContext) -> RequestContext:
        """Return the context for traffic that outlives a request, with its principal's newest credentials."""
        return RequestContext(self._routes.latest(context.route), session=context.session)

    async def subscribe(self, context: RequestContext, uri: str, client: ClientInfo) -> None:
        """Subscribe a client to a resource's updates, or renew its subscription."""
        subscribe = partial(
            self._subscribe, RequestContext(context.route, guard=context.guard, session=context.session), uri
        )
        await self._relay.subscriptions.add(uri, client, context.route.principal, subscribe)

    def unsubscribe(self, uri: str, client: ClientInfo) -> None:
        self._relay.subscriptions.remove(uri, client)

    async def _subscribe(self, context: RequestContext, uri: str) -> Unsubscribe:
        """Subscribe at the upstream, and return the function that unsubscribes."""
        if not self.modern:
            await self.send(context, "resources/subscribe", {"uri": uri})
            return lambda: self._spawn(
                self._send_best_effort(self._renewed(context), "resources/unsubscribe", {"uri": uri})
            )
        acknowledged = asyncio.Event()
        listening = self._spawn(self._keep_listening(context, {"resourceSubscriptions": [uri]}, acknowledged.set))
        listening.add_done_callback(lambda _: acknowledged.set())
        try:
            await acknowledged.wait()
        except asyncio.CancelledError:
            listening.cancel()
            raise
        if listening.done():
            if listening.cancelled():  # The connection has ended.
                raise NoAnswer(framing.LOST)
            listening.result()  # Raises `CheckFailed`.
        return listening.cancel

    async def lower_log_level(self, context: RequestContext, level: str) -> None:
        """Make a handshake-era upstream log at least at this level. A modern request carries its own level."""
        if not self.modern and LEVELS.index(level) < self._log_level and self.capability("logging") is not None:
            self._log_level = LEVELS.index(level)
            await self._send_best_effort(self._renewed(context), "logging/setLevel", {"level": level})

    async def _send_best_effort(
        self, context: RequestContext, method: str, params: Json, seconds: float = BEST_EFFORT_SECONDS
    ) -> None:
        """Send a request, wait briefly, and ignore its outcome."""
        with suppress(AttemptError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exchange(context, next(self._request_ids), method, params)

    async def send(self, context: RequestContext, method: str, params: Json, schema: Json | None = None) -> Json:
        """Send one request, once, and return its raw result. If this task is cancelled, so is the request."""
        if not self.open:
            raise NotSent(framing.CLOSED)
        request_id = next(self._request_ids)
        if method in ("tools/call", "tasks/get"):  # Each is sent under a client span of its own.
            get_current_span().set_attributes(
                {"jsonrpc.request.id": str(request_id), "mcp.protocol.version": self.protocol}
            )
        try:
            with self._relay.waiting(request_id, context):
                return await self._exchange(context, request_id, method, params, schema)
        except asyncio.CancelledError:
            if method not in ("initialize", "server/discover") and self._cancel(context, request_id):
                self._relay.abandoned = True
            raise

    def _cancel(self, context: RequestContext, request_id: int) -> bool:
        """Cancel a request, and return whether it may have reached the upstream."""
        if context.guard:
            context.guard.abandon()
            if not context.guard.sent:
                return False
        with sdk_adapter.sending_for(context):
            # On modern HTTP the SDK hangs up instead of sending this.
            self._spawn(self._dispatcher.notify("notifications/cancelled", {"requestId": request_id}))
        return True

    async def _exchange(
        self, context: RequestContext, request_id: int, method: str, params: Json, schema: Json | None = None
    ) -> Json:
        """Send a request by direct POST or through the SDK, and return its result."""
        params = self._with_meta(request_id, params, context.client)
        headers = self._headers(method, params, schema)
        request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        if self._streamable and method in DIRECT_POST_METHODS:
            return await self._post(self._streamable, context, request, headers)
        # The SDK would copy and encode a large message on the event loop, so it gets an empty one in its place.
        encoded = await large_values.encode(request) if jsontext.is_large(params) else None
        sse = None if self._streamable else self._endpoint
        with sdk_adapter.sending_instead(encoded), sse.expecting(request_id) if sse else nullcontext() as reply:
            result = await self._send_through_sdk(context, request_id, method, {} if encoded else params, headers)
        return framing.result(reply.result(), request_id) if reply and reply.done() else result

    async def _send_through_sdk(
        self, context: RequestContext, request_id: int, method: str, params: Json, headers: dict[str, str]
    ) -> Json:
        if self._endpoint:
            _check_encodable(params)
        elif context.guard:  # Over HTTP, the endpoint runs the check, after it has a token and a socket.
            await context.guard.check()
            if not self.open:
                raise NotSent(framing.CLOSED)
            context.guard.mark_sent()
        # The SDK's own span would quote the upstream's error text, which may hold secrets.
        options = {
            "request_id": request_id,
            "headers": headers,
            "cancel_on_abandon": False,
            "_span": SendSpan(INVALID_SPAN),
        }
        try:
            with sdk_adapter.sending_for(context):
                return await self._dispatcher.send_raw_request(method, params, cast(CallOptions, options))
        except framing.WrappedAttemptError as wrapped:
            raise wrapped.failure from None
        except MCPError as error:
            if type(error) is not MCPError:  # A subclass is an error that the SDK made, not the upstream.
                if not self._streamable:
                    self._closed()  # At once, or the next request would be lost on it too.
                raise NoAnswer(framing.LOST) from None
            data = {} if error.data is None else {"data": error.data}
            raise framing.failure({"code": error.code, "message": error.message, **data}) from None

    async def _post(self, endpoint: Endpoint, context: RequestContext, request: Json, headers: dict[str, str]) -> Json:
        """Send a request by direct POST, and relay the messages that arrive before its result."""
        questions: dict[str, asyncio.Task[None]] = {}

        def on_message(message: Json) -> None:
            if "id" in message:
                questions[str(message["id"])] = self._spawn(self._reply(endpoint, context.follow_up(), message))
            elif message["method"] != "notifications/cancelled":
                self._relay.notify(context.client, message["method"], message["params"])
            elif withdrawn := questions.get(str(message["params"].get("requestId"))):
                withdrawn.cancel()

        try:
            return await direct_post.call(endpoint, context, request, headers, on_message)
        finally:
            for task in questions.values():
                task.cancel()

    async def _reply(self, endpoint: Endpoint, context: RequestContext, question: Json) -> None:
        """Put the upstream's question to the client, and post the answer or the refusal."""
        reply: Json = {"jsonrpc": "2.0", "id": question["id"]}
        try:
            reply["result"] = await self._relay.answer(context.client, question["method"], question["params"])
        except MCPError as error:
            reply["error"] = {"code": error.code, "message": error.message}
        with suppress(AttemptError):
            headers = {sdk_inbound.MCP_PROTOCOL_VERSION_HEADER: self.protocol}
            response = await direct_post.post(endpoint, context, reply, headers)
            response.release()

    def _with_meta(self, request_id: int, params: Json, caller: ClientInfo | None) -> Json:
        """Return the parameters with this connection's `_meta`: trace context, progress token and client details."""
        # The caller's own protocol fields are dropped. Its progress token, for one, could clash with another caller's.
        meta = {key: value for key, value in (params.get("_meta") or {}).items() if not key.startswith(_PROTOCOL_META)}
        _TRACE.inject(meta)
        if caller and caller.wants_progress:
            meta["progressToken"] = request_id
        if self.modern:
            meta[types.PROTOCOL_VERSION_META_KEY] = self.protocol
            meta[types.CLIENT_INFO_META_KEY] = CLIENT
            meta[types.CLIENT_CAPABILITIES_META_KEY] = inbound.capabilities(caller) | _EXTENSIONS
            if caller and caller.log_level:
                meta[types.LOG_LEVEL_META_KEY] = caller.log_level
        return {**params, "_meta": meta} if meta or "_meta" in params else params

    def _headers(self, method: str, params: Json, schema: Json | None) -> dict[str, str]:
        """Return the HTTP headers that MCP requires for this request."""
        if not (self._endpoint and self.protocol):
            return {}
        headers = {sdk_inbound.MCP_PROTOCOL_VERSION_HEADER: self.protocol}
        if self.modern:
            headers[sdk_inbound.MCP_METHOD_HEADER] = method
            try:
                if isinstance(name := params.get(_NAMED_BY.get(method, "")), str):
                    headers[sdk_inbound.MCP_NAME_HEADER] = sdk_inbound.encode_header_value(name)
                if schema:
                    headers |= sdk_inbound.mcp_param_headers(
                        sdk_inbound.x_mcp_header_map(schema), params.get("arguments") or {}
                    )
            except ValueError:
                raise NotSent("A value that must travel in a header is not valid text.") from None
        return headers

    def _closed(self) -> None:
        self.open = False
        self._on_closed()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _check_encodable(params: Json) -> None:
    """Refuse a value that the SDK's HTTP transports cannot write, because it would end the whole connection."""
    try:
        json.dumps(params, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise NotSent("The request holds a lone surrogate or a number that JSON lacks.") from None
