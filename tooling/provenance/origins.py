"""Say where each target, link and address of a call came from."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple, TypedDict

from django.db.models.expressions import RawSQL

from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.core.provenance import tokens, trust, values
from tooling.core.provenance.values import Kind, Value
from tooling.core.redaction import MASK
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Receipt, Session
from tooling.provenance import sources
from tooling.provenance.sources import Source

VALUES_KEPT = 50  # on a receipt, those without a source first
VALUE_CHARACTERS = 500
RESULTS_SEARCHED = 200
CHARACTERS_SEARCHED = 4_000_000
PASSAGE_CHARACTERS = 120  # on each side
_FAMILY = (
    "WITH RECURSIVE family (id) AS (SELECT id FROM tooling_session WHERE id = %s UNION ALL"
    " SELECT child.id FROM tooling_session child JOIN family ON child.parent_id = family.id) SELECT id FROM family"
)


class From(StrEnum):
    USER = "user"
    TRUSTED = "trusted_result"
    UNTRUSTED = "untrusted_result"  # It was seen there, which vouches for nothing.
    NOWHERE = "nowhere"


class Origin(TypedDict, total=False):
    path: str
    value: str  # redacted
    kind: str  # a Kind
    source: str  # a From
    receipt: str  # of the result
    tool: str
    passage: str  # of an untrusted result


class Provenance(TypedDict):
    """The shape of `Receipt.provenance`."""

    traced: bool
    values: list[Origin]
    left_out: int  # values past VALUES_KEPT


class Trace(NamedTuple):
    """A call's values, each with its source if it has one."""

    found: Sequence[tuple[Value, Source | None]]
    has_targets: bool

    @property
    def is_traced(self) -> bool:
        return self.has_targets and all(source or value.kind == Kind.ADDRESS for value, source in self.found)

    def record(self, redacted: Json) -> Provenance:
        """Return what a receipt keeps. A value or a path that the ledger masks in the arguments is masked here too."""
        leaves = list(values.leaves(redacted)) if self.found else []
        shown = "\n".join(leaf.text for leaf in leaves)
        paths = {leaf.path for leaf in leaves}
        kept = sorted(self.found, key=lambda pair: (pair[0].kind == Kind.ADDRESS, bool(pair[1])))[:VALUES_KEPT]
        origins = []
        for value, source in kept:
            is_shown = value.path in paths and value.text in shown
            origin = Origin(
                path=jsontext.storable(value.path if value.path in paths else _masked_path(value.path, paths), 200),
                value=jsontext.storable(value.text, VALUE_CHARACTERS) if is_shown else MASK,
                kind=value.kind,
                source=From.NOWHERE if source is None else From.TRUSTED if source.receipt_id else From.USER,
            )
            origins.append(origin | Origin(receipt=source.receipt_id) if source and source.receipt_id else origin)
        return Provenance(traced=self.is_traced, values=origins, left_out=len(self.found) - len(kept))


def _masked_path(path: str, shown_paths: set[str]) -> str:
    """Return the part of a path that the redacted arguments still have."""
    return max((shown for shown in shown_paths if path.startswith(shown)), key=len, default="")


def trace(
    snapshot: ConfigSnapshot,
    session: Session,
    targets: Sequence[str] | None,
    arguments: Json,
    at: datetime | None = None,
    found: Sequence[Value] | None = None,
) -> Trace:
    """Look up the source of each of a call's values, now or as of a past time. `found` spares the search for them."""
    needed = values.find_in_arguments(arguments, targets or ()) if found is None else found
    wanted = [value.token for value in needed]
    known = sources.find(snapshot, session, wanted, at)
    return Trace([(value, known.get(token)) for value, token in zip(needed, wanted, strict=True)], targets is not None)


def explain_receipt(snapshot: ConfigSnapshot, receipt: Receipt) -> Provenance:
    """Return a receipt's provenance for a person, with the passage of each value that only an untrusted result has.

    A call to a tool with no `targets` stored none, so its links and addresses are looked up here.
    """
    stored: Provenance | None = receipt.provenance
    if stored is None:
        arguments = values.without_plain_parts(receipt.arguments) or {}
        stored = trace(snapshot, receipt.session, None, arguments, receipt.created_at).record(arguments)
    origins = [origin.copy() for origin in stored["values"]]
    unsourced = [origin for origin in origins if origin["source"] == From.NOWHERE and origin["value"] != MASK]
    for earlier, text in _earlier_results(receipt) if unsourced else ():
        sent = jsontext.dumps(earlier.arguments).lower()
        for origin in unsourced:
            if origin["source"] == From.NOWHERE and (passage := _passage(text, origin["value"], sent)):
                origin.update(Origin(source=From.UNTRUSTED, receipt=earlier.id, tool=earlier.tool, passage=passage))
    if trusted := [origin for origin in origins if origin["source"] == From.TRUSTED]:
        tools = dict(Receipt.objects.filter(id__in=[one["receipt"] for one in trusted]).values_list("id", "tool"))
        for origin in trusted:
            origin["tool"] = tools.get(origin["receipt"], "")  # Its receipt may have been pruned.
    return Provenance(traced=stored["traced"], values=origins, left_out=stored["left_out"])


def _earlier_results(receipt: Receipt) -> Iterator[tuple[Receipt, str]]:
    """Yield the text of the results that the session's whole family got before this call, newest first."""
    family = RawSQL(_FAMILY, [receipt.session.root_id])
    earlier = Receipt.objects.filter(session__in=family, id__lt=receipt.id, finished_at__lte=receipt.created_at)
    left = CHARACTERS_SEARCHED
    for one in earlier.exclude(result_digest="").order_by("-id")[:RESULTS_SEARCHED]:
        parts = trust.parts(one.stored_result or {})
        text = "\n".join(dict.fromkeys(leaf.text for leaf in values.leaves(parts) if not leaf.is_key))[:left]
        yield one, text
        if (left := left - len(text)) <= 0:
            return


def _passage(text: str, value: str, sent: str) -> str:
    """Return the text around a value, unless the result only repeats what its call was sent."""
    wanted = tokens.comparable(value).removeprefix("link:")
    pattern = tokens.pattern_of(value)
    found = pattern.search(text) if wanted and wanted.lower() in text.lower() and not pattern.search(sent) else None
    return text[max(found.start() - PASSAGE_CHARACTERS, 0) : found.end() + PASSAGE_CHARACTERS] if found else ""
