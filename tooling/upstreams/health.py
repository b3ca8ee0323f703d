"""Probe checks and keep their verdicts. An upstream's own check is its sync."""

import asyncio
import contextlib
import logging
import time
from datetime import timedelta

from django.db import transaction
from django.db.models import Count, Q
from django.utils import timezone

from tooling.config import registry, snapshot_store
from tooling.core import jsontext, visibility
from tooling.core.config_schema import CheckSpec, UpstreamSpec
from tooling.core.errors import AttemptError, NotFound
from tooling.core.snapshot import ConfigSnapshot, route_digest, upstream_check
from tooling.ledger import events
from tooling.models import Flip, Process, Upstream, Verdict
from tooling.runtime import clock, concurrency, group_commit, secret_values, task_queue
from tooling.telemetry import metrics, spans
from tooling.upstreams import connections, drivers, personal_sync, probes

log = logging.getLogger(__name__)
RETRY_SECONDS = 30  # the longest wait for an upstream that is down
READY_SECONDS = 30  # the longest that one upstream's slow start keeps the others' tools from being served
LATE_SECONDS = 60  # how much later than its interval, grace and time-out allow a probe may end, and its verdict count
FLIPS_KEPT = 1000  # for each check
FLIPS_KEPT_FOR = timedelta(days=90)
PRUNE_ROWS = 900
OUTDATED = "The last probe is too old to count, or is dated in the future."

_awaited_since: dict[str, float] = {}  # by upstream, for those whose first sync is under way
_running_probes: dict[str, tuple[bool, asyncio.Task[None]]] = {}


def spec_of(snapshot: ConfigSnapshot, check: str) -> CheckSpec | UpstreamSpec | None:
    """Return the entry that sets a check's interval and grace. A Python tool's check is named UPSTREAM:FUNCTION."""
    first, colon, rest = check.partition(":")
    if not colon:
        return snapshot.checks.get(check)
    return snapshot.upstreams.get(rest if first == "upstream" else first)


def enqueue_due() -> None:
    """Enqueue a probe of each check that is due."""
    for check in Verdict.objects.filter(_is_unclaimed(), due_at__lte=timezone.now()).values_list("name", flat=True):
        task_queue.enqueue(task_queue.Task.PROBE, check)


def mark_outdated() -> None:
    """Stop counting each pass that is too old or is dated in the future, and make its check due."""
    snapshot = snapshot_store.get_fresh()
    passing = Verdict.objects.filter(ok=True, is_outdated=False)
    for check, probed_at in passing.values_list("name", "probed_at"):
        spec = spec_of(snapshot, check)
        if spec is None or probed_at is None:
            continue
        longest = spec.interval + spec.grace + _timeout(spec) + LATE_SECONDS
        if not -clock.SKEW_SECONDS <= clock.since(probed_at) <= longest:
            with snapshot_store.config_transaction(tools=False):
                unchanged = passing.filter(name=check, probed_at=probed_at)
                unchanged.update(is_outdated=True, last_error=OUTDATED, due_at=timezone.now())


def _timeout(spec: CheckSpec | UpstreamSpec) -> float:
    return spec.timeout if isinstance(spec, CheckSpec) else drivers.for_upstream(spec).list_timeout(spec)


def _is_unclaimed() -> Q:
    return Q(prober=None) | ~Q(prober__in=Process.objects.values("id"))


async def probe(check: str, actor: str = "") -> None:
    """Probe a check, or join the probe under way. A person's probe skips the grace, and starts after they ask."""
    while (running := _running_probes.get(check)) and actor and not running[0]:
        await asyncio.wait([running[1]])
    if running is None:
        running = _running_probes[check] = (bool(actor), concurrency.spawn(_probe(check, actor)))
    await asyncio.shield(running[1])


async def probe_by_hand(check: str, actor: str) -> Verdict:
    """Probe a check or sync an upstream for a person, and return the verdict."""
    snapshot = await concurrency.run_db(snapshot_store.get_fresh)
    if check not in snapshot.checks and check in snapshot.upstreams:
        check = upstream_check(check)
    verdicts = Verdict.objects.filter(name=jsontext.storable(check))
    if not await concurrency.run_db(verdicts.exists):
        raise NotFound("There is no such check or enabled upstream.")
    await group_commit.commit(events.record, "check.probed", actor=actor, subject=f"checks.{check}")
    await probe(check, actor)
    return await concurrency.run_db(verdicts.get)


