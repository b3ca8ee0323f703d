"""The filters on receipts that the API and the pages share."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from django.db.models import Exists, OuterRef, Q, QuerySet, TextField
from django.db.models.functions import Cast, Substr
from django.db.models.lookups import Exact
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationInfo

from console import local_time, pasted
from tooling.core import ids, jsontext
from tooling.models import Event, LargeResult, Receipt

SCAN_ROWS = 10_000  # the most receipts that one query scans
_INDEXED = ("session", "user", "person", "tool", "agent", "state", "error")
# People are found by their events, because a receipt's row names only the last of its voters.
_EVENTS_OF = {"approver": ("call.voted", "call.approved", "call.denied"), "reconciler": ("call.reconciled",)}
_EARLIEST, _LATEST = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def _aware(moment: datetime, info: ValidationInfo) -> datetime:
    """Give a time with no zone the user's zone (UTC in the API), and clamp it to the range that ids can hold."""
    if moment.tzinfo:
        return min(max(moment, _EARLIEST), _LATEST)
    wall_time = min(max(moment.replace(tzinfo=UTC), _EARLIEST), _LATEST).replace(tzinfo=None)
    return local_time.instant(wall_time, is_end=info.field_name == "until")


_Stripped = BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value)
Text = Annotated[str, Field(max_length=500), AfterValidator(jsontext.storable)]
StrippedText = Annotated[Text, _Stripped]
Moment = Annotated[datetime, _Stripped, AfterValidator(_aware)]
Cursor = Annotated[str, Field(pattern=rf"^({ids.ID.pattern})?$")]
StateFilter = Literal[
    "held",
    "queued",
    "running",
    "succeeded",
    "failed",
    "unknown",
    "refused",
    "denied",
    "expired",
    "cancelled",
    "unreported",
    "",
]


