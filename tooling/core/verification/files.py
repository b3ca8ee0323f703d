"""Write and verify an export as JSON Lines. Its last line signs all the others, so that none can be left out."""

import codecs
import hashlib
import io
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tooling.core import hash_chain, jsontext
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json
from tooling.core.verification import verifier
from tooling.core.verification.report import Report

FORMAT = 1
LINE_CHARACTERS = 256 * 1024 * 1024
HEADER_CHARACTERS = 4096


def signed_lines(records: Iterable[Json], key: Ed25519PrivateKey) -> Iterator[bytes]:
    """Yield each record as a line, and then the closing signature."""
    running = hashlib.sha256()
    for record in records:
        line = jsontext.encode(record) + b"\n"
        running.update(line)
        yield line
    yield jsontext.encode({"type": "end", "signature": hash_chain.sign(key, "export", running.hexdigest())}) + b"\n"


def verify_file(file: io.BufferedReader, key: str | None = None, seal: str | None = None) -> Report:
    """Verify an export or a session's evidence. `key` and `seal` are as for `verifier.verify`."""
    # PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    text = io.TextIOWrapper(file, encoding, errors="replace")
    report = Report()
    header = _header(text.readline(HEADER_CHARACTERS))
    verifier.check(report, header, _records(text, header, report), key, seal)
    return report


class _AmbiguousJson(Exception):
    """A line holds JSON that no export has, and that another reader could take for other values than those signed."""


def _unique_keys(members: list[tuple[str, Any]]) -> Json:
    found = dict(members)
    if len(found) < len(members):
        [(key, _)] = Counter(key for key, _ in members).most_common(1)
        raise _AmbiguousJson(f"the key {json.dumps(key[:100])} appears more than once in one object")
    return found


def _finite(text: str) -> float:
    """Parse a number. NaN and the infinities are refused, because they would be signed as null."""
    if not math.isfinite(number := float(text)):
        raise _AmbiguousJson(f"{text[:100]} is not a finite number")
    return number


_decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)


def _parse(line: str) -> Json | None:
    """Return a line's record, or None if it is not a JSON object."""
    try:
        record = _decoder.decode(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _is_printable(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _header(line: str) -> Json:
    """Parse the first line, or raise if it is not the header of an export that this release can read."""
    try:
        header = _parse(line) or {}
    except _AmbiguousJson as error:
        raise RequestError(f"Line 1: edited, since {error}.") from None
    if header.get("type") == "header" and header.get("format", FORMAT) != FORMAT:
        raise RequestError("This export is in a format that this release does not know. Upgrade Toolcrib to verify it.")
    try:
        verifier.public_key(header)
        # Anyone can sign a file, and these two are printed in the verdict.
        if _is_printable(header["at"]) and (header["session"] is None or _is_printable(header["session"])):
            return header
    except (KeyError, TypeError, ValueError):
        pass
    what = "Its first line is not the header of an export" if line else "It is empty"
    raise RequestError(f"{what}. Give a file from `toolcrib ledger export`, or a session's evidence, as it was saved.")


def _records(text: io.TextIOWrapper, header: Json, report: Report) -> Iterator[Json]:
    """Yield the records after the header, and check the closing signature."""
    # The signature is over the values, so that a change of line ends, spacing or escapes is no fault.
    running = hashlib.sha256(jsontext.encode(header) + b"\n")
    ended = False
    for number, line in enumerate(iter(lambda: text.readline(LINE_CHARACTERS), ""), 2):
        if line.isspace():
            continue
        if ended:
            report.fault(f"Line {number}: added after the export's last line.")
            return
        try:
            record = _parse(line)
        except _AmbiguousJson as error:
            report.fault(f"Line {number}: edited, since {error}.")
            continue
        if record is None:
            report.fault(f"Line {number}: not a JSON object.")
        elif record.get("type") == "end" and len(record) == 2:
            ended = True
            if not hash_chain.is_signed(
                verifier.public_key(header), record.get("signature"), "export", running.hexdigest()
            ):
                report.fault("The file was changed after it was exported. Its closing signature does not match.")
        else:
            running.update(jsontext.encode(record) + b"\n")
            yield record
    if not ended:
        report.fault("The file is cut short: its closing signature is missing.")
