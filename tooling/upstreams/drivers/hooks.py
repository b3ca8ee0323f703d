"""The driver for a coding agent's own tools. It only lists them: their application runs them."""

from tooling.core.errors import NotSent
from tooling.core.hooks import tools
from tooling.core.jsontext import Json
from tooling.core.snapshot import Offer
from tooling.upstreams.drivers.base import Attempt, Driver, ToolListing
from tooling.upstreams.mcp import BeforeSending, Route


class HooksDriver(Driver):
    async def list_tools(self, route: Route, timeout: float) -> ToolListing:
        return ToolListing(tools.listing(), Offer())

    async def call(self, attempt: Attempt, before_sending: BeforeSending) -> Json:
        raise NotSent("Only a coding agent's application can run this tool.")
