"""CEL's extension functions and our own, each behind a check of its arguments' types.

The library's are in Python and check nothing, so `lowerAscii` would take a list and join it. A condition must
fail on such a value, because a deny rule that gave false would let the call run.
"""

import functools
import pkgutil
import zoneinfo
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from tooling.core import cel_cost, limits

Function = Callable[..., Any]
Types = tuple[type, ...]

_TEXT = (str,)
_INT = (int,)
_NUMBER = (int, float)
_LIST = (list,)
_ORDERED = (int, float, str, bytes, datetime, timedelta)

# Where each of our own functions is. A parser is imported only once a condition calls its function.
OWN = {
    "shell": "tooling.core.rule_functions.shell.commands:shell",
    "within": "tooling.core.rule_functions.paths:within",
    "sql": "tooling.core.rule_functions.queries:sql",
    "host": "tooling.core.rule_functions.hosts:host",
}

# The types of each parameter, the receiver first. Exact types, since Python counts a boolean as an integer.
_PARAMETERS: dict[str, tuple[Types, ...]] = {
    **dict.fromkeys(("shell", "sql", "host"), (_TEXT,)),
    "within": (_TEXT, _TEXT),
    "bool": ((bool, str),),
    "charAt": (_TEXT, _INT),
    "indexOf": (_TEXT, _TEXT, _INT),
    "lastIndexOf": (_TEXT, _TEXT, _INT),
    "substring": (_TEXT, _INT, _INT),
    "replace": (_TEXT, _TEXT, _TEXT, _INT),
    "split": (_TEXT, _TEXT, _INT),
    "join": (_LIST, _TEXT),
    "reverse": ((str, list),),
    "flatten": (_LIST, _INT),
    "slice": (_LIST, _INT, _INT),
    "lists.range": (_INT,),
    "math.bitNot": (_INT,),
    "base64.encode": ((bytes, str),),
    **dict.fromkeys(("lowerAscii", "upperAscii", "trim", "strings.quote", "base64.decode"), (_TEXT,)),
    **dict.fromkeys(("distinct", "sort", "first", "last"), (_LIST,)),
    **dict.fromkeys(("sets.contains", "sets.equivalent", "sets.intersects"), (_LIST, _LIST)),
    **{f"math.{name}": (_NUMBER,) for name in ("abs", "sign", "ceil", "floor", "round", "trunc", "sqrt")},
    **{f"math.{name}": (_NUMBER,) for name in ("isNaN", "isInf", "isFinite")},
    **{f"math.{name}": (_INT, _INT) for name in ("bitOr", "bitAnd", "bitXor", "bitShiftLeft", "bitShiftRight")},
}
# These take one list, or any number of values, of the given types.
_AGGREGATES: dict[str, Types] = {
    "min": _ORDERED,
    "max": _ORDERED,
    "sum": (*_NUMBER, timedelta),
    "math.greatest": _NUMBER,
    "math.least": _NUMBER,
}


# The library has these only as methods of a string. CEL also allows `matches(text, pattern)`.
STRING_TESTS = ("matches", "contains", "startsWith", "endsWith")
# CEL counts months, days of the month and days of the year from 0, and starts the week on Sunday.
TIME_PARTS: dict[str, Callable[[datetime], int]] = {
    "getFullYear": lambda moment: moment.year,
    "getMonth": lambda moment: moment.month - 1,
    "getDate": lambda moment: moment.day,
    "getDayOfMonth": lambda moment: moment.day - 1,
    "getDayOfYear": lambda moment: moment.timetuple().tm_yday - 1,
    "getDayOfWeek": lambda moment: moment.isoweekday() % 7,
    "getHours": lambda moment: moment.hour,
    "getMinutes": lambda moment: moment.minute,
    "getSeconds": lambda moment: moment.second,
    "getMilliseconds": lambda moment: moment.microsecond // 1000,
}
# The library's own functions that give an integer, and the names of their copies that give a double.
AS_DOUBLE = {"size": "sizeAsDouble", "int": "intAsDouble"}


