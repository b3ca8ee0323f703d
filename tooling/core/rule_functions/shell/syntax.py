"""Find the simple commands of a shell script.

tree-sitter-bash parses an outline of the script, on one line and with `w0`, `w1`... for its words. It is not given the
text itself, because it splits that unlike bash. It ends a word at a line continuation, takes the line after some
pipelines for more arguments, ends a here-document early, and misses substitutions in one.
"""

import functools
import re
from dataclasses import dataclass, field
from enum import Enum, auto

import tree_sitter
import tree_sitter_bash

from tooling.core.rule_functions.shell.words import ASSIGNMENT, MANY, ONE, Budget, Reader, Unreadable, Word

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;&|()\n]")
_REDIRECTION = re.compile(r"(\d*+|\{\w+\})(<<<|<<-|<<|<>|<&|>&|>>|>\||[<>](?!\())|()(&>>?)", re.ASCII)
_SPLIT_OPERATOR = re.compile(r"[<>&|;(]{1,3}(?:\\\n)+[<>&|;(-]")
_COMMAND_END = re.compile(r"[ \t]*+(?:[;|)\n]|&(?!>)|\Z)")
_EMPTY_PARENTHESES = re.compile(r"\([ \t]*\)")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()|\n]|[<>](?!\()")
_LINE = re.compile(r"([^\n]*+)(?:\n|\Z)")
_CONTINUED_LINE = re.compile(r"((?:[^\\\n]|\\.)*+)(?:\n|\Z)", re.DOTALL)
# Bash runs the substitution in `a[$(...)]` wherever such text is later used as a number or as a name.
_COMMAND_IN_SUBSCRIPT = re.compile(r"(?:\w|^)\[[^\]]{0,200}?(?:\$\(|`)")


class _Place(Enum):
    """Where the next word stands, which decides whether it can be a reserved word."""

    START = auto()  # of a command
    ARGUMENTS = auto()
    TIMED = auto()  # after `time`
    CLOSED = auto()  # after a compound command
    LOOP_NAME = auto()
    LOOP_IN = auto()
    LOOP_WORDS = auto()
    CASE_WORD = auto()
    CASE_IN = auto()
    PATTERN = auto()
    FUNCTION_NAME = auto()


_RESERVED = {
    **dict.fromkeys(("if", "then", "elif", "else", "while", "until", "do", "{", "!"), _Place.START),
    **dict.fromkeys(("fi", "done", "esac", "}"), _Place.CLOSED),
    **dict.fromkeys(("for", "select"), _Place.LOOP_NAME),
    "case": _Place.CASE_WORD,
    "function": _Place.FUNCTION_NAME,
}
RESERVED_WORDS = frozenset(_RESERVED)
_AFTER_WORD = {
    _Place.LOOP_NAME: _Place.LOOP_IN,
    _Place.LOOP_WORDS: _Place.LOOP_WORDS,
    _Place.CASE_WORD: _Place.CASE_IN,
    _Place.PATTERN: _Place.PATTERN,
    _Place.FUNCTION_NAME: _Place.START,
}


@dataclass
class Redirection:
    descriptor: str  # empty for the operator's default
    operator: str
    target: Word  # of a here-document: its delimiter until the body is read, and then the body


@dataclass
class Simple:
    """A simple command. The redirections of a compound command make one that has no words."""

    words: list[Word] = field(default_factory=list)
    redirections: list[Redirection] = field(default_factory=list)


def simple_commands(text: str, budget: Budget, posix: bool) -> list[Simple]:
    """Return the script's simple commands, and then those of its substitutions."""
    found: list[list[Simple]] = []

    def read_script(reader: Reader, closed: bool) -> None:
        found.append(commands := [])
        with budget:
            commands += _Outline(reader, closed).commands()

    read_script(Reader(text, budget, posix, read_script), False)
    return [command for commands in found for command in commands]


def check_subscript(word: Word) -> None:
    """Raise if the word's quoted text holds a command that bash would run on using it as a number or as a name."""
    literal = "".join(char for char, mark in zip(word.text, word.shape, strict=True) if mark not in (ONE, MANY))
    if _COMMAND_IN_SUBSCRIPT.search(literal):
        raise Unreadable("a subscript holds a command")


def check_assignment(word: Word) -> None:
    """Raise if the shell would later run the value that is assigned."""
    if re.match(r"(?:PS[04]|PROMPT_COMMAND|BASH_(?:ENV|ALIASES|CMDS|FUNC_[^=]*))[\[+=]", word.text):
        raise Unreadable("it sets a variable that the shell runs")
    check_subscript(word)


@functools.cache
def _grammar() -> tuple[tree_sitter.Language, tree_sitter.Query]:
    language = tree_sitter.Language(tree_sitter_bash.language())
    return language, tree_sitter.Query(language, "(command) @command")


class _Outline:
    """The tokens of one script, or of one substitution if `closed`, which then ends at its parenthesis."""

    def __init__(self, reader: Reader, closed: bool) -> None:
        self._reader = reader
        self._closed = closed
        self._tokens: list[str] = []
        self._items: list[Word | Redirection | None] = []  # what each `wN` stands for
        self._place = _Place.START
        self._subshells = 0
        self._heredocs: list[tuple[Redirection, bool]] = []  # with whether the delimiter is quoted

    def commands(self) -> list[Simple]:
        while self._read_token():
            self._reader.budget.spend()
        if self._heredocs:
            raise Unreadable("a here-document has no body")
        language, query = _grammar()
        outline = " ".join(self._tokens).encode()
        root = tree_sitter.Parser(language).parse(outline + b"\n").root_node
        if root.has_error:
            raise Unreadable("it has a syntax error")
        nodes = tree_sitter.QueryCursor(query).captures(root).get("command", [])
        return [self._simple(outline[start:end]) for start, end in sorted(node.byte_range for node in nodes)]

    def _simple(self, outline: bytes) -> Simple:
        command = Simple()
        for token in outline.split():
            if not re.fullmatch(rb"w\d+", token):  # The grammar takes a misplaced `fi` for a program.
                raise Unreadable("it has a syntax error")
            item = self._items[int(token[1:])]
            if isinstance(item, Redirection):
                command.redirections.append(item)
            elif item and not command.words and ASSIGNMENT.match(item.shape):
                check_assignment(item)
            elif item:
                command.words.append(item)
        return command

    def _add(self, item: Word | Redirection | None, place: _Place) -> None:
        self._emit(f"w{len(self._items)}", place)
        self._items.append(item)

    def _emit(self, token: str, place: _Place) -> None:
        self._tokens.append(token)
        self._place = place

    def _end_command(self) -> None:
        if self._place in (_Place.ARGUMENTS, _Place.TIMED, _Place.CLOSED, _Place.LOOP_WORDS):
            self._emit(";", _Place.START)

    def _read_token(self) -> bool:
        """Read one token, and return whether more follow."""
        reader = self._reader
        reader.take(_BLANKS)
        if reader.at == len(reader.text):
            if self._closed:
                raise Unreadable("a substitution is not closed")
            return False
        if reader.sees(")") and self._closed and not self._subshells and self._place != _Place.PATTERN:
            reader.at += 1
            return False
        if _SPLIT_OPERATOR.match(reader.text, reader.at):
            raise Unreadable("a line continuation splits an operator")
        if found := reader.take(_REDIRECTION):
            self._redirection(found[1] or "", found[2] or found[4])
        elif reader.sees("("):
            self._opening()
        elif found := reader.take(_OPERATOR):
            self._operator(found[0])
        else:
            self._word()
        return True

    def _opening(self) -> None:
        reader = self._reader
        if reader.take(_EMPTY_PARENTHESES):
            self._emit("()", _Place.START)
        elif self._place == _Place.PATTERN and self._tokens[-1] in ("in", ";;"):
            reader.at += 1
        elif self._place not in (_Place.START, _Place.TIMED, _Place.LOOP_NAME):
            raise Unreadable("it has a syntax error, or an extended glob")
        elif reader.sees("(("):
            reader.needs_bash("((")
            reader.at += 2
            reader.arithmetic()
            self._add(None, _AFTER_WORD.get(self._place, _Place.CLOSED))
        else:
            reader.at += 1
            self._subshells += 1
            self._end_command()
            self._emit("(", _Place.START)

    def _operator(self, operator: str) -> None:
        if operator == "\n":
            self._end_command()
            while self._heredocs:
                self._read_body(*self._heredocs.pop(0))
        elif self._place == _Place.PATTERN:
            self._emit(operator, _Place.START if operator == ")" else _Place.PATTERN)
        elif operator == ")":
            self._subshells -= 1
            self._emit(")", _Place.CLOSED)
        elif operator in (";;", ";&", ";;&"):
            self._emit(";;", _Place.PATTERN)
        elif (operator, self._place) != (";", _Place.LOOP_IN):
            self._emit(operator, _Place.START)

    def _word(self) -> None:
        reader, place = self._reader, self._place
        start = reader.at
        word = reader.word()
        bare = reader.text[start : reader.at].replace("\\\n", "")
        at_start = place in (_Place.START, _Place.TIMED, _Place.CLOSED)
        if (at_start and bare in _RESERVED) or (place, bare) == (_Place.PATTERN, "esac"):
            self._end_command()
            if bare != "!":
                self._emit(bare, _RESERVED[bare])
        elif place in (_Place.LOOP_IN, _Place.CASE_IN):
            self._after_subject(bare)
        elif at_start and bare == "[[":
            self._add(word, place)
            self._read_test()
        elif (at_start and bare == "time") or (place == _Place.TIMED and bare in ("-p", "--")):
            self._add(word, _Place.TIMED)
        else:
            if place == _Place.LOOP_WORDS:
                check_subscript(word)
            elif ASSIGNMENT.match(word.shape) and not ASSIGNMENT.match(bare):  # a""=b is a program.
                word = Word.joined([Word.marked(word.text[0]), word.part(1)])
            elif reader.sees("(") and ASSIGNMENT.fullmatch(word.shape):
                word = Word.joined([word, self._read_array()])
            self._add(word, _AFTER_WORD.get(place, _Place.ARGUMENTS))

    def _after_subject(self, bare: str) -> None:
        """Take the word after `for NAME` or `case WORD`."""
        if bare == "in":
            self._emit("in", _Place.PATTERN if self._place == _Place.CASE_IN else _Place.LOOP_WORDS)
        elif (bare, self._place) == ("do", _Place.LOOP_IN):
            self._emit("; do", _Place.START)
        else:
            raise Unreadable("it has a syntax error")

    def _read_test(self) -> None:
        """Read the rest of `[[ ... ]]`, in which operators are arguments."""
        reader = self._reader
        depth = 0
        while True:
            blanks = reader.take(_BLANKS)
            if blanks and "#" in blanks[0]:  # In a regular expression's parentheses it starts no comment.
                raise Unreadable("it is not clear where [[ ends")
            start = reader.at
            if found := reader.take(_TEST_OPERATOR):
                reader.needs_bash("[[")
                reader.budget.spend()
                depth += (found[0] == "(") - (found[0] == ")")
                if found[0] == "\n" and self._heredocs:
                    raise Unreadable("it is not clear where [[ ends")
            self._add(Word.marked(found[0]) if found else reader.word(), _Place.CLOSED)
            if not depth and reader.text[start : reader.at].replace("\\\n", "") == "]]":
                return

    def _read_array(self) -> Word:
        """Read the `(a b)` of an assignment."""
        reader = self._reader
        start = reader.at
        reader.at += 1
        while reader.take(_BLANKS) and not reader.sees(")"):
            if reader.sees("\n") and not self._heredocs:
                reader.at += 1
            else:
                check_subscript(reader.word())
        reader.at += 1
        if reader.text[reader.at : reader.at + 1] not in " \t\n;&|)":
            raise Unreadable("a word goes on after an array")
        return Word.marked(reader.text[start : reader.at], ONE)

    def _redirection(self, descriptor: str, operator: str) -> None:
        reader = self._reader
        reader.take(_BLANKS)
        start = reader.at
        redirection = Redirection(descriptor, operator, reader.word())
        if operator in ("<<", "<<-"):
            written = reader.text[start : reader.at]
            if re.search(r"[$`\n]", written):
                raise Unreadable("a here-document's delimiter has an expansion")
            self._heredocs.append((redirection, written != redirection.target.text))
        elif operator.startswith("&") and not _COMMAND_END.match(reader.text, reader.at):
            reader.needs_bash("&>")
        if self._place == _Place.CLOSED:
            self._end_command()
        if self._place not in (_Place.START, _Place.TIMED, _Place.ARGUMENTS):
            raise Unreadable("it has a syntax error")
        self._add(redirection, _Place.ARGUMENTS)

    def _read_body(self, heredoc: Redirection, is_quoted: bool) -> None:
        reader, delimiter = self._reader, heredoc.target.text
        lines: list[str] = []
        while reader.at < len(reader.text) and (found := reader.take(_LINE if is_quoted else _CONTINUED_LINE)):
            line = found[1].replace("\\\n", "").lstrip("\t" if heredoc.operator == "<<-" else "")
            if line == delimiter and "\n" not in found[1]:
                body = "".join(lines)
                heredoc.target = Word.marked(body) if is_quoted else reader.over(body).quoted(heredoc=True)
                return
            if line == delimiter or (self._closed and line.startswith(delimiter) and ")" in line):
                raise Unreadable("shells disagree about where a here-document ends")
            lines.append(line + "\n")
        raise Unreadable("a here-document is not closed")
