"""The MCP client: connections to upstream servers.

A request ends in a result, or in one of `NotSent`, `UpstreamError` and `NoAnswer`. Start reading at `pool.py`.
"""

from tooling.upstreams.mcp.connection import StillStarting, may_be_about_credentials
from tooling.upstreams.mcp.context import BeforeSending
from tooling.upstreams.mcp.pool import Pool
from tooling.upstreams.mcp.requests import is_question
from tooling.upstreams.mcp.retry_after import RetryLater
from tooling.upstreams.mcp.target import Listing, Route

__all__ = [
    "BeforeSending",
    "Listing",
    "Pool",
    "RetryLater",
    "Route",
    "StillStarting",
    "is_question",
    "may_be_about_credentials",
]
