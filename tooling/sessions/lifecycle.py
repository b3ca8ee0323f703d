"""Open, refresh and activate sessions. A session gets a new revision only by activation or refresh."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence

from django.db import IntegrityError, transaction
from django.utils import timezone

from tooling.accounts import credentials, people
from tooling.config import snapshot_store
from tooling.core import ids, jsontext, limits, visibility
from tooling.core.catalog import EMPTY, Catalog, Drift
from tooling.core.errors import Conflict, Forbidden, NotFound, RequestError
from tooling.core.jsontext import Json
from tooling.core.reasons import Reason, because
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot, upstream_check
from tooling.ledger import events
from tooling.models import Credential, Event, Revision, Session
from tooling.models.accounts import CredentialKind
from tooling.models.ledger import Via
from tooling.models.sessions import SessionKind
from tooling.runtime import concurrency, task_queue, waiters
from tooling.runtime.cache import Cache
from tooling.runtime.quota import Quota
from tooling.sessions import catalogs, open_limit
from tooling.telemetry import metrics

FIRST_PROBE_SECONDS = 20
NESTING = 16

_recent: Cache[tuple[Session, float]] = Cache("session", 4096)
_standing: Cache[str] = Cache("standing_session", 4096)
_refreshed: Cache[bool] = Cache("auto_refresh", 4096)
_opening = Quota(2, agent=1)  # Otherwise a burst of new sessions would take all of the call path's threads.
_used_ids: set[str] = set()


def _cache_session(session: Session, read_at: float | None = None) -> Session:
    """Put the session in this process's cache, and return it."""
    known = _recent.get(session.id)
    # A slow read must not put back what a change made here has just replaced.
    if read_at is None or known is None or known[1] <= read_at:
        _recent.put(session.id, (session, read_at or time.monotonic()))
    return session


def load(session_id: str) -> Session:
    """Read a session from the database, or raise NotFound."""
    now = time.monotonic()
    # Raw, since each session in use is read every second, and building the query would cost more than running it.
    rows = Session.objects.raw("SELECT * FROM tooling_session WHERE id = %s", [session_id])
    session = next(iter(rows), None) if ids.ID.fullmatch(session_id) else None
    if session is None:
        raise NotFound("There is no such session.")
    return _cache_session(session, now)


async def get(session_id: str, *, fresh: bool = False) -> Session:
    """Return a session. Unless `fresh`, it may lag another process's change by a second."""
    known = None if fresh else _recent.get(session_id)
    if known and time.monotonic() - known[1] < snapshot_store.MAX_AGE:
        return known[0]
    return await concurrency.run_db(load, session_id)


async def in_use(session: Session) -> Session:
    """Note that the session's agent is using it, and return it, refreshed if the agent has `refresh = "auto"`."""
    if session.ended_at:
        raise NotFound("This session has ended. Open a new one.")
    _used_ids.update((session.id, *session.ancestors))  # A parent that idled out would take its children with it.
    snapshot = await snapshot_store.get_recent()
    agent = snapshot.agents.get(session.agent)
    # The first release froze pauses into catalogs. Such a session gets its tools back by itself.
    if agent and (agent.refresh == "auto" or (await catalogs.of(session)).has_frozen_pause):
        key = session.id, snapshot.serial, session.parent_id and (await get(session.parent_id)).catalog_id
        if not _refreshed.get(key):
            if await concurrency.run_db(drift, session):
                session = await concurrency.run_db(refresh, session, automatic=True)
            _refreshed.put(key, True)
    return session


async def start(
    key: Credential,
    kind: SessionKind,
    *,
    label: str = "",
    user: str = "",
    parent: Session | None = None,
    groups: Sequence[str] | None = None,
    client: Json | None = None,
    also_store: Callable[[Session], None] | None = None,
) -> tuple[Session, str]:
    """Open a session, and return it with its token. Only an API session has one.

    `also_store` runs in the transaction that stores the session.
    """
    for name, text in (("label", label), ("user", user)):
        if len(text) > limits.LABEL_CHARACTERS or text != jsontext.storable(text):
            raise RequestError(
                f"A session's {name} must be plain text, within the limit of {limits.LABEL_CHARACTERS} characters."
            )
    token = credentials.new_token(CredentialKind.SESSION) if kind == SessionKind.API else ""
    session = Session(
        id=ids.new("ses"), kind=kind, agent=key.agent, credential=key, label=label, user=user, client=client or {},
        person=key.person.username if key.person else "",
        token_digest=credentials.digest(token) if token else None, delegated=None if groups is None else list(groups),
    )  # fmt: skip
    if parent:
        _inherit(session, parent)
    else:
        await _wait_for_first_probes(key.agent)
    async with _opening.wait_and_hold({"agent": key.agent}):
        return await concurrency.run_db(_open, session, also_store), token


