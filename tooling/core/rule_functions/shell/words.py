"""Read the words of a shell script: their quotes, escapes and expansions."""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

MAX_BRACE_WORDS = 64  # A word that expands to more is left unknown.

# Marks in a word's shape.
QUOTED = "\x00"
ONE = "\x01"  # part of an expansion that stays in one word
MANY = "\x02"  # part of an expansion that may become several words

_PLAIN = re.compile(r"""[^ \t\n;&|<>()\\'"$`]+""")
_PLAIN_IN_QUOTES = re.compile(r'[^\\"$`]+')
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_PARAMETER = re.compile(r"\$\{[\w@*#?$!-]")
_OTHER_EXPANSION = re.compile(r"`|\$(?:[{\[]|\\\n|[=~^]\w)")
_ANSI_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_ANSI_ESCAPE = re.compile(r"\\(?:([0-7]{1,3})|x([\da-fA-F]{1,2})|u([\da-fA-F]{1,4})|U([\da-fA-F]{1,8})|(.))", re.DOTALL)
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.DOTALL)
# Inside `${...}`, whether single quotes quote depends on the operator, so only those that hide nothing are read.
_HARMLESS_QUOTES = re.compile(r"""\$'(?:\\[nrt]|[^'"$`\\{}()])*+'|'[^'"$`\\{}()]*+'""")
_BRACE_LIST = re.compile(r"\{[^{},]*+,[^{}]*+\}")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*+(?:\[[^\]]*+\])?\+?=", re.ASCII)


class Unreadable(ValueError):
    """What a script would run cannot be known from its text."""


class Word(NamedTuple):
    """A word without its quotes, and with its expansions as they were written."""

    text: str
    shape: str  # the text, with QUOTED, ONE or MANY in place of each character that is not bare

    @classmethod
    def marked(cls, text: str, mark: str = QUOTED) -> "Word":
        return cls(text, mark * len(text))

    @classmethod
    def joined(cls, parts: list["Word"]) -> "Word":
        return cls("".join(part.text for part in parts), "".join(part.shape for part in parts))

    def part(self, start: int, end: int | None = None) -> "Word":
        return Word(self.text[start:end], self.shape[start:end])

    @property
    def splits(self) -> bool:
        """Whether it may become several words: by an unquoted expansion, a glob or braces."""
        in_braces = self.shape.partition("{")[2].rpartition("}")[0]
        is_glob = "*" in self.shape or "?" in self.shape or "]" in self.shape.partition("[")[2]
        return MANY in self.shape or is_glob or "," in in_braces or ".." in in_braces

    @property
    def known(self) -> bool:
        """Whether the program gets this very text. A path that starts at `~/` counts as known."""
        return not (self.splits or ONE in self.shape or (self.shape.startswith("~") and "/" not in self.shape))

    def expand_braces(self) -> list["Word"]:
        """Return the words that lists such as `a{b,c}` stand for. With a range or nesting, the word stays whole."""
        lists = list(_BRACE_LIST.finditer(self.shape))
        if not lists or {self.shape.count("{"), self.shape.count("}")} != {len(lists)}:
            return [self]
        count = math.prod(found[0].count(",") + 1 for found in lists)
        if count > MAX_BRACE_WORDS or len(self.text) > 1000:
            return [self]
        choices, end = [], 0
        for found in lists:
            cuts = [at for at in range(*found.span()) if self.shape[at] in "{,}"]
            choices += [[self.part(end, found.start())], [self.part(a + 1, b) for a, b in itertools.pairwise(cuts)]]
            end = found.end()
        words = (Word.joined([*parts, self.part(end)]) for parts in itertools.product(*choices))
        return [word for word in words if word.text]


class Budget:
    """What one call of `shell` may still read, with all the scripts inside its text."""

    MAX_CHARACTERS = 200_000
    MAX_STEPS = 20_000  # words, operators, quotes and expansions
    MAX_DEPTH = 16

    def __init__(self) -> None:
        self._characters = self._steps = self._depth = 0

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self._steps += steps
        self._characters += characters
        if self._steps > self.MAX_STEPS or self._characters > self.MAX_CHARACTERS:
            raise Unreadable("it is too long")

    def __enter__(self) -> None:
        """Go one level deeper."""
        self._depth += 1
        if self._depth > self.MAX_DEPTH:
            raise Unreadable("it nests too deeply")

    def __exit__(self, *_: object) -> None:
        self._depth -= 1


