"""How `serve` and `worker` start, refuse to start, and stop."""

import os
import socket
from unittest import mock

import pytest

from console import tracing
from tests.support.prometheus import Scrape
from tests.support.server import PYTHON_TOOLS, Toolcrib, until
from tooling import models

pytestmark = pytest.mark.long


@pytest.fixture
def server(tmp_path):
    server = Toolcrib(tmp_path, {"upstreams": {"py": PYTHON_TOOLS}, "agents": {"bot": {"groups": ["py"]}}})
    yield server
    server.__exit__()


def refusal(server, *words):
    done = server.run(*words, check=False)
    assert done.returncode == 1, done.stderr
    assert done.stdout == "", done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def test_a_port_in_use_is_named_before_the_first_password_is_shown(server):
    server.env |= {"TOOLCRIB_HOME": str(server.folder / "new"), "TOOLCRIB_DATABASE_URL": ""}
    with socket.create_server(("127.0.0.1", server.port)):
        assert f"Port {server.port} is already in use" in refusal(server, "serve", "--port", server.port)
    assert "Log in as admin with the password" in server.start().log


def test_a_bad_exporter_setting_is_one_line(server):
    server.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    assert "http/protobuf or grpc" in refusal(server, "serve", "--port", server.port)
    server.env |= {"OTEL_TRACES_EXPORTER": "jaeger"}
    assert "jaeger, which is not installed" in refusal(server, "worker")


def test_grpc_without_its_extra_says_what_to_install(server):
    def check_without_grpc():
        with (
            mock.patch("importlib.metadata.entry_points", return_value=[]),
            mock.patch.dict(os.environ, OTEL_TRACES_EXPORTER="otlp", OTEL_EXPORTER_OTLP_PROTOCOL="grpc"),
        ):
            tracing.check()

    with pytest.raises(AssertionError, match=r"Install toolcrib\[grpc\]"):
        server.inside(check_without_grpc)


def test_two_web_processes_and_a_worker_need_no_broker(server):
    server.start("--workers", 2)
    worker = server.spawn("worker")
    try:
        until(lambda: Scrape(server)("processes") == 3, 90)
        session = server.session("bot")
        server.http.headers["Connection"] = "close"  # so that requests reach either process
        for amount in range(6):
            held = session.call("py_refund", {"amount": amount}, wait=0)
            server.post(f"/receipts/{held['id']}/approve", {})
            assert session.outcome(held)["state"] == "succeeded"
        until(lambda: Scrape(server)("calls_total") == 6)
    finally:
        worker.terminate()
    assert worker.wait(40) == 0
    server.stop()
    assert server.inside(lambda: models.Process.objects.count()) == 0
    assert "ERROR" not in server.log
