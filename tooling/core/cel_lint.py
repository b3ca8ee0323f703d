"""Find the mistakes in a condition that compile, and then fail for every call.

These are checked when a rule is saved. A stored rule that has one still loads, and fails closed.
"""

import re

from tooling.core import cel_functions
from tooling.core.cel import BadCondition, Condition, blank_literals, compiled

_TEXT = r"""(?P<text>[rR]?(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'))"""
_TIME_PARTS = "|".join(cel_functions.TIME_PARTS)
# Calls whose literal argument can be tried alone: how to find one, how to try it, and what is wrong if that fails.
_LITERALS = (
    (rf"\.\s*matches\s*\(\s*{_TEXT}\s*\)", "''.matches({})", "is not a valid pattern; RE2 has no look-around"),
    (rf"\bmatches\s*\([^,]*,\s*{_TEXT}\s*\)", "''.matches({})", "is not a valid pattern; RE2 has no look-around"),
    (rf"\bwithin\s*\([^,()]*,\s*{_TEXT}\s*\)", "within({0}, {0})", "is not an absolute path"),
    (rf"\bduration\s*\(\s*{_TEXT}\s*\)", "duration({})", "is not a duration, such as '90m' or '24h'"),
    (rf"\btimestamp\s*\(\s*{_TEXT}\s*\)", "timestamp({})", "is not a time, such as '2030-01-31T09:00:00Z'"),
    (
        rf"\.\s*(?:{_TIME_PARTS})\s*\(\s*{_TEXT}\s*\)",
        "timestamp('2030-01-31T09:00:00Z').getHours({})",
        "is not a time zone, such as 'Europe/Paris' or '+01:00'",
    ),
)
_TAKES_TEXT = "|".join((*cel_functions.STRING_TESTS, "split", "indexOf", "lastIndexOf", "replace"))
_NOT_TEXT = r"(?:-?\d[\w.]*|true|false|null)\s*[,)]"
_WRONG_ARGUMENTS = (
    (rf"(?<!sets)\.\s*({_TAKES_TEXT})\s*\(\s*(?:\)|\[|{_NOT_TEXT})", "takes a string"),
    (r"\.\s*(size|lowerAscii|upperAscii|trim|distinct|sort|reverse)\s*\(\s*[^\s)]", "takes no argument"),
    (r"(?<![\w.])(size|int|double|string|timestamp|duration)\s*\(\s*\)", "takes one argument"),
    (r"(?<![\w.])(shell|sql|host)\s*\(\s*(?:\)|[^,()\[\]{}]*,)", "takes one argument"),
    (r"(?<![\w.])(within)\s*\([^,()]*\)", "takes a path and a folder"),
)
# The fields of what our functions give, where one is read straight from the call.
_FIELD_OF_SQL = re.compile(r"(?<![\w.])sql\s*\([^()]*\)\s*\.\s*(?!(?:read_only|tables)\b)(\w+)\b(?!\s*\()")
_COMMAND_VARIABLE = re.compile(r"(?<![\w.])shell\s*\([^()]*\)\s*\.\s*(?:all|exists|exists_one|map|filter)\s*\(\s*(\w+)")
_COMMAND_FIELDS = ("program", "args", "unknown", "reads", "writes")


def check(source: str) -> None:
    """Raise BadCondition if the condition does not compile, or could never be evaluated."""
    compiled(source)
    code = blank_literals(source)
    for found in re.finditer(r"\b(get[A-Z]\w+)\s*\(", code):
        if found[1] not in cel_functions.TIME_PARTS:
            raise BadCondition.at(source, found.start(), f"there is no function {found[1]}")
    with_quotes = blank_literals(source, "'")
    for pattern, fault in _WRONG_ARGUMENTS:
        for found in re.finditer(pattern, with_quotes):
            raise BadCondition.at(source, found.start(1), f"{found[1]} {fault}")
    _check_fields(source, code)
    for pattern, trial, fault in _LITERALS:
        for found in re.finditer(pattern, source):
            is_code = code[found.start()] != " "  # and not the inside of a string or a comment
            if is_code and Condition(f"size([{trial.format(found['text'])}]) == 1").holds({"args": {}}) is None:
                raise BadCondition.at(source, found.start("text"), f"{found['text'][:60]} {fault}")


def _check_fields(source: str, code: str) -> None:
    """Raise for a field that `sql` or `shell` does not give, or a program's name that `shell` never gives."""
    for found in _FIELD_OF_SQL.finditer(code):
        raise BadCondition.at(source, found.start(1), f"sql gives read_only and tables, but no {found[1]}")
    commands = _COMMAND_VARIABLE.findall(code)
    for name in set(commands):
        if len(re.findall(rf"\(\s*{name}\s*,", code)) > commands.count(name):  # It may also name something else.
            continue
        for found in re.finditer(rf"(?<![\w.]){name}\.(\w+)\b(?!\s*\()", code):
            if found[1] not in _COMMAND_FIELDS:
                fault = f"a command has {', '.join(_COMMAND_FIELDS)}, but no {found[1]}"
                raise BadCondition.at(source, found.start(1), fault)
            compared = re.compile(r"""\s*(?:[=!]=\s*('[^']*'|"[^"]*")|in\s*(\[[^\]]*\]))""").match(source, found.end())
            names = re.findall(r"""['"]([^'"]*)['"]""", compared[0]) if compared and found[1] == "program" else []
            if any(re.search(r"[A-Z/]|\.exe$", each) for each in names):
                raise BadCondition.at(source, found.start(1), "a program is in lower case, with no folder and no .exe")
