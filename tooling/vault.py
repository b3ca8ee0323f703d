"""Encryption at rest. One random data key does the work, and the secret key only encrypts that."""

import functools
import hmac
import os
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from django.conf import settings

from tooling.core import jsontext
from tooling.core.errors import Problem
from tooling.models import Installation


def _encrypt(key: bytes, plain: bytes, owner: str) -> bytes:
    nonce = os.urandom(12)
    return nonce + AESGCM(key).encrypt(nonce, plain, owner.encode())


def _decrypt(key: bytes, stored: bytes | memoryview, owner: str) -> bytes:
    return AESGCM(key).decrypt(bytes(stored[:12]), bytes(stored[12:]), owner.encode())


def wrap(data_key: bytes, secret_key: str) -> bytes:
    return _encrypt(hmac.digest(secret_key.encode(), b"toolcrib", "sha256"), data_key, "data key")


@functools.cache
def data_key() -> bytes:
    """Made on first use. A process calls this as it starts, so that later uses need no database."""
    made = {"data_key": wrap(os.urandom(32), settings.SECRET_KEY)}
    stored = Installation.objects.get_or_create(pk=1, defaults=made)[0].data_key
    try:
        return _decrypt(hmac.digest(settings.SECRET_KEY.encode(), b"toolcrib", "sha256"), stored, "data key")
    except InvalidTag:
        raise Problem(
            "This database was made with another secret key. Set TOOLCRIB_SECRET_KEY to it, or restore secret.key."
        ) from None


@functools.cache
def key_for(purpose: str) -> bytes:
    return hmac.digest(data_key(), purpose.encode(), "sha256")


def encrypt(plain: bytes, owner: str) -> bytes:
    """`owner` names the row, so that a value copied to another row does not open."""
    return _encrypt(hmac.digest(key_for("encrypt"), owner.encode(), "sha256"), plain, owner)


def decrypt(stored: bytes | memoryview, owner: str) -> bytes:
    return _decrypt(hmac.digest(key_for("encrypt"), owner.encode(), "sha256"), stored, owner)


def lock(value: Any, owner: str) -> bytes:
    return encrypt(jsontext.encode(value), owner)


def unlock(stored: bytes | memoryview, owner: str) -> Any:
    return jsontext.loads(decrypt(stored, owner))


def fingerprint(value: Any) -> str:
    """Keyed, so that a redacted value cannot be found by hashing guesses."""
    return hmac.digest(key_for("fingerprint"), jsontext.canonical(value), "sha256")[:16].hex()
