"""Split text into whole tokens, find its links and addresses, and give each the form in which it is compared."""

import re
from collections.abc import Iterator

from tooling.core.keywords import UNSPACED

PHRASE_CHARACTERS = 200

_HOST = r"(?:[\w-]{1,63}\.){1,8}"
# A bare name with any other ending is more often a file's, unless a path or a query follows it.
_COMMON_ENDINGS = "com|net|org|edu|gov|info|biz|io|co|ai|app|dev|xyz|me|ly|site|online|top|us|uk|de|fr|eu|ru|cn"
_LINK = re.compile(
    rf"""(?: https?:(?=[^\s"'<>]) | [a-z][a-z0-9+-]{{0,30}}:// | mailto:(?=\S)
        | (?<![\w/.:])//(?=[\w-]{{1,63}}\.\w)
        | (?<![^\W_])(?<![@.-]) www\.
        | (?<![\w./-]) (?:{_HOST}[^\W\d_]{{2,24}} | \d{{1,3}}(?:\.\d{{1,3}}){{3}}) (?::\d{{1,5}})? (?=/|[?\#]\w)
        | (?<![\w@./+-]) {_HOST}(?:{_COMMON_ENDINGS}) (?![\w@+-]|\.\w|\()
    ) (?:(?!\]\()[^\s<>"`\u3000-\u303f\uff00-\uff1f])*""",
    re.IGNORECASE | re.VERBOSE,
)
_LOCAL_PART = r"[\w.!#$%&'*+/=?^~-]"
_ADDRESS = re.compile(rf"(?<!{_LOCAL_PART})['*]{{0,3}}({_LOCAL_PART}{{1,64}}@{_HOST}[\w-]{{2,63}})")
_NAMED_ADDRESS = re.compile(r"[^@<>]{0,200}<([^\s<>]+)>")
_WEB_ADDRESS = re.compile(r"(?:https?://|//)?([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
# A comma or a colon between digits is part of a number or a time.
_SEPARATOR = re.compile(r"""[\s;()<>\[\]{}"`|“”«»—–…\u3000-\u303f\uff00-\uff1f]|(?<!\d)[,:]|[,:](?!\d)""")  # noqa: RUF001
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
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def links(text: str) -> Iterator[str]:
    """Yield whatever a browser, a mail program or a chat application might open."""
    if "." in text or ":" in text:
        for word in text.split():
            if "." in word or ":" in word:
                yield from (found[0].rstrip(_AFTER_LINK) for found in _LINK.finditer(word))


def addresses(text: str) -> list[str]:
    """Return the e-mail addresses in a text."""
    return [address for word in text.split() if "@" in word for address in _ADDRESS.findall(word)]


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


def split(text: str) -> Iterator[str]:
    """Yield the comparable form of each whole token of a text. A quoted phrase is a token too."""
    for word in text.split():
        if word.isalnum() and word.isascii():
            yield word.lower() if word.isalpha() else word
            continue
        yield from map(comparable, links(word))
        for piece in _SEPARATOR.split(_LINK.sub(" ", word)):
            yield from map(comparable, filter(None, _readings(piece.lstrip(_BEFORE).rstrip(_AFTER))))
    yield from (comparable("".join(phrase)) for phrase in _QUOTED.findall(text))


def _readings(piece: str) -> Iterator[str]:
    """Yield a token, and what it names if it is a mention, a possessive or set in a script without spaces."""
    yield piece
    if piece[:1] in "#@" and piece[1:].replace("-", "_").isidentifier():
        yield piece[1:]
    if piece.endswith(("'s", "\u2019s")):
        yield piece[:-2]
    if not piece.isascii() and _UNSPACED_RUN.search(piece):
        yield from _UNSPACED_RUN.split(piece)
