"""The sign-in of `toolcrib connect`, which ends in a personal key for one machine.

A consent stores nothing. Its code is encrypted and holds the id that the key will have, so one code makes one key.
"""

import base64
import hashlib
import hmac
import time

from cryptography.exceptions import InvalidTag
from django.conf import settings
from django.db import IntegrityError, transaction

from tooling.accounts import credentials, sign_ins
from tooling.config import snapshot_store
from tooling.core import ids
from tooling.core.errors import RequestError
from tooling.models import Credential, Person
from tooling.models.accounts import CredentialKind
from tooling.runtime import encryption

CLIENT = "toolcrib connect"
_REFUSED = "That code is wrong, expired or used. Run `toolcrib connect` again."


def consent(person: Person, agent: str, machine: str, challenge: str) -> str:
    """Return a code, for which the program that knows the PKCE challenge's verifier gets a key."""
    credentials.require_may_act_as(snapshot_store.get_fresh(), person, agent)
    grant = {
        "key": ids.new("key"),
        "person": person.username,
        "agent": agent,
        "machine": machine,
        "challenge": challenge,
        "expires": time.time() + settings.SIGN_IN_CODE_SECONDS,
    }
    return base64.urlsafe_b64encode(encryption.encrypt_json(grant, CLIENT)).decode()


def exchange(code: str, verifier: str) -> tuple[Credential, str]:
    """Issue the key that a code stands for, and return it with its token."""
    try:
        grant = encryption.decrypt_json(base64.urlsafe_b64decode(code), CLIENT)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    except (ValueError, InvalidTag):
        raise RequestError(_REFUSED) from None
    if not hmac.compare_digest(challenge, grant["challenge"]) or grant["expires"] < time.time():
        raise RequestError(_REFUSED)
    name, agent = grant["person"], grant["agent"]
    label = f"{CLIENT} on {grant['machine']}" if grant["machine"] else CLIENT
    try:
        with transaction.atomic():
            key, token = credentials.issue_row(
                CredentialKind.AGENT, agent, name, label=label, user=name, id=grant["key"]
            )
            sign_ins.record_allowed(key, name, CLIENT, "127.0.0.1")
    except IntegrityError:
        raise RequestError(_REFUSED) from None
    return key, token
