"""Find the secrets that were typed into a configuration entry, so that they can be stored encrypted."""

import re
from collections.abc import Callable

from tooling.core import jsontext
from tooling.core.config_schema import LITERAL_DOLLAR, REFERENCE
from tooling.core.jsontext import Json
from tooling.core.redaction import secret_name

_PLAIN_HEADERS = re.compile(r"accept(-\w+)?|content-type|user-agent|.*-version", re.IGNORECASE)
_PLAIN_VALUE = re.compile(r".{0,7}|[A-Za-z]{1,12}|[\d.:]{1,15}|(~|\.{0,2}/|[A-Za-z]:\\)[^@=?+]*|https?://[^@?/]*/?")
_RUN = re.compile(r"[^\W_]+")
# A word, a small number, or a short code such as "4o" or "v2".
_ORDINARY_RUN = re.compile(r"[a-z]{1,14}|[A-Z]{1,14}|([A-Z][a-z]{2,13})+|\d{1,4}|[a-z\d]{1,3}")
_CREDENTIAL_HEADER = re.compile(r"auth|pass|secret|token|key|\bpin\b", re.IGNORECASE)
_AUTH_SCHEME = re.compile(r"(bearer|basic|token) ", re.IGNORECASE)
_SECRET_WORD = re.compile(r"(^|[_-])(key|pat|pass|sig|signature|code|auth|dsn)$", re.IGNORECASE)
_PASSWORD = re.compile(r"(?P<before>://[^/@:]*:|://(?=[^/@:]{16,}@))(?P<secret>[^/@]+)(?=@)")
_QUERY = re.compile(r"(?P<before>[?&](?P<name>[^=&\0]+)=)(?P<secret>[^&#]+)")
_LONG_TOKEN = re.compile(r"(?P<before>/)(?P<secret>(?=[\w=-]*\d)(?=[\w=-]*[A-Za-z])[\w=-]{24,})(?=[/?]|$)")
_NAMED_VALUE = re.compile(r"(?P<before>-{0,2}(?P<name>[\w-]+)(=|: ?))(?P<secret>(?!//).+)")
_JSON_FIELD = re.compile(r'(?P<before>"(?P<name>[\w-]+)\\?"\s*:\s*\\?")(?P<secret>(?:[^"\\]|\\[^"])+)')
_RANDOM_RUN = re.compile(r"(?<![^\W_])(?=[^\W_]*\d)(?=[^\W_]*[A-Za-z])[^\W_]{20}")
_REFERENCE_OR_NUL = re.compile(rf"{REFERENCE.pattern}|\0")

Hide = Callable[[str, str], str]


def names_a_secret(name: str) -> bool:
    """Return whether the name of a variable, a flag or a parameter says that its value is a secret."""
    return secret_name(name) or bool(_SECRET_WORD.search(name))


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable's value is a secret: its name says so, or the value is not plain."""
    return bool(value) and (names_a_secret(name) or not _PLAIN_VALUE.fullmatch(value))


def is_plain(value: str) -> bool:
    """Return whether the value is just a word, a number, a path or a bare address."""
    return bool(_PLAIN_VALUE.fullmatch(value))


def is_ordinary(value: str) -> bool:
    """Return whether the value is a few ordinary words, such as `production`, `us-east-1` or `issues, repos`."""
    for item in value.split(","):
        runs = _RUN.findall(item)
        if len(runs) > 3 or not all(map(_ORDINARY_RUN.fullmatch, runs)):
            return False
    return not _AUTH_SCHEME.match(value)


def looks_generated(value: str) -> bool:
    """Return whether the value holds a long run of characters that is no word, as a generated credential does."""
    return any(len(run) >= 8 and not _ORDINARY_RUN.fullmatch(run) for run in _RUN.findall(value))


def is_secret_header(name: str, value: str) -> bool:
    """Return whether a header's value is a secret: its name says so, or it is more than a few ordinary words."""
    if _PLAIN_HEADERS.fullmatch(name):
        return False
    return names_a_secret(name) or bool(_CREDENTIAL_HEADER.search(name)) or not is_ordinary(value)


def must_redact_variable(name: str, value: str) -> bool:
    """Return whether a variable's value is masked wherever it turns up. Ordinary words are not, even if encrypted."""
    return is_secret(name, value) and (names_a_secret(name) or not is_ordinary(value))


