"""The `capabilities` group: finding tools, calling what was found, and fetching a call that had not finished."""

from typing import Annotated, Any

from pydantic import Field

from tooling import ToolContext, sessions, tool
from tooling.core import visibility
from tooling.core.jsontext import Json
from tooling.models import Receipt, Session
from tooling.models.ledger import Via
from tooling.runtime import concurrency
from tooling.sessions import catalogs, discovery


@tool(effect="read")
async def search_capabilities(
    ctx: ToolContext, query: Annotated[str, Field(description="What you need to do, in a few words.")]
) -> Json:
    """Find tools that are not in your list. Gives the best matches with their schemas; run one with call_tool."""

    def load() -> tuple[Session, bool]:
        return sessions.load(ctx.session_id), Receipt.objects.filter(id=ctx.receipt_id, via=Via.MCP).exists()

    session, over_mcp = await concurrency.run_db(load)
    found = await discovery.search(session, query, listed=not over_mcp)
    return {key: value for key, value in found.items() if key != "revision"}


@tool(effect="read")
async def refresh_tool_list(ctx: ToolContext) -> Json:
    """Update your list of tools. Some were unavailable when it was made: call this if one that you need is missing."""

    def refresh() -> Json:
        session = sessions.load(ctx.session_id)
        drift = sessions.drift(session)
        catalog = catalogs.load(sessions.refresh(session).catalog_id)
        reasons = [*(entry.reason for entry in catalog.entries), *filter(None, catalog.groups.values())]
        outages = dict.fromkeys(reason.text for reason in reasons if reason.code in visibility.OUTAGES)
        return drift._asdict() | {"still_unavailable": list(outages)}

    return await concurrency.run_db(refresh)


# These two are only definitions: the gateway answers each with another call's receipt, so neither body runs.


@tool
def call_tool(name: str, arguments: Annotated[dict[str, Any], Field(default_factory=dict)]) -> None:
    """Call a tool by name, such as one that search_capabilities found or one that you defined."""


@tool(effect="read")
def await_call(receipt: Annotated[str, Field(description="The receipt's id, which starts with rcp_.")]) -> None:
    """Wait for a call that had not finished, and get its result. If it is still pending, call this again."""
