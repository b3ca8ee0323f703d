"""Missed searches: what agents looked for and did not find, and the keywords that would help."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from console.presenters import paging
from console.views import config_edit
from console.views.base import PageRequest, page, redirect_back
from tooling.config import snapshot_store
from tooling.config.changeset import ChangeSet
from tooling.core.config_schema import BUILTIN_GROUPS
from tooling.core.errors import RequestError
from tooling.core.roles import Right
from tooling.sessions import discovery, search_log


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List the missed searches, newest first, and try a query if one is given."""
    snapshot = snapshot_store.get_fresh()
    cursor, agent, query = (request.GET.get(name, "") for name in ("cursor", "agent", "query"))
    if cursor and not (cursor.isascii() and cursor.isdecimal() and len(cursor) <= 18):
        raise RequestError("That is not a page of this list. Open the list again.")
    tools = {tool.name: tool for tool in snapshot.tools.values() if not tool.scope}
    rows = paging.newest_first(search_log.missed(), cursor)
    searches: list[dict[str, Any]] = []
    for search in rows:
        tool = tools.get(search.called_next)
        searches.append(
            {
                "search": search,
                "found": search.found.split(),
                "tool": tool,
                "takes_keywords": tool and tool.upstream not in BUILTIN_GROUPS,
                "is_keyword": tool and search.query in snapshot.setting(tool).keywords,
            }
        )
    context = {"rows": rows, "searches": searches, "agents": snapshot.agents, "agent": agent, "query": query}
    preview = discovery.preview(agent, query) if query.strip() else None
    return render(request, "searches/index.html", context | {"preview": preview})


@page(Right.ADMINISTER, "POST")
def add_keyword(request: PageRequest) -> HttpResponse:
    """Add one keyword to a tool's settings."""
    name = request.POST.get("tool", "")
    changeset = ChangeSet()
    changeset.add_keyword(name, request.POST.get("keyword", ""))
    changed = config_edit.save(request, changeset).changes
    return redirect_back(request, f"Added the keyword to {name}." if changed else f"{name} has that keyword already.")
