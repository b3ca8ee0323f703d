"""The state machine of a receipt, and the effects that decide which transitions it may take."""

from enum import StrEnum


class State(StrEnum):
    HELD = "held"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"
    REFUSED = "refused"
    DENIED = "denied"
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    UNREPORTED = "unreported"  # An application was free to run its own tool, and never said what came of it.


class Effect(StrEnum):
    READ = "read"
    IDEMPOTENT = "idempotent"
    WRITE = "write"
    NONE = "none"  # Sandboxed code, which changes things only through calls that have receipts of their own.


STATES = tuple(State)
WAITING = (State.HELD, State.QUEUED)  # accepted, and not being sent
OPEN = (*WAITING, State.RUNNING)
UNSETTLED = (*OPEN, State.UNKNOWN)  # may still change
NOT_RUN = (State.REFUSED, State.DENIED, State.EXPIRED, State.CANCELLED)

# A receipt starts as refused, held, queued or, when it is claimed in the commit that accepts it, running.
# A transition to the same state records a vote, an edit or the start of polling.
TRANSITIONS: dict[str, set[State]] = {
    State.HELD: {State.HELD, State.QUEUED, State.DENIED, State.EXPIRED, State.CANCELLED, State.REFUSED},
    State.QUEUED: {State.RUNNING, State.REFUSED, State.CANCELLED, State.EXPIRED},
    State.RUNNING: {
        State.RUNNING,
        State.SUCCEEDED,
        State.FAILED,
        State.UNKNOWN,
        State.UNREPORTED,
        State.CANCELLED,
        State.QUEUED,
        State.REFUSED,  # by the last check, before the request left
    },
    State.UNKNOWN: {State.SUCCEEDED, State.FAILED},
}

WRITES = (Effect.WRITE, Effect.IDEMPOTENT)
REPEATABLE = (Effect.READ, Effect.IDEMPOTENT)
ATTEMPTS = 3


def may_transition(old: str, new: str, effect: str) -> bool:
    """Return whether a call with this effect may go from the state `old` to `new`."""
    if old == State.RUNNING and new == State.QUEUED:
        return effect in REPEATABLE
    if old == State.RUNNING and new == State.CANCELLED:
        return effect not in WRITES
    return new in TRANSITIONS.get(old, ())


def without_answer(effect: str) -> State:
    """Return the final state of a call that may have run and gave no usable answer."""
    return State.UNKNOWN if effect in WRITES else State.FAILED


def back_off(attempt: int) -> float:
    """Return the seconds to wait after the failed attempt with this number."""
    return 0.25 * 4.0 ** (attempt - 1)
