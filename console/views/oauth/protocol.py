"""The routes that a client calls by itself: discovery, registration, tokens and revocation."""

from django.conf import settings
from django.core.exceptions import ObjectDoesNotExist
from django.http import Http404, HttpResponse, JsonResponse
from django.urls import reverse
from django.views.decorators.csrf import csrf_exempt
from oauth2_provider.oauth2_backends import get_oauthlib_core

from console.views import login
from console.views.base import PUBLIC, PageRequest, page
from tooling import approvals
from tooling.accounts import mcp_address, oauth_clients, sign_ins
from tooling.config import snapshot_store
from tooling.core import jsontext
from tooling.core.errors import Busy, RequestError
from tooling.telemetry import metrics

MAX_METADATA_BYTES = 16 * 1024


def _must_be_offered() -> None:
    if not sign_ins.is_offered(snapshot_store.get_fresh()):
        raise Http404


def _error(code: str, text: str, status: int = 400) -> HttpResponse:
    return JsonResponse({"error": code, "error_description": text}, status=status)


@page(PUBLIC)
def resource_metadata(request: PageRequest) -> HttpResponse:
    """Name the authorization server of `/mcp`, as RFC 9728 defines."""
    _must_be_offered()
    document = {
        "resource": mcp_address.resource(request.get_host()),
        "resource_name": "Toolcrib",
        "authorization_servers": [settings.PUBLIC_URL],
        "scopes_supported": [settings.SIGN_IN_SCOPE],
        "bearer_methods_supported": ["header"],
    }
    return JsonResponse(document)


@page(PUBLIC)
def server_metadata(request: PageRequest) -> HttpResponse:
    """Describe the authorization server, as RFC 8414 defines."""
    _must_be_offered()
    document = {
        "issuer": settings.PUBLIC_URL,
        "authorization_endpoint": settings.PUBLIC_URL + reverse("oauth-authorize"),
        "token_endpoint": settings.PUBLIC_URL + reverse("oauth-token"),
        "revocation_endpoint": settings.PUBLIC_URL + reverse("oauth-revoke"),
        "registration_endpoint": settings.PUBLIC_URL + reverse("oauth-register"),
        "scopes_supported": [settings.SIGN_IN_SCOPE],
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": oauth_clients.GRANTS,
        "token_endpoint_auth_methods_supported": oauth_clients.AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": oauth_clients.AUTH_METHODS,
        "code_challenge_methods_supported": ["S256"],
        "authorization_response_iss_parameter_supported": True,
        "client_id_metadata_document_supported": bool(settings.CLIENT_METADATA_HOSTS),
    }
    return JsonResponse(document)


@csrf_exempt
@page(PUBLIC, "POST")
def register(request: PageRequest) -> HttpResponse:
    """Register a client, as RFC 7591 defines."""
    _must_be_offered()
    try:
        answer = oauth_clients.register(_metadata(request), login.client_address(request) or "")
    except Busy as error:
        metrics.sign_in_steps.add("registration", "limited")
        response = _error("temporarily_unavailable", str(error), 429)
        response["Retry-After"] = "600"
        return response
    except RequestError as error:
        metrics.sign_in_steps.add("registration", "refused")
        return _error("invalid_client_metadata", str(error))
    metrics.sign_in_steps.add("registration", "ok")
    return JsonResponse(answer, status=201)


def json_body(request: PageRequest, max_bytes: int) -> object:
    """Return the request's parsed body, or None if it is not JSON or is past the limit."""
    try:
        is_readable = request.content_type == "application/json" and len(request.body) <= max_bytes
        return jsontext.loads(request.body) if is_readable else None
    except ValueError:
        return None


def _metadata(request: PageRequest) -> jsontext.Json:
    metadata = json_body(request, MAX_METADATA_BYTES)
    if not isinstance(metadata, dict):
        raise RequestError("Send one JSON object of at most 16 KiB, as application/json.")
    return metadata


@csrf_exempt
@page(PUBLIC, "POST")
def token(request: PageRequest) -> HttpResponse:
    """Exchange a code or a refresh token for new tokens."""
    _must_be_offered()
    grant = request.POST.get("grant_type")
    if grant not in oauth_clients.GRANTS:
        return _error("unsupported_grant_type", "Send a form whose grant_type is authorization_code or refresh_token.")
    response = _through_toolkit(request, "create_token_response")
    metrics.sign_in_steps.add(
        "refresh" if grant == "refresh_token" else "token", "ok" if response.status_code == 200 else "refused"
    )
    return response


@csrf_exempt
@page(PUBLIC, "POST")
def revoke(request: PageRequest) -> HttpResponse:
    """Sign a client out at its own request, as RFC 7009 defines."""
    _must_be_offered()
    return _through_toolkit(request, "create_revocation_response")


def _through_toolkit(request: PageRequest, method: str) -> HttpResponse:
    """Let the toolkit answer. If that revoked a key, refuse the calls that are held under it."""
    generation = snapshot_store.generation()
    try:
        _, headers, body, status = getattr(get_oauthlib_core(), method)(request)
    except ValueError:
        return _error("invalid_request", "A parameter is malformed.")
    except ObjectDoesNotExist:  # The toolkit reads a code several times, and another request can use it up in between.
        return _error("invalid_grant", "That code or token has just been used.")
    if snapshot_store.generation() != generation:
        approvals.refuse_held_without_key("")
    return HttpResponse(body or "", status=status, headers=headers)
