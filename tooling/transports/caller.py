"""The agent's side of a running request, as an upstream may address it."""

from typing import Protocol

from tooling.core.jsontext import Json


class Caller(Protocol):
    @property
    def capabilities(self) -> Json:
        """The MCP client capabilities that it declared."""

    @property
    def wants_progress(self) -> bool: ...

    @property
    def log_level(self) -> str | None:
        """The least severe log level that it asked for."""

    def notify(self, method: str, params: Json) -> None:
        """Pass on a progress or log notification. The caller's own progress token is filled in."""

    async def ask(self, requests: dict[str, Json]) -> dict[str, Json]:
        """Put elicitation, roots or sampling requests, each `{method, params}`, and return the results by key.

        Raises `Rejected` if the caller has gone, lacks the capability, or answers with an error.
        """
