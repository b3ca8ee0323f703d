"""API routes for operators who improve search. `PUT /config` sets keywords."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from ninja import Query, Router
from pydantic import Field

from console.api.admin import READER, ByNumber, Page, page_of, threaded
from console.api.base import ApiRequest, problems
from console.presenters import paging
from tooling.sessions import discovery, search_log

router = Router()


@dataclass
class MissedSearchOut:
    """A search of which the session called no result."""

    at: datetime
    session: str
    agent: str
    query: Annotated[str, Field(description="Its first 300 characters, redacted.")]
    found: list[str]
    semantic: bool
    called_next: Annotated[str | None, Field(description="The first tool that it called in the next ten minutes.")]


@dataclass
class SearchPreviewOut:
    """The names of the tools that a search would find, best first."""

    tools: list[str]
    semantic: bool


def _described(search: Any) -> MissedSearchOut:
    session, found = search.session, search.found.split()
    return MissedSearchOut(
        search.at, session.id, session.agent, search.query, found, search.semantic, search.called_next
    )


@router.get("/missed", auth=READER, response=Page[MissedSearchOut], openapi_extra=problems())
@threaded
def list_missed_searches(request: ApiRequest, query: Query[ByNumber]) -> Page[MissedSearchOut]:
    """List the searches that found nothing that was then called, newest first."""
    return page_of(paging.newest_first(search_log.missed(), query.cursor, query.limit), _described)


@router.get("/preview", auth=READER, response=SearchPreviewOut, openapi_extra=problems())
@threaded
def preview_search(request: ApiRequest, agent: str, query: str) -> SearchPreviewOut:
    """Return what a new session of an agent would find on a shared key. Nothing is recorded."""
    found = discovery.preview(agent, query)
    return SearchPreviewOut([entry.name for entry in found.entries], found.semantic)