@functools.cache
def extensions() -> dict[str, Function]:
    """Return the extension functions by name. One that has no entry above is not offered."""
    import cel

    library = cel.stdlib.STDLIB_FUNCTIONS
    checked = {name: _checked(name, library[name]) for name in (*_PARAMETERS, *_AGGREGATES) if name not in OWN}
    return checked | {name: functools.partial(_time_part, name) for name in TIME_PARTS}


def own(name: str) -> Function:
    """Return one of OWN."""
    return _checked(name, pkgutil.resolve_name(OWN[name]))


def string_test(name: str) -> Function:
    """Return one of STRING_TESTS as a plain function."""
    return lambda text, other: _evaluate(f"a.{name}(b)", a=text, b=other)


def for_doubles(functions: dict[str, Function]) -> dict[str, Function]:
    """Return the functions for a condition in which every number is a double."""
    copies = {copy: functools.partial(_library_function, name) for name, copy in AS_DOUBLE.items()}
    return {name: _with_doubles(name, function) for name, function in (functions | copies).items()}


def _library_function(name: str, value: Any) -> Any:
    return _evaluate(f"{name}(a)", a=value)


def _with_doubles(name: str, function: Function) -> Function:
    takes_integer = [types == _INT for types in _PARAMETERS.get(name, ())]

    def call(*arguments: Any) -> Any:
        converted = list(arguments)
        for position, (value, is_integer) in enumerate(zip(arguments, takes_integer, strict=False)):
            if is_integer and type(value) is float and value.is_integer():
                converted[position] = int(value)
        result = function(*converted)
        return float(result) if type(result) is int else result

    return call


@functools.cache
def _program(source: str) -> Any:
    import cel

    return cel.compile(source)


def _evaluate(source: str, **variables: Any) -> Any:
    return _program(source).execute(variables)


def _time_part(name: str, value: Any, zone: Any) -> Any:
    """Return a part of a time, in UTC if `zone` is None, or the length of a duration in that unit."""
    if type(value) is timedelta and zone is None:
        return _evaluate(f"a.{name}()", a=value)
    if not isinstance(value, datetime):
        raise TypeError(f"{name} takes a timestamp")
    return TIME_PARTS[name](value.astimezone(UTC if zone is None else _time_zone(zone)))


def _time_zone(name: str) -> tzinfo | None:
    if name.startswith(("+", "-")):
        return datetime.strptime(name, "%z").tzinfo
    return zoneinfo.ZoneInfo(name)


def _checked(name: str, function: Function) -> Function:
    def call(*arguments: Any) -> Any:
        if not _fits(name, arguments):
            raise TypeError(f"{name} does not take these types")
        _check_cost(name, arguments)
        return function(*arguments)

    return call


def _check_cost(name: str, arguments: tuple[Any, ...]) -> None:
    """Raise if one call would build too much or compare too much, since nothing can stop it once it has begun."""
    match name, arguments:
        case "lists.range", [count]:
            cel_cost.check_work(count, cel_cost.MOST_VALUES)
        case "split", [text, separator, *_]:
            cel_cost.check_work(text.count(separator), cel_cost.MOST_VALUES)
        case "replace", [text, old, new, *_]:
            cel_cost.check_work(text.count(old) * len(new), limits.REQUEST_BYTES)
        case "join", [items, separator]:
            cel_cost.check_work(len(items) * len(separator), limits.REQUEST_BYTES)
        case "distinct" | "sets.contains" | "sets.equivalent" | "sets.intersects", _:
            cel_cost.check_work(len(arguments[0]) * len(arguments[-1]), cel_cost.MOST_COMPARISONS)


def _fits(name: str, arguments: tuple[Any, ...]) -> bool:
    if name in _PARAMETERS:
        return all(type(value) in types for value, types in zip(arguments, _PARAMETERS[name], strict=False))
    if len(arguments) == 1 and type(arguments[0]) is list:
        return all(type(value) in _AGGREGATES[name] for value in arguments[0])
    # One text is not a collection: `max(args.amounts)` must fail if the agent sent a string in place of a list.
    allowed = _AGGREGATES[name] if len(arguments) > 1 else _NUMBER
    return all(type(value) in allowed for value in arguments)
