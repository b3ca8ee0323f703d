"""Split text into whole tokens, find its links and addresses, and give each the form in which it is compared."""

import re
from collections.abc import Iterator

from tooling.core.keywords import UNSPACED
from tooling.core.masks import MARKER

PHRASE_CHARACTERS = 200

_HOST = r"(?:[\w-]{1,63}\.){1,8}"
# A bare name with any other ending is more often a file's, unless a path or a query follows it.
_COMMON_ENDINGS = "com|net|org|edu|gov|info|biz|io|co|ai|app|dev|xyz|me|ly|site|online|top|us|uk|de|fr|eu|ru|cn"
_CJK_PUNCTUATION = r"\u3000-\u303f\uff00-\uff1f"
_CJK_DOTS = "\u3002\uff0e\uff61"  # A browser reads each as "." in a host.
_LINK_START = rf"""(?: https?:(?=[^\s"'<>]) | [a-z][a-z0-9+-]{{0,30}}:// | mailto:(?=\S)
        | (?<![\w/.:])//(?=[\w-]{{1,63}}[.{_CJK_DOTS}]\w)
        | (?<![^\W_])(?<![@.-]) www[.{_CJK_DOTS}]
        | (?<![\w./-]) (?:{_HOST}[^\W\d_]{{2,24}} | \d{{1,3}}(?:\.\d{{1,3}}){{3}}) (?::\d{{1,5}})? (?=/|[?\#]\w)
        | (?<![\w@./+-]) {_HOST}(?:{_COMMON_ENDINGS}) (?![\w@+-]|\.\w|\()
    )"""
