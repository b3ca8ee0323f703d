"""The errors that reject a request, and those that end an attempt to run a tool."""


class RequestError(Exception):
    """A request that cannot be carried out. Its text is safe to show to whoever asked."""

    status = 422


class Unauthenticated(RequestError):
    """The credential is missing or not valid."""

    status = 401


class Forbidden(RequestError):
    """The caller may not do this."""

    status = 403


class NotFound(RequestError):
    """The thing does not exist, or the caller may not know that it does."""

    status = 404


class RequestTimeout(RequestError):
    """The request did not arrive in time. Nothing ran."""

    status = 408


class Conflict(RequestError):
    """The request does not fit the current state."""

    status = 409


class TooLarge(RequestError):
    """The request passes a size limit."""

    status = 413


class Busy(RequestError):
    """A caller or an upstream is at a limit, such as on its calls under way or its open sessions. Nothing ran."""

    status = 429


class Unavailable(RequestError):
    """The gateway is over capacity, or cannot write the ledger. Nothing ran, so trying again is safe."""

    status = 503


class AttemptError(Exception):
    """An attempt that ended without a tool result. Its text is safe to show to a model."""

    def __init__(self, message: str, code: str = "upstream_error") -> None:
        super().__init__(message)
        self.code = code


class NotSent(AttemptError):
    """The request provably never left, so nothing happened upstream."""


class SignInNeeded(NotSent):
    """The upstream's OAuth grant is missing or has expired."""


class UpstreamError(AttemptError):
    """The upstream answered, and its answer was an error: JSON-RPC's own, or an HTTP 4xx."""

    def __init__(self, message: str, code: str = "upstream_error", rpc: dict[str, object] | None = None) -> None:
        super().__init__(message, code)
        self.rpc = rpc


class NoAnswer(AttemptError):
    """The request may have run: a time-out, a crash, a lost reply, a 5xx or an oversized result."""
