"""Tell which configured values are credentials, which no agent may receive.

The ledger redacts whatever may be a secret. This test is narrower, since an agent that cannot read a folder, a host
or a user name in a result cannot use it in its next call.
"""

import re

from tooling.core import secret_detection
from tooling.core.jsontext import Json

_ORDINARY_NAME = re.compile(
    r"(user(_?name)?|login|e?mail|dir(ectory)?|folder|path|file|root|home|region|zone|port|host(name)?|domain|server"
    r"|endpoint|name|(^|[_-])id|project|bucket|org|team|tenant|account|workspace|repo|branch|database|schema|model"
    r"|version|(^|[_-])(db|tz))s?$",
    re.IGNORECASE,
)
_PATH = re.compile(r"(~|\.{0,2})/[^+=]*|[A-Za-z]:[\\/].*")
_BASE64_KEY = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z0-9/]{32,}")
_WORD_AND_NUMBER = re.compile(r"(?<![^\W_])[A-Za-z][a-z]{1,13}\d{0,4}(?![^\W_])")  # as in a user name
_SCHEME = re.compile(r"^(bearer|basic|token|bot|api-?key) +", re.IGNORECASE)
_PLACE = re.compile(r"upstreams\.[^.]+\.(headers|env)\.(.+?)_*")
_FIELD = re.compile(r"""([\w-]+)"?\s*[=:]\s*"?([^\s";,]+)""")


def _is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value)) and not (_BASE64_KEY.fullmatch(value) and value.count("/") < 4)


def _is_random(value: str) -> bool:
    return secret_detection.looks_generated(_WORD_AND_NUMBER.sub("", value)) and not secret_detection.is_plain(value)


def in_variable(name: str, value: str) -> set[str]:
    """Return the credentials in a named value: all of it, the secret parts of an address or of settings, or none."""
    is_named = secret_detection.names_a_secret(name)
    if _is_path(value):
        return set()
    parts = {text for key, text in _FIELD.findall(value) if secret_detection.names_a_secret(key) and not _is_path(text)}
    if "://" in value:
        parts = set(secret_detection.extract("", "", {"args": [value]})[1].values())
        return parts | {value} if is_named else parts
    if is_named or _SCHEME.match(value) or (_is_random(value) and not parts and not _ORDINARY_NAME.search(name)):
        parts.add(_SCHEME.sub("", value))
    return parts


def in_stored(name: str, value: str) -> set[str]:
    """Return the credentials in a stored secret, which is named after its place in the configuration."""
    place = _PLACE.fullmatch(name)
    return in_variable(place[2] if place else "secret", value)


def in_entry(kind: str, entry: Json) -> set[str]:
    """Return the credentials in an entry whose references are filled in, judged by where each value stands."""
    _, found = secret_detection.extract(kind, "entry", entry)
    credentials: set[str] = set()
    for name, value in found.items():
        place = _PLACE.fullmatch(name)
        # A value that only looks generated was judged by its own variable's name, which may say that it is an id.
        if not place or secret_detection.names_a_secret(place[2]) or _SCHEME.match(value) or "://" in value:
            credentials |= in_stored(name, value)
    return credentials
