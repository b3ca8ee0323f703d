"""The checks of `toolcrib doctor`. Each one tries the real thing, but stores no verdict and no tool definition."""

import asyncio
import logging
import logging.handlers
import os
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import urlsplit

from django import db
from django.conf import settings
from django.db import transaction
from django.db.models import F
from django.template.defaultfilters import filesizeformat, pluralize

from console import celery, event_logs, logging_config, tracing
from console.management import bootstrap
from console.templatetags.links import entry_url
from tooling.config import snapshot_store
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import AttemptError, RequestError, SignInNeeded
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot, upstream_check
from tooling.models import Installation
from tooling.operations import gauges, metrics_store
from tooling.runtime import concurrency, leases, secret_values
from tooling.sessions import embeddings
from tooling.telemetry import metrics, spans
from tooling.upstreams import drivers, personal, personal_sync

TIMEOUT = 3  # seconds, for a broker or a collector
SWEEP_SECONDS = 30
LEAST_FREE_BYTES = 100 * 1024 * 1024


class Level(StrEnum):
    """How serious a finding is. The value is what gets printed."""

    OK = "ok"
    NOTE = "note"
    FAULT = "FAULT"


class Finding(NamedTuple):
    """The result of one check, and what to do about it."""

    level: Level
    text: str
    remedy: str = ""


def examine() -> Iterator[tuple[str, Finding]]:
    """Run every check, and yield its subject and its redacted finding."""
    formatter = logging_config.JsonFormatter()
    for subject, finding in _findings():
        yield subject, finding._replace(text=formatter.clean(finding.text))


def _findings() -> Iterator[tuple[str, Finding]]:
    """Run the checks in order, skipping those that need the database if it is unavailable."""
    database = _database()
    yield "database", database
    yield "broker", _broker()
    if database.level == Level.FAULT:
        yield "worker and upstreams", Finding(Level.NOTE, "They cannot be checked without the database.")
    else:
        yield "worker", _workers()
        yield from concurrency.run(_upstreams(snapshot_store.get_fresh(), served=bool(gauges.live_processes())))
        if settings.SEARCH_MODEL:
            yield "search", _search(snapshot_store.get_fresh())
    yield "exporter", _exporter()
    if logs := _event_logs():
        yield "event logs", logs


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _without_credentials(url: str) -> str:
    """Return a URL without its user name, password and query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if parts.netloc else url


def _database() -> Finding:
    """Check that the database can be migrated and written, and that the disk has space."""
    sqlite = db.connection.vendor == "sqlite"
    options = db.connection.settings_dict
    name = f"SQLite at {options['NAME']}" if sqlite else f"PostgreSQL at {options['HOST']}/{options['NAME']}"
    try:
        bootstrap.migrate()
        with transaction.atomic():
            Installation.objects.update(generation=F("generation"))
    except RequestError as problem:
        return Finding(Level.FAULT, f"{name} cannot be used by this process.", str(problem))
    except (db.Error, OSError) as error:
        remedy = (
            "Check the file's owner and its disk, and that no other program holds a lock. If it is damaged, restore it."
            if sqlite
            else "Start the server, or correct the host, database, user and password in TOOLCRIB_DATABASE_URL."
        )
        return Finding(Level.FAULT, f"{name} cannot be written: {_first_line(error)}", remedy)
    free = gauges.free_bytes()
    text = f"{name} holds {filesizeformat(gauges.stored_bytes())}, with {filesizeformat(free)} free on this disk."
    text = text.replace("\xa0", " ")
    if free < LEAST_FREE_BYTES:
        return Finding(
            Level.FAULT, text, "No call runs once it is full. Free some space, or see: toolcrib ledger prune --help"
        )
    return Finding(Level.OK, text)


def _broker() -> Finding:
    """Check that the broker accepts a connection."""
    if not settings.BROKER_URL:
        return Finding(Level.OK, "Each process has its own, in memory.")
    try:
        with celery.app.connection_for_write(connect_timeout=TIMEOUT) as connection:
            connection.ensure_connection(max_retries=0)
    except Exception as error:  # Each transport has errors of its own.
        remedy = "Start it, or correct TOOLCRIB_BROKER_URL. Until then approved calls, polls and probes are late."
        return Finding(
            Level.FAULT, f"{_without_credentials(settings.BROKER_URL)} does not answer: {_first_line(error)}", remedy
        )
    return Finding(Level.OK, f"{_without_credentials(settings.BROKER_URL)} answers.")


def _workers() -> Finding:
    """Check that a process is running, and that sweeps are recent."""
    leases.remove_expired()
    count = gauges.live_processes()
    if not count:
        start = "Start one with: toolcrib serve (or toolcrib worker, which serves no HTTP)"
        if waiting := gauges.queue_depth():
            return Finding(
                Level.FAULT, f"None is running, and {waiting} call{pluralize(waiting, ' waits,s wait')}.", start
            )
        return Finding(Level.NOTE, "None is running.", start)
    running = f"{count} process{pluralize(count, ' is,es are')} running"
    ago = max(time.time() - metrics_store.totals(metrics.last_sweep).get((), time.time()), 0)
    if ago > SWEEP_SECONDS:
        remedy = "Sweeps pass through the broker. If that answers, read the processes' logs and restart them."
        return Finding(Level.FAULT, f"{running}, but none has swept for {ago:.0f} s.", remedy)
    return Finding(Level.OK, f"{running}, and the last sweep was {ago:.0f} s ago.")


def _search(snapshot: ConfigSnapshot) -> Finding:
    """Check that the search model loads, and count the vectors that are stored."""
    try:
        model = embeddings.load_model().model
    except embeddings.ModelError as error:
        return Finding(Level.FAULT, str(error), error.remedy)
    texts = embeddings.texts_of(snapshot)
    stored = embeddings.count_stored(model, texts)
    text = f"{settings.SEARCH_MODEL} loads, and {stored:,} of {len(texts):,} tools and groups are embedded."
    if stored < len(texts):
        return Finding(Level.NOTE, text, "A running server embeds the rest. Until then search matches words only.")
    return Finding(Level.OK, text)


async def _upstreams(snapshot: ConfigSnapshot, *, served: bool) -> list[tuple[str, Finding]]:
    """Check every enabled upstream. If a server is running (`served`), compare with its verdicts."""
    names = [name for name, spec in snapshot.upstreams.items() if spec.enabled]
    limit = asyncio.Semaphore(8)
    if not names:
        return [
            (
                "upstreams",
                Finding(Level.NOTE, "There are none.", "Add one in the console, or with: toolcrib apply FILE"),
            )
        ]

    async def check_one(name: str) -> tuple[str, Finding]:
        """Check one upstream, and report a fault if the running server's verdict disagrees."""
        async with limit:
            finding = await _upstream(snapshot, name)
        verdict = snapshot.verdicts.get(upstream_check(name)) if served else None
        is_reached = finding.level == Level.OK or finding.text.startswith(personal_sync.LIST_KEPT)
        if verdict and verdict.ok != is_reached:
            said = "reached it at its last sync." if verdict.ok else f"could not: {verdict.detail}"
            remedy = f"{finding.remedy or 'Sync it in the console.'} The server's environment may differ from this one."
            finding = Finding(Level.FAULT, f"{finding.text} The running server {said}", remedy)
        if finding.level == Level.OK and name in snapshot.quarantined_instructions:
            remedy = f"Review them in the console: {entry_url('upstreams', name)}"
            finding = Finding(Level.NOTE, f"{finding.text} Its new instructions wait in quarantine.", remedy)
        return f"upstream {name}", finding

    try:
        return await asyncio.gather(*map(check_one, names))
    finally:
        await drivers.close_all()


