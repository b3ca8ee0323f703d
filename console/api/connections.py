"""The API routes for a person's own connections to upstreams."""

from dataclasses import dataclass
from typing import Annotated

from ninja import Router
from pydantic import Field

from console.api.admin import ANY_USER, threaded
from console.api.base import ApiRequest, problems
from console.api.schemas import Body
from tooling.upstreams import personal_setup
from tooling.upstreams.personal_setup import ConnectionStatus

router = Router()


@dataclass
class ConnectionsOut:
    items: list[ConnectionStatus]


class ConnectionIn(Body):
    secrets: Annotated[dict[str, str], Field(description="A value for each `${person:NAME}` of the upstream.")]


@router.get("", auth=ANY_USER, response=ConnectionsOut, openapi_extra=problems())
@threaded
def list_connections(request: ApiRequest) -> ConnectionsOut:
    """List the upstreams that take your own credentials, and whether you have connected to each."""
    return ConnectionsOut(personal_setup.listed(request.auth.person))


@router.put("/{upstream}", auth=ANY_USER, response=ConnectionStatus, openapi_extra=problems(409))
@threaded
def connect(request: ApiRequest, upstream: str, body: ConnectionIn) -> ConnectionStatus:
    """Store your own secrets for an upstream, in place of any earlier ones. They are never shown again."""
    return personal_setup.connect(request.auth.person, upstream, body.secrets)


@router.delete("/{upstream}", auth=ANY_USER, response={204: None}, openapi_extra=problems())
@threaded
def disconnect(request: ApiRequest, upstream: str) -> None:
    """Delete your own credentials for an upstream."""
    personal_setup.disconnect(request.auth.person, upstream)
