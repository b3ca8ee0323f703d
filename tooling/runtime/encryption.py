"""Encryption at rest. Everything is encrypted under one random data key, which the secret key wraps."""

import functools
import hashlib
import hmac
import os
import time
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from django.conf import settings
from django.db import transaction

from tooling.core import jsontext
from tooling.core.errors import RequestError
from tooling.models import ChainHead, Installation


def _encrypt(cipher: AESGCM, plain: bytes, aad: str) -> bytes:
    nonce = os.urandom(12)
    return nonce + cipher.encrypt(nonce, plain, aad.encode())


def _decrypt(cipher: AESGCM, stored: bytes | memoryview, aad: str) -> bytes:
    return cipher.decrypt(bytes(stored[:12]), bytes(stored[12:]), aad.encode())


def _wrapping_key(secret_key: str) -> AESGCM:
    return AESGCM(hmac.digest(secret_key.encode(), b"toolcrib", "sha256"))


def wrap(data_key: bytes, secret_key: str) -> bytes:
    """Encrypt the data key under a secret key."""
    return _encrypt(_wrapping_key(secret_key), data_key, "data key")


def unwrap(stored: bytes | memoryview) -> bytes:
    """Decrypt the data key with the configured secret key, or say how to fix a wrong key."""
    try:
        return _decrypt(_wrapping_key(settings.SECRET_KEY), stored, "data key")
    except InvalidTag:
        fix = "Set TOOLCRIB_SECRET_KEY to it, or restore secret.key."
        if (settings.HOME / "secret.key.new").exists():
            fix = "A rotation was cut short: rename secret.key.new in the home to secret.key."
        raise RequestError(f"This database was made with another secret key. {fix}") from None


@functools.cache
def data_key() -> bytes:
    """Return the data key, creating it on first use. A process calls this at start, so later uses need no database."""
    installation = Installation.objects.filter(pk=1).first()
    if installation is None:
        new = os.urandom(32)
        with transaction.atomic():
            made = {"data_key": wrap(new, settings.SECRET_KEY)}
            installation, is_new = Installation.objects.get_or_create(pk=1, defaults=made)
            if is_new:
                ChainHead.objects.create(pk=1, mac=_mac(_derive(new, "chain head"), b""))
    return unwrap(installation.data_key)


def _derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


@functools.cache
def key_for(purpose: str) -> bytes:
    """Derive a key for one purpose from the data key."""
    return _derive(data_key(), purpose)


def _mac(key: bytes, text: bytes) -> str:
    return hashlib.blake2b(text, key=key, digest_size=12).hexdigest()


def mac(purpose: str, text: bytes) -> str:
    """Return a message authentication code for `text`, which only a process with the secret key can make or check."""
    return _mac(key_for(purpose), text)


@functools.lru_cache(maxsize=256)
def _cipher(hour: bytes) -> AESGCM:
    """Return one hour's cipher. A new key each hour keeps the chance of a repeated random nonce negligible."""
    return AESGCM(hmac.digest(key_for("encrypt"), hour, "sha256"))


def encrypt(plain: bytes, aad: str) -> bytes:
    """Encrypt a value. `aad` (associated data) names its row, so that a copy in another row does not decrypt."""
    hour = int(time.time() // 3600).to_bytes(4)
    return hour + _encrypt(_cipher(hour), plain, aad)


def decrypt(stored: bytes | memoryview, aad: str) -> bytes:
    return _decrypt(_cipher(bytes(stored[:4])), stored[4:], aad)


def encrypt_json(value: Any, aad: str) -> bytes:
    return encrypt(jsontext.encode(value), aad)


def decrypt_json(stored: bytes | memoryview, aad: str) -> Any:
    return jsontext.loads(decrypt(stored, aad))


def fingerprint(value: Any) -> str:
    """Hash a JSON value. The hash is keyed, so that a redacted value cannot be found by hashing guesses."""
    return hashlib.blake2b(jsontext.canonical(value), key=key_for("fingerprint"), digest_size=16).hexdigest()
