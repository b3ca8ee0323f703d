"""Compile and evaluate a rule's `when`: CEL over the call, its tool, its agent, its session and its person."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from tooling.core import cel_cost, cel_functions
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json

MAX_CHARACTERS = 10_000
FIELDS = {
    "tool": ("name", "upstream", "effect"),
    "agent": ("name", "project"),
    "session": ("id", "label", "user", "labels"),
    "call": ("traced",),
    "person": ("name", "groups"),
}
_STANDARD_FUNCTIONS = re.compile(
    r"size|contains|startsWith|endsWith|matches|string|bytes|double|int|uint|bool|type|dyn|duration|timestamp|get[A-Z]\w+"
    r"|hasValue|value|or|orValue|of|ofNonZeroValue|none"
)
_TYPE_NAMES = {"int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type", "optional"}
_NAMESPACES = {"math", "sets", "base64", "lists", "strings"}
_SYNTAX_MESSAGES = {
    "Syntax error: mismatched input '<EOF>": "it ends too soon",
    "Syntax error: token recognition error at: '=": "write == to compare",
}
_NOT_CODE = re.compile(r"""//.*|\b[bB]?[rR]("{3}|'{3}|"|')[\s\S]*?\1|("{3}|'{3}|"|')(?:\\.|[^\\])*?\2""")
_BOUND = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)")
_LOOP_START = re.compile(rf"{_BOUND.pattern}\s*,")
_STEP = re.compile(r"""\.([A-Za-z_]\w*)\b(?!\s*\()|\["([^"\\]+)"\]|\['([^'\\]+)'\]""")
_ARGS = re.compile(rf"(?<![\w.])args\b(?:{_STEP.pattern})*")
_WHOLE_NUMBER = re.compile(r"(?<![\w.])(?<!\d[eE][+-])\d{1,15}(?![\w.])")
_INDEX = re.compile(r"(?<=[\w\])])\[\s*\d+\s*\]")
_STRING_TEST_CALL = re.compile(rf"(?<![\w.])({'|'.join(cel_functions.STRING_TESTS)})\s*\(")
# The library's own would use the timestamp's offset, and not UTC. Given an argument, ours is used.
_TIME_PART_WITHOUT_ZONE = re.compile(rf"\b({'|'.join(cel_functions.TIME_PARTS)})\s*\(\s*\)")
_INTEGER_CALL = re.compile(rf"\b({'|'.join(cel_functions.AS_DOUBLE)})(?=\s*\()")


class BadCondition(RequestError):
    """A condition does not compile. It gives the position of the fault."""

    def __init__(self, fault: str, line: int, column: int) -> None:
        super().__init__(f"line {line}, column {column}: {fault}")
        self.line, self.column = line, column

    @classmethod
    def at(cls, source: str, position: int, fault: str) -> "BadCondition":
        """Return the error for a fault at this position of the source."""
        before = source[:position]
        return cls(fault, before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1)


