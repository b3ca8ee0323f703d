"""Find the kinds of value that a rule's `mask` can name.

re2 finds candidates in linear time, and a check confirms each. No value that is found holds a double quote, so
replacing one never changes the structure of JSON.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import re2

from tooling.core.redaction import secret_name
from tooling.core.secret_detection import looks_generated

Span = tuple[int, int]
# Given the text and a candidate's start and end, a check returns the part to mask, or None for a false alarm.
Check = Callable[[bytes, int, int], Span | None]

_NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")
_ISSUED = re.compile(
    rb"4(\d{12}|\d{15}|\d{18})|(5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12,14}|35\d{14,17}|6\d{15,18}"
)
_IBAN_COUNTRIES = {
    15: "NO", 16: "BE", 18: "DK FI FK FO GL NL SD", 19: "MK SI", 20: "AT BA EE KZ LT LU MN XK", 21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA", 23: "AE GI IL IQ OM SO TL", 24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST", 26: "IS TR", 27: "BI DJ FR GR IT MC MR SM", 28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA", 30: "JO KW MU YE", 31: "MT SC", 32: "LC", 33: "RU",
}  # fmt: skip
_IBAN_LENGTHS = {code.encode(): length for length, codes in _IBAN_COUNTRIES.items() for code in codes.split()}
_CONTINUES_BEFORE = re.compile(rb"(\d\.|[0-9a-f]{4}-)\Z")
_CONTINUES_AFTER = re.compile(rb"\.0*[1-9]|-[0-9a-f]{4}")
_FILE_ENDING = re.compile(rb"\.(png|jpe?g|gif|svg|webp|js|css|json|service)\Z", re.IGNORECASE)
_ADDRESS_START = re.compile(rb"://[^\s/\"]*:\Z")
_NAME_BEFORE = re.compile(rb"[\w-]*\Z")
_ASSIGNMENT = re.compile(rb"(\w+)[ \\\"']*[:=][ \\\"']*")
_PLACEHOLDER = re.compile(
    rb"[$<{%\[*~]|\.*/[a-z.]+/|[a-z]+://|[A-Za-z_]+\.[A-Za-z_]|(?i:your|example|x{4}|pass(word)?\Z)"
)

_GAP = r"(?:[ -]|\xc2\xa0)"
_LETTER = r"(?:[A-Za-z0-9]|[\xc3-\xd3][\x80-\xbf])"  # Latin, Greek and Cyrillic letters, in UTF-8
_TOKENS = (
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,}|gl(?:pat|rt|dt|ptt)-[\w-]{20,}",
    r"xox[abeprs]-[\w-]{20,}|xapp-\d-[\w-]{20,}|hooks\.slack\.com/services/[\w/]{30,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/=]{24,}",  # Stripe, and webhooks' signing secrets
    r"sk-[\w-]{32,}|hf_[A-Za-z]{30,}|gsk_[A-Za-z0-9]{40,}",  # model providers
    r"AIza[\w-]{35}|ya29\.[\w.-]{30,}|GOCSPX-[\w-]{24,}",  # Google
    r"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40,}|dckr_pat_[\w-]{24,}",
    r"SG\.[\w-]{20,}\.[\w-]{40,}|shp(?:at|ca|pa|ss)_[0-9a-f]{32}|do[opr]_v1_[0-9a-f]{64}|hvs\.[\w-]{24,}",
    r"lin_api_[A-Za-z0-9]{32,}|ntn_[A-Za-z0-9]{40,}|ATATT[\w=-]{40,}",  # Linear, Notion, Atlassian
    r"tc[kumsar]_[\w-]{30,}",  # Toolcrib's own
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",  # JSON Web Tokens
)


def _whole(text: bytes, start: int, end: int) -> Span:
    return start, end


def _stands_alone(text: bytes, start: int, end: int) -> bool:
    """Return whether digits are a number of their own, and not part of a decimal or of a longer id."""
    return not (_CONTINUES_BEFORE.search(text, max(start - 5, 0), start) or _CONTINUES_AFTER.match(text, end))


def _is_card(written: bytes) -> bool:
    digits = written.translate(None, _NOT_DIGITS)
    luhn_sum = sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - ord("0") * len(digits)
    return luhn_sum % 10 == 0 and bool(_ISSUED.fullmatch(digits))


def _card(text: bytes, start: int, end: int) -> Span | None:
    if not _stands_alone(text, start, end):
        return None
    if _is_card(text[start:end]):
        return start, end
    has_code_after = not text[end - 4 : end].isdigit()  # A last group of three may be the security code.
    return (start, end - 4) if has_code_after and _is_card(text[start : end - 4]) else None


def _iban(text: bytes, start: int, end: int) -> Span | None:
    length = _IBAN_LENGTHS.get(text[start : start + 2].upper())
    if length is None:
        return None
    places = [place for place in range(start, end) if text[place : place + 1].isalnum()][:length]
    end = places[-1] + 1
    if len(places) < length or text[end : end + 1].isalnum():
        return None
    number = "".join(str(int(chr(text[place]), 36)) for place in (*places[4:], *places[:4]))
    return (start, end) if int(number) % 97 == 1 else None


def _us_ssn(text: bytes, start: int, end: int) -> Span | None:
    start = end - (9 if text[end - 9 : end].isdigit() else 11)
    digits = text[start:end].translate(None, _NOT_DIGITS)
    area, group, serial = int(digits[:3]), int(digits[3:5]), int(digits[5:])
    is_issued = 0 < area < 900 and area != 666 and group and serial
    return (start, end) if is_issued and _stands_alone(text, start, end) else None


def _email(text: bytes, start: int, end: int) -> Span | None:
    is_password = _ADDRESS_START.search(text, max(start - 80, 0), start)
    is_other = is_password or text.startswith(b"git@", start) or _FILE_ENDING.search(text, start, end)
    return None if is_other else (start, end)


def _international_phone(text: bytes, start: int, end: int) -> Span | None:
    written = text[start:end]
    is_sum_or_decimal = text[max(start - 1, 0) : start].isalnum() or written.count(b".") == 1
    if is_sum_or_decimal:
        return None
    while len(written.translate(None, _NOT_DIGITS)) > 15:  # Another number follows it.
        written = written.rpartition(b" ")[0]
    return (start, start + len(written)) if len(written.translate(None, _NOT_DIGITS)) >= 8 else None


def _national_phone(text: bytes, start: int, end: int) -> Span | None:
    return (start, end) if _stands_alone(text, start, end) else None


def _labelled_phone(text: bytes, start: int, end: int) -> Span | None:
    number = re.search(rb"[(\d].*", text[start:end])
    assert number
    return (start + number.start(), end) if 7 <= len(number[0].translate(None, _NOT_DIGITS)) <= 15 else None


def _token(text: bytes, start: int, end: int) -> Span | None:
    return (start, end) if looks_generated(text[start:end].decode()) else None


def _authorization(text: bytes, start: int, end: int) -> Span | None:
    return _token(text, text.rindex(b" ", start, end) + 1, end)


def _address_password(text: bytes, start: int, end: int) -> Span | None:
    start = text.index(b":", start + 1) + 1
    return None if _PLACEHOLDER.match(text, start, end - 1) else (start, end - 1)


def _assigned_secret(text: bytes, start: int, end: int) -> Span | None:
    """Accept a value under a secret's name, unless it reads as code, a word or a placeholder."""
    before, assignment = _NAME_BEFORE.search(text, max(start - 40, 0), start), _ASSIGNMENT.match(text, start, end)
    if not (before and assignment and secret_name((before[0] + assignment[1]).decode())):
        return None
    value = text[assignment.end() : end]
    if not value or _PLACEHOLDER.match(value) or text[end : end + 1] in (b"(", b"["):
        return None
    is_literal = assignment[0].endswith((b'"', b"'")) and text[end : end + 2].strip(b"\\ ")[:1] in (b'"', b"'")
    is_password = is_literal and assignment[1].lower().startswith(b"pass")
    is_mixed = re.search(rb"\d", value) and re.search(rb"[A-Za-z]", value)
    is_bare_number = not is_literal and not re.search(rb"[^\d.eE+-]", value)
    return (assignment.end(), end) if (is_password or is_mixed) and not is_bare_number else None


