"""Agents' keys, people's tokens and sessions' tokens. Each is shown once, and only its hash is kept."""

import hashlib
import secrets
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone
from oauth2_provider.models import RefreshToken

from tooling.accounts import mcp_address
from tooling.config import snapshot_store
from tooling.core import ids, jsontext, limits
from tooling.core.errors import Conflict, Forbidden, NotFound, Unauthenticated
from tooling.core.reasons import because
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import events
from tooling.models import Agent, Credential, Person, Session
from tooling.models.accounts import CredentialKind
from tooling.runtime import concurrency, secret_values
from tooling.runtime.cache import Cache

PREFIXES: dict[str, str] = {
    CredentialKind.AGENT: "tck_",
    CredentialKind.USER: "tcu_",
    CredentialKind.METRICS: "tcm_",
    CredentialKind.SESSION: "tcs_",
}
ACCESS_TOKEN_PREFIX = "tca_"  # A signed-in client's token, which stands for the key that its consent made.


class _Found(NamedTuple):
    """What a token stands for."""

    credential: Credential
    session_id: str | None = None
    expires_at: datetime | None = None  # of an access token

    @property
    def works(self) -> bool:
        return self.credential.state == "active" and (self.expires_at is None or self.expires_at > timezone.now())


_by_token: Cache[_Found] = Cache("credential", 20_000)
_by_id: Cache[Credential] = Cache("credential_by_id", 20_000)
_with_person = Credential.objects.select_related("person")
_used: set[str] = set()


def new_token(kind: str) -> str:
    return PREFIXES[kind] + secrets.token_urlsafe(32)


def digest(token: str) -> str:
    """Hash a token. A fast hash is enough, since it has 256 random bits."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def expiry(days: float | None) -> datetime | None:
    """Return the time so many days from now, or None for no expiry."""
    return timezone.now() + timedelta(days=days) if days else None


def issue(
    kind: str, name: str, actor: str, *, label: str = "", expires_at: datetime | None = None, user: str = ""
) -> str:
    """Store a new credential for the agent or person `name`, and return its token. One for metrics has no name.

    With `user`, an agent's key is that person's own.
    """
    return issue_row(kind, name, actor, label=label, expires_at=expires_at, user=user)[1]


def issue_row(
    kind: str,
    name: str,
    actor: str,
    *,
    label: str = "",
    expires_at: datetime | None = None,
    user: str = "",
    id: str = "",
) -> tuple[Credential, str]:
    """Do as `issue` does, and return the stored credential with its token. `id` is one that was chosen beforehand."""
    snapshot = snapshot_store.get_fresh()
    person = _holder(name if kind == CredentialKind.USER else user) if kind == CredentialKind.USER or user else None
    token = new_token(kind)
    label = secret_values.redactor(snapshot).text(label)  # Each of a key's receipts repeats it.
    # No process caches an unknown token, so a new one needs no new snapshot.
    with transaction.atomic():
        # The lock keeps a removal of the agent, which revokes its keys, from missing this one.
        if kind == CredentialKind.AGENT and not Agent.objects.select_for_update().filter(name=name).first():
            raise NotFound(f"There is no agent {name}. Add [agents.{name}] to the configuration, and apply it.")
        if kind == CredentialKind.AGENT and person:
            require_may_act_as(snapshot, person, name)
        credential = Credential.objects.create(
            id=id or ids.new("key"),
            kind=kind,
            agent=name if kind == CredentialKind.AGENT else "",
            person=person,
            digest=digest(token),
            hint=token[-4:],
            label=jsontext.storable(label, limits.LABEL_CHARACTERS),
            created_by=actor,
            expires_at=expires_at,
        )
        data = {"key": credential.id, "kind": kind} | ({"agent": name} if user else {})
        events.record("key.issued", data, actor=actor, subject=_subject(credential))
    return credential, token


def _holder(name: str) -> Person:
    """Return the person who is to hold a credential, or raise if it would not work for them."""
    person = Person.objects.filter(username=name).first()
    if person is None:
        raise NotFound(f"There is no user {name}. Add one with `toolcrib user add`.")
    if not person.rights:
        raise Conflict(f"The user {name} is deactivated or has no role, so a token would not work.")
    return person


def agents_of(snapshot: ConfigSnapshot, person: Person) -> list[str]:
    """Return the agents that a person may act as."""
    return [agent for agent in snapshot.agents if snapshot.may_act_as(person.facts, agent)]


def require_may_act_as(snapshot: ConfigSnapshot, person: Person, agent: str) -> None:
    """Raise Forbidden unless the agent's `people` has this person."""
    if not snapshot.may_act_as(person.facts, agent):
        reason = because("person_not_allowed", person=person.username, agent=agent)
        raise Forbidden(f"{reason.text} {reason.remedy}")


