"""The API route of the event feed."""

from django.http import HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, Field

from console.api.admin import READER
from console.api.base import ApiRequest, answer, problems
from tooling import feed
from tooling.core.errors import RequestError
from tooling.runtime import concurrency

router = Router()


class Place(BaseModel):
    after: str = Field("", description="A page's `next`, or an item's `cursor`. Leave it out to start at the first.")
    limit: int = Field(feed.LIMIT, ge=1, le=feed.MAX_LIMIT)


class EventsOut(BaseModel):
    items: list[feed.Item]
    next: str = Field(description="The `after` of the next request. It is never null.")


@router.get("", auth=READER, response=EventsOut, openapi_extra=problems(409))
async def list_events(request: ApiRequest, query: Query[Place]) -> HttpResponse:
    """Oldest first. A page also ends at about 1 MiB, so only an empty one means that there is no more yet."""
    if "cursor" in request.GET:  # Other lists take it. If it were ignored, a reader would get the first page for ever.
        raise RequestError("The feed takes its cursor as `after`, not as `cursor`.")
    page = await concurrency.run_db_slow(feed.read, query.after, query.limit)
    return answer({"items": page.items, "next": page.next})
