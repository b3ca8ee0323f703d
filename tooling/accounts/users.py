"""People, with their roles and their groups."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from axes.models import AccessAttempt
from django.conf import settings
from django.contrib import auth
from django.contrib.auth.hashers import make_password
from django.contrib.auth.password_validation import validate_password
from django.contrib.sessions.models import Session as Login
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Sum
from django.utils import timezone

from tooling.config import snapshot_store
from tooling.core.errors import Conflict, Forbidden, NotFound, RequestError
from tooling.core.people import SELF
from tooling.core.roles import NAME, ROLES, Right, Role
from tooling.ledger import events
from tooling.models import Person
from tooling.runtime import locks


def named(name: str) -> Person:
    """Return the person with this name, or raise NotFound."""
    if (person := Person.objects.filter(username=name).first()) is None:
        raise NotFound(f"There is no user {name}.")
    return person


def require(person: Person, right: str) -> None:
    """Raise Forbidden unless the person has this right."""
    if right not in person.rights:
        roles = " or ".join(role for role, rights in ROLES.items() if right in rights)
        raise Forbidden(f"That takes the role {roles}, and {person.username} has the role {person.role}.")


def locked_out_names() -> set[str]:
    """Return the names that are locked out at one address or more."""
    recent = AccessAttempt.objects.filter(attempt_time__gt=timezone.now() - settings.AXES_COOLOFF_TIME)
    sums = recent.values("username", "ip_address").annotate(failures=Sum("failures_since_start"))
    return {row["username"] for row in sums.filter(failures__gte=settings.AXES_FAILURE_LIMIT)}


def approver_groups() -> list[tuple[str, list[str], list[str]]]:
    """Return each approver group, with its members who can approve and the rules that name it."""
    snapshot = snapshot_store.get_fresh()
    members = defaultdict[str, list[str]](list)
    rules = defaultdict[str, list[str]](list)
    for name, groups in sorted(snapshot.approvers.items()):
        for group in groups:
            members[group].append(name)
    for rule in snapshot.rules:
        for wanted in set(rule.spec.approvers) - {SELF, *snapshot.approvers}:
            rules[wanted].append(rule.name)
    return [(group, members[group], rules[group]) for group in sorted({*members, *rules})]


def _checked(role: str, groups: Iterable[str]) -> list[str]:
    """Validate a role and groups, and return the groups in order."""
    if role not in ROLES:
        raise RequestError(f"There is no role {role}. Use one of {', '.join(ROLES)}.")
    if not all(NAME.fullmatch(group) for group in groups):
        raise RequestError("A group's name takes letters, digits and . @ + - _")
    return sorted(set(groups))


@contextmanager
def adding(role: str) -> Iterator[None]:
    """Open the transaction that adds a person. Only an approver is in the snapshot, and so needs a new one."""
    with snapshot_store.config_transaction(tools=False) if Right.APPROVE in ROLES[role] else transaction.atomic():
        locks.acquire(["new users"])  # so that two names that differ only in case cannot both get in
        yield


def add(name: str, role: str, actor: str, groups: Iterable[str] = ()) -> str:
    """Add a person, and return their temporary password."""
    name = Person.normalize_username(name)  # as the login form does
    if not NAME.fullmatch(name):
        raise RequestError("A user's name takes up to 150 letters, digits and . @ + - _")
    groups = _checked(role, list(groups))
    password = secrets.token_hex(10)
    hashed = make_password(password)
    with adding(role):
        if Person.objects.filter(username__iexact=name).exists():
            raise Conflict(f"The user {name} already exists.")
        Person.objects.create(username=name, role=role, groups=groups, password=hashed, password_is_temporary=True)
        events.record("user.added", {"role": role, "groups": groups}, actor=actor, subject=f"users.{name}")
    return password


def must_be_unchanged(person: Person, version: str | None) -> None:
    """Raise Conflict if the person has changed since a form showed `version`. With None, nothing is checked."""
    if version not in (None, person.version):
        state = "active" if person.is_active else "deactivated"
        raise Conflict(
            f"The role, groups, state or password of {person.username} has changed since it was shown, so nothing"
            f" was saved. They are {state}, with the role {person.role}. Reload and try again."
        )


def _lock(person: Person, version: str | None) -> None:
    """Lock the person's row until the transaction ends, and check that it is still at `version`."""
    must_be_unchanged(Person.objects.select_for_update(no_key=True).get(pk=person.pk), version)


