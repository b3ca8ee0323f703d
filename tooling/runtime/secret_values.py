"""Resolve `${...}` references to their live values, and build the ledger's redactor and the agent's masker.

The redactor always knows the configuration's secrets, and the upstreams' own current OAuth tokens. It knows a person's
secrets only within a scope, which is one call, read or sync, so the number of people costs it nothing.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from django.conf import settings
from dotenv import dotenv_values

from tooling.core import secret_detection
from tooling.core.config_schema import REFERENCE, Spec
from tooling.core.errors import NotSent
from tooling.core.masks import Masker, SecretForms, configured, secret_forms
from tooling.core.redaction import Redactor
from tooling.core.snapshot import ConfigSnapshot
from tooling.core.tool_secrets import ListingRedactor
from tooling.runtime.cache import Cache

S = TypeVar("S", bound=Spec)
_DOTENV = settings.HOME / ".env"
_resolved: Cache[Any] = Cache("credentials", 1024)
_redactors: Cache[Redactor] = Cache("redactor", 2)
_known: set[str] = set()  # A configured secret that was rotated away may still work, so none is forgotten.
_credential_forms: Cache[SecretForms] = Cache("masker", 2)
_credentials: set[str] = set()  # those of the configured values that no agent may receive


class Scope(set[str]):
    """A person's values, which the ledger redacts. The agent may still receive those that are `ordinary`."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        super().__init__()
        self.ordinary: set[str] = set()
        self.add_ordinary(values)

    def add_ordinary(self, values: Iterable[str]) -> None:
        """Add values that only the ledger hides, such as a user name."""
        added = set(values) - self
        self.ordinary |= added
        self.update(added)

    def add_credentials(self, values: set[str]) -> None:
        self.ordinary -= values
        self.update(values)


_scope: ContextVar[Scope | None] = ContextVar("secrets", default=None)


class _OAuthTokens:
    """The secrets in the upstreams' own OAuth records: each record's present ones, and those just before."""

    def __init__(self) -> None:
        self._by_record: dict[str, tuple[frozenset[str], frozenset[str]]] = {}
        self.version = 0

    def replace(self, record: str, secrets: frozenset[str]) -> None:
        present, _ = self._by_record.get(record, (frozenset[str](), None))
        if secrets and secrets != present:
            self._by_record[record] = secrets, present
            self.version += 1

    def all(self) -> set[str]:
        return set().union(*itertools.chain.from_iterable(self._by_record.copy().values()))


oauth_tokens = _OAuthTokens()


def _dotenv_stamp() -> tuple[int, int] | None:
    """Return what changes when `.env` does, or None if there is no such file."""
    try:
        stat = _DOTENV.stat()
    except FileNotFoundError:
        return None
    return stat.st_mtime_ns, stat.st_size


def _stamp_for(snapshot: ConfigSnapshot) -> tuple[int, int] | None:
    return _dotenv_stamp() if snapshot.variables else None


@functools.lru_cache(maxsize=1)
def _dotenv(stamp: tuple[int, int] | None) -> dict[str, str | None]:
    return dotenv_values(_DOTENV, encoding="utf-8-sig", interpolate=False) if stamp else {}


def variable(name: str) -> str:
    """Return a variable's value. `.env` wins over the environment, which cannot change without a restart."""
    try:
        return _dotenv(_dotenv_stamp()).get(name) or os.environ.get(name, "")
    except UnicodeDecodeError:
        raise NotSent("The file .env in the home is not UTF-8. Save it as UTF-8.") from None


def _fill(snapshot: ConfigSnapshot, value: Any, personal: Mapping[str, str]) -> Any:
    def look_up(found: Any) -> str:
        if found["person"]:
            return personal.get(found["person"], str(found[0]))
        text = (
            snapshot.secrets.get(found["secret"])
            if found["secret"]
            else variable(found["variable"]) or found["default"]
        )
        if text is None:
            raise NotSent(f"{found[0]} is not set. Set it in the environment, or in .env in the home.")
        return str(text)

    if isinstance(value, str):
        return REFERENCE.sub(look_up, value)
    if isinstance(value, Spec):
        return value.model_copy(update=_fill(snapshot, dict(value), personal))
    if isinstance(value, dict):
        return {key: _fill(snapshot, item, personal) for key, item in value.items()}
    return [_fill(snapshot, item, personal) for item in value] if isinstance(value, list) else value


