"""The filters and the cursor that the API and the pages share."""

from datetime import UTC, datetime
from typing import Annotated, Literal, TypeVar

from django.db.models import Model, Q, QuerySet
from pydantic import AfterValidator, BaseModel, Field

from tooling.core import ids, jsontext
from tooling.models import Receipt

M = TypeVar("M", bound=Model)
Text = Annotated[str, Field(max_length=500), AfterValidator(jsontext.storable)]
Moment = Annotated[datetime, AfterValidator(lambda moment: moment if moment.tzinfo else moment.replace(tzinfo=UTC))]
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
    q: Text = Field("", description="Text in the stored arguments, result or error.")

    def receipts(self) -> QuerySet[Receipt]:
        columns = {"session": "session_id", "error": "error_code"}
        names = ("session", "state", "agent", "user", "tool", "approver", "error")
        found = Receipt.objects.filter(**{columns.get(n, n): getattr(self, n) for n in names if getattr(self, n)})
        if self.since:
            found = found.filter(id__gte=ids.floor("rcp", self.since))
        if self.until:
            found = found.filter(id__lt=ids.floor("rcp", self.until))
        if self.q:
            as_json = jsontext.dumps(self.q)[1:-1]
            found = found.filter(
                Q(arguments__icontains=as_json) | Q(result__icontains=as_json) | Q(error_message__icontains=self.q)
            )
        return found


def page(rows: QuerySet[M], cursor: str, limit: int) -> tuple[list[M], str | None]:
    """The newest rows before `cursor`, and the cursor for those after them."""
    found = list((rows.filter(pk__lt=cursor) if cursor else rows).order_by("-pk")[: limit + 1])
    return found[:limit], found[limit - 1].pk if len(found) > limit else None
