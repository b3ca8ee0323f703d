"""The SDK's OAuth records for upstreams, kept as encrypted secrets that every process shares."""

import re
from datetime import timedelta

from django.utils import timezone
from mcp.client.oauth import StoreKey

from tooling.core import jsontext
from tooling.core.redaction import secret_name
from tooling.models import Secret
from tooling.models.connections import oauth_prefix
from tooling.runtime import concurrency, encryption, group_commit, secret_values

_TEXT_FIELD = re.compile(r'"(\w+)":\s*("(?:[^"\\]|\\.)+")')


class TokenStore:
    """Implements the SDK's `OAuthStore` on the table of secrets."""

    async def get(self, key: StoreKey, /) -> str | None:
        record = await concurrency.run_db(self._read, _name(key))
        _register_secrets(key, record)
        return record

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        _register_secrets(key, value)
        name = _name(key)  # The record may not exist yet, so its name is locked, and not its row.
        return await group_commit.commit_locked([name], lambda: self._swap(name, expected, value, ttl))

    def _read(self, name: str) -> str | None:
        row = Secret.objects.filter(name=name).exclude(expires_at__lt=timezone.now()).first()
        return row and encryption.decrypt_json(row.value, name)  # type: ignore[return-value]

    def _swap(self, name: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
        """Replace or delete a record if it still has the expected value, and return whether it did."""
        if self._read(name) != expected:
            return False
        Secret.objects.filter(name=name).delete()
        if value is not None:
            expires_at = timezone.now() + timedelta(seconds=ttl) if ttl else None
            Secret.objects.create(name=name, value=encryption.encrypt_json(value, name), expires_at=expires_at)
        return True


def _personal_prefix(key: StoreKey) -> str:
    """Return the prefix of a record that belongs to a person's connection, or "" for any other."""
    upstream, _, connection_id = key.context.user_id.partition("/") if key.context else ("", "", "")
    return oauth_prefix(upstream, connection_id) if connection_id else ""


def _name(key: StoreKey) -> str:
    return f"{_personal_prefix(key) or 'oauth.'}{key}"


def secrets_in(record: str | None) -> frozenset[str]:
    """Return the tokens and client secrets in one of the SDK's records."""
    fields = _TEXT_FIELD.findall(record or "")
    return frozenset(jsontext.loads(quoted) for name, quoted in fields if secret_name(name))


def _register_secrets(key: StoreKey, record: str | None) -> None:
    """Give a record's tokens to the redactor. Every token passes here before it is used."""
    secrets = secrets_in(record)
    if key.context and not _personal_prefix(key):
        secret_values.oauth_tokens.replace(str(key), secrets)
    secret_values.scope().update(secrets)