class Condition:
    """A compiled condition."""

    def __init__(self, source: str) -> None:
        import cel  # The import takes most of a second, so it waits until a rule has a condition.

        if len(source) > MAX_CHARACTERS:
            raise BadCondition(f"it is past the limit of {MAX_CHARACTERS:,} characters; split it among rules", 1, 1)
        code = blank_literals(source)
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            found = re.search(r"ERROR: <input>:(\d+):(\d+): (.{0,120})", str(error))
            line, column, fault = found.groups() if found else (1, 1, "it cannot be parsed")
            fault = "it nests too deeply" if "Recursion" in str(fault) else str(fault).split(" expecting {")[0]
            raise BadCondition(_SYNTAX_MESSAGES.get(fault.rstrip(" '"), fault), int(line), int(column)) from None
        called = [name for name in self._program.functions() if name.isidentifier() and not name.startswith("_")]
        self._functions = {
            name: function for name, function in cel_functions.extensions().items() if name.rpartition(".")[2] in called
        }
        self._functions |= {name: cel_functions.string_test(name) for name in _STRING_TEST_CALL.findall(code)}
        self._functions |= {name: cel_functions.own(name) for name in called if name in cel_functions.OWN}
        self._check_names(code, called)
        if _TIME_PART_WITHOUT_ZONE.search(source):
            with_quotes = blank_literals(source, "'")  # A zone is not a blank.
            source = _rewrite(source, _TIME_PART_WITHOUT_ZONE, lambda found: f"{found[1]}(null)", with_quotes)
        if _LOOP_START.search(code):
            self._functions[cel_cost.STEP_FUNCTION] = cel_cost.is_past_limit
        self._program = cel.compile(_metered(source))
        self._in_doubles = cel.compile(_metered(_in_doubles(source))) if re.search(r"[-+*/]", code) else None
        self._variables = [name for name in (*FIELDS, "now") if name in self._program.variables()]
        self._context = cel.Context
        # The parts of the arguments that it reads; an empty path is all of them.
        self.paths = {tuple(map("".join, _STEP.findall(path[0]))) for path in _ARGS.finditer(source)}

    def _check_names(self, code: str, called: list[str]) -> None:
        """Raise if the condition uses an unknown variable, function or field.

        CEL finds a misspelt name only at run time, where failing closed would hide the mistake.
        """
        bound = _BOUND.findall(code)
        known = {"args", "now", *FIELDS, *_TYPE_NAMES, *_NAMESPACES, *bound}
        extended = {name.rpartition(".")[2] for name in self._functions}
        faults = [
            (name, f"there is no variable {name}; use args, call, tool, agent, session, person or now")
            for name in self._program.variables()
            if name not in known and name.isidentifier()
        ]
        faults += [
            (name, f"there is no function {name}")
            for name in called
            if name not in extended and not _STANDARD_FUNCTIONS.fullmatch(name)
        ]
        faults += [
            (f"{variable}.{name}", f"{variable} has {', '.join(FIELDS[variable])}, but no {name}")
            for variable, name in re.findall(r"(?<![\w.])(tool|agent|session|person|call)\.(\w+)\b(?!\s*\()", code)
            if name not in FIELDS[variable] and variable not in bound
        ]
        for word, fault in faults:
            found = re.search(rf"\b{re.escape(word)}\b", code)
            raise BadCondition.at(code, found.start() if found else 0, fault)

    def holds(self, facts: Json) -> bool | None:
        """Return whether the condition is true of these facts, or None if it fails to evaluate."""
        answer = self.value(facts)
        return answer if isinstance(answer, bool) else None

    def value(self, facts: Json) -> object:
        """Return what the expression gives for these facts, or None if it fails to evaluate or costs too much."""
        try:
            return self.evaluate(facts)
        except cel_cost.TooCostly:
            return None

    def evaluate(self, facts: Json) -> object:
        """Do as `value`, but raise TooCostly where that is why it fails."""
        # The cost grows with everything passed in, so pass only what the condition names.
        variables = {name: facts[name] for name in self._variables}
        args = facts["args"]
        variables["args"] = (
            args if () in self.paths else {path[0]: args[path[0]] for path in self.paths if path[0] in args}
        )
        with cel_cost.Meter(variables["args"]), contextlib.suppress(Exception):
            try:
                return self._run(self._program, variables, self._functions)
            except TypeError:  # CEL will not multiply 10.5 by 2, but to JSON and to people both are just numbers.
                functions = cel_functions.for_doubles(self._functions)
                return self._in_doubles and self._run(self._in_doubles, _as_doubles(variables), functions)
        return None

    def _run(self, program: Any, variables: Json, functions: dict[str, cel_functions.Function]) -> Any:
        return program.execute(self._context(variables, functions) if functions else variables)


def _blank(found: re.Match[str]) -> str:
    return re.sub(r".", " ", found[0])


def blank_literals(source: str, filler: str = " ") -> str:
    """Return the source with each character of its strings replaced by `filler`, and its comments by spaces."""
    return _NOT_CODE.sub(lambda found: re.sub(r".", " " if found[0].startswith("//") else filler, found[0]), source)


def _rewrite(source: str, pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str], code: str = "") -> str:
    """Replace what the pattern finds in `code`, which is by default the source without its strings and comments."""
    for found in reversed(list(pattern.finditer(code or blank_literals(source)))):
        source = source[: found.start()] + replace(found) + source[found.end() :]
    return source


def _metered(source: str) -> str:
    """Return the source with the cost limit tested at each step of each loop."""
    return _rewrite(source, _LOOP_START, lambda found: found[0] + cel_cost.STEP)


def _in_doubles(source: str) -> str:
    """Return the source with whole numbers written as doubles (2.0 for 2), except in an index."""
    source = _rewrite(source, _INTEGER_CALL, lambda found: cel_functions.AS_DOUBLE[found[1]])
    return _rewrite(source, _WHOLE_NUMBER, lambda found: f"{found[0]}.0", _INDEX.sub(_blank, blank_literals(source)))


def _as_doubles(value: Any) -> Any:
    """Return the value with its integers as floats, wherever that loses no precision."""
    if isinstance(value, dict):
        return {key: _as_doubles(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_doubles(item) for item in value]
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


compiled = functools.lru_cache(maxsize=8192)(Condition)
