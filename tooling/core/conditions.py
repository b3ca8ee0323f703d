"""A rule's `when`: CEL over the call, its tool, its agent and its session."""

import functools
import re

from tooling.core.errors import Problem
from tooling.core.jsontext import Json

FIELDS = {"tool": ("name", "upstream", "effect"), "agent": ("name", "project"), "session": ("id", "label", "user")}
_STANDARD_FUNCTIONS = re.compile(
    r"size|contains|startsWith|endsWith|matches|string|bytes|double|int|uint|bool|type|dyn|duration|timestamp|get[A-Z]\w+"
    r"|hasValue|value|or|orValue|of|ofNonZeroValue|none"
)
_TYPE_NAMES = {"int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type", "optional"}
_NAMESPACES = {"math", "sets", "base64", "lists", "strings"}
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_BOUND = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)")
_ARGS = re.compile(r"(?<![\w.])args\b((?:\.[A-Za-z_]\w*\b(?!\s*\())*)")


class BadCondition(Problem):
    def __init__(self, fault: str, line: int, column: int) -> None:
        super().__init__(f"line {line}, column {column}: {fault}")
        self.line, self.column = line, column


class Condition:
    def __init__(self, source: str) -> None:
        import cel  # Takes most of a second, which installations with no condition are spared.

        self.source = source
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            found = re.search(r"ERROR: <input>:(\d+):(\d+): (.{0,120})", str(error))
            line, column, fault = found.groups() if found else (1, 1, "it cannot be parsed")
            raise BadCondition(str(fault).split(" expecting {")[0], int(line), int(column)) from None
        called = [name for name in self._program.functions() if name.isidentifier() and not name.startswith("_")]
        self._functions = {
            name: function
            for name, function in cel.stdlib.STDLIB_FUNCTIONS.items()
            if name.rpartition(".")[2] in called and not _STANDARD_FUNCTIONS.fullmatch(name)
        }
        self._check_names(called)
        self._variables = [name for name in FIELDS if name in self._program.variables()]
        self._context = cel.Context
        # The parts of the arguments that it reads; an empty path is all of them.
        self.paths = {tuple(path.split(".")[1:]) for path in _ARGS.findall(source)}

    def _check_names(self, called: list[str]) -> None:
        """CEL finds a misspelt name only when it runs, where failing closed would hide the slip."""
        code = _STRING.sub(lambda text: re.sub(r".", " ", text[0]), self.source)
        known = {"args", *FIELDS, *_TYPE_NAMES, *_NAMESPACES, *_BOUND.findall(self.source)}
        extended = {name.rpartition(".")[2] for name in self._functions}
        faults = [
            (name, f"there is no variable {name}; use args, tool, agent or session")
            for name in self._program.variables()
            if name not in known and name.isidentifier()
        ]
        faults += [
            (name, f"there is no function {name}")
            for name in called
            if name not in extended and not _STANDARD_FUNCTIONS.fullmatch(name)
        ]
        faults += [
            (f"{owner}.{name}", f"{owner} has {', '.join(FIELDS[owner])}, but no {name}")
            for owner, name in re.findall(r"(?<![\w.])(tool|agent|session)\.(\w+)\b(?!\s*\()", code)
            if name not in FIELDS[owner]
        ]
        for word, fault in faults:
            found = re.search(rf"\b{re.escape(word)}\b", code)
            before = code[: found.start() if found else 0]
            raise BadCondition(fault, before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1)

    def holds(self, facts: Json) -> bool | None:
        """None if it fails to evaluate."""
        # The cost grows with everything passed in, so pass only what the condition names.
        variables = {name: facts[name] for name in self._variables}
        args = facts["args"]
        variables["args"] = (
            args if () in self.paths else {path[0]: args[path[0]] for path in self.paths if path[0] in args}
        )
        try:
            answer = self._program.execute(self._context(variables, self._functions) if self._functions else variables)
        except Exception:
            return None
        return answer if isinstance(answer, bool) else None


compiled = functools.lru_cache(maxsize=8192)(Condition)