def update(person: Person, actor: str, *, role: str, groups: Iterable[str], version: str | None = None) -> None:
    """Change a person's role and groups."""
    if person.sso_subject:
        raise Conflict(f"Single sign-on sets the role and groups of {person.username}. Change them at its provider.")
    _change(person, actor, version, role=role, groups=_checked(role, list(groups)))


def set_active(person: Person, actor: str, active: bool, version: str | None = None) -> None:
    """Activate or deactivate a person, which ends their logins. Nobody is deleted, since the ledger names them."""
    was_active = person.is_active
    with transaction.atomic():
        _change(person, actor, version, is_active=active)
        if active != was_active:
            _end_logins(person)


def _end_logins(person: Person) -> None:
    # Django keeps the user inside each login's encoded data, so all of them are read.
    theirs = [
        login.pk for login in Login.objects.iterator() if login.get_decoded().get(auth.SESSION_KEY) == str(person.pk)
    ]
    Login.objects.filter(pk__in=theirs).delete()


def _change(person: Person, actor: str, version: str | None, **values: object) -> None:
    with snapshot_store.config_transaction(tools=False):
        _lock(person, version)
        admins = Person.objects.filter(role=Role.ADMIN, is_active=True)
        had_admin = admins.exists()
        Person.objects.filter(pk=person.pk).update(**values)
        if had_admin and not admins.exists():
            raise Conflict("That would leave no admin. Make another one first.")
        person.refresh_from_db()
        data = {"role": person.role, "groups": person.groups, "active": person.is_active}
        events.record("user.changed", data, actor=actor, subject=f"users.{person.username}")


def _must_have_password(person: Person) -> None:
    if person.sso_subject:
        raise Conflict(f"{person.username} logs in by single sign-on, and has no password here.")


def set_password(person: Person, actor: str, password: str | None = None, *, version: str | None = None) -> str:
    """Set and return a password, temporary if none is given. This ends their logins and lifts any lock-out."""
    _must_have_password(person)
    person.password_is_temporary = password is None
    password = password or secrets.token_hex(10)
    person.set_password(password)
    with transaction.atomic():
        _lock(person, version)
        person.save(update_fields=["password", "password_is_temporary"])
        AccessAttempt.objects.filter(username=person.username).delete()
        events.record("user.password", actor=actor, subject=f"users.{person.username}")
    return password


def reset_password(person: Person, actor: str, version: str | None = None) -> str:
    """Give another person a one-time password, and return it."""
    if person.username == actor:  # Otherwise a stolen login or token could replace the password without knowing it.
        raise RequestError("Change your own password on your account's page, or with POST /api/v1/me/password.")
    return set_password(person, actor, version=version)


def change_own_password(
    person: Person, old: str, new: str, authenticate: Callable[..., object], version: str | None = None
) -> None:
    """Change a person's password, given the current one.

    `authenticate` is Django's, bound to the request, so that wrong guesses are throttled as on the login page.
    """
    must_be_unchanged(person, version)  # First, so that a stale form does not count as a wrong guess.
    _must_have_password(person)
    if new == old:
        raise RequestError("The new password is the same as the current one. Choose another.")
    try:
        validate_password(new, person)
    except ValidationError as error:
        raise RequestError(" ".join(error.messages)) from None
    if not authenticate(username=person.username, password=old):
        raise RequestError("The current password is wrong, so nothing was changed.")
    set_password(person, person.username, new, version=version)


def unlock(person: Person, actor: str, version: str | None = None) -> None:
    """Lift a lock-out that failed logins caused."""
    with transaction.atomic():
        _lock(person, version)
        AccessAttempt.objects.filter(username=person.username).delete()
        events.record("user.unlocked", actor=actor, subject=f"users.{person.username}")