async def _probe(check: str, actor: str) -> None:
    secret_values.open_scope()
    try:
        snapshot = await concurrency.run_db(snapshot_store.get_fresh)
        if (spec := spec_of(snapshot, check)) is None:
            return
        while not await group_commit.commit(_claim, check, spec.interval, bool(actor)):
            if not actor or not await concurrency.run_db(Verdict.objects.filter(name=check).exists):
                return
            await asyncio.sleep(0.1)  # Another process is probing it.
        try:
            with spans.probe(check) as span:
                # The redactor is made after the check has run, so that it knows the secrets that the check used.
                cause = await _run_check(snapshot, check, spec)
                error = jsontext.storable(secret_values.redactor(snapshot).text(cause), 500)
                warning = error if error.startswith(personal_sync.LIST_KEPT) else ""
                error = "" if warning else error
                flipped = await concurrency.run_db(_record, check, spec, error, bool(actor), warning)
                spans.probed(span, check, not error, flipped)
                if flipped:
                    metrics.check_flips.add(check)
                    log.info("The check %s now %s", check, f"fails: {error}" if error else "passes")
        finally:
            await group_commit.commit(
                lambda: Verdict.objects.filter(name=check, prober=concurrency.PROCESS).update(prober=None)
            )
    finally:
        del _running_probes[check]


def _claim(check: str, interval: float, by_hand: bool) -> bool:
    """Take the check's probe for this process, unless another has it or it is not due."""
    # The next time is set now, so that a change announced during this probe makes it due again.
    now = timezone.now()
    free = Verdict.objects.filter(_is_unclaimed() | Q(prober=concurrency.PROCESS), name=check)
    claimed = free if by_hand else free.filter(due_at__lte=now)
    return bool(claimed.update(prober=concurrency.PROCESS, due_at=now + timedelta(seconds=interval)))


def release_stale_claims() -> None:
    """Release the checks whose probes ended here while the database was unavailable."""
    stale = Verdict.objects.filter(prober=concurrency.PROCESS).exclude(name__in=list(_running_probes))
    if stale.exists():
        stale.update(prober=None)


async def _run_check(snapshot: ConfigSnapshot, check: str, spec: CheckSpec | UpstreamSpec) -> str:
    """Run the check, and return why it fails, or "" if it passes."""
    prefix, _, name = check.partition(":")
    timeout = _timeout(spec)
    try:
        async with asyncio.timeout(timeout):
            if isinstance(spec, CheckSpec):
                await probes.probe(secret_values.resolve(snapshot, f"checks.{check}", spec), secret_values.variable)
            elif prefix == "upstream":
                await _sync(snapshot, name, timeout)
            else:
                await drivers.for_upstream(spec).probe(connections.route(snapshot, prefix), check)
    except TimeoutError:
        return f"No answer came within {timeout:g} seconds."
    except AttemptError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


async def _sync(snapshot: ConfigSnapshot, upstream: str, timeout: float) -> None:
    """List an upstream's tools, and pass them to the registry."""
    spec = snapshot.upstreams[upstream]
    driver = drivers.for_upstream(spec)
    try:
        offered, offer = await personal_sync.list_tools(snapshot, upstream, timeout)
    finally:
        if output := driver.error_output(upstream):
            stderr = jsontext.storable(secret_values.redactor(snapshot).text(output))
            outdated = Upstream.objects.filter(name=upstream).exclude(stderr=stderr)
            await group_commit.commit(outdated.update, stderr=stderr)
    redactor = secret_values.listing_redactor(snapshot)
    # As JSON will store it, so that a tuple or a NaN does not look like a change at every sync.
    offered = await asyncio.to_thread(lambda: list(map(redactor.redact_tool, jsontext.loads(jsontext.encode(offered)))))
    stored_offer = redactor.redact_prose(offer._asdict())
    listing = upstream, route_digest(spec), offered, stored_offer
    if not await concurrency.run_db(registry.sync_if_unchanged, *listing):
        await concurrency.run_db_slow(registry.sync, *listing)
    for name in {item.get("check", "") for item in offered} - {""}:
        concurrency.spawn(probe(name))


