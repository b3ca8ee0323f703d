"""What a person does with their own connections: see them, connect by pasting or by OAuth, and disconnect."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from django.db import transaction
from django.utils import timezone

from tooling.accounts import credentials
from tooling.config import snapshot_store
from tooling.core import ids, jsontext
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import AttemptError, Conflict, NotFound, RequestError
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot, upstream_check
from tooling.models import Person, Verdict
from tooling.models.connections import PersonalConnection, oauth_records
from tooling.runtime import concurrency, encryption, secret_values
from tooling.upstreams import connections, personal, setup
from tooling.upstreams.mcp import Route

VALUE_CHARACTERS = 8192


@dataclass
class ConnectionStatus:
    """An upstream that takes each person's own credentials, and where one person stands with it."""

    upstream: str
    state: Literal["connected", "not_connected", "rejected"]
    host: str  # where the credentials are sent; empty for a command
    oauth: bool
    secrets: list[str]  # the names of the values to give
    connected_at: datetime | None
    url: str  # of the page on which to connect


class SignIn(NamedTuple):
    """An OAuth sign-in that is under way. The browser's login keeps it until the provider calls back."""

    upstream: str
    connection_id: str
    address: str
    secrets: str  # encrypted, in hexadecimal


def _offered(snapshot: ConfigSnapshot, person: Person) -> list[str]:
    """Return the `per_person` upstreams that a person may know of. A member knows those that their agents reach."""
    names = [name for name, spec in snapshot.upstreams.items() if spec.per_person]
    if Right.READ in person.rights:
        return names
    granted = {group for agent in credentials.agents_of(snapshot, person) for group in snapshot.agents[agent].groups}
    known = {group for group in granted if not snapshot.is_withheld(group, person.facts)}
    tools = (tool for tool in snapshot.tools.values() if tool.upstream in names)
    known |= {tool.upstream for tool in tools if known.intersection(snapshot.groups_of(tool))}
    known.update(PersonalConnection.objects.filter(person=person).values_list("upstream", flat=True))
    return [name for name in names if name in known or snapshot.upstreams[name].sync_as == person.username]


def _status(snapshot: ConfigSnapshot, person: Person, upstream: str) -> ConnectionStatus:
    spec = snapshot.upstreams[upstream]
    url = personal.link(upstream, person.username)
    status = ConnectionStatus(upstream, "not_connected", "", bool(spec.oauth), spec.person_names, None, url)
    with contextlib.suppress(AttemptError):  # One upstream's unset variable must not hide the others.
        status.host = personal.host(snapshot, upstream)
        if found := personal.find(snapshot, upstream, person.username):
            status.state = "rejected" if found.row.rejected_at else "connected"
            status.connected_at = found.row.connected_at
    return status


def listed(person: Person) -> list[ConnectionStatus]:
    snapshot = snapshot_store.get_fresh()
    return [_status(snapshot, person, upstream) for upstream in sorted(_offered(snapshot, person))]


def _require_offered(snapshot: ConfigSnapshot, person: Person, upstream: str) -> None:
    if upstream not in _offered(snapshot, person):
        raise NotFound("There is no such upstream that takes your own credentials.")


def _snapshot_with(person: Person, upstream: str) -> ConfigSnapshot:
    """Return the current snapshot, or raise unless the person can connect to this upstream in it."""
    snapshot = snapshot_store.get_fresh()
    _require_offered(snapshot, person, upstream)
    try:
        personal.address(snapshot, upstream)
    except AttemptError as failure:
        raise Conflict(f"An admin must first correct the settings of {upstream}: {failure}") from None
    return snapshot


def _cleaned(spec: UpstreamSpec, given: Mapping[str, str]) -> dict[str, str]:
    """Return the values trimmed, or raise if they are not exactly those that the upstream needs and can be sent."""
    names = spec.person_names
    if given.keys() - set(names):  # The names are not quoted, since a value may have been sent as one.
        raise RequestError(f"This upstream takes only these secrets: {', '.join(names) or 'none'}.")
    values = {name: given.get(name, "").strip() for name in names}
    for name, value in values.items():
        if not value:
            raise RequestError(f"Give a value for {name}.")
        if len(value) > VALUE_CHARACTERS:
            raise RequestError(f"{name} is past the limit of {VALUE_CHARACTERS:,} characters.")
        if not spec.command and not (value.isascii() and value.isprintable()):
            raise RequestError(
                f"{name} is sent in an HTTP header, so it must be one line of plain ASCII characters. Copy it again."
            )
        if value != jsontext.storable(value):
            raise RequestError(f"{name} holds a character that an environment variable cannot. Copy it again.")
    return values


