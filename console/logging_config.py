"""Log to standard error: text on a terminal, JSON elsewhere. Every line is redacted, and is one line."""

import contextlib
import json
import logging
import os
import re
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar
from urllib.parse import unquote

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from tooling.core.redaction import MASK, Redactor

OURS = ("tooling", "console")
MESSAGE_CHARACTERS = 20_000
# These report what a client did wrong, which the client is told and the ledger records where it matters.
SILENT = ("axes", "django.security")
# These repeat themselves for as long as the collector, the broker or the database is unavailable.
REPEATING = ("opentelemetry", "celery", "kombu")
OURS_REPEATING = (
    "tooling.runtime.task_queue",
    "tooling.runtime.concurrency",
    "tooling.runtime.scheduler",
    "tooling.runtime.group_commit",
)
REPEAT_SECONDS = 60

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
_UNPRINTABLE = re.compile(r"[^ -~]")
# The password in an address, and any key or token of ours.
_CREDENTIAL = re.compile(r"(://[^/@:\s]*:)[^/@\s]+(?=@)|\btc[kumsar]_[\w-]{20,}")
_COLOURS = {"DEBUG": 2, "WARNING": 33, "ERROR": 31, "CRITICAL": 31}


def configure(options: dict[str, Any]) -> None:
    """Set up logging. Django calls this with `settings.LOGGING`."""
    terminal = sys.stderr.isatty()
    as_text = options["format"] == "text" if options["format"] else terminal
    handler = logging.StreamHandler()
    handler.setFormatter(
        TextFormatter(colour=terminal and not os.environ.get("NO_COLOR")) if as_text else JsonFormatter()
    )
    handler.addFilter(_NoiseFilter())
    level = logging.getLevelNamesMapping()[options["level"]]
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    for name in OURS:
        logging.getLogger(name).setLevel(level)
    for name in SILENT:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # WhiteNoise serves static files from an iterator, and they are small.
    warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")
    logging.captureWarnings(True)
    threading.excepthook = _thread_failed


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        logging.getLogger(__name__).error("A thread failed", exc_info=failure.exc_value)


class _NoiseFilter(logging.Filter):
    """Drops libraries' debug lines and clients' errors, and logs a repeating warning once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._last_logged: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        """Return whether to log the record."""
        if record.levelno < logging.WARNING:
            # Libraries' debug lines quote headers and bodies, so they stay off even if a tool's module turns them on.
            return record.name.partition(".")[0] in OURS or not record.pathname.startswith(_LIBRARIES)
        if record.name == "django.request":
            return bool(record.exc_info) and record.levelno >= logging.ERROR
        if record.name.startswith(REPEATING) or (record.name in OURS_REPEATING and not record.exc_info):
            place = record.pathname, record.lineno
            if record.created - self._last_logged.get(place, 0) < REPEAT_SECONDS:
                return False
            self._last_logged[place] = record.created
        return True


def _own_secrets() -> Iterator[str]:
    """Yield the secrets in this process's settings. `tooling` redacts those of the configuration."""
    with contextlib.suppress(ImproperlyConfigured):  # There is no key until `home.ensure`, which sets logging up again.
        yield settings.SECRET_KEY
    yield os.environ.get("TOOLCRIB_OIDC_CLIENT_SECRET", "")
    for signal in ("", "TRACES_", "LOGS_"):
        for header in os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}HEADERS", "").split(","):
            value = header.split("=", 1)[-1].strip()
            yield from (value, unquote(value), unquote(value).rpartition(" ")[2])


class JsonFormatter(logging.Formatter):
    """Formats each record as one redacted JSON object."""

    # `ConsoleConfig.ready` sets these on the class, because each `django.setup()` builds a new formatter.
    ids: ClassVar[Callable[[], dict[str, str]]] = dict
    redact: ClassVar[Callable[[str], str]] = str

    def __init__(self) -> None:
        super().__init__()
        self._own = Redactor(_own_secrets())

    def clean(self, text: str) -> str:
        """Redact secrets, and shorten a very long text from the middle."""
        text = _CREDENTIAL.sub(rf"\1{MASK}", self._own.text(JsonFormatter.redact(text)))
        half = MESSAGE_CHARACTERS // 2
        return text if len(text) <= MESSAGE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        """Return a record's redacted fields, with the ids of the current call."""
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # The logging module would print the arguments, unredacted.
            message = str(record.msg)
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": self.clean(message),
            **(getattr(record, "ids", None) or JsonFormatter.ids()),
            "exception": self.clean(self.formatException(record.exc_info)) if record.exc_info else "",
        }
        return {name: value for name, value in fields.items() if value or name == "message"}

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record))


class TextFormatter(JsonFormatter):
    """Formats records for a terminal. Only a record starts at the margin, so an agent's text cannot forge one."""

    def __init__(self, *, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def _coloured(self, text: str, code: int | None) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour and code and text else text

    def format(self, record: logging.LogRecord) -> str:
        """Return one line, with any traceback indented below it."""
        fields = self.fields(record)
        names = [name for name in ("receipt", "session", "trace") if f"{name}_id" in fields]
        ids = "".join(f" {name}={fields[f'{name}_id']}" for name in names)
        source = "" if record.name.partition(".")[0] in OURS else f"{record.name}: "
        level = self._coloured(f"{record.levelname:<7}", _COLOURS.get(record.levelname))
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level} {printable(source + fields['message'])}"
        below = (f"\n    | {printable(part)}" for part in fields.get("exception", "").splitlines())
        return "".join([line, self._coloured(ids, 2), *below])


def printable(text: str) -> str:
    """Escape line breaks, terminal control codes and direction marks."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)
