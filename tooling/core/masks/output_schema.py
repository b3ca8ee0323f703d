"""Keep masked structured content valid against its tool's output schema, since clients reject it otherwise.

Where a marker does not fit, a stand-in does that holds nothing of the value, or else the field is left out.
"""

import re
from collections.abc import Callable
from itertools import count
from typing import Any

from tooling.core.masks.masker import MARKER
from tooling.core.validation import Validator

Field = tuple[str, ...]  # a path on which all the items of an array are one step
# Given the original as text, its masked copy and a serial number, a stand-in returns what to put there.
StandIn = Callable[[str, str, int], Any]

_MOST_FIELDS = 50  # Each costs several validations. Past it, fields are told apart only by their last step.
_LEFT_OUT = object()


class CannotFit(Exception):
    """No masked form of the content is valid."""


def _same_shape(text: str, digit: str, letter: str) -> str:
    letters = re.sub(r"[^\W\d_]", lambda found: letter.upper() if found[0].isupper() else letter, text)
    return re.sub(r"\d", digit, letters)


_FOR_STRINGS: tuple[StandIn, ...] = (
    lambda original, masked, n: masked,
    lambda original, masked, n: f"{masked} {n}",
    lambda original, masked, n: MARKER.sub("***", masked),
    lambda original, masked, n: f"masked{n}@masked.invalid" if "@" in original else "*" * len(original),
    lambda original, masked, n: MARKER.sub("masked", masked),
    lambda original, masked, n: _same_shape(original, "0", "x"),
    lambda original, masked, n: _same_shape(original, "1", "a"),
    lambda original, masked, n: f"https://masked.invalid/{n}",
    lambda original, masked, n: str(n).zfill(len(original)),
    lambda original, masked, n: None,
    lambda original, masked, n: _LEFT_OUT,
)
_FOR_NUMBERS: tuple[StandIn, ...] = (
    lambda original, masked, n: masked,
    lambda original, masked, n: 0,
    lambda original, masked, n: n,
    lambda original, masked, n: 10 ** (len(original.partition(".")[0]) - 1) + n - 1,
    lambda original, masked, n: None,
    lambda original, masked, n: _LEFT_OUT,
)


def fit(original: Any, masked: Any, schema: Any) -> Any:
    """Return the masked content in a form that is as valid as the original was, or raise CannotFit."""
    for formats in (True, False):  # Some clients check formats.
        validator = Validator(schema, formats=formats)
        if validator.accepts(masked):
            return masked
        if validator.accepts(original):
            try:
                return _search(original, masked, validator)
            except RecursionError:
                raise CannotFit from None
    return masked


def _search(original: Any, masked: Any, validator: Validator) -> Any:
    """Start from the original, which is valid, and give one field after another the first stand-in that keeps it so."""
    builder = _Builder(original, masked, steps=None)
    if len(builder.fields) > _MOST_FIELDS:
        builder = _Builder(original, masked, steps=1)
    if len(builder.fields) > _MOST_FIELDS:
        builder = _Builder(original, masked, steps=0)
    for field, stand_ins in list(builder.fields.items()):
        for builder.chosen[field] in stand_ins:
            if (built := builder.build()) is not _LEFT_OUT and validator.accepts(built):
                break
        else:
            raise CannotFit
    return builder.build()


class _Builder:
    """Builds the content with the stand-ins chosen so far, and the original's values in the other fields."""

    def __init__(self, original: Any, masked: Any, steps: int | None) -> None:
        self._original, self._masked, self._steps = original, masked, steps
        self.fields: dict[Field, tuple[StandIn, ...]] = {}
        self.chosen: dict[Field, StandIn] = {}
        self.build()

    def build(self) -> Any:
        self._serials = count(1)
        return self._part(self._original, self._masked, ())

    def _part(self, original: Any, masked: Any, path: Field) -> Any:
        if original == masked:
            return original
        if not isinstance(original, dict | list):
            return self._stand_in(original, masked, path, "string" if isinstance(original, str) else "number")
        if not isinstance(masked, dict | list) or len(masked) != len(original):
            raise CannotFit
        if isinstance(original, list):
            items = (self._part(*pair, (*path, "*")) for pair in zip(original, masked, strict=True))
            return [item for item in items if item is not _LEFT_OUT]
        assert isinstance(masked, dict)
        built: dict[str, Any] = {}
        for (key, item), (masked_key, masked_item) in zip(original.items(), masked.items(), strict=True):
            item = self._part(item, masked_item, (*path, key if key == masked_key else "*"))
            shown = key if key == masked_key else self._stand_in(key, masked_key, path, "key")
            if isinstance(shown, str) and item is not _LEFT_OUT:
                built[f"{shown} {len(built) + 1}" if shown in built else shown] = item
        return built

    def _stand_in(self, original: Any, masked: Any, path: Field, role: str) -> Any:
        field = (role, *(path if self._steps is None else path[len(path) - self._steps :]))
        self.fields[field] = _FOR_NUMBERS if role == "number" else _FOR_STRINGS
        stand_in = self.chosen.get(field)
        return stand_in(str(original), str(masked), next(self._serials)) if stand_in else original