def _inherit(child: Session, parent: Session) -> None:
    """Make `child` a child of `parent`, with its user and its activated groups."""
    if parent.ended_at:
        raise Conflict("The parent session has ended.")
    if parent.user and child.user not in ("", parent.user):
        raise Forbidden("A child acts for its parent's user.")
    if len(parent.ancestors) >= NESTING:
        raise RequestError(f"Sessions nest past the limit of {NESTING} levels.")
    child.parent = parent
    child.ancestors = [*parent.ancestors, parent.id]
    child.user = parent.user or child.user
    child.activations = dict(parent.activations)


async def _wait_for_first_probes(agent: str) -> None:
    """Wait for the first verdict of each check that bears on this agent, so as not to freeze half a list."""
    deadline = time.monotonic() + FIRST_PROBE_SECONDS
    enqueued: set[str] = set()
    while time.monotonic() < deadline and not concurrency.stopping.is_set():
        snapshot = await concurrency.run_db(snapshot_store.get_fresh)
        awaited = _unprobed_checks(snapshot, agent)
        if not awaited:
            return
        for check in awaited - enqueued:
            task_queue.enqueue(task_queue.Task.PROBE, check)
        enqueued |= awaited
        await asyncio.sleep(0.05)


def _unprobed_checks(snapshot: ConfigSnapshot, agent: str) -> set[str]:
    """Return the checks that bear on this agent and have no verdict yet."""
    groups = snapshot.agents[agent].groups if agent in snapshot.agents else []
    sources = visibility.sources(snapshot, groups)
    wanted = {
        *map(upstream_check, sources),
        *(check for name in (*groups, *sources) for check in snapshot.group(name).checks),
    }
    wanted |= {check for check in snapshot.function_checks if check.partition(":")[0] in sources}
    return wanted - snapshot.verdicts.keys()


def _open(session: Session, also_store: Callable[[Session], None] | None) -> Session:
    """Decide the new session's catalog, and store both."""
    open_limit.current.count_or_refuse(session)
    snapshot = snapshot_store.get_fresh()
    if session.delegated is not None:
        offered = (
            catalogs.load(session.parent.catalog_id).groups if session.parent else snapshot.agents[session.agent].groups
        )
        for group in session.delegated:
            if group not in offered:
                raise RequestError(
                    f"There is no group {jsontext.dumps(group)} to pass on. Choose from: {', '.join(offered)}."
                )
    for tries_left in (2, 1, 0):
        catalog = preview(session, snapshot)
        with transaction.atomic():
            # If a check flipped while the catalog was being decided, decide it again.
            if snapshot_store.generation() == snapshot.generation or not tries_left:
                _lock_parent(session)
                catalogs.store(catalog)
                session.catalog_id = catalog.id
                session.save(force_insert=True)
                person = {"person": session.person} if session.person else {}
                _record_revision(session, "opened", "", {"agent": session.agent, "user": session.user, **person})
                if also_store:
                    also_store(session)
                break
        snapshot = snapshot_store.get_fresh()
    return _cache_session(session)


def _lock_parent(child: Session) -> None:
    """Keep the parent from ending until the child is stored, or raise Conflict if it has ended."""
    if child.parent_id and Session.objects.select_for_update(no_key=True).get(id=child.parent_id).ended_at:
        raise Conflict("The parent session has ended.")


async def standing(key: Credential, name: str, user: str) -> Session:
    """Return the session for a key's requests that made no handshake, opening it if need be."""
    known = _standing.get((key.id, name, user))
    with contextlib.suppress(NotFound):
        if known and not (session := await get(known)).ended_at:
            return session
    rows = Session.objects.filter(
        kind=SessionKind.STANDING,
        ended_at=None,
        credential=key,
        label=jsontext.storable(name),
        user=jsontext.storable(user),
    )
    found = await concurrency.run_db(rows.first)
    if found is None:
        try:
            found, _ = await start(key, SessionKind.STANDING, label=name, user=user)
        except IntegrityError:  # Another request opened it first.
            found = await concurrency.run_db(rows.get)
    _standing.put((key.id, name, user), found.id)
    return found


def _listed_activations(session: Session) -> dict[str, Reason]:
    return {group: Reason(a["code"], a["evidence"]) for group, a in session.activations.items() if a["listed"]}


def preview(session: Session, snapshot: ConfigSnapshot | None = None) -> Catalog:
    """Return the catalog that a refresh would give."""
    snapshot = snapshot or snapshot_store.get_fresh()
    view = visibility.View(
        session.agent,
        session.id,
        _listed_activations(session),
        catalogs.load(load(session.parent_id).catalog_id) if session.parent_id else None,
        None if session.delegated is None else tuple(session.delegated),
        catalogs.load(session.catalog_id) if session.catalog_id else EMPTY,
        people.facts(snapshot, session.person),
    )
    return catalogs.decide(snapshot, view)


def drift(session: Session) -> Drift:
    """Return what a refresh would add, remove or change."""
    return catalogs.load(session.catalog_id).drift_to(preview(session))


