"""Upstreams' resources and prompts: who may read them, which upstream has one, and the record of each read."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mcp_types import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND

from tooling.accounts import people
from tooling.config import snapshot_store
from tooling.core import jsontext, mcp_fields, resource_access, secret_detection
from tooling.core.errors import AttemptError, UpstreamError
from tooling.core.jsontext import Json
from tooling.core.people import PersonFacts
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import events
from tooling.models import Session
from tooling.provenance import labels
from tooling.runtime import concurrency, group_commit, secret_values
from tooling.runtime.cache import Cache
from tooling.sessions import catalogs
from tooling.upstreams import back_channel, forwarding, personal
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.forwarding import ForwardedRequest

log = logging.getLogger(__name__)
NOT_FOUND = -32002  # the handshake era's code for a resource
QUICK_SECONDS = 10  # for a list, a completion or a subscription
ROUTE_SECONDS = 30  # how long a list is trusted to say whose an item is
RECORDED_CHARACTERS = 2000


class Kind(NamedTuple):
    method: str
    field: str
    key: str
    capability: str
    repair: Callable[[Any], Json | None]


RESOURCES = Kind("resources/list", "resources", "uri", "resources", mcp_fields.resource)
TEMPLATES = Kind("resources/templates/list", "resourceTemplates", "uriTemplate", "resources", mcp_fields.template)
PROMPTS = Kind("prompts/list", "prompts", "name", "prompts", mcp_fields.prompt)

_keys: Cache[list[str]] = Cache("resource_list", 200_000, lambda keys: len(keys) + 10)


class _Access(NamedTuple):
    """The upstreams whose resources or prompts one session is granted."""

    snapshot: ConfigSnapshot
    session: Session
    upstreams: list[str]  # granted, and offering what is wanted
    person: PersonFacts
    unconnected: frozenset[str] = frozenset()  # those that need credentials which the person has not given

    def refusal(self, upstream: str) -> UpstreamError | None:
        """Return why this upstream cannot be asked now, if it cannot."""
        reason = resource_access.unavailable_reason(self.snapshot, self.session.agent, upstream, self.person)
        if not reason and upstream in self.unconnected:
            return _sign_in_needed(personal.NotConnected(upstream, self.session.person))
        text = reason and f"This cannot be read now. {reason.text} {reason.remedy}"
        return reason and UpstreamError(str(text), reason.code, {"code": INVALID_REQUEST})

    @property
    def usable(self) -> list[str]:
        return [upstream for upstream in self.upstreams if not self.refusal(upstream)]


def _sign_in_needed(error: personal.NotConnected) -> UpstreamError:
    return UpstreamError(str(error), error.code, {"code": INVALID_REQUEST})


async def _access(session: Session, capability: str) -> _Access:
    snapshot = await snapshot_store.get_recent()
    person = await people.facts_async(snapshot, session.person)
    granted = resource_access.granted(snapshot, session.agent, await catalogs.of(session), person)
    upstreams = [name for name in granted if capability in snapshot.offers[name].capabilities]
    access = _Access(snapshot, session, upstreams, person)
    per_person = [name for name in upstreams if personal.is_per_person(snapshot, name)]
    if not per_person:
        return access
    secret_values.open_scope()
    return access._replace(unconnected=await concurrency.run_db(_unconnected, access, per_person))


def _unconnected(access: _Access, upstreams: list[str]) -> frozenset[str]:
    connected = set()
    for name in upstreams:
        with contextlib.suppress(AttemptError):
            if personal.find(access.snapshot, name, access.session.person):
                connected.add(name)
    return frozenset(upstreams) - connected


async def usable(session: Session, capability: str) -> list[str]:
    """Return the upstreams that offer the capability, and that the session can ask now."""
    return (await _access(session, capability)).usable


async def instructions(session: Session) -> str:
    snapshot = await snapshot_store.get_recent()
    person = await people.facts_async(snapshot, session.person)
    text = resource_access.instructions(snapshot, session.agent, await catalogs.of(session), person)
    return jsontext.storable(text)  # A lone surrogate here would stop the Python client from connecting.


async def listed(session: Session, kind: Kind) -> list[Json]:
    """Return the session's resources, templates or prompts. Where two upstreams clash, the first granted wins.

    A URI passes unchanged, since tool results link to it.
    """
    access = await _access(session, kind.capability)
    found: dict[str, Json] = {}
    lists = await asyncio.gather(*(_fetch(access, upstream, kind) for upstream in access.usable))
    for upstream, items in zip(access.usable, lists, strict=True):
        start = resource_access.prefix(access.snapshot, upstream) if kind is PROMPTS else ""
        for item in items:
            found.setdefault(start + item[kind.key], item | {kind.key: start + item[kind.key]})
    return list(found.values())


def _cache_key(access: _Access, upstream: str, kind: Kind) -> tuple[object, ...]:
    return access.session.id, upstream, kind.method, access.snapshot.serial, time.monotonic() // ROUTE_SECONDS


async def _fetch(access: _Access, upstream: str, kind: Kind) -> list[Json]:
    """Return one upstream's list, or nothing if it fails, so that the others' lists are still served."""
    try:
        forwarded = ForwardedRequest(upstream, access.session.id, kind.method, {}, QUICK_SECONDS, stateless=True)
        answered = (await forwarding.result(forwarded, back_channel.last_declared(access.session)))[kind.field]
    except AttemptError as failure:
        if not _is_unimplemented(failure):
            log.warning("%s of the upstream %s failed: %s", kind.method, upstream, failure)
        return []
    items = await asyncio.to_thread(mcp_fields.listed, answered, kind.repair)
    _keys.put(_cache_key(access, upstream, kind), [item[kind.key] for item in items])
    return items


def _is_unimplemented(failure: AttemptError) -> bool:
    return isinstance(failure, UpstreamError) and (failure.rpc or {}).get("code") == METHOD_NOT_FOUND


async def _offered(access: _Access, kind: Kind, fresh: bool) -> list[tuple[str, str]]:
    """Return the upstream and the key of each item that the usable upstreams list."""

    async def keys(upstream: str) -> list[str]:
        known = None if fresh else _keys.get(_cache_key(access, upstream, kind))
        return [item[kind.key] for item in await _fetch(access, upstream, kind)] if known is None else known

    lists = await asyncio.gather(*map(keys, access.usable))
    return [(upstream, key) for upstream, found in zip(access.usable, lists, strict=True) for key in found]


async def _not_found(access: _Access, upstreams: Sequence[str], what: str, rpc: Json) -> UpstreamError:
    """Return the error for an item that no list has. If an upstream cannot be asked now, give that reason."""
    if refusal := next(filter(None, map(access.refusal, upstreams)), None):
        return refusal
    per_person = {name for name in upstreams if personal.is_per_person(access.snapshot, name)}
    # Asking for the lists may just have shown that the person's token has expired.
    if per_person and (rejected := per_person & await concurrency.run_db(personal.rejected_by, access.session.person)):
        return _sign_in_needed(personal.NotConnected(min(rejected), access.session.person, rejected=True))
    return UpstreamError(f"This session has no such {what}. Use one from its list.", "not_found", rpc)


async def _resource_upstream(access: _Access, uri: str) -> str:
    """Return the upstream that has this resource. Upstreams are never asked in turn, since a URI may be private."""
    if len(access.upstreams) == 1 and access.usable:
        return access.upstreams[0]
    for fresh in (False, True):
        plain, templates = await asyncio.gather(_offered(access, RESOURCES, fresh), _offered(access, TEMPLATES, fresh))
        if upstream := resource_access.upstream_of(uri, plain, templates):
            return upstream
    # A tool's result may link to a resource that no list holds.
    alike = {upstream for upstream, key in (*plain, *templates) if key.partition(":")[0] == uri.partition(":")[0]}
    if len(alike) == 1 and access.usable == access.upstreams:
        return alike.pop()
    raise await _not_found(access, access.upstreams, "resource", {"code": NOT_FOUND, "data": {"uri": uri}})


async def _prompt_upstream(access: _Access, name: str) -> tuple[str, str]:
    """Return the upstream that has this prompt, and its name there."""
    possible = [
        upstream for upstream in access.upstreams if name.startswith(resource_access.prefix(access.snapshot, upstream))
    ]
    for fresh in (False, True):
        for upstream, key in await _offered(access._replace(upstreams=possible), PROMPTS, fresh):
            if resource_access.prefix(access.snapshot, upstream) + key == name:
                return upstream, key
    raise await _not_found(access, possible, "prompt", {"code": INVALID_PARAMS})


async def _record(access: _Access, kind: str, data: Json) -> None:
    """Commit the event of a read before the upstream is asked. What was read is not kept."""
    data = secret_values.redactor(access.snapshot).value(data)
    for name, value in data.items():
        if len(text := jsontext.dumps(value)) > RECORDED_CHARACTERS:
            data[name] = f"{text[:RECORDED_CHARACTERS]}…"
    await group_commit.commit(events.record, kind, data, session_id=access.session.id)


async def _route_and_record(access: _Access, uri: str, event: str) -> str:
    """Find the resource's upstream, and record the request or its refusal."""
    # An address can hold a password or a signature of its own, just as an upstream's url can.
    shown = uri[:RECORDED_CHARACTERS]
    _, hidden = secret_detection.extract("", "", {"url": shown})
    for secret in hidden.values():
        shown = shown.replace(secret, "[redacted]")
    try:
        upstream = await _resource_upstream(access, uri)
    except UpstreamError as refusal:
        await _record(access, "resource.refused", {"uri": shown, "error": refusal.code})
        raise
    await _record(access, event, {"upstream": upstream, "uri": shown})
    return upstream