class _Detector(NamedTuple):
    kind: str
    pattern: str
    check: Check


_DETECTORS = (
    _Detector("secrets", rf"\b(?:{'|'.join(_TOKENS)})", _token),
    _Detector(
        "secrets",
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[\s\\]*(?:[A-Za-z-]+: [\w,-]+|[A-Za-z0-9+/=]{16,}))+"
        r"(?:[\s\\A-Za-z0-9+/=]*-----END [A-Z ]*-----)?",
        _whole,
    ),
    _Detector("secrets", r"\b(?:[Bb]earer|Basic) [\w.~+/=-]{16,}", _authorization),
    _Detector("secrets", r"://[^\s:/@\"\\]*:[^\s/@\"\\]+@", _address_password),
    _Detector(
        "secrets",
        r"(?i:pass(?:word|wd|phrase)|secret|token|key)[ \\\"']*[:=][ \\\"']*[^\x00-\x20\"'\\,;()\[\]{}<>`&]{6,}",
        _assigned_secret,
    ),
    _Detector(
        "card",
        rf"\b[2-6]\d{{3}}(?:\d{{9,15}}|(?:{_GAP}\d{{4}}){{3}}(?:[ -]\d{{3}})?|{_GAP}\d{{6}}{_GAP}\d{{4,5}})\b",
        _card,
    ),
    _Detector("iban", rf"\b(?:[A-Z]{{2}}\d\d(?:{_GAP}?[A-Z0-9]){{11,29}}|[a-z]{{2}}\d\d[a-z0-9]{{11,29}}\b)", _iban),
    _Detector(
        "us_ssn",
        r"\b\d{3}(?:-\d\d-| \d\d )\d{4}\b|(?i:ssn|social[ _]?security[ _]?(?:number|no)?)[ \\\"':=#]+\d{9}\b",
        _us_ssn,
    ),
    _Detector(
        "email",
        rf"(?:{_LETTER}|_)(?:{_LETTER}|[_.%+-]|'{_LETTER})*(?:@|%40)(?:(?:{_LETTER}|-)+\.)+[A-Za-z]{{2,}}\b",
        _email,
    ),
    _Detector("phone", r"\+[1-9]\d*(?:[ .-]?\(\d{1,4}\)[ .-]?\d+)?(?:[ .-]\d+){0,6}\b", _international_phone),
    _Detector(
        "phone",
        r"(?:\([2-9]\d\d\) ?\d{3}[ .-]|\b(?:1-)?[2-9]\d\d-\d{3}-|\b[2-9]\d\d\.\d{3}\.)\d{4}\b",
        _national_phone,
    ),
    _Detector(
        "phone",
        r"(?i:phone|mobile|\btel|\bfax)(?i:[ _]?number)?[ \\\"']*[:=][ \\\"']*\(?\d+(?:(?:\) ?|[ .-])\d+){0,5}\b",
        _labelled_phone,
    ),
)


