"""The interface that every kind of upstream implements, and the inputs of one attempt at a call."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from opentelemetry.trace import INVALID_SPAN, Span

from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import AttemptError
from tooling.core.jsontext import Json
from tooling.core.python_tools import Pending
from tooling.core.snapshot import ConfigSnapshot, Manifest, Offer
from tooling.models import Receipt
from tooling.provenance.origins import Trace
from tooling.runtime import clock, large_values
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.mcp import BeforeSending, Route


@dataclass
class Attempt:
    """One attempt at a call, or one poll of a parked call."""

    receipt: Receipt
    manifest: Manifest
    arguments: Json  # unredacted
    snapshot: ConfigSnapshot
    handle: Any = None  # what a parked call is polled with
    client: ClientInfo | None = None  # set if the upstream's progress and questions can be relayed to an MCP client
    masked_values: set[str] | None = None  # what the ledger masked in a script's inner calls
    mask_counts: dict[str, int] | None = None  # what was masked in its result or error, by kind
    result_with_markers: Json | None = None  # the masked result before stand-ins, which must not vouch
    authorized_at: float = 0.0  # the monotonic time at which `snapshot` last allowed the call
    lease_epoch: int = 0  # of this process, when it claimed the receipt
    trace: Trace | None = None  # where its values came from, if its tool has targets
    over_budget: frozenset[str] = frozenset()  # the rules whose budgets it is known to pass
    masks: frozenset[str] = frozenset()  # the kinds of value that its rules mask, as last authorized

    @property
    def caller(self) -> str:
        return large_values.caller_behind(self.receipt)

    @property
    def seconds_left(self) -> float:
        started_at, deadline = self.receipt.started_at, self.receipt.deadline_at
        return max(clock.seconds_left(started_at, deadline), 0) if started_at and deadline else self.manifest.deadline


class ToolListing(NamedTuple):
    tools: list[Json]  # each is {definition}, and may add the tool's own effect, deadline and check
    offer: Offer


class Driver(ABC):
    """Lists, calls and probes the tools of one kind of upstream. Its methods raise AttemptError."""

    async def list_tools(self, route: Route, timeout: float) -> ToolListing:
        """Return what the upstream offers now. This is also the upstream's own health check."""
        raise AttemptError("This kind of tool has no upstream to list.")

    @abstractmethod
    async def call(self, attempt: Attempt, before_sending: BeforeSending) -> Json | Pending:
        """Run or poll the call, and return its MCP tool result, or Pending to be polled later.

        Await `before_sending` after all waiting, just before anything can take effect. It raises to stop the call.
        """

    async def cancel(self, receipt: Receipt, handle: Any) -> None:
        """Ask for the work of a parked call to stop, now that nothing will poll it again."""
        return

    async def probe(self, route: Route, check: str) -> None:
        """Run a check that one of the upstream's tools declared, and raise if it fails."""
        raise AttemptError("This upstream declares no checks.")

    async def precheck(self, attempt: Attempt) -> Json | None:
        """Let the tool refuse a call before it is admitted. Return what it found, for an approver to see."""
        return None

    async def close(self) -> None:
        """Close this process's connections, as it stops."""
        return

    def list_timeout(self, spec: UpstreamSpec) -> float:
        """Return the seconds that listing or probing may take."""
        return 10

    def remedy(self, spec: UpstreamSpec) -> str:
        """Say what an admin can do about an upstream that cannot be listed."""
        return "Correct its settings"

    def error_output(self, upstream: str) -> str:
        """Return the end of what the upstream's process wrote to its standard error."""
        return ""

    def span(self, attempt: Attempt) -> contextlib.AbstractContextManager[Span]:
        """Return the span for a request that leaves this process. Other tools run inside the call's own span."""
        return contextlib.nullcontext(INVALID_SPAN)
