"""A burst of notifications becomes a digest, and delays nobody else's."""

import pytest
from standardwebhooks import Webhook

from tests.support.fakes import notification_receivers
from tests.support.server import PYTHON_TOOLS, Toolcrib, until
from tooling import models

pytestmark = pytest.mark.long
CONFIG = {"upstreams": {"py": PYTHON_TOOLS}, "agents": {name: {"groups": ["py"]} for name in ("loop", "calm")}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("digests"), CONFIG) as server:
        yield server


def test_a_burst_becomes_a_digest_that_reads_as_a_released_payload(server, hooks):
    chat = {"url": f"json://{hooks.address}/chat"}
    server.apply(
        notices={"all": hooks.notice("all"), "every": hooks.notice("every", events=["call.held"]), "chat": chat}
    )
    session = server.session("loop")
    held = [session.call("py_refund", {"amount": amount}, wait=0) for amount in range(20)]
    until(lambda: len(hooks.at("all")) == 10)
    held += [session.call("py_refund", {"amount": amount}, wait=0) for amount in range(20, 40)]
    other = server.session("calm").call("py_refund", {"amount": 1}, wait=0)
    until(lambda: len(hooks.at("all")) == 11)
    assert hooks.at("all")[-1].json["data"]["receipt"] == other["id"]
    server.post(f"/receipts/{held[-1]['id']}/deny", {})  # Chat must still hear of the rest.

    until(lambda: len(hooks.at("all")) == len(hooks.at("chat")) == 12, 40)
    first, last = hooks.at("all")[0].json, hooks.at("all")[-1]
    message = Webhook(notification_receivers.SECRET).verify(last.body, last.headers)
    digest = message["data"].pop("digest")
    assert (message["type"], message["data"].keys()) == ("held", first["data"].keys())
    assert (message["data"]["receipt"], digest["count"]) == (held[-1]["id"], 30)
    assert first["timestamp"] < digest["since"] < message["timestamp"]
    assert held[15]["id"] in server.console().get(digest["link"]).text
    assert hooks.at("chat")[-1].json["title"] == "py_refund waits for approval, and 29 more like it"
    until(lambda: len(hooks.at("every")) == 41)
    assert server.inside(lambda: models.Delivery.objects.filter(notice="all").count()) == 12
    server.apply(notices={"every": None})  # Its deliveries fill the log's first page.
    assert "and 29 more like it" in server.console().get("/notices").text
