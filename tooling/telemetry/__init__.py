"""Every span and metric name. No label takes a value that a caller chose."""

from types import SimpleNamespace

from opentelemetry import trace

from tooling.telemetry import metrics

# Until checks.py and catalogs.py use `spans` and `metrics`.
tracer = trace.get_tracer("toolcrib")
check_flips = SimpleNamespace(labels=lambda check: SimpleNamespace(inc=lambda: metrics.check_flips.add(check)))
