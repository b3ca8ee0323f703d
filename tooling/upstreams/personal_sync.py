"""List a `per_person` upstream's tools with a person's connection. If that one fails, try the next person's."""

from tooling.core.errors import AttemptError, SignInNeeded
from tooling.core.snapshot import ConfigSnapshot
from tooling.runtime import concurrency
from tooling.upstreams import connections, drivers, personal
from tooling.upstreams.drivers.base import ToolListing
from tooling.upstreams.mcp import may_be_about_credentials

LIST_KEPT = "Its last list of tools is kept, and people's calls go on."


async def list_tools(snapshot: ConfigSnapshot, upstream: str, timeout: float) -> ToolListing:
    """List any upstream's tools. If only the syncing people's credentials fail, the error starts with LIST_KEPT."""
    spec = snapshot.upstreams[upstream]
    driver = drivers.for_upstream(spec)
    if not spec.per_person:
        return await driver.list_tools(connections.route(snapshot, upstream), timeout)
    failure: AttemptError | None = None
    for row, route in await concurrency.run_db(personal.for_sync, snapshot, upstream):
        try:
            async with personal.using(row):
                return await driver.list_tools(route, timeout)
        except SignInNeeded:
            continue
        except AttemptError as error:
            if not (spec.command or may_be_about_credentials(error)):  # A command with a bad token may just exit.
                raise
            failure = AttemptError(f"With the connection of {row.person.username}: {error}", error.code)
    who = spec.sync_as or "an admin"
    failure = failure or SignInNeeded(f"Sign-in needed: {who} must connect to it on their Connections page.")
    if upstream in snapshot.offers:
        failure.args = (f"{LIST_KEPT} {failure}",)
    raise failure
