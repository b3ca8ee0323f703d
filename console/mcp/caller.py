"""The client of one running `tools/call`, as the gateway and the upstream may address it."""

import time

from console.mcp import rpc
from console.mcp.rpc import Request
from tooling import runtime
from tooling.core.errors import Rejected
from tooling.core.jsontext import Json

STEP = 0.001  # Our own progress creeps, so that an upstream's real figures still rise above it.


class McpCaller:
    capabilities: Json = {}
    log_level: str | None = None

    def __init__(self, request: Request) -> None:
        self._exchange = request.exchange
        token = request.meta.get("progressToken")
        self._token = token if type(token) in (str, int) else None
        self._progress: float | None = None
        self.last_told = time.monotonic()

    @property
    def wants_progress(self) -> bool:
        return self._token is not None

    def notify(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            if self._token is None:
                return
            figure = params.get("progress", 0)
            self._progress = figure if self._progress is None else max(figure, round(self._progress + STEP, 6))
            params = {**params, "progressToken": self._token, "progress": self._progress}
        self.last_told = time.monotonic()
        runtime.spawn(self._exchange.event(rpc.notification(method, params)))

    async def ask(self, requests: dict[str, Json]) -> dict[str, Json]:
        raise Rejected("The caller takes no questions.")