def _check_host(snapshot: ConfigSnapshot, upstream: str, shown: str | None) -> None:
    if shown is not None and shown != personal.host(snapshot, upstream):
        raise Conflict(f"The address of {upstream} has changed. Reload the page, and check it before you connect.")


def connect(person: Person, upstream: str, secrets: Mapping[str, str], host: str | None = None) -> ConnectionStatus:
    """Store the values that a person pasted. `host` is the one that they were shown, if any."""
    snapshot = _snapshot_with(person, upstream)
    spec = snapshot.upstreams[upstream]
    if spec.oauth:
        raise Conflict(f"{upstream} needs a sign-in in a browser: {personal.link(upstream, person.username)}")
    _check_host(snapshot, upstream, host)
    connection_id = ids.new("con")
    encrypted = encryption.encrypt_json(_cleaned(spec, secrets), connection_id)
    _store(snapshot, person, upstream, connection_id, encrypted)
    return _status(snapshot, person, upstream)


def _sign_in_route(snapshot: ConfigSnapshot, person: Person, upstream: str, connection_id: str) -> Route:
    spec = secret_values.resolve(snapshot, f"upstreams.{upstream}", snapshot.upstreams[upstream])
    return Route(upstream, spec, connection_id, person.username)


def start_sign_in(
    person: Person, upstream: str, secrets: Mapping[str, str], host: str | None, login: str
) -> tuple[str, SignIn]:
    """Return the provider's address, and what `finish_sign_in` needs. `login` binds the flow to this browser."""
    snapshot = _snapshot_with(person, upstream)
    _check_host(snapshot, upstream, host)
    connection_id = ids.new("con")
    encrypted = encryption.encrypt_json(_cleaned(snapshot.upstreams[upstream], secrets), connection_id)
    url = setup.provider_url(_sign_in_route(snapshot, person, upstream, connection_id), login)
    return url, SignIn(upstream, connection_id, personal.address(snapshot, upstream), encrypted.hex())


def finish_sign_in(person: Person, sign_in: SignIn, login: str, callback_url: str) -> ConnectionStatus:
    """Store the tokens from the provider's callback. One that another login began is refused."""
    upstream = sign_in.upstream
    snapshot = _snapshot_with(person, upstream)
    if sign_in.address != personal.address(snapshot, upstream):
        raise Conflict(f"The address of {upstream} changed during the sign-in. Connect again.")
    route = _sign_in_route(snapshot, person, upstream, sign_in.connection_id)
    concurrency.run(connections.pool().finish_sign_in(route, callback_url, login))
    _store(snapshot, person, upstream, sign_in.connection_id, bytes.fromhex(sign_in.secrets))
    return _status(snapshot, person, upstream)


def _store(snapshot: ConfigSnapshot, person: Person, upstream: str, connection_id: str, secrets: bytes) -> None:
    """Replace the person's connection, and sync the upstream if it was waiting for one like this."""
    with transaction.atomic():
        earlier = _delete(person, upstream, keeping=connection_id)
        PersonalConnection.objects.create(
            id=connection_id,
            person=person,
            upstream=upstream,
            address=personal.address(snapshot, upstream),
            secrets=secrets,
            created_at=earlier.created_at if earlier else timezone.now(),
        )
        personal.record("made", upstream, person.username, person.username)
    is_synced = Verdict.objects.filter(name=upstream_check(upstream), ok=True, last_error="").exists()
    if not is_synced and any(found.row.id == connection_id for found in personal.for_sync(snapshot, upstream)):
        setup.sync(upstream, person.username)


def _delete(person: Person, upstream: str, keeping: str = "") -> PersonalConnection | None:
    """Delete a person's connection with its OAuth records, and return it. The person stays locked until the commit."""
    Person.objects.select_for_update(no_key=True).get(pk=person.pk)
    rows = PersonalConnection.objects.filter(person=person, upstream=upstream)
    row = rows.first()
    if row and row.id != keeping:  # A callback that arrives twice has the same id.
        oauth_records(upstream, row.id).delete()
    rows.delete()
    return row


def disconnect(person: Person, upstream: str) -> None:
    """Delete a person's credentials for an upstream. Doing so twice does no harm."""
    _require_offered(snapshot_store.get_fresh(), person, upstream)
    with transaction.atomic():
        if _delete(person, upstream):
            personal.record("removed", upstream, person.username, person.username)
