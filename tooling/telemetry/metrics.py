"""Every metric. A process counts in memory, and `operations/metrics_store.py` adds its counts to the database."""

import bisect
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

Labels = tuple[str, ...]
VALUE = -1  # The part of a series that is its value, or a histogram's sum. The other parts are buckets.


@dataclass(frozen=True, eq=False)
class Metric:
    """A Prometheus metric's name, help text and label names."""

    name: str
    help: str
    labels: Labels = ()
    max_series: int = 200  # Past this many series, new ones are counted under the label `(other)`.


Unsaved = defaultdict[tuple[Metric, Labels, int], float]
_unsaved: Unsaved = defaultdict(float)
_lock = threading.Lock()


class Gauge(Metric):
    """A value that is read from the database at each scrape."""


class Series:
    """One series of a counter, for code that is too hot to take a lock. Add to `count` directly."""

    def __init__(self, metric: Metric, labels: Labels) -> None:
        self.key = (metric, labels, VALUE)
        self.count = 0
        self.collected = 0


_series: list[Series] = []


class Counter(Metric):
    """A count that only rises."""

    def add(self, *labels: str, amount: int = 1) -> None:
        with _lock:
            _unsaved[self, labels, VALUE] += amount

    def series(self, *labels: str) -> Series:
        _series.append(Series(self, labels))
        return _series[-1]


class Timestamp(Gauge):
    """The last time that any process did something."""

    def mark(self, moment: float) -> None:
        with _lock:
            _unsaved[self, (), VALUE] = moment


@dataclass(frozen=True, eq=False)
class Histogram(Metric):
    """A distribution of durations, in seconds."""

    buckets: Sequence[float] = ()

    def observe(self, seconds: float, *labels: str) -> None:
        with _lock:
            _unsaved[self, labels, VALUE] += max(seconds, 0)
            _unsaved[self, labels, bisect.bisect_left(self.buckets, seconds)] += 1


def pop_unsaved() -> Unsaved:
    """Return the counts that have not been saved, and start again from zero."""
    with _lock:
        for series in _series:
            if added := series.count - series.collected:
                series.collected += added
                _unsaved[series.key] += added
        taken = _unsaved.copy()
        _unsaved.clear()
    return taken


def restore_unsaved(taken: Unsaved) -> None:
    """Merge counts that could not be saved back into those made since."""
    with _lock:
        for key, amount in taken.items():
            if isinstance(key[0], Timestamp):
                _unsaved[key] = max(_unsaved[key], amount)
            else:
                _unsaved[key] += amount


# Stored counts identify a bucket by its index, so changing these bounds needs a new metric.
_GATEWAY = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_MCP = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_HUMAN = (1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 4 * 3600, 24 * 3600)

calls = Counter("toolcrib_calls_total", "Calls that have ended.", ("agent", "tool", "state"), 2000)
turned_away = Counter("toolcrib_calls_turned_away_total", "Calls that got a 429 or 503, and no receipt.", ("status",))
limit_refusals = Counter(
    "toolcrib_limit_refusals_total", "Refusals for too many held calls or open sessions.", ("agent", "limit"), 400
)
cache_requests = Counter("toolcrib_cache_requests_total", "Look-ups in a cache.", ("cache", "result"))
check_flips = Counter("toolcrib_check_flips_total", "Changes of a check's verdict.", ("check",), 500)
sign_in_steps = Counter("toolcrib_sign_in_steps_total", "Steps of clients' sign-ins.", ("step", "outcome"))
connection_changes = Counter(
    "toolcrib_connection_changes_total",
    "People's own connections to upstreams that were made, removed or rejected.",
    ("upstream", "change"),
    500,
)
hooks = Counter("toolcrib_hooks_total", "Coding agents' hooks that were answered.", ("client", "event", "answer"))
masked_values = Counter("toolcrib_masked_values_total", "Values masked in the results and errors of calls.", ("kind",))
session_labels = Counter("toolcrib_session_labels_total", "Labels that sessions have gained.", ("label",))
traced_calls = Counter("toolcrib_traced_calls_total", "Calls to tools with targets.", ("tool", "traced"), 1000)
over_budget = Counter("toolcrib_over_budget_total", "Calls that passed a budget.", ("rule", "outcome"), 500)
searches = Counter("toolcrib_searches_total", "Searches for tools, by what followed.", ("agent", "outcome"), 600)
refreshes = Counter("toolcrib_refreshes_total", "Refreshes that changed a session's catalog.", ("cause",))

upstream_time = Histogram(
    "toolcrib_upstream_duration_seconds", "Time of one attempt or poll at an upstream.", ("upstream",), 100, _MCP
)
overhead = Histogram("toolcrib_gateway_overhead_seconds", "Time of a call outside its upstream.", buckets=_GATEWAY)
approval_wait = Histogram("toolcrib_approval_wait_seconds", "Time that a call was held.", ("outcome",), buckets=_HUMAN)
commit_time = Histogram("toolcrib_ledger_commit_seconds", "Time of one of the ledger's transactions.", buckets=_GATEWAY)

receipts_open = Gauge("toolcrib_receipts_open", "Receipts that are held, queued, running or unknown.", ("state",))
oldest_open = Gauge("toolcrib_receipts_oldest_age_seconds", "Age of the oldest receipt in a state.", ("state",))
check_passing = Gauge("toolcrib_check_passing", "A check's verdict: 1 if it passes, 0 if not.", ("check",), 500)
sessions_drifted = Gauge("toolcrib_sessions_drifted", "Sessions used in the last hour that a refresh would change.")
config_file_refused = Gauge("toolcrib_config_file_refused", "1 while the file of serve --config could not be applied.")
config_differences = Gauge("toolcrib_config_entries_differing", "Entries that are not as their file says.")
tools_quarantined = Gauge("toolcrib_tools_quarantined", "New or changed tools and instructions that wait for an admin.")
sealing_lag = Gauge("toolcrib_ledger_sealing_lag_seconds", "Age of the oldest event that is not sealed.")
export_lag = Gauge("toolcrib_event_export_lag_seconds", "Age of the oldest event that is not yet exported as a log.")
queue_depth = Gauge("toolcrib_queue_depth", "Calls and polls that are due, and that no worker has taken.")
last_sweep = Timestamp("toolcrib_last_sweep_timestamp_seconds", "When a worker last took a sweep from the broker.")
processes = Gauge("toolcrib_processes", "Servers and workers that hold a lease.")
stored_bytes = Gauge("toolcrib_stored_bytes", "Size of the database.")
free_bytes = Gauge("toolcrib_free_bytes", "Free space on the disk of the SQLite database, or else of the home.")

ALL = tuple(value for value in list(vars().values()) if isinstance(value, Metric))