def listed(*, ended: bool) -> QuerySet[Credential]:
    """Return the credentials that work or, with `ended`, all of them."""
    found = _with_person.all()
    if ended:
        return found
    unexpired = Q(expires_at=None) | Q(expires_at__gt=timezone.now())
    return found.filter(unexpired, revoked_at=None).exclude(person__is_active=False)


def revoke(key_id: str, actor: str) -> None:
    """Revoke a credential, and with it the tokens of the sessions that it opened, or of its signed-in client."""
    with snapshot_store.config_transaction(tools=False):
        if not Credential.objects.filter(id=key_id, revoked_at=None).update(revoked_at=timezone.now()):
            raise Conflict("That key is already revoked, or does not exist.")
        events.record("key.revoked", {"key": key_id}, actor=actor, subject=_subject(Credential.objects.get(id=key_id)))


def _subject(credential: Credential) -> str:
    if credential.person:
        return f"users.{credential.person.username}"
    return f"agents.{credential.agent}" if credential.agent else "metrics"


async def authenticate(token: str) -> tuple[Credential, str | None]:
    """Return the credential behind a token and, for a session's token, that session's id."""
    hashed = digest(token)
    snapshot = await snapshot_store.get_recent()
    key = (snapshot.serial, hashed)
    found = _by_token.get(key) or await concurrency.run_db(_find, token, hashed)
    if found is None or not found.works:
        raise Unauthenticated("The credential is unknown, expired or revoked.")
    if (agent := found.credential.agent) and (person := found.credential.person):
        require_may_act_as(await snapshot_store.get_recent(), person, agent)  # `_find` may have loaded a newer one.
    _used.add(found.credential.id)
    _by_token.put(key, found)
    return found.credential, found.session_id


async def is_valid(snapshot: ConfigSnapshot, credential_id: str, *, fresh: bool = False) -> bool:
    """Return whether a credential is unexpired and, as of this snapshot, neither revoked nor suspended."""
    key = (snapshot.serial, credential_id)
    credential = None if fresh else _by_id.get(key)
    if credential is None:
        credential = _by_id.put(key, await concurrency.run_db(_with_person.get, id=credential_id))
    return credential.state == "active"


def _find(token: str, hashed: str) -> _Found | None:
    snapshot_store.get_fresh()  # A key made a moment ago may be for an agent that this process has not seen.
    if token.startswith(PREFIXES[CredentialKind.SESSION]):
        session = Session.objects.select_related("credential__person").filter(token_digest=hashed).first()
        return _Found(session.credential, session.id) if session else None
    if token.startswith(ACCESS_TOKEN_PREFIX):
        return _find_access_token(hashed)
    credential = _with_person.filter(digest=hashed).first()
    return _Found(credential) if credential else None


def _find_access_token(hashed: str) -> _Found | None:
    pair = RefreshToken.objects.select_related("access_token").filter(access_token__token_checksum=hashed).first()
    if pair is None or pair.token_family is None or not mcp_address.is_only_resource(pair.access_token.resource):
        return None
    credential = _with_person.filter(sign_in__token_family=pair.token_family).first()
    return _Found(credential, expires_at=pair.access_token.expires) if credential else None


def save_uses() -> None:
    """Store the time of last use of the credentials that were used since the last call."""
    if used := [_used.pop() for _ in range(len(_used))]:
        Credential.objects.filter(id__in=used).update(last_used_at=timezone.now())