def must_redact_stored(name: str, value: str) -> bool:
    """Return whether a stored value is masked wherever it turns up. The first release stored every header's value."""
    place = re.fullmatch(r"upstreams\.[^.]+\.(headers|env)\.(.+?)_*", name)
    if place is None:
        return True
    return is_secret_header(place[2], value) if place[1] == "headers" else must_redact_variable(place[2], value)


def extract(kind: str, name: str, entry: Json) -> tuple[Json, dict[str, str]]:
    """Return the entry with each secret replaced by `${secret:NAME}`, and those secrets by name."""
    found: dict[str, str] = {}
    written = jsontext.dumps(entry)

    def hide(place: str, value: str) -> str:
        """Record a secret under a name made from its place in the entry, and return the reference to it."""
        if any(reference[0] != LITERAL_DOLLAR for reference in REFERENCE.finditer(value)):
            return value
        secret = f"{kind}.{name}.{place}".replace("}", "")
        while secret in found or f"${{secret:{secret}}}" in written:  # An edit may have moved the place's old secret.
            secret += "_"
        found[secret] = value.replace(LITERAL_DOLLAR, "$")
        return f"${{secret:{secret}}}"

    entry = dict(entry)
    for key in ("url", "openapi", "http", "webhook", "secret"):
        if key in entry and (key != "openapi" or "://" in entry[key]):
            entry[key] = hide(key, entry[key]) if kind == "notices" else _in_address(key, entry[key], hide)
    if "headers" in entry:
        entry["headers"] = {
            key: hide(f"headers.{key}", value) if is_secret_header(key, value) else value
            for key, value in entry["headers"].items()
        }
    if isinstance(entry.get("env"), dict):
        entry["env"] = {k: hide(f"env.{k}", v) if is_secret(k, v) else v for k, v in entry["env"].items()}
    if "args" in entry:
        pairs = enumerate(zip(["", *entry["args"]], entry["args"], strict=False))
        entry["args"] = [_in_argument(f"args.{index}", before, value, hide) for index, (before, value) in pairs]
    if secret := entry.get("oauth", {}).get("client_secret"):
        entry["oauth"] = entry["oauth"] | {"client_secret": hide("oauth.client_secret", secret)}
    return entry, found


def _in_address(place: str, url: str, hide: Hide) -> str:
    """Hide the secrets in a URL. References are swapped for NUL meanwhile, since they hold colons and slashes."""
    originals = (found[0] for found in _REFERENCE_OR_NUL.finditer(url))
    hidden = _in_bare_address(
        place, _REFERENCE_OR_NUL.sub("\0", url), lambda at, text: text if "\0" in text else hide(at, text)
    )
    return re.sub("\0", lambda _: next(originals), hidden)


def _in_bare_address(place: str, url: str, hide: Hide) -> str:
    """Hide long tokens in the path, the password, and query parameters with secret names."""
    start, mark, query = url.partition("?")
    count = iter(range(len(url)))
    start = _LONG_TOKEN.sub(
        lambda m: m[0] if m.string[m.start() - 1] == "/" else "/" + hide(f"{place}.{next(count)}", m["secret"]), start
    )
    start = _PASSWORD.sub(lambda m: m["before"] + hide(f"{place}.password", m["secret"]), start)
    return start + _in_fields(_QUERY, place, mark + query, hide)


def _in_fields(field: re.Pattern[str], place: str, text: str, hide: Hide) -> str:
    """Hide the value of each field that the pattern finds, if its name marks it as a secret."""
    return field.sub(
        lambda m: m["before"] + hide(f"{place}.{m['name']}", m["secret"]) if names_a_secret(m["name"]) else m[0], text
    )


def _in_argument(place: str, before: str, value: str, hide: Hide) -> str:
    """Hide the secrets in one command-line argument. `before` is the argument that precedes it."""
    if (
        before.startswith("-")
        and "=" not in before
        and not value.startswith("-")
        and names_a_secret(before.lstrip("-"))
    ):
        return hide(place, value)
    named = _NAMED_VALUE.fullmatch(value)
    if named and names_a_secret(named["name"]):
        return named["before"] + hide(place, named["secret"])
    if named and value.startswith("-") and not named["secret"].startswith("-"):  # as in --env=TOKEN=value
        return named["before"] + _in_argument(place, "", named["secret"], hide)
    if re.fullmatch(r"\w[\w-]*", value) and _RANDOM_RUN.search(value):  # a key with no name before it
        return hide(place, value)
    value = _in_fields(_JSON_FIELD, place, value, hide)
    return _in_address(place, value, hide) if "://" in value else value