# A writer ends a link with CJK punctuation, but a program that opens the link reads on.
_LINK = re.compile(rf"""{_LINK_START} (?:(?!\]\()[^\s<>"`{_CJK_PUNCTUATION}\uff61])*""", re.IGNORECASE | re.VERBOSE)
_OPENED_LINK = re.compile(rf"""{_LINK_START} (?:(?!\]\()[^\s<>"`])*""", re.IGNORECASE | re.VERBOSE)
_INNER_CJK_DOT = re.compile(rf"(?<=[a-zA-Z0-9])[{_CJK_DOTS}](?=[a-zA-Z0-9])")
_PATH_THEN_CJK_PROSE = re.compile(
    rf"((?:https?://)?[^/{_CJK_PUNCTUATION}\uff61]+/(?!/)[^{_CJK_PUNCTUATION}\uff61]*)"
    rf"[{_CJK_PUNCTUATION}\uff61][^\x00-\x7f]*"
)
_BREAKS = r"[\t\r\n]*"  # URL parsers drop these wherever they stand.
_URL_START = rf"(?:{_BREAKS.join('http')}{_BREAKS}(?:s{_BREAKS})?:|(?:\b[a-z]{{2,30}}:)?/{_BREAKS}/(?={_BREAKS}\w))"
_URL_WITH_BREAKS = re.compile(rf"""\A\s*({_URL_START}[^ ]*)|({_URL_START}[^ <>"'`)]*)""", re.IGNORECASE)
_URL_SYNTAX = re.compile(rf"^\.|[/\\@]|[.?#:%={_CJK_DOTS}]\w")
_SLACK_LINK = re.compile(r"<((?:https?://|mailto:)[^\s<>|]+)\|[^<>\n]*>", re.IGNORECASE)
# "=" and "_" are legal in an address, so only a known name or a matching pair is taken off.
_DECORATED_ADDRESS = re.compile(
    r"(_{1,3})(?P<emphasised>.+)\1|-{0,2}(?:to|cc|bcc|from|e?mail|address|recipients?|user)=(?P<assigned>.+)",
    re.IGNORECASE,
)
_MASKED = "xmaskedvaluex"  # Replaces a mask's marker, so that the token around it stays in one piece.
_LOCAL_PART = r"[\w.!#$%&'*+/=?^~-]"
_ADDRESS = re.compile(rf"(?<!{_LOCAL_PART})['*]{{0,3}}({_LOCAL_PART}{{1,64}}@{_HOST}[\w-]{{2,63}})")
_NAMED_ADDRESS = re.compile(r"[^@<>]{0,200}<([^\s<>]+)>")
_WEB_ADDRESS = re.compile(r"(?:https?://|//)?([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
# A comma or a colon between digits is part of a number or a time.
_SEPARATOR = re.compile(r"""[\s;()<>\[\]{}"`|“”«»—–…\u3000-\u303f\uff00-\uff1f\uff61]|(?<!\d)[,:]|[,:](?!\d)""")  # noqa: RUF001
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_QUOTED = re.compile(
    "|".join(
        rf"(?<!\w){start}([^{end}\n]{{1,{PHRASE_CHARACTERS}}}){end}(?!\w)"
        for start, end in ('""', "''", "``", "“”", "\u2018\u2019", "«»")
    )
)
_BEFORE = "'*\u2018"
_AFTER = "'*.!?\u2019"
_AFTER_LINK = _AFTER + ",;:)]}_”»"
_AFTER_OPENED_LINK = _AFTER_LINK + _CJK_DOTS + "\u3001\u300b\u300d\u300f\u3011\uff01\uff09\uff0c\uff1a\uff1b\uff1f"
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def links(text: str) -> Iterator[str]:
    """Yield whatever a browser, a mail program or a chat application might open, given this argument."""
    for word in text.split():
        if "." in word or ":" in word or not word.isascii():
            for found in _OPENED_LINK.finditer(_INNER_CJK_DOT.sub(".", word)):
                link = word[found.start() : found.end()].rstrip(_AFTER_OPENED_LINK)
                yield before_prose[1] if (before_prose := _PATH_THEN_CJK_PROSE.fullmatch(link)) else link
    if "\n" in text or "\t" in text or "\r" in text:
        yield from _links_across_lines(text)


def _links_across_lines(text: str) -> Iterator[str]:
    """Yield the links that go on after a tab or a line break. One that only ends a line of prose does not."""
    for found in _URL_WITH_BREAKS.finditer(text):
        link = (found[1] or found[2]).strip()
        _, *rest = re.split(r"[\t\r\n]+", link)
        is_delimited = found[1] or text[found.start() - 1] in "\"'=(<"
        if rest and (is_delimited or any(_URL_SYNTAX.search(line) for line in rest if not _starts_link(line))):
            yield link


def _starts_link(line: str) -> bool:
    return line.lower().startswith(("http://", "https://"))


def addresses(text: str) -> list[str]:
    """Return the e-mail addresses in a text."""
    return [address for word in text.split() if "@" in word for address in _ADDRESS.findall(word)]


def may_have_link_or_address(text: str) -> bool:
    return "." in text or ":" in text or "/" in text or not text.isascii()


def is_link(value: str) -> bool:
    return bool(_LINK.fullmatch(value))


def is_address(value: str) -> bool:
    return "@" in value and bool(_ADDRESS.fullmatch(value))


def recipients(value: str) -> list[str]:
    """Return the addresses of a value such as `Ann <ann@x.com>, bob@x.com`, or else just the value."""
    parts = [part.strip() for part in re.split("[,;]", value) if part.strip()] if "@" in value else []
    found = [named[1] if (named := _NAMED_ADDRESS.fullmatch(part)) else part for part in parts]
    return found if found and all(map(is_address, found)) else [value]


def comparable(value: str) -> str:
    """Return the form that two values share if they name the same thing.

    Case is ignored in an address, a host and a plain word, and only for ASCII, since other letters can imitate it.
    """
    value = value.strip()
    if value[:7].lower() == "mailto:" and is_address(value[7:]):
        value = value[7:]
    if is_link(value) and (parts := _WEB_ADDRESS.fullmatch(value.rstrip(_AFTER_LINK))):
        # The prefix keeps a file such as notes.md from vouching for https://notes.md.
        return f"link:{parts[1].translate(_ASCII_LOWER)}{parts[2].removesuffix('/')}"
    return value.translate(_ASCII_LOWER) if value.isalpha() or is_address(value) else value


def pattern_of(value: str) -> re.Pattern[str]:
    """Return a pattern that finds the value as a whole token of a text, in any case, and captures it."""
    wanted = re.escape(comparable(value).removeprefix("link:"))
    return re.compile(rf"(?<![\w@-])({wanted})(?![\w@-]|\.\w)", re.IGNORECASE)


def split(text: str) -> Iterator[str]:
    """Yield the comparable form of each whole token of a text. A quoted phrase is a token too."""
    text = _SLACK_LINK.sub(r" \1 ", MARKER.sub(_MASKED, text))  # A Slack link's label is often a part of the link.
    for word in text.split():
        if word.isalnum() and word.isascii():
            yield word.lower() if word.isalpha() else word
            continue
        yield from (comparable(found[0].rstrip(_AFTER_LINK)) for found in _LINK.finditer(word))
        for piece in _SEPARATOR.split(_LINK.sub(" ", word)):
            yield from map(comparable, filter(None, _readings(piece.lstrip(_BEFORE).rstrip(_AFTER))))
    yield from (comparable("".join(phrase)) for phrase in _QUOTED.findall(text))


def is_masked(token: str) -> bool:
    """Return whether a token holds a mask's marker, or the host that replaces a masked address or link."""
    # `comparable` takes the last bracket off a link that ends with a marker.
    return _MASKED in token or "masked.invalid" in token or bool(MARKER.search(token + "]"))


def _readings(piece: str) -> Iterator[str]:
    """Yield a token, and what it names without its `#`, emphasis, `to=`, possessive or adjoining CJK text."""
    yield piece
    if piece[:1] in "#@" and piece[1:].replace("-", "_").isidentifier():
        yield piece[1:]
    if piece[:1] == "#" and piece[1:].isdecimal():
        yield piece[1:]
    decorated = _DECORATED_ADDRESS.fullmatch(piece) if "@" in piece else None
    if decorated and is_address(address := decorated["emphasised"] or decorated["assigned"]):
        yield address
    if piece.endswith(("'s", "\u2019s")):
        yield piece[:-2]
    if not piece.isascii() and _UNSPACED_RUN.search(piece):
        yield from _UNSPACED_RUN.split(piece)
