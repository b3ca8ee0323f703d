"""Find a person's own credentials for a `per_person` upstream, and note when the upstream refuses them.

They are read from the database at each use, so connecting and disconnecting take effect at once in every process.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from django import db
from django.conf import settings
from django.db.models import F, QuerySet
from django.utils import timezone

from tooling.core import jsontext
from tooling.core.errors import SignInNeeded, Unavailable
from tooling.core.masks import configured
from tooling.core.roles import ROLES, Right
from tooling.core.snapshot import ConfigSnapshot, route_digest
from tooling.ledger import events
from tooling.models import Session
from tooling.models.connections import PersonalConnection, oauth_records
from tooling.runtime import concurrency, encryption, group_commit, secret_values
from tooling.runtime.cache import Cache
from tooling.telemetry import metrics
from tooling.upstreams import oauth_store
from tooling.upstreams.mcp import Route

PAGE_PATH = "/connections"
CODE = "sign_in_needed"
SYNC_TRIES = 3  # how many admins' connections one sync may try

_ADMIN_ROLES = [role for role, rights in ROLES.items() if Right.ADMINISTER in rights]
_people: Cache[str] = Cache("session_person", 20_000)  # A session's person never changes.


class NotConnected(SignInNeeded):
    """The session's person has no credentials that the upstream takes, or the session has no person."""

    def __init__(self, upstream: str, person: str, *, rejected: bool = False) -> None:
        if not person:
            message = (
                f"{upstream} is used with each person's own credentials, and this session's key is shared, so it has "
                "no person. Sign in from the client, or use a personal key."
            )
        else:
            cause = f"{upstream} no longer accepts the credentials of {person}"
            cause = cause if rejected else f"{person} has not connected to {upstream}"
            message = f"Sign-in needed: {cause}. Ask them to connect at {link(upstream, person)} , and then try again."
        super().__init__(message, CODE)


class Found(NamedTuple):
    """A connection, and the route that carries its credentials."""

    row: PersonalConnection
    route: Route


def link(upstream: str, person: str) -> str:
    """Return the address at which a person connects. It signs nobody in, and holds no secret."""
    return f"{settings.PUBLIC_URL}{PAGE_PATH}?{urlencode({'upstream': upstream, 'for': person})}"


def is_per_person(snapshot: ConfigSnapshot, upstream: str) -> bool:
    return upstream in snapshot.upstreams and snapshot.upstreams[upstream].per_person


def host(snapshot: ConfigSnapshot, upstream: str) -> str:
    """Return the scheme and host to which the upstream's credentials go, or "" for a command."""
    url = secret_values.resolve(snapshot, f"upstreams.{upstream}", snapshot.upstreams[upstream]).address
    parts = urlsplit(url or "")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if url else ""


def address(snapshot: ConfigSnapshot, upstream: str) -> str:
    """Hash where the upstream is. The resolved host counts too, because a variable can move it with no edit."""
    spec = snapshot.upstreams[upstream]
    return jsontext.digest([route_digest(spec), host(snapshot, upstream), bool(spec.oauth)])


async def person_of(session_id: str) -> str:
    """Return the name of a session's person, or "" if it has none."""
    if (person := _people.get(session_id)) is not None:
        return person
    stored = await concurrency.run_db(Session.objects.filter(id=session_id).values_list("person", flat=True).first)
    return _people.put(session_id, stored or "")


def _current(snapshot: ConfigSnapshot, upstream: str) -> QuerySet[PersonalConnection]:
    """Return the connections of active people that were made for the upstream's present address."""
    return PersonalConnection.objects.filter(
        upstream=upstream, address=address(snapshot, upstream), person__is_active=True
    ).select_related("person")


def _open(snapshot: ConfigSnapshot, row: PersonalConnection, person: str) -> Found | None:
    """Decrypt a connection into a route, unless the upstream has since come to need a value that it lacks."""
    spec = snapshot.upstreams[row.upstream]
    values = encryption.decrypt_json(row.secrets, row.id)
    if not values.keys() >= set(spec.person_names):
        return None
    secrets = secret_values.scope()
    resolved = secret_values.resolve_for(snapshot, spec, values)
    pasted = {spelling for value in values.values() for spelling in secret_values.spellings(value)}
    secrets.add_ordinary(pasted)
    secrets.add_credentials(_secrets(snapshot, row, values) - pasted)
    secrets.add_credentials(configured.in_entry("upstreams", resolved.model_dump(exclude_none=True)))
    for name, value in values.items():
        secrets.add_credentials(configured.in_variable(name, value))
    return Found(row, Route(row.upstream, resolved, row.id, person, secrets))