def revise(
    session: Session, cause: str, actor: str, change: Callable[[Session], Catalog], data: Json | None = None
) -> Session:
    """Apply `change` to the locked session. If the catalog that it returns is new, that is the next revision."""
    with transaction.atomic():
        session = Session.objects.select_for_update(no_key=True).get(id=session.id)
        if session.ended_at:
            raise Conflict("This session has ended.")
        catalog = change(session)
        if catalog.id != session.catalog_id:
            catalogs.store(catalog)
            changes = catalogs.load(session.catalog_id).drift_to(catalog)
            session.catalog_id = catalog.id
            session.revision += 1
            _record_revision(
                session, cause, actor, {**{k: len(v) for k, v in changes._asdict().items()}, **(data or {})}
            )
            if cause in ("refresh", "auto_refresh"):
                transaction.on_commit(functools.partial(metrics.refreshes.add, cause))
        elif actor:
            events.record("session.unchanged", {"cause": cause}, actor=actor, session_id=session.id)
        session.save(update_fields=["catalog", "revision", "activations"])
        transaction.on_commit(functools.partial(wake_listeners, session))
    return session


def _record_revision(session: Session, cause: str, actor: str, data: Json) -> None:
    author = actor or f"agent {session.agent}"
    Revision.objects.create(
        session=session, number=session.revision, catalog_id=session.catalog_id, cause=cause, author=author
    )
    data = {"revision": session.revision, "catalog": session.catalog_id, "cause": cause, **data}
    events.record(
        "session.opened" if cause == "opened" else "session.revised", data, actor=actor, session_id=session.id
    )


def wake_listeners(session: Session) -> None:
    """Cache a session that has changed, and wake those who listen to it."""
    waiters.sessions.wake(_cache_session(session).id)


def refresh(session: Session, actor: str = "", *, automatic: bool = False, shown: str | None = None) -> Session:
    """Give the session a newly decided catalog. With `shown`, the id of a previewed one, take only that."""
    preview(session)  # Work it out before the transaction, which then finds it in the cache.

    def change(locked: Session) -> Catalog:
        catalog = preview(locked)
        if shown not in (None, catalog.id):
            raise Conflict("The drift has changed since it was shown. Look again before you refresh.")
        return catalog

    return revise(session, "auto_refresh" if automatic else "refresh", actor, change)


def refresh_if_told_to(session: Session) -> Session:
    """Refresh a session whose client has reconnected, if its last call was refused for an outdated list."""
    following = Session.objects.filter(conversation__listing_session_id=session.id).order_by("-seen_at")
    callers = [session, *following.filter(conversation__listing_catalog_id=session.catalog_id)[:5]]
    return refresh(session) if any(map(_was_told_to_refresh, callers)) else session


def _was_told_to_refresh(session: Session) -> bool:
    calls = session.receipts.exclude(via=Via.HOOK)
    latest = calls.order_by("-id").only("id", "session", "revision", "state").first()
    if latest is None or latest.state != State.REFUSED or latest.revision != session.revision:
        return False
    refusal = (
        Event.objects.filter(receipt_id=latest.id, kind="call.refused").values_list("data", flat=True).first() or {}
    )
    has_changed = refusal.get("reason") in ("binding_changed", "manifest_changed", "withdrawn")
    return has_changed or bool(refusal.get("evidence", {}).get("cleared"))


def activate(
    session: Session, groups: Mapping[str, Reason], actor: str = "", *, listed: bool = True
) -> tuple[Session, list[str]]:
    """Activate groups, and return the session and those that were not active before. Groups never deactivate."""
    granted = catalogs.load(session.catalog_id).groups
    for group in groups:
        if group not in granted:
            raise RequestError(
                f"This session has no group {jsontext.dumps(group)}. Its groups are: {', '.join(granted)}."
            )
    activated: list[str] = []

    def wanted(row: Session) -> list[str]:
        active = active_groups(row, listed_only=listed)
        return [group for group in groups if group not in active]

    def change(locked: Session) -> Catalog:
        activated.extend(wanted(locked))
        for group in activated:
            locked.activations[group] = {**groups[group]._asdict(), "listed": listed}
        if activated:
            data = {"groups": activated, "listed": listed, "cause": groups[activated[0]].code}
            events.record("session.activated", data, actor=actor, session_id=locked.id)
        return visibility.disclose(catalogs.load(locked.catalog_id), _listed_activations(locked))

    if first := wanted(session):
        session = revise(session, groups[first[0]].code, actor, change, {"groups": first})
    return session, activated


def activate_by_hand(session: Session, group: str, actor: str) -> Session:
    """Activate a group for a person."""
    return activate(session, {group: because("activated", group=group, by=actor)}, actor)[0]


def active_groups(session: Session, *, listed_only: bool = False) -> list[str]:
    """Return the session's groups that are disclosed or activated."""
    catalog = catalogs.load(session.catalog_id)
    activated = {group for group, how in session.activations.items() if how["listed"] or not listed_only}
    return [group for group in catalog.groups if group in activated or group not in catalog.on_request]


def save_uses() -> None:
    """Store the time of last use of the sessions that were used since the last call."""
    seen = [_used_ids.pop() for _ in range(len(_used_ids))]
    for start in range(0, len(seen), 900):
        Session.objects.filter(id__in=seen[start : start + 900]).update(seen_at=timezone.now())
