"""Record logins in the ledger, and add or update the people who log in by single sign-on."""

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from tooling.accounts import credentials, users
from tooling.config import snapshot_store
from tooling.core import jsontext, roles
from tooling.core.errors import Forbidden
from tooling.core.jsontext import Json
from tooling.ledger import events
from tooling.models import Person

# The actors that the ledger names when no person acted.
LOGIN_FORM, SINGLE_SIGN_ON = "(login form)", "(single sign-on)"
NO_ROLE = "none"


def logged_in(person: Person, address: str | None, how: str) -> None:
    data = {"address": address, "with": how}
    events.record("user.logged_in", data, actor=person.username, subject=f"users.{person.username}")


def logged_out(person: Person) -> None:
    events.record("user.logged_out", actor=person.username, subject=f"users.{person.username}")


def locked_out(name: str, address: str | None) -> None:
    """Record a lock-out of a real user. Other names could flood the ledger, and one may be a mistyped password."""
    if Person.objects.filter(username=name).exists():
        events.record("user.locked_out", {"address": address}, actor=LOGIN_FORM, subject=f"users.{name}")


def admit(claims: Json, role: str | None, groups: list[str]) -> Person:
    """Return the person behind a verified ID token. They are known by its issuer and subject, never by a name."""
    subject = jsontext.storable(f"{claims['iss']} {claims['sub']}")
    known = Person.objects.filter(sso_subject=subject)
    person = known.first()
    # Most logins change nothing, and should not cost every process its caches.
    if person is None and role:
        with users.adding(role):
            person = known.first() or _add(subject, _name(claims), role, groups)
    if person and (person.role, person.groups) != (role or NO_ROLE, groups):
        with snapshot_store.config_transaction(tools=False):
            _update_from_provider(person := known.get(), role or NO_ROLE, groups)
    if person is None or role is None:
        raise Forbidden("Your account at the identity provider has no role in Toolcrib. Ask an admin for one.")
    if not person.is_active:
        raise Forbidden(f"The user {person.username} is deactivated. Ask an admin to activate it.")
    return person


def _name(claims: Json) -> str:
    """Choose a user name from the token's claims."""
    email = claims.get("email") if claims.get("email_verified") not in (False, "false") else None
    for name in (email, claims.get("preferred_username"), claims["sub"]):
        if isinstance(name, str) and roles.NAME.fullmatch(name):
            return name
    raise Forbidden("The identity provider gave no usable name. Have it send the claim email or preferred_username.")


def _add(subject: str, name: str, role: str, groups: list[str]) -> Person:
    # `approvers` and `people` name people and groups alike, so a person named after a group could pass as one of it.
    in_use = {group for held in Person.objects.values_list("groups", flat=True).distinct() for group in held}
    in_use |= {group for membership in settings.OIDC_ROLES for group in membership.groups}
    if name in in_use or Person.objects.filter(username__iexact=name).exists():
        raise Forbidden(f"The name {name} is taken by another user or a group here. Ask an admin.")
    person = Person(username=name, role=role, groups=groups, sso_subject=subject)
    person.set_unusable_password()
    person.save()
    events.record("user.added", {"role": role, "groups": groups}, actor=SINGLE_SIGN_ON, subject=f"users.{name}")
    return person


def _update_from_provider(person: Person, role: str, groups: list[str]) -> None:
    """Set the role and groups that the provider now gives. With no role, end their logins and tokens."""
    person.role, person.groups = role, groups
    if role == NO_ROLE:
        person.set_unusable_password()  # A new one ends their logins.
        for token in person.tokens.filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now()), revoked_at=None):
            credentials.revoke(token.id, SINGLE_SIGN_ON)
    person.save(update_fields=["role", "groups", "password"])
    data = {"role": role, "groups": groups, "active": person.is_active}
    events.record("user.changed", data, actor=SINGLE_SIGN_ON, subject=f"users.{person.username}")
