"""The access check that each API route declares, and the responses that all routes share."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from ninja.parser import Parser
from ninja.security import HttpBearer

from console import auth
from console.server import connection
from console.server.http import PROBLEM_TYPE, problem_document
from tooling.accounts import users
from tooling.core import jsontext
from tooling.core.errors import Forbidden
from tooling.core.jsontext import Json
from tooling.models.accounts import CredentialKind
from tooling.runtime import large_values
from tooling.runtime.large_values import Stage

_CREDENTIAL_NAMES: dict[str, str] = {
    CredentialKind.AGENT: "an agent's key",
    CredentialKind.SESSION: "a session's token",
    CredentialKind.USER: "a user's token",
    CredentialKind.METRICS: "a token for metrics",
}
_PARSED_BODY = "toolcrib.parsed_body"  # in the META of a request whose body is large


class ApiRequest(HttpRequest):
    """A request that `Bearer` has authenticated, for type checking."""

    auth: auth.Principal


class Bearer(HttpBearer):
    """Declares the kinds of credential that a route accepts. With `right`, it also accepts users who have it."""

    def __init__(self, *kinds: str, right: str | None = None) -> None:
        super().__init__()
        self.kinds = (*kinds, CredentialKind.USER) if right else kinds
        self.right = right
        self.is_async = True

    async def __call__(self, request: HttpRequest) -> auth.Principal:
        principal = await self.authenticate(request, request.headers.get("Authorization", ""))
        if len(request.body) > jsontext.LARGE_BYTES:  # django-ninja would parse it next, on the event loop.
            parsed = await large_values.run(Stage.REQUEST, principal.caller, _object_or_fault, request.body)
            request.META[_PARSED_BODY] = parsed
        return principal

    async def authenticate(self, request: HttpRequest, token: str) -> auth.Principal:
        """Identify the caller, and raise unless this route accepts them."""
        principal = await auth.identify(token)
        if principal.kind not in self.kinds:
            raise Forbidden(f"This route takes {' or '.join(_CREDENTIAL_NAMES[kind] for kind in self.kinds)}.")
        if principal.kind == CredentialKind.USER and self.right:
            users.require(principal.person, self.right)
        return principal


class JsonParser(Parser):
    """Parses a body as a JSON object, within the gateway's limits."""

    def parse_body(self, request: HttpRequest) -> Any:
        body = pop_parsed_body(request) or _object_or_fault(request.body)
        if isinstance(body, str):
            raise ValueError(body)
        return body


def pop_parsed_body(request: HttpRequest) -> Json | str | None:
    """Take a large body's value off its request, which is in a reference cycle and would keep it for a long time."""
    parsed: Json | str | None = request.META.pop(_PARSED_BODY, None)
    return parsed


def _object_or_fault(body: bytes) -> Json | str:
    try:
        parsed = jsontext.loads(body)
    except ValueError as error:
        return str(error)
    return parsed if isinstance(parsed, dict) else "it must be an object"


def answer(value: Json | bytes, status: int = 200) -> HttpResponse:
    """Return a JSON response. It bypasses the route's schema, so that a tool's JSON passes through unchanged."""
    body = value if isinstance(value, bytes) else jsontext.encode(value)
    return HttpResponse(
        body, "application/json", status, headers={"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    )


async def answer_with_results(request: ApiRequest, value: Json, status: int = 200) -> HttpResponse:
    """Like `answer`, for a document that holds tools' results, which may be large."""
    return answer(await large_values.encode(value, request.auth.caller), status)


def problem(status: int, detail: str) -> HttpResponse:
    """Return an RFC 9457 problem document as a response."""
    document, headers = problem_document(status, detail)
    return HttpResponse(jsontext.encode(document), PROBLEM_TYPE, status, headers=headers)


def connection_of(request: HttpRequest) -> connection.ClientConnection | None:
    """Return the client connection that the request came over."""
    return connection.of(getattr(request, "scope", {}))


def trace_context(request: HttpRequest) -> dict[str, str]:
    return {name: request.headers[name] for name in ("traceparent", "tracestate") if name in request.headers}


def problems(*statuses: int) -> dict[str, Any]:
    """Describe, for OpenAPI, the errors that any route can return, plus these statuses."""
    fields = {"type": "string", "title": "string", "status": "integer", "detail": "string"}
    schema = {
        "type": "object",
        "required": list(fields),
        "properties": {name: {"type": kind} for name, kind in fields.items()},
    }
    return {
        "responses": {
            status: {
                "description": problem_document(status, "")[0]["title"],
                "content": {PROBLEM_TYPE: {"schema": schema}},
            }
            for status in sorted({400, 401, 403, 404, 413, 422, 503, *statuses})
        }
    }
