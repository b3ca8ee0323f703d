"""Every span and metric name. No label takes a value that a caller chose."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import propagate, trace
from prometheus_client import Counter

tracer = trace.get_tracer("toolcrib")

calls = Counter("toolcrib_calls", "Calls that have ended.", ["agent", "tool", "state"])
cache_requests = Counter("toolcrib_cache_requests", "Look-ups in a cache.", ["cache", "result"])
check_flips = Counter("toolcrib_check_flips", "Changes of a check's verdict.", ["check"])


@contextmanager
def call_span(tool: str, carrier: Mapping[str, str]) -> Iterator[trace.Span]:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    parent = propagate.extract(carrier) if carrier else None
    with tracer.start_as_current_span(
        f"execute_tool {tool}", parent, attributes=attributes, record_exception=False
    ) as span:
        yield span


def traceparent() -> str:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier.get("traceparent", "")


def describe(span: trace.Span, receipt: str, session: str, agent: str, state: str, error: str) -> None:
    span.set_attributes(
        {
            "gen_ai.tool.call.id": receipt,
            "gen_ai.conversation.id": session,
            "gen_ai.agent.name": agent,
            "toolcrib.state": state,
        }
    )
    if error:
        span.set_attribute("error.type", error)
        span.set_status(trace.StatusCode.ERROR)
