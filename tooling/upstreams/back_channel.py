"""Relays an upstream's progress, logs and questions to the client, which may be attached to any process or to none.

Two kinds of message go to a request's mailbox topic: a notification, `{method, params}`, and a question,
`{line, question, requests}`, where `line` is the channel's id. The client's side replies with `answer`. When it
reattaches, it calls `repeat` to get a question that it missed.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from tooling.config import snapshot_store
from tooling.core import ids, jsontext
from tooling.core.errors import UpstreamError
from tooling.core.jsontext import Json
from tooling.models import Session
from tooling.runtime import concurrency, group_commit, leases, mailbox, secret_values
from tooling.upstreams.client_info import NOT_ATTACHED, QUESTIONS, ClientInfo

ATTACH_SECONDS = 3  # A modern client is detached between its retries, and between its polls of a task.
IDLE_QUESTION_SECONDS = 60  # for a question that belongs to no request
DEFAULT_LOG_LEVEL = "info"
DECLARED_BYTES = 8192


class BackChannel(ClientInfo):
    """The way back to one request's client.

    Use it as a context manager around the request. What the upstream sends afterwards goes to the client's own stream.
    """

    def __init__(
        self,
        caller: ClientInfo,
        topic: str,
        seconds: float,
        *,
        roots: bool,
        masks: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        capabilities = {name: value for name, value in caller.capabilities.items() if roots or name != "roots"}
        super().__init__(capabilities, caller.wants_progress, caller.log_level, caller.stream)
        self._id = topic
        self._open = True
        self._masks = masks  # The last check before sending may still change them.
        self._secrets = secret_values.scope()  # A notification may arrive in the connection's own task.
        # A question times out before the call does, so that the call ends with an answer and not as `unknown`.
        self._question_deadline = time.monotonic() + seconds - min(seconds / 10, 1)
        self._one_question = asyncio.Lock()

    def __enter__(self) -> "BackChannel":
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False

    def extend(self, seconds: float) -> None:
        """Give questions more time, because the request's deadline has moved."""
        self._question_deadline += seconds

    def mask(self, message: Json) -> Json:
        """Return what the upstream sent as the client may receive it."""
        return secret_values.masker(snapshot_store.get_cached(), self._masks(), self._secrets).message(message)

    def notify(self, method: str, params: Json) -> None:
        belongs_to_request = self._open and method != "notifications/resources/updated"
        topic = self._id if belongs_to_request else self.stream
        if not topic:
            return
        params = self.mask(params)
        if method == "notifications/message":
            params = secret_values.redactor(snapshot_store.get_cached(), self._secrets).value(params)
        mailbox.publish(topic, {"method": method, "params": params}, ATTACH_SECONDS)

    async def ask(self, requests: dict[str, Json]) -> dict[str, Json]:
        if why := self.lacks(requests):
            raise UpstreamError(why)
        topic = self._id if self._open else self.stream
        if not topic:
            raise UpstreamError(NOT_ATTACHED)
        requests = {key: self.mask(request) for key, request in requests.items()}
        replies: asyncio.Queue[Json] = asyncio.Queue()
        try:
            seconds = self._question_deadline - time.monotonic() if self._open else IDLE_QUESTION_SECONDS
            async with asyncio.timeout(seconds), self._one_question:
                with mailbox.subscribe(f"{self._id}/answers", replies.put_nowait):
                    return await self._collect(topic, requests, replies)
        except TimeoutError:
            raise UpstreamError(
                "The upstream asked for input, and the caller did not answer in time.", "timeout"
            ) from None

    async def _collect(self, topic: str, requests: dict[str, Json], replies: asyncio.Queue[Json]) -> dict[str, Json]:
        """Publish the requests, and gather replies until each has a result. A reply may ask for the rest again."""
        results: dict[str, Json] = {}
        question = ids.new("ask")
        must_publish = True
        acknowledged = False
        while missing := {key: request for key, request in requests.items() if key not in results}:
            if must_publish:
                mailbox.publish(topic, {"line": self._id, "question": question, "requests": missing}, ATTACH_SECONDS)
            reply = await _next_reply(replies, acknowledged)
            must_publish = reply["again"]
            if reply.get("question") != question:
                continue
            if refusal := reply["refusal"]:
                raise UpstreamError(refusal["message"], rpc=refusal)
            results |= {key: value for key, value in reply["results"].items() if key in missing and type(value) is dict}
            acknowledged = not must_publish
            if must_publish:
                question = ids.new("ask")
        return results


