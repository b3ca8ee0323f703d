"""Render a JSON value exactly. A large one is folded, so that its small parts are still seen beside its large ones."""

from collections.abc import Iterator
from typing import Any

from django.template.defaultfilters import pluralize

from console.templatetags.console import as_json, plain
from tooling.core import jsontext

ROOM = 100_000  # for one value, in characters of HTML
_NESTING = 4  # Deeper values are shown as JSON, which still fits on a phone.
_LIST_ITEMS = 100
_ROW = 60  # the markup of one member
_LEAST_ROOM = 400  # for a member of a folded value
_ROWS = 1000  # Further top-level members are only named.
_EXCERPT = 1500  # the most characters shown of a folded text


def _sizes(value: Any) -> Iterator[int]:
    """Yield about how much HTML each part of a value takes. Nothing large is rendered to find out."""
    if isinstance(value, str):
        yield len(value) if len(value) > ROOM else len(plain(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield _ROW
            yield from _sizes(key)
            yield from _sizes(item)
    elif isinstance(value, list):
        for item in value:
            yield _ROW if len(value) <= _LIST_ITEMS else 1
            yield from _sizes(item)
    else:
        yield len(str(value))


def _size(value: Any, room: int) -> int:
    """Return about how much HTML a value takes, or any number above `room` if it takes more."""
    total = 0
    for size in _sizes(value):
        if (total := total + size) > room:
            break
    return total


def is_large(value: Any) -> bool:
    return _size(value, ROOM) > ROOM


def html(value: Any) -> str:
    """Render a value, folded if it is large."""
    return _within(value, 0, ROOM)


def _members(rows: list[tuple[str, str]]) -> str:
    return f'<dl class="members">{"".join(f"<div><dt>{name}</dt><dd>{item}</dd></div>" for name, item in rows)}</dl>'


def _position(number: int) -> str:
    return f"<small>[{number}]</small>"


def _whole(value: Any, depth: int) -> str:
    """Render a value as nested definition lists."""
    if isinstance(value, str):
        return f'<span class="string">{plain(value)}</span>'
    if isinstance(value, dict) and value and depth < _NESTING:
        return _members([(plain(key), _whole(item, depth + 1)) for key, item in value.items()])
    if isinstance(value, list) and 0 < len(value) <= _LIST_ITEMS and depth < _NESTING:
        return _members([(_position(number), _whole(item, depth + 1)) for number, item in enumerate(value)])
    return f'<span class="literal">{as_json(value) if isinstance(value, dict) else plain(jsontext.dumps(value))}</span>'


def _within(value: Any, depth: int, room: int) -> str:
    """Render a value in about this much HTML."""
    if _size(value, room) <= room:
        return _whole(value, depth)
    if isinstance(value, str):
        return f'<span class="string">{folded_text(value, room)}</span>'
    if not isinstance(value, dict | list):
        return _whole(value, depth)
    has_room = depth < _NESTING and len(value) <= min(room // _LEAST_ROOM, _LIST_ITEMS)
    if isinstance(value, dict) and (has_room or depth == 0):
        keys = list(value)
        names = [folded_text(key, _LEAST_ROOM) for key in keys[:_ROWS]]
        shown = _sharing([value[key] for key in keys[:_ROWS]], depth, room)
        return _members(list(zip(names, shown, strict=True))) + _only_named(keys[_ROWS:])
    if has_room:
        return _members([(_position(number), item) for number, item in enumerate(_sharing(list(value), depth, room))])
    kind = "An object of {:,} key{}" if isinstance(value, dict) else "A list of {:,} item{}"
    title = kind.format(len(value), pluralize(len(value)))
    return f'<small>{title}:</small> <span class="literal">{folded_text(jsontext.dumps(value), room)}</span>'


def _sharing(items: list[Any], depth: int, room: int) -> list[str]:
    """Render members in a shared room. The small ones take what they need, and the large ones share the rest."""
    cap = max(room // len(items) * 10, _LEAST_ROOM)  # Measuring each against the whole room would be quadratic.
    sizes = [_size(item, min(cap, room)) for item in items]
    shown = [""] * len(items)
    for done, index in enumerate(sorted(range(len(items)), key=sizes.__getitem__)):
        share = max(min(room // (len(items) - done), cap), _LEAST_ROOM)
        shown[index] = _within(items[index], depth + 1, share)
        room -= min(sizes[index], share)
    return shown


def _only_named(keys: list[str]) -> str:
    if not keys:
        return ""
    note = f'<mark class="folded">{len(keys):,} more key{pluralize(len(keys))}, with the values folded:</mark>'
    return f'<p>{note} <span class="literal">{plain(jsontext.dumps(keys))}</span></p>'


def folded_text(text: str, room: int = ROOM) -> str:
    """Escape a text. If it does not fit, give its start and its end, and say how much lies between."""
    if _size(text, room) <= room:
        return plain(text)
    third = min(room, _EXCERPT, len(text) - 1) // 3
    while third > 1 and len(plain(text[: 2 * third] + text[-third:])) > room:  # An invisible character takes about 60.
        third //= 2
    start, end = text[: 2 * third], text[len(text) - third :]
    note = f"{len(text) - 3 * third:,} of {len(text):,} characters are folded"
    return f'{plain(start)}<mark class="folded">{note}</mark>{plain(end)}'