async def _upstream(snapshot: ConfigSnapshot, name: str) -> Finding:
    """Check that an upstream lists its tools."""
    spec = snapshot.upstreams[name]
    if spec.hooks:
        outage = "run, and are recorded afterwards" if spec.on_outage == "allow" else "are denied"
        return Finding(Level.OK, f"It takes coding agents' hooks. In an outage their calls {outage}.")
    driver = drivers.for_upstream(spec)
    seconds = driver.list_timeout(spec)
    secret_values.open_scope()
    try:
        async with asyncio.timeout(seconds):
            tools = (await personal_sync.list_tools(snapshot, name, seconds)).tools
    except SignInNeeded as error:
        if spec.per_person:
            return Finding(Level.FAULT, str(error), f"Connect in the console: {personal.PAGE_PATH}")
        return Finding(Level.FAULT, str(error), f"Sign in on its page in the console: {entry_url('upstreams', name)}")
    except TimeoutError:
        cause = f"No answer came within {seconds:g} seconds."
    except AttemptError as error:
        cause = str(error)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    else:
        return Finding(Level.OK, _offer_in_words(spec, tools))
    if output := driver.error_output(name).strip():
        cause += f" Its last line on stderr: {secret_values.redactor(snapshot).text(output.splitlines()[-1])}"
    return Finding(Level.FAULT, cause, f"{driver.remedy(spec)} under [upstreams.{name}].")


def _offer_in_words(spec: UpstreamSpec, tools: list[Json]) -> str:
    if not spec.openapi:
        return f"It offers {len(tools)} tool{pluralize(len(tools))}."
    unsupported = sum("unsupported" in tool for tool in tools)
    hidden = f", of which {unsupported} cannot be sent" if unsupported else ""
    return f"Its description has {len(tools)} operation{pluralize(len(tools))}{hidden}. None was called."


def _capture_exporters_log() -> logging.handlers.BufferingHandler:
    """Collect what the exporters log, which is the only place where one tells why it failed."""
    captured = logging.handlers.BufferingHandler(100)
    log = logging.getLogger("opentelemetry")
    log.handlers = [captured]
    log.propagate = False
    return captured


def _try_exporter(
    signal: tracing.Signal, send_one: Callable[[], bool | None], item: str, remedy: str
) -> Finding | None:
    """Check that a signal's exporter can send one `item`. Return None if that signal is off."""
    captured = _capture_exporters_log()
    os.environ[f"OTEL_EXPORTER_OTLP_{signal}_TIMEOUT"] = str(TIMEOUT)
    try:
        sent = send_one()
    except RequestError as problem:
        return Finding(Level.FAULT, "Its settings cannot be used.", str(problem))
    if sent is None:
        return None
    place = _without_credentials(tracing.otlp_setting("ENDPOINT", signal)) or "The exporter"
    if sent:
        return Finding(Level.OK, f"{place} took a {item} named {spans.DOCTOR}.")
    cause = next((record.getMessage() for record in captured.buffer), "")
    return Finding(Level.FAULT, f"{place} took no {item}. {cause}".strip(), remedy)


def _event_logs() -> Finding | None:
    """Check that the exporter of logs can send a record. Return None if logs are off."""
    remedy = "Start the collector, or correct the OTEL_* variables. The events wait in the ledger meanwhile."
    return _try_exporter("LOGS", event_logs.send_one, "record", remedy)


def _exporter() -> Finding:
    """Check that the trace exporter can send a span."""
    remedy = (
        "Start the collector, or correct OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _HEADERS. "
        "Port 4318 usually takes http/protobuf, and 4317 grpc. Calls are not affected."
    )
    found = _try_exporter("TRACES", tracing.send_one, "span", remedy)
    return found or Finding(Level.OK, "Traces are off. OTEL_EXPORTER_OTLP_ENDPOINT turns them on.")
