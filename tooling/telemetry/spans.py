"""Every span, under the names of OpenTelemetry's GenAI and MCP conventions. No span holds an exception's text.

With no exporter, no span is made, and the agent's trace context only passes through to the receipt and the upstream.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from opentelemetry import context, trace
from opentelemetry.trace import INVALID_SPAN, Link, Span, SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tooling.core import jsontext
from tooling.core.errors import AttemptError, UpstreamError
from tooling.core.jsontext import Json
from tooling.core.rules import Ruling
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.models import Receipt

Scope = AbstractContextManager[Span]
CONTENT_CHARACTERS = 8192
CATALOG, DOCTOR = "catalog.resolve", "toolcrib.doctor"

tracer: trace.Tracer | None = None  # set while spans are exported
unobserved = ContextVar("unobserved", default=False)  # True during a metrics scrape, which must not measure itself.
_W3C = TraceContextTextMapPropagator()
_NOTHING = nullcontext(INVALID_SPAN)


def _span(name: str, attributes: Json | None = None, **options: Any) -> Scope:
    """Start a span, or do nothing if spans are not being exported."""
    if tracer is None or unobserved.get():
        return _NOTHING
    return _current(tracer.start_span(name, attributes=attributes, **options))


@contextmanager
def _current(span: Span) -> Iterator[Span]:
    """Make a span current for the block and then end it. An exception is recorded by its type alone."""
    token = context.attach(trace.set_span_in_context(span))
    try:
        yield span
    except Exception as error:
        if "error.type" not in (getattr(span, "attributes", None) or ()):
            _fail(span, type(error).__name__)
        raise
    finally:
        context.detach(token)
        span.end()


def _recording() -> Span | None:
    """Return the current span if it is being recorded."""
    if tracer is None:
        return None
    span = trace.get_current_span()
    return span if span.is_recording() else None


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


def rpc_failed(span: Span, code: object) -> None:
    """Mark a span as failed with a JSON-RPC error code."""
    span.set_attribute("rpc.response.status_code", str(code))
    _fail(span, str(code))


@contextmanager
def continuing(carrier: Mapping[str, Any]) -> Iterator[None]:
    """Run the block in the trace that `carrier` (headers or a `_meta`) names, or outside any trace if it names none."""
    fields = {name: carrier[name] for name in ("traceparent", "tracestate") if isinstance(carrier.get(name), str)}
    token = context.attach(_W3C.extract(fields) if fields else context.Context())
    try:
        yield
    finally:
        context.detach(token)


def traceparent() -> str:
    """Return the current span's W3C `traceparent`, or an empty string outside a trace."""
    here = trace.get_current_span().get_span_context()
    return f"00-{here.trace_id:032x}-{here.span_id:016x}-{here.trace_flags:02x}" if here.is_valid else ""


def ids_of(receipt: Receipt) -> dict[str, str]:
    """Return the ids that a log line about this receipt carries."""
    return {"trace_id": receipt.trace_id, "session_id": receipt.session_id, "receipt_id": receipt.id}


def _links(*parents: str) -> Sequence[Link]:
    spans = (trace.get_current_span(_W3C.extract({"traceparent": parent})) for parent in parents if parent)
    return [Link(span.get_span_context()) for span in spans]


def mcp_request(method: str, request_id: object, protocol: str, session_id: str, client: str) -> Scope:
    """Start the server span of a request to `/mcp`."""
    if tracer is None:
        return _NOTHING
    attributes = {
        "mcp.method.name": method,
        "jsonrpc.request.id": jsontext.storable(str(request_id), 64),
        "mcp.protocol.version": protocol,
        "mcp.session.id": session_id,
        "network.transport": "tcp",
        "client.address": client,
    }
    return _span(method, {name: value for name, value in attributes.items() if value}, kind=SpanKind.SERVER)


