"""Export the event feed as OpenTelemetry logs, if the standard OTEL_* variables ask for logs."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any

from django import db

from console import tracing
from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.feed import log_export
from tooling.feed.log_export import Progress
from tooling.runtime import concurrency
from tooling.telemetry import spans

log = logging.getLogger(__name__)
BATCH = 512
IDLE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30
# A collector refuses a request that is too large, and one event that it never takes would hold up all the others.
BODY_BYTES = 256 * 1024
_ATTRIBUTES = (
    "cursor", "kind", "actor", "subject", "session", "receipt", "agent", "tool", "upstream", "effect", "state", "error",
    "rule", "key", "key_label", "user", "person", "approvers", "reconciler",
)  # fmt: skip
_WARNINGS = ("call.unknown", "tool.quarantined", "instructions.quarantined", "config.refused", "user.locked_out")


# The SDK is imported where it is used, so that an installation that exports no logs does not pay for it.
def _log_record(item: Json) -> Any:
    """Return an item as a log record. Its body is JSON text, since OTLP's values cannot hold every JSON value."""
    from opentelemetry.logs import LogRecord, SeverityNumber

    attributes = {f"toolcrib.{name}": item[name] for name in _ATTRIBUTES if item[name]}
    attributes["log.record.uid"] = item["cursor"]
    body = jsontext.encode(item)
    if len(body) > BODY_BYTES:
        body = jsontext.encode(item | {"data": None})
        attributes["toolcrib.data_omitted"] = True
    severity = SeverityNumber.WARN if item["kind"] in _WARNINGS else SeverityNumber.INFO
    record = LogRecord(
        event_name=f"toolcrib.{item['kind']}",
        severity_number=severity,
        severity_text=severity.name,
        body=body.decode(),
        attributes=attributes,
    )
    with suppress(ValueError):  # A row that was tampered with must not stop the export.
        record.timestamp = round(datetime.fromisoformat(item["at"]).timestamp() * 1e6) * 1000
        record.trace_id = int(item["trace_id"] or "0", 16)
    return record


def _export(exporters: list[Any], resource: Any, records: Iterable[Any]) -> bool:
    """Return whether every exporter took the records. One that did not has logged why."""
    from opentelemetry.sdk.logs import ReadableLogRecord
    from opentelemetry.sdk.logs.export import LogRecordExportResult
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    scope = InstrumentationScope("toolcrib")
    batch = [ReadableLogRecord(record, resource, scope) for record in records]
    return all(exporter.export(batch) == LogRecordExportResult.SUCCESS for exporter in exporters)


class _Sender:
    """Sends from a thread of its own, so that a collector that hangs holds up nothing else.

    It calls the exporters directly. The SDK's batch processor would drop what the collector does not take.
    """

    def __init__(self, exporters: list[Any]) -> None:
        self.stop = threading.Event()
        self._exporters = exporters
        self._resource = tracing.resource()

    def run(self) -> None:
        """Send until stopped. After each failure wait longer and send less, in case the batch was too large."""
        failures = 0
        limit = BATCH
        while not self.stop.is_set():
            progress = self._try(limit)
            if progress == Progress.FAILED:
                self.stop.wait(min(IDLE_SECONDS * 2 ** min(failures, 10), LONGEST_PAUSE_SECONDS))
                failures += 1
                limit = max(limit // 2, 1)
                continue
            failures = 0
            limit = min(limit * 2, BATCH)
            if progress == Progress.IDLE:
                self.stop.wait(IDLE_SECONDS)
        db.connection.close()
        for exporter in self._exporters:
            exporter.shutdown()

    def _try(self, limit: int) -> Progress:
        try:
            return concurrency.with_database(log_export.send_next, self._send, limit)
        except db.Error:  # The periodic jobs report an outage.
            return Progress.IDLE
        except Exception:
            log.exception("The events could not be exported as logs")
            return Progress.FAILED

    def _send(self, items: list[Json]) -> bool:
        return _export(self._exporters, self._resource, map(_log_record, items))


def send_one() -> bool | None:
    """Send a test record, and return whether every exporter accepted it. Return None if there is no exporter."""
    exporters = tracing.exporters("LOGS")
    if not exporters:
        return None
    from opentelemetry.logs import LogRecord

    return _export(exporters, tracing.resource(), [LogRecord(event_name=spans.DOCTOR, body="{}")])


@asynccontextmanager
async def exporting() -> AsyncIterator[None]:
    """Export events during the block, if any exporter of logs is configured. The process must hold its lease."""
    exporters = tracing.exporters("LOGS")
    if not exporters:
        yield
        return
    await concurrency.run_db(log_export.begin)
    sender = _Sender(exporters)
    thread = threading.Thread(target=sender.run, name="event logs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        sender.stop.set()
        await asyncio.to_thread(thread.join, tracing.SHUTDOWN_SECONDS)
