"""Connections to upstream MCP servers. A request ends in a result, `NotSent`, `Rejected` or `NoAnswer`."""

from mcp.client.oauth import OAuthStore

from tooling.transports.mcp.network import guarded_session
from tooling.transports.mcp.pool import Pool
from tooling.transports.mcp.requests import is_question
from tooling.transports.mcp.route import Listing, Route

__all__ = ["Listing", "OAuthStore", "Pool", "Route", "guarded_session", "is_question"]