def _record(check: str, spec: CheckSpec | UpstreamSpec, error: str, by_hand: bool, warning: str = "") -> bool:
    """Store a probe's result, and return whether the verdict flipped. The first verdict is no flip.

    A `warning` is shown to admins as the last error, although the check passes.
    """
    with transaction.atomic():
        row = Verdict.objects.filter(name=check).first()
        now = timezone.now()
        if row is None or spec_of(snapshot_store.get_fresh(), check) != spec:
            return False  # It was edited meanwhile, and is due again.
        failing_since = (row.failing_since or now) if error else None
        failing_for = clock.since(row.failing_since) if row.failing_since else 0
        is_grace_over = failing_for < -clock.SKEW_SECONDS or max(failing_for, 0) >= spec.grace
        has_grace = not (by_hand or row.is_outdated or is_grace_over)
        ok = not error or (bool(row.ok) and has_grace)
        flipped = row.ok is not None and ok != row.ok
        # A failure's cause is evidence, so a new cause changes the snapshot too.
        is_new_verdict = ok != row.ok or row.is_outdated or (not ok and error != row.detail)
        verdicts = Verdict.objects.filter(name=check)
        with snapshot_store.config_transaction(tools=False) if is_new_verdict else contextlib.nullcontext():
            verdicts.update(last_error=error or warning, failing_since=failing_since, probed_at=now)
            if warning and not row.last_error.startswith(personal_sync.LIST_KEPT):
                upstream = check.removeprefix("upstream:")
                events.record(
                    "upstream.list_kept", {"upstream": upstream, "detail": warning}, subject=f"upstreams.{upstream}"
                )
            if is_new_verdict:
                since = now if ok != row.ok else row.since
                verdicts.update(ok=ok, detail="" if ok else error, since=since, is_outdated=False)
            if flipped:
                flip = Flip.objects.create(name=check, ok=ok, detail=error, at=now)
                verdicts.update(flip=flip.pk)
                data = {"check": check, "ok": ok, "detail": error, "flip": flip.pk}
                events.record("check.flipped", data, subject=f"checks.{check}")
        if error and (ok or check.startswith("upstream:")):
            # Sooner at first: an upstream that starts beside the gateway is often a moment late.
            wait = spec.grace - failing_for if ok else min(max(failing_for, 1), RETRY_SECONDS)
            again = now + timedelta(seconds=wait)
            verdicts.filter(due_at__gt=again).update(due_at=again)
        return flipped


def ready(snapshot: ConfigSnapshot) -> bool:
    """Return whether each upstream's first sync has ended, well or badly, or has been waited for long enough."""
    now = time.monotonic()
    enabled = (name for name, spec in snapshot.upstreams.items() if spec.enabled)
    awaited = {name: _awaited_since.get(name, now) for name in enabled if upstream_check(name) not in snapshot.verdicts}
    _awaited_since.clear()
    _awaited_since.update(awaited)
    return all(now - since >= READY_SECONDS for since in awaited.values())


def awaits_probe(snapshot: ConfigSnapshot, agent: str, tool_key: str) -> bool:
    """Return whether a check of this tool has no verdict that counts, which its next probe will give it."""
    tool = snapshot.tools.get(tool_key)
    if tool is None or agent not in snapshot.agents:
        return False
    checks = visibility.checks_of(snapshot, snapshot.agents[agent], tool)
    if tool.upstream in snapshot.upstreams:
        checks.append(upstream_check(tool.upstream))
    return any(check not in snapshot.verdicts for check in checks)


def make_all_due() -> None:
    Verdict.objects.update(due_at=timezone.now())


def prune_flips() -> None:
    """Delete old flips, and each check's surplus ones, but none that a verdict points at. Their events stay."""
    unused = Flip.objects.exclude(id__in=Verdict.objects.exclude(flip=None).values("flip"))
    to_delete = list(unused.filter(at__lt=clock.ago(FLIPS_KEPT_FOR)).values_list("id", flat=True)[:PRUNE_ROWS])
    for check, _ in Flip.objects.values_list("name").annotate(count=Count("id")).filter(count__gt=FLIPS_KEPT):
        newest_first = Flip.objects.filter(name=check).order_by("-id").values_list("id", flat=True)
        to_delete += newest_first[FLIPS_KEPT : FLIPS_KEPT + PRUNE_ROWS]
    for start in range(0, len(to_delete), PRUNE_ROWS):
        Flip.objects.filter(id__in=to_delete[start : start + PRUNE_ROWS]).delete()
