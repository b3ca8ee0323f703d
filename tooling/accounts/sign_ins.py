"""People's signed-in clients. Each consent makes one personal key, which the client's tokens stand for."""

from datetime import timedelta
from urllib.parse import urlsplit

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from oauth2_provider.models import AccessToken, Grant, RefreshToken

from tooling.accounts import credentials
from tooling.config import snapshot_store
from tooling.core.errors import Conflict
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import events
from tooling.models import Credential, Person
from tooling.models.accounts import CredentialKind
from tooling.models.sign_in import SignIn

IDLE_LIMIT = timedelta(days=30)
REUSE_DETECTED_FOR = timedelta(days=2)
PRUNE_ROWS = 1000


def is_offered(snapshot: ConfigSnapshot) -> bool:
    """Return whether clients can sign in, which they can once any agent has `people`."""
    return any(agent.people for agent in snapshot.agents.values())


def clients_of(person: Person) -> list[SignIn]:
    """Return a person's signed-in clients, newest first.

    Each has `client_name`, `agent`, `redirect_host`, and a `credential` with `created_at` and `last_used_at`.
    """
    found = SignIn.objects.filter(credential__in=credentials.listed(ended=False).filter(person=person))
    return list(found.exclude(token_family=None).select_related("credential").order_by("-credential__created_at"))


def destination(redirect_uri: str) -> str:
    """Return the part of a redirect address that tells a person where their sign-in goes."""
    parts = urlsplit(redirect_uri)
    host = parts.hostname or ""
    return host if parts.scheme in ("http", "https") else f"{parts.scheme}://{host}"


def begin(person: Person, agent: str, *, client_id: str, client_name: str, redirect_uri: str, code: str) -> None:
    """Record a consent, and make its key. The key expires with the code, unless the client exchanges that."""
    name, host = person.username, destination(redirect_uri)
    expires_at = timezone.now() + timedelta(seconds=settings.SIGN_IN_CODE_SECONDS)
    with transaction.atomic():
        key, _ = credentials.issue_row(
            CredentialKind.AGENT, agent, name, label=client_name, expires_at=expires_at, user=name
        )
        SignIn.objects.create(
            credential=key, client_id=client_id, redirect_host=host, code_digest=credentials.digest(code)
        )
        record_allowed(key, name, client_id, host)


def record_allowed(key: Credential, person: str, client_id: str, host: str) -> None:
    """Record that a person's consent gave a client this key. `host` is where their browser was sent back to."""
    data = {"key": key.id, "agent": key.agent, "client": key.label, "client_id": client_id, "redirect_host": host}
    events.record("sign_in.allowed", data, actor=person, subject=f"users.{person}")


def is_usable(sign_in: SignIn) -> bool:
    """Return whether a sign-in may get tokens: its key works, and its person may still act as its agent."""
    key = sign_in.credential
    assert key.person
    return key.state == "active" and snapshot_store.get_fresh().may_act_as(key.person.facts, key.agent)


def end(sign_in: SignIn, cause: str) -> None:
    """Revoke a sign-in's key because of what its client did, unless the key is already revoked."""
    key = sign_in.credential
    assert key.person
    if key.revoked_at:
        return
    try:
        with transaction.atomic():
            credentials.revoke(key.id, key.person.username if cause == "signed_out" else "")
            _record_end(key, cause)
    except Conflict:
        pass  # Another request revoked it first.


def _record_end(key: Credential, cause: str) -> None:
    assert key.person
    data = {"key": key.id, "client": key.label, "cause": cause}
    events.record("sign_in.ended", data, subject=f"users.{key.person.username}")


def prune() -> None:
    """End the sign-ins that have been idle for too long, and delete the codes and tokens that no longer work."""
    now = timezone.now()
    live = Q(credential__revoked_at=None, credential__expires_at=None)
    idle = SignIn.objects.filter(live, refreshed_at__lt=now - IDLE_LIMIT).select_related("credential__person")
    for sign_in in idle[:PRUNE_ROWS]:
        # Its last access token expired long ago, so no process needs to reload its snapshot.
        with transaction.atomic():
            if Credential.objects.filter(id=sign_in.pk, expires_at=None).update(expires_at=now):
                _record_end(sign_in.credential, "idle")
    ended = SignIn.objects.filter(Q(credential__revoked_at__isnull=False) | Q(credential__expires_at__lt=now))
    for spent in (
        RefreshToken.objects.filter(token_family__in=ended.values("token_family")),
        RefreshToken.objects.filter(revoked__lt=now - REUSE_DETECTED_FOR),
        AccessToken.objects.filter(refresh_token=None, expires__lt=now),
        Grant.objects.filter(expires__lt=now),
    ):
        if ids := list(spent.values_list("pk", flat=True)[:PRUNE_ROWS]):
            spent.model.objects.filter(pk__in=ids).delete()
