"""Find the tools for which a rule's condition reads an argument that they do not have.

A set of tools is an int with one bit for each, so that a thousand rules over ten thousand tools stay cheap.
"""

import difflib
import functools
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tooling.core import cel, globs
from tooling.core.config_schema import BUILTIN_GROUPS
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot, Tool

TOOLS_NAMED = 5  # in one warning
_MOST_NAMES_TRIED = 50  # Past this many tools, a test of the tool's name is trusted to be a guard.
_GUARD = re.compile(r"""has\s*\(\s*args\s*\.\s*(\w+)\s*\)|["']([^"'\\]+)["']\s*in\s+args(?!\s*[\w.\[])""")
_TOOL_FIELD = re.compile(r"(?<![\w.])tool\.(\w+)")
_VARIABLE = re.compile(r"(?<![\w.])(args|tool|agent|session|person|call|now)\b")
_VERBS = {"deny": "denies", "ask": "asks about"}


class _Possible(NamedTuple):
    """The tools for which an expression can be true, can be false, and can fail."""

    true: int
    false: int
    fails: int = 0

    def negated(self) -> "_Possible":
        return _Possible(self.false, self.true, self.fails)

    def both(self, other: "_Possible") -> "_Possible":
        """Return `self && other`. In CEL a false on either side outweighs a failure on the other."""
        fails = (self.fails & (other.true | other.fails)) | (other.fails & self.true)
        return _Possible(self.true & other.true, self.false | other.false, fails)

    def choose(self, then: "_Possible", otherwise: "_Possible") -> "_Possible":
        """Return `self ? then : otherwise`."""
        true, false, fails = ((self.true & a) | (self.false & b) for a, b in zip(then, otherwise, strict=True))
        return _Possible(true, false, fails | self.fails)


_TRUSTED = _Possible(0, 0)  # a guard that we cannot follow, so that no read beside it is reported


class _Node(NamedTuple):
    """A condition, taken apart as far as its logical operators."""

    operator: str  # "?", "||", "&&" or "!"; empty for anything else
    parts: tuple["_Node", ...] = ()
    source: str = ""  # if it has no operator


@functools.lru_cache(maxsize=8192)
def _parse(source: str) -> _Node:
    code = cel.blank_literals(source, "'")
    start, end = len(code) - len(code.lstrip()), len(code.rstrip())  # Comments are blank in `code`.
    source, code = source[start:end], code[start:end]
    steps = ((char in "([{") - (char in ")]}") for char in code)
    # What is outside all brackets, with the outermost closing ones.
    outer = "".join(" " if depth else char for char, depth in zip(code, itertools.accumulate(steps), strict=True))
    if choice := re.search(r"(?<!\.)\?([^:]*):", outer):
        parts = source[: choice.start()], source[choice.start(1) : choice.end(1)], source[choice.end() :]
        return _Node("?", tuple(map(_parse, parts)))
    for symbol in ("||", "&&"):
        if cuts := [found.start() for found in re.finditer(re.escape(symbol), outer)]:
            spans = zip([-2, *cuts], [*cuts, len(source)], strict=True)
            return _Node(symbol, tuple(_parse(source[after + 2 : before]) for after, before in spans))
    if outer.startswith("!") and not re.search(r"[=<>]|\bin\b", outer):
        return _Node("!", (_parse(source[1:]),))
    if code.startswith("(") and outer.strip() == ")":
        return _parse(source[1:-1])
    return _Node("", source=source)