async def read(session: Session, uri: str) -> ForwardedRequest:
    """Permit and record a resource read, and return the request to send."""
    access = await _access(session, "resources")
    upstream = await _route_and_record(access, uri, "resource.read")
    await labels.ensure_stored(session, access.snapshot.upstreams[upstream].labels, upstream)
    return ForwardedRequest(
        upstream, session.id, "resources/read", {"uri": uri}, access.snapshot.upstreams[upstream].deadline
    )


async def get_prompt(session: Session, name: str, arguments: dict[str, str]) -> ForwardedRequest:
    """Permit and record a prompt read, and return the request to send."""
    access = await _access(session, "prompts")
    try:
        upstream, own = await _prompt_upstream(access, name)
    except UpstreamError as refusal:
        await _record(access, "prompt.refused", {"prompt": name, "error": refusal.code})
        raise
    await _record(access, "prompt.read", {"upstream": upstream, "prompt": name, "arguments": arguments})
    await labels.ensure_stored(session, access.snapshot.upstreams[upstream].labels, upstream)
    params = {"name": own, "arguments": arguments}
    return ForwardedRequest(upstream, session.id, "prompts/get", params, access.snapshot.upstreams[upstream].deadline)


async def complete(session: Session, ref: Json, params: Json) -> Json:
    """Complete an argument of the prompt or template `ref`. One comes with each keystroke, so it is not recorded."""
    access = await _access(session, "prompts" if "name" in ref else "resources")
    if "name" in ref:
        upstream, own = await _prompt_upstream(access, ref["name"])
        ref = ref | {"name": own}
    else:
        upstream = await _resource_upstream(access, ref["uri"])
    if "completions" not in access.snapshot.offers[upstream].capabilities:
        return {"completion": {"values": []}}
    forwarded = ForwardedRequest(
        upstream, session.id, "completion/complete", params | {"ref": ref}, QUICK_SECONDS, stateless=True
    )
    return await forwarding.result(forwarded, back_channel.last_declared(session))