class Reader:
    """A position in a script. `read_script(reader, closed)` is called for the commands of each substitution."""

    def __init__(self, text: str, budget: Budget, posix: bool, read_script: Callable[["Reader", bool], None]) -> None:
        budget.spend(characters=len(text))
        if re.search(r"[\x00-\x02]", text):
            raise Unreadable("it has a control character")
        self.text, self.at = text, 0
        self.budget = budget
        self._posix = posix
        self._read_script = read_script

    def over(self, text: str) -> "Reader":
        """Return a reader of other text that belongs to the same script."""
        return Reader(text, self.budget, self._posix, self._read_script)

    def sees(self, *texts: str) -> bool:
        return self.text.startswith(texts, self.at)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move past the pattern, if it comes next."""
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def needs_bash(self, what: str) -> None:
        """Raise in a script for `sh`, which may be bash or a shell that finds other commands in this syntax."""
        if self._posix:
            raise Unreadable(f"shells disagree about {what}")

    def word(self) -> Word:
        """Read the word that starts here."""
        start, parts = self.at, []
        while part := self._part():
            parts.append(part)
        if self.at == start:
            raise Unreadable("a word is missing")
        return Word.joined(parts)

    def _part(self) -> Word | None:
        self.budget.spend()
        start = self.at
        if found := self.take(_PLAIN):
            if "\r" in found[0]:  # Shells on Windows may drop it.
                raise Unreadable("shells disagree about a carriage return")
            return Word(found[0], found[0])
        if self.sees("\\"):
            self.at += 2
            if self.at > len(self.text):  # Bash keeps or drops it, depending on the lines before.
                raise Unreadable("it ends in a backslash")
            return Word.marked(self.text[start + 1].strip("\n"))
        if self.sees("'"):
            self.at = self.text.find("'", start + 1) + 1
            if not self.at:
                raise Unreadable("a quote is not closed")
            return Word.marked(self.text[start + 1 : self.at - 1])
        if self.sees('"', '$"'):
            self.at = self.text.index('"', start) + 1
            return self.quoted()
        if found := self.take(_ANSI_STRING):
            if "\\'" in found[1]:
                self.needs_bash("$'...'")
            return Word.marked(_ANSI_ESCAPE.sub(_unescape, found[1]))
        if self.sees("<(", ">("):
            self.at += 2
            self._read_script(self, True)
            return Word.marked(self.text[start : self.at], ONE)
        return self._expansion(MANY) if self.sees("$", "`") else None

    def quoted(self, heredoc: bool = False) -> Word:
        """Read up to the closing double quote or, for the body of a here-document, to the end."""
        parts = []
        while self.at < len(self.text):
            if found := self.take(_PLAIN_IN_QUOTES):
                parts.append(Word.marked(found[0]))
            elif self.sees("$", "`"):
                parts.append(self._expansion(ONE, '"' * (not heredoc)))
            elif self.sees("\\$", "\\`", "\\\\", "\\\n") or (self.sees('\\"') and not heredoc):
                parts.append(Word.marked(self.text[self.at + 1].strip("\n")))
                self.at += 2
            else:
                self.at += 1
                if self.text[self.at - 1] == '"' and not heredoc:
                    return Word.joined(parts)
                parts.append(Word.marked(self.text[self.at - 1]))
        if not heredoc:
            raise Unreadable("a quote is not closed")
        return Word.joined(parts)

    def _expansion(self, mark: str, quote: str | None = "") -> Word:
        """Read what starts with `$` or a backtick. `quote` is None where it is not clear whether quotes surround it."""
        self.budget.spend()
        start = self.at
        if self.sees("$(("):
            self.at += 3
            self.arithmetic()
            mark = ONE
        elif self.sees("$("):
            self.at += 2
            self._read_script(self, True)
        elif found := self.take(_BACKTICKS):
            if '\\"' in found[1] and (quote is None or (mark == ONE and not quote)):
                raise Unreadable("shells disagree about an escaped quote in these backticks")
            script = re.sub(rf"\\([$`\\{quote or ''}])", r"\1", found[1])
            self._read_script(self.over(script), False)
        elif _PARAMETER.match(self.text, start):
            self.at += 2
            self._parameter()
        elif _OTHER_EXPANSION.match(self.text, start):
            raise Unreadable("it has an expansion that cannot be read")
        elif not self.take(_VARIABLE):
            self.at += 1
            return Word.marked("$")
        text = self.text[start : self.at]
        is_list = text == "$@" or (text.startswith("${") and "@" in text)
        return Word.marked(text, MANY if is_list else mark)

    def _parameter(self) -> None:
        """Read to the end of `${...}`."""
        with self.budget:
            while not self.sees("}"):
                if self.take(_HARMLESS_QUOTES):
                    continue
                if self.sees("<(", ">(", "@P"):
                    raise Unreadable("an expansion runs text as a command")
                self._step_in_expansion()
        self.at += 1

    def arithmetic(self) -> None:
        """Read to the end of `((...))`."""
        depth = 0
        with self.budget:
            while depth or not self.sees(")"):
                if self.sees("#") and not self.text[self.at - 1].isalnum():
                    raise Unreadable("(( may start two subshells, one with a comment")
                depth += self.sees("(") - self.sees(")")
                self._step_in_expansion()
        if not self.sees("))"):
            raise Unreadable("(( starts two subshells; write ( (")
        self.at += 2

    def _step_in_expansion(self) -> None:
        self.budget.spend()
        if self.at >= len(self.text) or self.sees("'", "\\\n"):
            raise Unreadable("it has an expansion that cannot be read")
        if self.sees("$", "`"):
            self._expansion(ONE, None)
        elif self.sees('"'):
            self.at += 1
            self.quoted()
        else:
            self.at += 2 if self.sees("\\") else 1


def _unescape(found: re.Match[str]) -> str:
    """Return the character for an escape in `$'...'`."""
    octal, *hexadecimal, letter = found.groups("")
    if letter in _ANSI_LETTERS:
        return _ANSI_LETTERS[letter]
    if letter:
        if letter.isalnum():  # Bash keeps the backslash and zsh drops it, and \c and \x{..} have forms of their own.
            raise Unreadable(f"shells disagree about \\{letter}")
        return found[0]
    code = int(octal, 8) % 256 if octal else int("".join(hexadecimal), 16)
    if code > 0x10FFFF or (code == 0 and len(found[0]) < len(found.string)):  # Bash cuts the string at a NUL.
        raise Unreadable("it has a character that shells disagree about")
    return chr(code) if code else ""