def resolve(snapshot: ConfigSnapshot, entry: str, spec: S) -> S:
    """Return the spec of an entry, named as in `upstreams.billing`, with its references filled in."""
    resolved: S = _resolved.make((snapshot.serial, entry, _stamp_for(snapshot)), lambda: _fill(snapshot, spec, {}))
    return resolved


def resolve_for(snapshot: ConfigSnapshot, spec: S, personal: Mapping[str, str]) -> S:
    """Return a spec with its references filled in, `${person:NAME}` too. The result is not cached."""
    resolved: S = _fill(snapshot, spec, personal)
    return resolved


def spellings(secret: str) -> set[str]:
    """Return the secret, and also without its scheme if it is a header's credential."""
    return {secret, secret.partition(" ")[2]} if secret.count(" ") == 1 else {secret}


def learn(secret: str) -> None:
    """Redact this secret from now on."""
    _known.update(spellings(secret))


def open_scope(secrets: Iterable[str] = ()) -> None:
    """Start a scope, which lasts for the rest of the current task and is shared with what that starts."""
    _scope.set(Scope(secrets))


def scope() -> Scope:
    """Return the secrets of the current scope, to add to. Outside any scope, what is added is not kept."""
    secrets = _scope.get()
    return Scope() if secrets is None else secrets


def redactor(snapshot: ConfigSnapshot, scoped: set[str] | None = None) -> Redactor:
    """Return a redactor for the shared secrets, and for those of `scoped` or else of the current scope."""
    key = snapshot.serial, _stamp_for(snapshot), len(_known), oauth_tokens.version
    shared = _redactors.make(key, lambda: _redactor(snapshot))
    scoped = scoped or _scope.get()
    return shared.extended(scoped.copy()) if scoped else shared


def masker(snapshot: ConfigSnapshot, kinds: frozenset[str] = frozenset(), scoped: Scope | None = None) -> Masker:
    """Return a masker for these kinds, the shared credentials, and those of `scoped` or else of the current scope."""
    key = snapshot.serial, _stamp_for(snapshot), oauth_tokens.version
    forms = _credential_forms.make(key, lambda: secret_forms(_shared_credentials(snapshot)))
    if scoped := scoped or _scope.get():
        forms = {**forms, **secret_forms(scoped - scoped.ordinary)}
    return Masker(forms, kinds)


def _shared_credentials(snapshot: ConfigSnapshot) -> set[str]:
    """Return the configuration's credentials, known by a variable's name or value, or by where it is used."""
    with contextlib.suppress(NotSent):
        for name in snapshot.variables:
            _credentials.update(configured.in_variable(name, variable(name)))
    for name, value in snapshot.secrets.items():
        _credentials.update(configured.in_stored(name, value))
    for kind, entries in (("upstreams", snapshot.upstreams), ("notices", snapshot.notices)):
        for spec in entries.values():
            with contextlib.suppress(NotSent):
                _credentials.update(configured.in_entry(kind, _fill(snapshot, spec, {}).model_dump(exclude_none=True)))
    return _credentials | oauth_tokens.all()


def listing_redactor(snapshot: ConfigSnapshot) -> ListingRedactor:
    """Return the redactor for the definitions that upstreams list."""
    redactor(snapshot)  # which learns the snapshot's secrets
    configured = [value for spec in snapshot.upstreams.values() for value in spec.headers.values()]
    with contextlib.suppress(NotSent):
        configured += map(variable, snapshot.variables)
    return ListingRedactor(_known | oauth_tokens.all() | scope(), [*configured, *snapshot.secrets.values()])


def _redactor(snapshot: ConfigSnapshot) -> Redactor:
    try:
        values = [
            value for name in snapshot.variables if secret_detection.must_redact_variable(name, value := variable(name))
        ]
    except NotSent:
        values = []
    stored = [value for name, value in snapshot.secrets.items() if secret_detection.must_redact_stored(name, value)]
    for secret in (*values, *stored, settings.SECRET_KEY):
        learn(secret)
    return Redactor(_known | oauth_tokens.all())
