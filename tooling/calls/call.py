"""A call as it arrives, and what its caller gets once the receipt is on disk."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tooling.core import jsontext
from tooling.core.authorization import Refusal
from tooling.models import Receipt, Session
from tooling.models.ledger import Via
from tooling.runtime import large_values
from tooling.upstreams.client_info import ClientInfo

T = TypeVar("T")


class CallingKey(NamedTuple):
    """The key behind a call, as its receipt names it. A session's token stands for the key that opened the session."""

    id: str | None = None
    label: str | None = None
    by_session_token: bool | None = None


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: Any  # as sent, so not yet known to be an object
    via: Via
    idempotency_key: str | None = None
    call_id: str = ""
    parent: str | None = None  # the receipt of the script that makes it
    refusal: Refusal | None = None  # for a call that is known to be bad, and gets a receipt all the same
    trace: Mapping[str, str] = field(default_factory=dict)  # W3C trace context
    client: ClientInfo | None = None
    client_call_id: str | None = None  # the client application's own id for it, which stays the same in a re-send
    made_by: CallingKey = field(default_factory=CallingKey)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)  # its person's, which its script has been given

    @functools.cached_property
    def is_large(self) -> bool:
        return jsontext.is_large(self.arguments)

    async def off_loop_if_large(self, session: Session, function: Callable[..., T], *args: Any) -> T:
        """Run a function whose cost grows with the arguments, on a thread if they are large."""
        if not self.is_large:
            return function(*args)
        return await large_values.in_thread(large_values.caller_behind(session), function, *args)

    def admission_turn(self, session: Session) -> AbstractAsyncContextManager[object]:
        """Return what to hold until the receipt is stored, so that a caller's large calls are admitted one by one."""
        if not self.is_large:
            return nullcontext()
        return large_values.turn(large_values.Stage.ADMISSION, large_values.caller_behind(session))


class Accepted(NamedTuple):
    receipt: Receipt
    is_duplicate: bool = False  # The receipt is an earlier call's, which this one re-sent or awaited.
    is_await: bool = False  # This call was `await_call`.
    is_replay: bool = False  # This call had no idempotency key, and was taken for the re-send of one that had ended.