async def _next_reply(replies: asyncio.Queue[Json], acknowledged: bool) -> Json:
    """Wait for a reply. A client that has acknowledged the question may take its time, but not during a shutdown."""
    while True:
        try:
            return await asyncio.wait_for(replies.get(), 1 if acknowledged else ATTACH_SECONDS)
        except TimeoutError:
            if not acknowledged:
                raise UpstreamError(NOT_ATTACHED) from None
            if concurrency.stopping.is_set():
                raise UpstreamError(
                    "The gateway shut down before the caller answered the upstream's question."
                ) from None


def answer(channel: str, question: str, results: Json, *, refusal: Json | None = None, again: bool = False) -> None:
    """Reply to a question. Empty results only acknowledge it, and `again` asks for whatever is still unanswered."""
    reply = {"question": question, "results": results, "refusal": refusal, "again": again}
    mailbox.publish(f"{channel}/answers", reply, 10)


def repeat(channel: str) -> None:
    """Ask for a channel's open question, if it has one, to be published again."""
    mailbox.publish(f"{channel}/answers", {"again": True}, 1)


def repeat_seconds() -> float:
    """Return how long a repeated question may take to arrive."""
    return 0.5 if leases.current.has_peers else 0.02


def relayable(declared: Any) -> Json:
    """Return those of a client's capabilities that an upstream can use. Oversized ones lose their details."""
    if not (declared and isinstance(declared, dict)):
        return {}
    kept = {name: declared[name] for name in QUESTIONS.values() if isinstance(declared.get(name), dict)}
    if kept and len(jsontext.encode(kept)) >= DECLARED_BYTES:
        return _without_details(kept)
    return kept


def _without_details(capabilities: Json) -> Json:
    """Keep only the parts that say which questions a client takes."""
    parts = ("form", "url", "tools", "context")
    return {name: {part: {} for part in parts if part in declared} for name, declared in capabilities.items()}


def handshake_caller(session: Session, wants_progress: bool = False) -> ClientInfo:
    """Return what a handshake-era session's client declared when it initialised."""
    level = session.client.get("logLevel") or DEFAULT_LOG_LEVEL
    return ClientInfo(relayable(session.client.get("capabilities")), wants_progress, level, session.id)


def last_declared(session: Session) -> ClientInfo:
    """Return what a session's client last declared, for work that runs after its request or in another process."""
    if session.client.get("protocolVersion"):
        return handshake_caller(session, wants_progress=True)
    return ClientInfo(relayable(session.client.get("capabilities")), True, session.client.get("logLevel"))


async def declare(session: Session, **declared: Any) -> None:
    """Store what a session's client says about itself, if that has changed, so that every process can read it."""
    if any((session.client.get(name) or None) != (value or None) for name, value in declared.items()):
        session.client = await group_commit.commit(_merge, session.id, lambda _: declared)


async def set_subscribed(session: Session, uri: str, wanted: bool) -> None:
    """Add a URI to a session's stored subscriptions, or remove it."""

    def change(client: Json) -> Json:
        subscriptions = [other for other in client.get("subscriptions", ()) if other != uri]
        if wanted:
            subscriptions.append(uri)
        return {"subscriptions": subscriptions}

    session.client = await group_commit.commit(_merge, session.id, change)


def _merge(session_id: str, change: Callable[[Json], Json]) -> Json:
    """Apply a change to a session's `client` column under a row lock, and return the new value."""
    row = Session.objects.select_for_update(no_key=True).only("client").get(id=session_id)
    row.client |= change(row.client)
    row.save(update_fields=["client"])
    return dict(row.client)