class ReceiptFilters(BaseModel):
    """Conditions on receipts. An empty one matches everything."""

    session: StrippedText = Field("", description="A session's id, or its last six or more characters.")
    state: Annotated[StateFilter, _Stripped] = ""
    via: Literal["mcp", "api", "hook", ""] = Field("", description="How the call came.")
    agent: StrippedText = ""
    user: Text = ""
    person: StrippedText = Field("", description="The verified person.")
    key: StrippedText = Field("", description="The id or the label of the key that made the call.")
    upstream: StrippedText = Field("", description="An upstream, or a built-in group.")
    tool: Text = ""
    approver: StrippedText = Field("", description="Anyone who voted for the call, or denied it.")
    reconciler: StrippedText = Field("", description="The person who settled its unknown outcome.")
    error: StrippedText = Field("", description="An error code.")
    since: Moment | None = None
    until: Moment | None = None
    q: StrippedText = Field(
        "", description="Text in the tool's name or the stored arguments, result or error, or the receipt's id."
    )

    def resolved(self) -> Self:
        """Return a copy with pasted ids and names as receipts store them, or raise if an id is ambiguous."""
        pasted_id = pasted.read_id(self.q)
        return self.model_copy(
            update={
                "session": pasted.whole_id(self.session, "ses"),
                "q": pasted.whole_id(self.q, "rcp", "ses") if pasted_id and pasted_id.prefix else self.q,
                # Agents choose these two, so the spaces round one may be part of it.
                "user": _first_recorded("user", self.user, [pasted.unquoted(self.user)]),
                "tool": _first_recorded("tool", self.tool, pasted.tool_names(self.tool)),
            }
        )

    def receipts(self) -> QuerySet[Receipt]:
        """Return all matches, unordered."""
        return Receipt.objects.filter(self._range("id"), self._unindexed(), *map(self._by_index, self._indexed()))

    def newest(
        self, cursor: str, limit: int, *, seconds: float = math.inf, in_brief: bool = False
    ) -> tuple[list[Receipt], str | None]:
        """Return up to `limit` matches before `cursor`, newest first, and the cursor from which to continue.

        The search runs in short queries. After `seconds` it returns what it has found, which may be less than a page.
        """
        found: list[Receipt] = []
        deadline = time.monotonic() + seconds
        while True:
            batch, cursor = self._scan(cursor)
            found += (brief(batch) if in_brief else batch)[: limit + 1 - len(found)]
            if len(found) > limit:
                return found[:limit], found[limit - 1].id
            if not cursor or time.monotonic() > deadline:
                return found, cursor or None

    def _scan(self, cursor: str) -> tuple[QuerySet[Receipt], str]:
        """Return the matches among the next `SCAN_ROWS` candidates, and the last candidate's id if more may follow.

        SQLite cannot tell which filter is the most selective. So each indexed filter is asked how far back its next
        `SCAN_ROWS` rows go, and the one that goes furthest drives the query.
        """
        indexed = self._indexed()
        end, driver = min((self._scan_end(name, cursor), name) for name in indexed or [""])
        conditions = [self._by_index(n, cursor, end) if n == driver else self._row_by_row(n) for n in indexed]
        found = Receipt.objects.filter(self._range("id", cursor, end), *conditions, self._unindexed())
        return found.order_by("-id"), end

    def _indexed(self) -> list[str]:
        """Return the names of the filters that are set, and that an index serves."""
        return [name for name in (*_INDEXED, *_EVENTS_OF) if getattr(self, name)]

    def _scan_end(self, name: str, cursor: str) -> str:
        """Return the receipt id `SCAN_ROWS` rows back in a filter's index, or "" if it has fewer rows."""
        found: QuerySet[Any, Any]
        if name in _EVENTS_OF:
            events = self._events(name).filter(self._range("receipt_id", cursor))
            found = events.order_by("-receipt_id").values_list("receipt_id", flat=True)
        else:
            receipts = Receipt.objects.filter(self._range("id", cursor), self._by_index(name) if name else Q())
            found = receipts.order_by("-id").values_list("id", flat=True)
        return found[SCAN_ROWS - 1 : SCAN_ROWS].first() or ""

    def _events(self, name: str) -> QuerySet[Event]:
        return Event.objects.filter(notable=True, actor=getattr(self, name), kind__in=_EVENTS_OF[name])

    def _by_index(self, name: str, before: str = "", start: str = "") -> Q:
        """Return a filter's condition in the form that its index serves."""
        if name in _EVENTS_OF:
            return Q(id__in=self._events(name).filter(self._range("receipt_id", before, start)).values("receipt_id"))
        if name == "error":  # SQLite uses a partial index only for a query that repeats its condition.
            return Q(error_code=self.error, error_code__gt="")
        return Q(**{name: getattr(self, name)})

    def _row_by_row(self, name: str) -> Q:
        """Return a filter's condition in a form that cannot drive the query. The cast hides a column's index."""
        if name in _EVENTS_OF:
            return Q(Exists(self._events(name).filter(receipt_id=OuterRef("id"))))
        return Q(Exact(Cast("error_code" if name == "error" else name, TextField()), getattr(self, name)))

    def _range(self, column: str, before: str = "", start: str = "") -> Q:
        """Match the receipt ids within the time range and these ids. An index can use only one bound on each side."""
        ends = [bound for bound in (before, self.until and ids.floor("rcp", self.until)) if bound]
        start = max(start, ids.floor("rcp", self.since) if self.since else "")
        bounds = {f"{column}__lt": min(ends, default=""), f"{column}__gte": start}
        return Q(**{lookup: bound for lookup, bound in bounds.items() if bound})

    def _unindexed(self) -> Q:
        """Return the conditions that no index serves: `via`, the key, the upstream and the text."""
        wanted = Q(via=self.via) if self.via else Q()
        if self.key:
            wanted &= Q(key_id=self.key) | Q(key_label=self.key)
        if self.upstream:  # On SQLite, `startswith` would ignore case.
            wanted &= Q(Exact(Substr("tool_key", 1, len(self.upstream) + 1), f"{self.upstream}/"))
        if not self.q:
            return wanted
        as_json = jsontext.dumps(self.q)[1:-1]
        large = LargeResult.objects.filter(receipt=OuterRef("id"), result__icontains=as_json)
        return wanted & (
            (Q(id=self.q) | Q(session=self.q) if ids.ID.fullmatch(self.q) else Q())
            | Q(tool__icontains=self.q)
            | Q(arguments__icontains=as_json)
            | Q(result__icontains=as_json)
            | Q(error_message__icontains=self.q)
            | Q(Q(result=None), Q(result_digest__gt=""), Exists(large))
        )


def _first_recorded(column: str, text: str, alternatives: list[str]) -> str:
    """Return the text or its first alternative that a receipt has in this column, or else the text, stripped."""
    if not text or alternatives == [text]:
        return text
    recorded = (value for value in (text, *alternatives) if Receipt.objects.filter(**{column: value}).exists())
    return next(recorded, text.strip())


def brief(receipts: QuerySet[Receipt]) -> QuerySet[Any]:
    """Prepare receipts for a list, with `arguments_start` in place of arguments that may run to megabytes."""
    start = Substr("arguments", 1, 200, output_field=TextField())
    return receipts.defer("arguments", "result").annotate(arguments_start=start)
