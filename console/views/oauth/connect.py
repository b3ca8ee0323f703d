"""The routes of `toolcrib connect`: its download, its consent page, and the exchange of a code for a personal key."""

import functools
import re
from urllib.parse import urlencode

from csp.decorators import csp_replace
from django.http import HttpResponse, HttpResponseRedirect, JsonResponse
from django.shortcuts import render
from django.views.decorators.csrf import csrf_exempt

from console.laptop import archive
from console.views.base import PUBLIC, PageRequest, page
from console.views.oauth import protocol
from tooling.accounts import credentials, machine_keys
from tooling.config import snapshot_store
from tooling.core.errors import RequestError
from tooling.core.roles import Right
from tooling.telemetry import metrics

MAX_BODY_BYTES = 4096
_QUERY = {"port": r"[1-9][0-9]{3,4}", "state": r"[A-Za-z0-9_-]{16,128}", "code_challenge": r"[A-Za-z0-9_-]{43}"}
_archive = functools.cache(archive.build)


@page(PUBLIC)
def download(request: PageRequest) -> HttpResponse:
    """Send `hook` and `connect` as one file. It is the same on every gateway, so it needs no login."""
    headers = {"Content-Disposition": f'attachment; filename="{archive.NAME}"'}
    return HttpResponse(_archive(), content_type="application/zip", headers=headers)


@page(Right.OWN, "GET", "POST")
@csp_replace({"form-action": ["'self'", "http://127.0.0.1:*"]})  # type: ignore[arg-type]
def authorize(request: PageRequest) -> HttpResponse:
    """Ask for a person's consent, and send their answer to a port on their own machine."""
    query = request.GET
    is_valid = all(re.fullmatch(pattern, query.get(name, "")) for name, pattern in _QUERY.items())
    if not is_valid or int(query["port"]) > 65535:
        metrics.sign_in_steps.add("consent", "refused")
        text = "This is not the whole address that `toolcrib connect` printed."
        return render(request, "oauth/refused.html", {"text": text}, status=400)
    machine = re.sub(r"[^A-Za-z0-9._-]", "", query.get("machine", ""))[:60]
    if request.method == "POST":
        answer = urlencode(_decide(request, machine) | {"state": query["state"]})
        return HttpResponseRedirect(f"http://127.0.0.1:{query['port']}/?{answer}")
    snapshot = snapshot_store.get_fresh()
    agents = [(name, snapshot.agents[name].description) for name in credentials.agents_of(snapshot, request.user)]
    if not agents:
        return render(request, "oauth/no_agent.html", {"destination": "127.0.0.1"}, status=403)
    return render(request, "oauth/connect.html", {"agents": agents, "machine": machine})


def _decide(request: PageRequest, machine: str) -> dict[str, str]:
    if request.POST.get("decision") != "allow":
        metrics.sign_in_steps.add("consent", "denied")
        return {"error": "access_denied"}
    if not (agent := request.POST.get("agent")):
        raise RequestError("Go back, and choose an agent.")
    code = machine_keys.consent(request.user, agent, machine, request.GET["code_challenge"])
    metrics.sign_in_steps.add("consent", "ok")
    return {"code": code}


@csrf_exempt
@page(PUBLIC, "POST")
def key(request: PageRequest) -> HttpResponse:
    """Exchange a consent's code for a personal key."""
    try:
        credential, token = machine_keys.exchange(*_code_and_verifier(request))
    except RequestError as error:
        metrics.sign_in_steps.add("token", "refused")
        return JsonResponse({"detail": str(error)}, status=error.status)
    metrics.sign_in_steps.add("token", "ok")
    return JsonResponse({"key": token, "agent": credential.agent, "person": credential.created_by})


def _code_and_verifier(request: PageRequest) -> tuple[str, str]:
    match protocol.json_body(request, MAX_BODY_BYTES):
        case {"code": str(code), "code_verifier": str(verifier)}:
            return code, verifier
    raise RequestError("Send a JSON object with `code` and `code_verifier`.")
