"""The filters and the cursor that the API and the pages share."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

from django.db.models import Exists, Model, OuterRef, Q, QuerySet, TextField
from django.db.models.functions import Cast, Substr
from django.db.models.lookups import Exact
from django.utils import timezone
from pydantic import AfterValidator, BaseModel, Field

from tooling.core import ids, jsontext
from tooling.models import LargeResult, Receipt

M = TypeVar("M", bound=Model)
STRETCH = 10_000  # receipts that one query looks through
_INDEXED = ("session", "user", "approver", "tool", "agent", "state")
_EARLIEST, _LATEST = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def _aware(moment: datetime) -> datetime:
    """A time with no zone is the reader's on a page, and UTC in the API."""
    return min(max(moment if moment.tzinfo else timezone.make_aware(moment), _EARLIEST), _LATEST)


Text = Annotated[str, Field(max_length=500), AfterValidator(jsontext.storable)]
Moment = Annotated[datetime, AfterValidator(_aware)]
Cursor = Annotated[str, Field(pattern=rf"^({ids.ID.pattern})?$")]
State = Literal[
    "held", "queued", "running", "succeeded", "failed", "unknown", "refused", "denied", "expired", "cancelled", ""
]


class ReceiptFilters(BaseModel):
    session: Text = ""
    state: State = ""
    agent: Text = ""
    user: Text = ""
    tool: Text = ""
    approver: Text = ""
    error: Text = Field("", description="An error code.")
    since: Moment | None = None
    until: Moment | None = None
    q: Text = Field("", description="Text in the tool's name, or in the stored arguments, result or error.")

    def receipts(self) -> QuerySet[Receipt]:
        return self._in_time().filter(self._unindexed(), **self._indexed())

    def newest(
        self, cursor: str, limit: int, *, seconds: float = math.inf, in_brief: bool = False
    ) -> tuple[list[Receipt], str | None]:
        """Like `page`, a stretch at a time. Once `seconds` are spent it gives what it has, and where to go on from."""
        found: list[Receipt] = []
        give_up = time.monotonic() + seconds
        while True:
            stretch, cursor = self._stretch(cursor)
            found += (brief(stretch) if in_brief else stretch)[: limit + 1 - len(found)]
            if len(found) > limit:
                return found[:limit], found[limit - 1].id
            if not cursor or time.monotonic() > give_up:
                return found, cursor or None

    def _stretch(self, cursor: str) -> tuple[QuerySet[Receipt], str]:
        """The matches among the next receipts before `cursor`, and the id where those end, if any are left.

        SQLite cannot know which filter is the rarest, so each index is asked how far back its next entries reach.
        """
        rest, indexed = self._in_time(before=cursor).order_by("-id"), self._indexed()
        leads: list[dict[str, str]] = [{name: value} for name, value in indexed.items()] or [{}]
        end, lead = min(
            (
                ("".join(rest.filter(**lead).values_list("id", flat=True)[STRETCH - 1 : STRETCH]), lead)
                for lead in leads
            ),
            key=lambda reach: reach[0],
        )
        # The cast keeps the planner off the other indexes.
        others = [Exact(Cast(name, TextField()), value) for name, value in indexed.items() if name not in lead]
        return self._in_time(cursor, end).filter(*others, self._unindexed(), **lead).order_by("-id"), end

    def _indexed(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in _INDEXED if getattr(self, name)}

    def _in_time(self, before: str = "", start: str = "") -> QuerySet[Receipt]:
        """One bound on each side, since an index is searched by only one."""
        ends = [bound for bound in (before, self.until and ids.floor("rcp", self.until)) if bound]
        start = max(start, ids.floor("rcp", self.since) if self.since else "")
        return Receipt.objects.filter(Q(id__lt=min(ends)) if ends else Q(), Q(id__gte=start) if start else Q())

    def _unindexed(self) -> Q:
        wanted = Q(error_code=self.error) if self.error else Q()
        if not self.q:
            return wanted
        as_json = jsontext.dumps(self.q)[1:-1]
        large = LargeResult.objects.filter(receipt=OuterRef("id"), result__icontains=as_json)
        return wanted & (
            Q(tool__icontains=self.q)
            | Q(arguments__icontains=as_json)
            | Q(result__icontains=as_json)
            | Q(error_message__icontains=self.q)
            | Q(Q(result=None), Q(result_digest__gt=""), Exists(large))
        )


def brief(receipts: QuerySet[Receipt]) -> QuerySet[Any]:
    """For a list: `arguments_start` stands in for arguments that may run to megabytes."""
    start = Substr("arguments", 1, 200, output_field=TextField())
    return receipts.defer("arguments", "result").annotate(arguments_start=start)


def page(rows: QuerySet[M], cursor: str, limit: int) -> tuple[list[M], str | None]:
    """The newest rows before `cursor`, and the cursor for those after them."""
    found = list((rows.filter(pk__lt=cursor) if cursor else rows).order_by("-pk")[: limit + 1])
    return found[:limit], found[limit - 1].pk if len(found) > limit else None