def answering(receipt: Receipt, *, earlier: bool) -> None:
    """Record on the current MCP request's span the receipt that answers it. Link to it if it is an `earlier` one."""
    span = trace.get_current_span()
    if not span.is_recording():
        return
    if getattr(span, "name", "") == "tools/call":
        span.update_name(f"tools/call {_tool(receipt)}")
        span.set_attributes({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": _tool(receipt)})
        if receipt.error_code and not receipt.is_open:
            _fail(span, "tool_error")
    span.set_attributes({"gen_ai.tool.call.id": receipt.id, "toolcrib.state": receipt.state})
    if earlier:
        for link in _links(receipt.traceparent):
            span.add_link(link.context)


@contextmanager
def call(carrier: Mapping[str, str]) -> Iterator[None]:
    """Start a new call's span, under the span that `carrier` names or else the current one. `named` adds the tool."""
    attributes = {"gen_ai.operation.name": "execute_tool"}
    with continuing(carrier) if carrier else _NOTHING, _span("execute_tool", attributes):
        yield


def _tool(receipt: Receipt) -> str:
    """Return the tool's name, unless it is no tool and so is text that the caller chose."""
    return receipt.tool if receipt.tool_key else "(unknown)"


def _receipt_attributes(receipt: Receipt) -> Json:
    return {
        "gen_ai.tool.name": _tool(receipt),
        "gen_ai.tool.call.id": receipt.id,
        "gen_ai.conversation.id": receipt.session_id,
        "gen_ai.agent.name": receipt.agent,
        "toolcrib.state": receipt.state,
        **({"toolcrib.person": receipt.person} if receipt.person else {}),
    }


def named(tool: str) -> None:
    """Name the current call's span after its tool."""
    if span := _recording():
        span.update_name(f"execute_tool {tool}")
        span.set_attributes({"gen_ai.tool.name": tool, "gen_ai.tool.type": "function"})


def describe(receipt: Receipt, refusal: Json | None = None) -> None:
    """Record a receipt's state on the current span, with the check and the flip that caused a refusal."""
    span = _recording()
    if span is None:
        return
    span.set_attributes(
        _receipt_attributes(receipt) | {"toolcrib.effect": receipt.effect, "toolcrib.attempt": receipt.attempt}
    )
    evidence = (refusal or {}).get("evidence", {})
    span.set_attributes({f"toolcrib.{name}": evidence[name] for name in ("check", "flip") if evidence.get(name)})
    if receipt.error_code:
        _fail(span, receipt.error_code)
    if settings.TRACE_CONTENT:
        span.set_attribute("gen_ai.tool.call.arguments", _content(receipt.arguments))
        if receipt.result_digest:
            result = receipt.result or "Too large for a span. It is on the receipt."
            span.set_attribute("gen_ai.tool.call.result", _content(result))


def _content(redacted: Any) -> str:
    return jsontext.storable(jsontext.dumps(redacted), CONTENT_CHARACTERS)


def joined(receipt: Receipt) -> None:
    """Link the current call's span to the earlier call that it re-sent or fetched."""
    if span := _recording():
        span.set_attributes(
            {name: value for name, value in _receipt_attributes(receipt).items() if name != "gen_ai.tool.name"}
        )
        for link in _links(receipt.traceparent):
            span.add_link(link.context)


def catalog(agent: str) -> Scope:
    """Start the span that resolves a catalog. It counts as a cache hit unless a cache misses inside it."""
    return _span(CATALOG, {"toolcrib.cache.hit": True, "gen_ai.agent.name": agent})


def missed(cache: str) -> None:
    """Record a cache miss on the current span."""
    if span := _recording():
        span.add_event("cache.miss", {"toolcrib.cache": cache})
        if getattr(span, "name", "") == CATALOG:
            span.set_attribute("toolcrib.cache.hit", False)


def rules() -> Scope:
    """Start the span that evaluates the rules."""
    return _span("rules.evaluate")


def ruled(span: Span, ruling: Ruling) -> None:
    """Record which rule decided a call, and how."""
    span.set_attributes({"toolcrib.rule": ruling.rule.name or "(default)", "toolcrib.rule.action": ruling.action})


@contextmanager
def resumed(receipt: Receipt, via: str) -> Iterator[None]:
    """Start the span of a worker that resumes a call, in the trace of the request that made the call."""
    attributes = _receipt_attributes(receipt) | {"messaging.system": via, "messaging.operation.type": "process"}
    with (
        continuing({"traceparent": receipt.traceparent}),
        _span("call.resume", attributes, kind=SpanKind.CONSUMER, links=_links(receipt.traceparent)),
    ):
        yield


def rerun(receipt: Receipt) -> Scope:
    """Start the span for a poll of a parked call, or for the run of a queued one."""
    if receipt.parked:
        return _span("call.poll", _receipt_attributes(receipt))
    kind = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.type": "function"}
    return _span(f"execute_tool {receipt.tool}", _receipt_attributes(receipt) | kind)


def upstream(receipt: Receipt, manifest: Manifest, snapshot: ConfigSnapshot) -> Scope:
    """Start the client span of a request to an MCP server. Python and sandboxed tools run in the call's own span."""
    if tracer is None:
        return _NOTHING
    name = manifest.binding["upstream"]
    tool = manifest.binding["tool"]
    spec = snapshot.upstreams.get(name)
    attributes = {"toolcrib.upstream": name, **_address(spec.url if spec else None)}
    if receipt.parked:
        return _span("tasks/get", attributes | {"mcp.method.name": "tasks/get"}, kind=SpanKind.CLIENT)
    attributes |= {"mcp.method.name": "tools/call", "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    return _span(f"tools/call {tool}", attributes, kind=SpanKind.CLIENT)


def http_request(upstream: str, method: str, path_template: str, server: str | None) -> Scope:
    """Start the client span of a request to a REST API."""
    if tracer is None:
        return _NOTHING
    attributes = {"toolcrib.upstream": upstream, "http.request.method": method, "url.template": path_template}
    return _span(f"{method} {path_template}", attributes | _address(server), kind=SpanKind.CLIENT)


@functools.lru_cache(maxsize=1024)
def _address(url: str | None) -> Json:
    """Return a span's network attributes. `url` is as configured, so any secret in it is still a `${...}` reference."""
    if not url:
        return {"network.transport": "pipe"}
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and "$" not in parts.hostname:
            port = parts.port or (443 if parts.scheme == "https" else 80)
            return {"network.transport": "tcp", "server.address": parts.hostname, "server.port": port}
    return {"network.transport": "tcp"}


def attempted(span: Span, outcome: object) -> None:
    """Mark an attempt's span as failed if its outcome is an error, or a result that reports one."""
    code = outcome.rpc.get("code") if isinstance(outcome, UpstreamError) and outcome.rpc else None
    if isinstance(code, int):
        rpc_failed(span, code)
    elif isinstance(outcome, AttemptError):
        _fail(span, outcome.code)
    elif isinstance(outcome, dict) and outcome.get("isError"):
        _fail(span, "tool_error")


def afterwards(name: str, receipt: Receipt, actor: str, since: float | None = None) -> None:
    """Add a span to a call's trace for something that happened outside it, linked to the request that caused it."""
    if tracer is None:
        return
    attributes = _receipt_attributes(receipt)
    if actor:
        attributes["toolcrib.actor"] = actor
    links = _links(receipt.traceparent, traceparent())
    with (
        continuing({"traceparent": receipt.traceparent}),
        _span(name, attributes, links=links, start_time=since and int(since * 1e9)) as span,
    ):
        if receipt.error_code:
            _fail(span, receipt.error_code)


def probe(check: str) -> Scope:
    """Start the span of a probe or a sync."""
    return _span("check.probe", {"toolcrib.check": check})


def probed(span: Span, check: str, ok: bool, flipped: bool) -> None:
    """Record a probe's verdict, and the flip if it changed."""
    span.set_attribute("toolcrib.check.ok", ok)
    if not ok:
        _fail(span, "check_failed")
    if flipped:
        span.add_event("check.flip", {"toolcrib.check": check, "toolcrib.check.ok": ok})
