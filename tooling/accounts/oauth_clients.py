"""The clients that may ask a person to sign in: those with a metadata document, and those that register themselves."""

import logging
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Q
from django.http.request import validate_host
from django.utils import timezone
from oauth2_provider import cimd
from oauth2_provider.models import Application

from tooling.accounts import mcp_address, sign_ins
from tooling.core import jsontext, limits
from tooling.core.errors import Busy, RequestError
from tooling.core.jsontext import Json
from tooling.models.sign_in import ClientRegistration
from tooling.runtime import locks
from tooling.telemetry import metrics

log = logging.getLogger(__name__)

GRANTS = ("authorization_code", "refresh_token")
AUTH_METHODS = ("none", "client_secret_basic", "client_secret_post")
REGISTRATIONS_AN_HOUR = 100  # from one address
MAX_UNUSED = 10_000
MAX_REDIRECTS = 10
MAX_REDIRECT_CHARACTERS = 500
KEEP_UNUSED = timedelta(days=1)
KEEP_USED = timedelta(days=180)  # A client keeps its id after a sign-out, and few recover when it is forgotten.


def usable_part(metadata: Json) -> Json:
    """Return a client's metadata without the grants, redirects and ways to authenticate that this server lacks.

    Clients list all that they can do, and the toolkit would refuse a whole document for one entry.
    """
    grants, redirects = metadata.get("grant_types") or list(GRANTS), metadata.get("redirect_uris")
    if not isinstance(grants, list) or "authorization_code" not in grants:
        raise RequestError("grant_types must be a list that has authorization_code.")
    redirects = [uri for uri in redirects if _is_safe_redirect(uri)] if isinstance(redirects, list) else []
    if not 0 < len(redirects) <= MAX_REDIRECTS:
        raise RequestError(
            f"redirect_uris must list 1 to {MAX_REDIRECTS} addresses that use https, http on the client's own machine,"
            f" or one of the schemes {', '.join(settings.SIGN_IN_APP_SCHEMES)}."
        )
    name = metadata.get("client_name")
    name = jsontext.storable(name.strip(), limits.LABEL_CHARACTERS) if isinstance(name, str) else ""
    usable = metadata | {"grant_types": list(GRANTS), "redirect_uris": redirects, "client_name": name}
    methods = metadata.get("token_endpoint_auth_methods_supported")
    if isinstance(methods, list) and "none" in methods:
        usable["token_endpoint_auth_method"] = "none"
    return usable


def _is_safe_redirect(uri: object) -> bool:
    if not isinstance(uri, str) or len(uri) > MAX_REDIRECT_CHARACTERS:
        return False
    # A browser reads a backslash as a slash, and so could go to another host than the consent page shows.
    if not (uri.isascii() and uri.isprintable()) or " " in uri or "\\" in uri:
        return False
    try:
        parts = urlsplit(uri)
        if parts.port == 0 or "@" in parts.netloc:
            return False
    except ValueError:
        return False
    if parts.scheme == "http":
        return parts.hostname in mcp_address.LOOPBACK_HOSTS
    return parts.scheme in ("https", *settings.SIGN_IN_APP_SCHEMES)


def is_allowed(client_id: str) -> bool:
    """Return False for the address of a metadata document on a host that is not on the allow-list."""
    if not cimd.is_cimd_client_id(client_id):
        return True
    return validate_host(urlsplit(client_id).hostname or "", settings.CLIENT_METADATA_HOSTS)


class MetadataFetcher:
    """Fetches a client's metadata document for the toolkit, which keeps the last good copy if this fails."""

    def fetch(self, client_id: str) -> tuple[Json, int]:
        try:
            document, max_age = cimd.SafeMetadataFetcher().fetch(client_id)
            usable = usable_part(document)
        except (cimd.CIMDError, RequestError) as error:
            log.warning("The client metadata at %r cannot be used: %s", client_id[:255], error)
            metrics.sign_in_steps.add("metadata", "refused")
            raise cimd.CIMDError(str(error)) from None
        metrics.sign_in_steps.add("metadata", "ok")
        return usable, max_age


def register(metadata: Json, address: str) -> Json:
    """Register a client for whoever asks from this address, and return the answer that RFC 7591 defines."""
    usable = usable_part(metadata)
    method = usable.get("token_endpoint_auth_method") or "client_secret_basic"
    if method not in AUTH_METHODS:
        raise RequestError(f"token_endpoint_auth_method must be one of {', '.join(AUTH_METHODS)}.")
    _check_rate(address)
    client = _new_client(usable, is_public=method == "none")
    answer = {name: usable[name] for name in ("client_name", "redirect_uris", "grant_types")}
    answer |= {"client_id": client.client_id, "token_endpoint_auth_method": method, "response_types": ["code"]}
    if client.client_secret:
        answer |= {"client_secret": client.client_secret, "client_secret_expires_at": 0}
        client.client_secret = make_password(client.client_secret)  # It is slow, so it comes before the lock.
    with transaction.atomic():
        locks.acquire(["client registrations"])  # so that requests which come together are all counted
        _check_rate(address)
        client.save()
        ClientRegistration.objects.create(client_id=client.client_id, address=address)
    return answer


def _new_client(usable: Json, *, is_public: bool) -> Any:
    client = Application(
        name=usable["client_name"],
        redirect_uris=" ".join(usable["redirect_uris"]),
        authorization_grant_type=Application.GRANT_AUTHORIZATION_CODE,
        registration_source=Application.RegistrationSource.DCR,
        client_type=Application.CLIENT_PUBLIC if is_public else Application.CLIENT_CONFIDENTIAL,
    )
    if is_public:
        client.client_secret, client.hash_client_secret = "", False
    try:
        client.full_clean()
    except ValidationError as error:
        raise RequestError(" ".join(error.messages)) from None
    return client


def _check_rate(address: str) -> None:
    recent = ClientRegistration.objects.filter(address=address, created_at__gt=timezone.now() - timedelta(hours=1))
    if recent.count() >= REGISTRATIONS_AN_HOUR:
        raise Busy(f"This address has registered {REGISTRATIONS_AN_HOUR} clients within an hour. Try again later.")
    if ClientRegistration.objects.filter(used_at=None).count() >= MAX_UNUSED:
        raise Busy("Too many clients have registered and not signed in. Try again later.")


def prune() -> None:
    """Delete the registered clients that never signed in, or have not for a long time."""
    now = timezone.now()
    stale = Q(used_at=None, created_at__lt=now - KEEP_UNUSED) | Q(used_at__lt=now - KEEP_USED)
    if ids := list(ClientRegistration.objects.filter(stale).values_list("pk", flat=True)[: sign_ins.PRUNE_ROWS]):
        with transaction.atomic():
            Application.objects.filter(client_id__in=ids).delete()
            ClientRegistration.objects.filter(pk__in=ids).delete()