def _declared(schema: Any) -> set[str] | None:
    """Return the arguments that an input schema declares, or None if it leaves their names open."""
    if not isinstance(schema, dict) or any(key in schema for key in ("$ref", "patternProperties", "if")):
        return None
    names = set(schema["properties"]) if isinstance(schema.get("properties"), dict) else set()
    for key in ("allOf", "anyOf", "oneOf"):
        for branch in schema[key] if isinstance(schema.get(key), list) else ():
            if (more := _declared(branch)) is None:
                return None
            names |= more
    return None if not names and schema.get("additionalProperties", False) is not False else names


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class ArgumentIndex:
    """Which tools of one configuration declare which arguments."""

    def __init__(self, snapshot: ConfigSnapshot, rules: Sequence[Rule]) -> None:
        """`rules` are those that it will be asked about."""
        self._snapshot = snapshot
        self._tools: list[Tool] = []
        self._declaring: dict[str, int] = defaultdict(int)  # by argument
        self._matching: dict[str, int] = defaultdict(int)  # by pattern
        self._of_upstream: dict[str, int] = defaultdict(int)
        self._of_effect: dict[str, int] = defaultdict(int)
        patterns = {pattern for rule in rules if rule.spec.when or rule.spec.amount for pattern in rule.spec.tools}
        index = globs.Globs((pattern, [pattern]) for pattern in patterns)
        for tool in sorted(snapshot.tools.values() if patterns else (), key=lambda tool: tool.full_name):
            # Agents make dynamic tools, and what an agent does must not fail a deploy.
            if tool.manifest is None or tool.manifest.fault or tool.scope or not self._is_enabled(tool):
                continue
            matched = index.matches(tool.full_name)
            if not matched or (names := _declared(tool.manifest.definition.get("inputSchema"))) is None:
                continue
            bit = 1 << len(self._tools)
            self._tools.append(tool)
            self._of_upstream[tool.upstream] |= bit
            self._of_effect[tool.manifest.effect] |= bit
            for pattern in matched:
                self._matching[pattern] |= bit
            for name in names:
                self._declaring[name] |= bit

    def _is_enabled(self, tool: Tool) -> bool:
        upstream = self._snapshot.upstreams.get(tool.upstream)
        return self._snapshot.setting(tool).enabled and (upstream is None or upstream.enabled)

    def warnings(self, rule: Rule) -> Iterator[str]:
        """Yield a warning for each argument that the rule reads, unguarded, of a tool that lacks it."""
        covered = self._covered(rule)
        yield from self._amount_warnings(rule, covered)
        for argument in _arguments_read(rule.spec.when) if covered else ():
            if not covered & ~self._declaring.get(argument, 0):
                continue
            try:
                possible = self._possible(_parse(rule.spec.when), argument, covered)
            except (RecursionError, cel.BadCondition):  # A part of it could not be compiled alone.
                return
            if possible.fails:
                yield self._sentence(rule, argument, possible, covered)

    def _amount_warnings(self, rule: Rule, covered: int) -> Iterator[str]:
        for argument in _arguments_read(rule.spec.amount) if covered else ():
            try:
                # The amount is read only for the tools whose calls the condition can match.
                matched = self._possible(_parse(rule.spec.when), argument, covered).true if rule.spec.when else covered
                lacking = self._possible(_parse(rule.spec.amount), argument, matched).fails
            except (RecursionError, cel.BadCondition):
                return
            if lacking:
                meant = self._meant(argument, covered)
                fix = f"did you mean {meant}?" if meant else "narrow its tools"
                lack, them = self._lack(lacking)
                result = f"{_VERBS[rule.spec.over]} every call to {them} that it matches"
                yield f"its amount reads args.{argument}, which {lack}, so the rule {result}; {fix}"

    def misspelt_guards(self, rule: Rule) -> Iterator[str]:
        """Yield a hint for each guarded argument that none of the rule's tools has, if one has a similar name."""
        covered = self._covered(rule)
        for argument in dict.fromkeys(a or b for a, b in _GUARD.findall(rule.spec.when or "")):
            if close := self._meant(argument, covered):
                yield f"none of its tools declares an argument {argument}; did you mean {close}?"

    def _covered(self, rule: Rule) -> int:
        """Return the rule's tools. A built-in one counts only if one of the rule's agents is granted it."""
        covered = _union(self._matching.get(pattern, 0) for pattern in rule.spec.tools)
        for group in BUILTIN_GROUPS:
            if covered & self._of_upstream[group]:
                is_exempt = group == "capabilities" or (group, rule.spec.action) == ("session", "ask")
                granted = (name for name, agent in self._snapshot.agents.items() if group in agent.groups)
                if is_exempt or not any(map(rule.covers, granted)):
                    covered &= ~self._of_upstream[group]
        return covered

    def _possible(self, node: _Node, argument: str, tools: int) -> _Possible:
        """Return how an expression can come out for these tools, where only the lack of `argument` makes it fail."""
        parts = [self._possible(part, argument, tools) for part in node.parts]
        match node.operator:
            case "?":
                return parts[0].choose(*parts[1:])
            case "||":
                return functools.reduce(_Possible.both, (part.negated() for part in parts)).negated()
            case "&&":
                return functools.reduce(_Possible.both, parts)
            case "!":
                return parts[0].negated()
        if guard := _GUARD.fullmatch(node.source):
            return _Possible(tools & self._declaring.get(guard[1] or guard[2], 0), tools)
        code = cel.blank_literals(node.source)
        if set(_VARIABLE.findall(code)) == {"tool"}:
            return self._test_of_tool(node.source, set(_TOOL_FIELD.findall(code)), tools)
        # A guard further in, as in `(has(args.a) ? args.a : args.b) > 1`, is trusted.
        guarded = {a or b for a, b in _GUARD.findall(node.source)}
        if argument in guarded:
            return _TRUSTED
        is_choice = "?" in code and (guarded or _TOOL_FIELD.search(code))
        if is_choice or argument not in _arguments_read(node.source):
            return _Possible(tools, tools)
        having = tools & self._declaring.get(argument, 0)
        return _Possible(having, having, tools & ~having)

    def _test_of_tool(self, source: str, fields: set[str], tools: int) -> _Possible:
        """Evaluate an expression that reads only `tool`, once for each value of the field that it reads."""
        if fields in ({"effect"}, {"upstream"}):
            by_value = self._of_effect if fields == {"effect"} else self._of_upstream
            alike = [tools & members for members in by_value.values() if tools & members]
        elif tools.bit_count() <= _MOST_NAMES_TRIED:
            alike = list(_bits(tools))
        else:
            return _TRUSTED
        true = _union(members for members in alike if self._holds(source, self._tools[members.bit_length() - 1]))
        return _Possible(true, tools & ~true)

    @staticmethod
    def _holds(source: str, tool: Tool) -> bool | None:
        assert tool.manifest
        facts = {"name": tool.full_name, "upstream": tool.upstream, "effect": tool.manifest.effect}
        return cel.compiled(source).holds({"args": {}, "tool": facts})

    def _meant(self, argument: str, covered: int) -> str:
        """Return the argument of these tools that was probably meant, if none of them has this one."""
        if covered & self._declaring.get(argument, 0):
            return ""
        some = (self._tools[bit.bit_length() - 1].manifest for bit in itertools.islice(_bits(covered), 20))
        names = {name for each in some if each for name in _declared(each.definition.get("inputSchema")) or ()}
        return "".join(difflib.get_close_matches(argument, names, 1))

    def _lack(self, tools: int) -> tuple[str, str]:
        """Return words such as "a, b lack", and the pronoun for these tools."""
        count = tools.bit_count()
        first = itertools.islice(_bits(tools), TOOLS_NAMED)
        names = ", ".join(self._tools[bit.bit_length() - 1].full_name for bit in first)
        names += f" and {count - TOOLS_NAMED:,} more" if count > TOOLS_NAMED else ""
        return (f"{names} lacks", "it") if count == 1 else (f"{names} lack", "them")

    def _sentence(self, rule: Rule, argument: str, possible: _Possible, covered: int) -> str:
        """Name the tools that lack the argument, and say what the rule does with their calls."""
        lack, them = self._lack(possible.fails)
        is_allow = rule.spec.action == "allow"
        is_certain = not possible.fails & (possible.true if is_allow else possible.false)
        calls = f"call to {them}" + ("" if is_certain else " that the rest of the condition leaves open")
        verb = _VERBS.get(rule.spec.action or "", "counts" if rule.spec.rate or rule.spec.budget else "masks")
        result = f"allows no {calls}" if is_allow else f"{verb} every {calls}"
        guard = f"has(args.{argument})" if argument.isidentifier() else f"'{argument}' in args"
        meant = self._meant(argument, covered)
        fix = f"did you mean {meant}?" if meant else f"narrow its tools, or test {guard} first"
        return f"its condition reads args.{argument}, which {lack}, so the rule {result}; {fix}"


def _bits(tools: int) -> Iterator[int]:
    """Yield each tool of a set as a set of its own, in the order of their names."""
    while tools:
        yield (lowest := tools & -tools)
        tools ^= lowest


@functools.lru_cache(maxsize=8192)
def _arguments_read(source: str | None) -> tuple[str, ...]:
    """Return the arguments that an expression names, outside its strings and comments."""
    code = cel.blank_literals(source or "")
    reads = re.finditer(r"""(?<![\w.])args(?:\.([A-Za-z_]\w*)\b(?!\s*\()|\[["']([^"'\\]+)["']\])""", source or "")
    return tuple(sorted({found[1] or found[2] for found in reads if code[found.start()] != " "}))
