"""Find the values of a call that need a source: its targets, and the links in any argument."""

import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.core.provenance import tokens
from tooling.core.redaction import masking

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TARGET_WORDS = frozenset(
    """to cc bcc recipient email address participant attendee invitee member user username assignee reviewer owner
    channel url uri link host domain webhook phone account iban destination id repo repository branch path""".split()  # noqa: SIM905
)
_TARGET_FORMATS = ("email", "idn-email", "uri", "iri", "url", "hostname")


class Kind(StrEnum):
    TARGET = "target"
    LINK = "link"
    ADDRESS = "address"  # An address outside the targets is shown with its source, but needs none.


class Value(NamedTuple):
    path: str  # where it stands in the arguments
    text: str
    kind: Kind

    @property
    def token(self) -> str:
        return tokens.comparable(self.text)


class Leaf(NamedTuple):
    path: str
    text: str
    is_selected: bool  # One of the paths leads to it, or to something that holds it.
    is_key: bool = False


def leaves(value: Any, paths: Sequence[str] = ()) -> Iterator[Leaf]:
    """Yield each key, string, number and boolean inside a value. Paths are as for `redact`."""
    pending: list[tuple[str, Any, Sequence[str], bool]] = [("", value, masking.normalised_paths(tuple(paths)), False)]
    while pending:
        path, part, routes, is_selected = pending.pop()
        is_selected = is_selected or "" in routes
        if isinstance(part, dict):
            yield from (Leaf(path, key, is_selected, is_key=True) for key in part)
            for key, item in reversed(part.items()):
                below = masking.paths_below(routes, key) if routes else routes
                pending.append((f"{path}.{key}" if path else key, item, below, is_selected))
        elif isinstance(part, list):
            for number in reversed(range(len(part))):
                below = [*routes, *masking.paths_below(routes, str(number))] if routes else routes
                pending.append((f"{path}[{number}]", part[number], list(set(below)), is_selected))
        elif part is not None and part != "":
            yield Leaf(path, _as_text(part), is_selected)


def _as_text(part: Any) -> str:
    if isinstance(part, float) and part.is_integer():
        return str(int(part))
    return str(part) if isinstance(part, str) or type(part) is int else jsontext.dumps(part)


def find_in_arguments(arguments: Json, targets: Sequence[str]) -> list[Value]:
    """Return the targets, links and addresses of a call. A repeated value is listed once, as the first of these."""
    found: list[Value] = []
    for leaf in leaves(arguments, targets):
        is_target = leaf.is_selected and (not leaf.is_key or tokens.is_address(leaf.text))
        if is_target:
            found += (Value(leaf.path, text, Kind.TARGET) for text in tokens.recipients(leaf.text))
        if tokens.may_have_link_or_address(leaf.text):
            found += (Value(leaf.path, text, Kind.LINK) for text in tokens.links(leaf.text))
            found += (Value(leaf.path, text, Kind.ADDRESS) for text in tokens.addresses(leaf.text))
    distinct: dict[str, Value] = {}
    for value in sorted(found, key=lambda value: list(Kind).index(value.kind)):
        distinct.setdefault(value.token, value)
    return list(distinct.values())


def without_plain_parts(value: Any) -> Any:
    """Return a value with None for each part that can hold no link or address. It is much quicker to search."""
    if isinstance(value, str):
        return value if tokens.may_have_link_or_address(value) else None
    if isinstance(value, list):
        items = [without_plain_parts(item) for item in value]
        return items if any(items) else None
    if isinstance(value, dict):
        members = ((key, without_plain_parts(item)) for key, item in value.items())
        return {key: item for key, item in members if item or tokens.may_have_link_or_address(key)} or None
    return None


def suggested_targets(schema: Any, prefix: str = "") -> list[str]:
    """Return the paths of a tool's arguments that, by their names and formats, say to whom or on what."""
    if not isinstance(schema, dict) or prefix.count(".") > 3:
        return []
    found: list[str] = []
    for variant in _variants(schema):
        properties = variant.get("properties")
        for name, inner in properties.items() if isinstance(properties, dict) else ():
            below = suggested_targets(inner, f"{prefix}{name}.")
            found += below or ([prefix + name] if _looks_like_target(name, inner) else [])
    return list(dict.fromkeys(found))


def _variants(schema: Any, depth: int = 0) -> Iterator[Json]:
    """Yield a schema, its alternatives, and the schemas of its items."""
    if isinstance(schema, dict) and depth < 4:
        yield schema
        alternatives = (schema.get(key) for key in ("anyOf", "oneOf", "allOf"))
        for inner in (schema.get("items"), *(one for some in alternatives if isinstance(some, list) for one in some)):
            yield from _variants(inner, depth + 1)


def _looks_like_target(name: str, schema: Any) -> bool:
    variants = list(_variants(schema))
    if any(variant.get("type") == "boolean" or "enum" in variant for variant in variants):
        return False
    last_word = "".join(_WORD.findall(name)[-1:]).lower()
    is_named_so = not _TARGET_WORDS.isdisjoint((last_word, last_word.removesuffix("s"), last_word.removesuffix("es")))
    return is_named_so or any(variant.get("format") in _TARGET_FORMATS for variant in variants)