async def subscribe(session: Session, uri: str, caller: ClientInfo, *, renewing: bool = False) -> None:
    """Have a resource's updates sent to the caller's stream, until that stops renewing this."""
    if len(uri) > RECORDED_CHARACTERS:
        message = f"The URI is past the limit of {RECORDED_CHARACTERS:,} characters."
        raise UpstreamError(message, "limit_exceeded", {"code": INVALID_PARAMS})
    access = await _access(session, "resources")
    upstream = await (
        _resource_upstream(access, uri) if renewing else _route_and_record(access, uri, "resource.subscribed")
    )
    offered = access.snapshot.offers[upstream].capabilities["resources"]
    if not (isinstance(offered, dict) and offered.get("subscribe")):
        raise UpstreamError(f"The upstream {upstream} sends no updates of its resources.", rpc={"code": INVALID_PARAMS})
    await forwarding.result(
        ForwardedRequest(upstream, session.id, "resources/subscribe", {"uri": uri}, QUICK_SECONDS), caller
    )


async def unsubscribe(session: Session, uri: str, caller: ClientInfo) -> None:
    with contextlib.suppress(AttemptError):  # It lapses by itself.
        upstream = await _resource_upstream(await _access(session, "resources"), uri)
        await forwarding.result(
            ForwardedRequest(upstream, session.id, "resources/unsubscribe", {"uri": uri}, QUICK_SECONDS), caller
        )


async def may_read(session: Session, uri: str) -> bool:
    with contextlib.suppress(UpstreamError):
        return bool(await _resource_upstream(await _access(session, "resources"), uri))
    return False