def _secrets(snapshot: ConfigSnapshot, row: PersonalConnection, values: dict[str, str]) -> set[str]:
    """Return what to mask of a connection: its pasted values, and its OAuth tokens."""
    secrets = {spelling for value in values.values() for spelling in secret_values.spellings(value)}
    if snapshot.upstreams[row.upstream].oauth:
        for record in oauth_records(row.upstream, row.id):
            secrets.update(oauth_store.secrets_in(encryption.decrypt_json(record.value, record.name)))
    return secrets


def secrets_of(snapshot: ConfigSnapshot, upstream: str, person: str | None) -> set[str]:
    """Return a person's secrets for an upstream, if they have any, without adding them to the current scope."""
    if not (person and is_per_person(snapshot, upstream)):
        return set()
    row = PersonalConnection.objects.filter(upstream=upstream, person__username=person).first()
    return _secrets(snapshot, row, encryption.decrypt_json(row.secrets, row.id)) if row else set()


def find(snapshot: ConfigSnapshot, upstream: str, person: str) -> Found | None:
    """Return a person's connection, if they have one. Its secrets are masked for the rest of the current scope."""
    row = _current(snapshot, upstream).filter(person__username=person).first() if person else None
    return _open(snapshot, row, person) if row else None


async def require(snapshot: ConfigSnapshot, upstream: str, person: str) -> Found:
    """Return `find`, from the event loop, or raise NotConnected."""
    if found := await concurrency.run_db(find, snapshot, upstream, person):
        return found
    raise NotConnected(upstream, person)


def for_sync(snapshot: ConfigSnapshot, upstream: str) -> list[Found]:
    """Return the connections that may list the upstream's tools, in the order in which to try them."""
    rows = _current(snapshot, upstream).order_by(F("rejected_at").desc(nulls_first=True), "created_at")
    if sync_as := snapshot.upstreams[upstream].sync_as:
        rows = rows.filter(person__username=sync_as)
    else:
        rows = rows.filter(person__role__in=_ADMIN_ROLES)
    return [found for row in rows[:SYNC_TRIES] if (found := _open(snapshot, row, ""))]


def existing(connection_ids: set[str]) -> set[str]:
    """Return those of the connections that are still stored, and whose person is active."""
    rows = PersonalConnection.objects.filter(id__in=connection_ids, person__is_active=True)
    return set(rows.values_list("id", flat=True))


def rejected_by(person: str) -> set[str]:
    """Return the upstreams that refused a person's credentials when they were last sent."""
    rows = PersonalConnection.objects.filter(person__username=person, rejected_at__isnull=False)
    return set(rows.values_list("upstream", flat=True))


@contextlib.asynccontextmanager
async def using(row: PersonalConnection) -> AsyncIterator[None]:
    """Record whether the upstream takes the credentials that the block sends. If it does not, raise NotConnected."""
    try:
        yield
    except NotConnected:
        raise
    except SignInNeeded:
        await _note_rejection(row, rejected=True)
        raise NotConnected(row.upstream, row.person.username, rejected=True) from None
    await _note_rejection(row, rejected=False)


async def _note_rejection(row: PersonalConnection, *, rejected: bool) -> None:
    if rejected != bool(row.rejected_at):
        with contextlib.suppress(Unavailable, db.Error):  # A failed write here must not lose the upstream's answer.
            await group_commit.commit(_set_rejected, row, rejected)


def _set_rejected(row: PersonalConnection, rejected: bool) -> None:
    unchanged = PersonalConnection.objects.filter(id=row.id, rejected_at__isnull=rejected)
    if unchanged.update(rejected_at=timezone.now() if rejected else None) and rejected:
        record("rejected", row.upstream, row.person.username)


def record(change: str, upstream: str, person: str, actor: str = "") -> None:
    """Append the event `connection.CHANGE`, and count it."""
    data = {"upstream": upstream, "person": person}
    events.record(f"connection.{change}", data, actor=actor, subject=f"upstreams.{upstream}")
    metrics.connection_changes.add(upstream, change)