@functools.lru_cache(maxsize=64)
def _compiled(kinds: frozenset[str]) -> tuple[re2.Set, list[tuple[_Detector, "re2._Regexp"]]]:
    """Return a set that tells in one pass which detectors have a candidate, and each one's own pattern."""
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # Matching bytes saves re2 from counting characters.
    options.never_capture = True
    chosen = [detector for detector in _DETECTORS if detector.kind in kinds]
    any_of = re2.Set.SearchSet(options)
    for detector in chosen:
        any_of.Add(detector.pattern.encode())
    # re2 reports a search that ran out of memory as no match. This always matches, so that the two can be told apart.
    any_of.Add(b"")
    any_of.Compile()
    return any_of, [(detector, re2.compile(detector.pattern.encode(), options)) for detector in chosen]


def find(text: bytes, kinds: frozenset[str]) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and kind of each value in UTF-8 text. They come in no order, and may overlap."""
    any_of, detectors = _compiled(kinds)
    matched = any_of.Match(text)
    for number, (detector, pattern) in enumerate(detectors):
        if matched and number not in matched:
            continue
        position = 0
        while candidate := pattern.search(text, position):
            start, end = candidate.span()
            if span := detector.check(text, start, end):
                yield *span, detector.kind
                position = span[1]
            else:  # A true value may begin inside a short false one, as a card's number does after a year.
                position = start + 1 if detector.kind in ("card", "iban") else end
