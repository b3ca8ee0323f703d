"""Secrets reach tools and callers, and nothing that is stored or shown."""

import json

import pytest

from tests.support import databases
from tests.support.server import PYTHON_TOOLS, Toolcrib, stdio_upstream, text, until
from tooling import models
from tooling.calls import recovery

FROM_ENVIRONMENT, LITERAL = "dummy-from-environment-4417", "dummy-literal-9921"
SHOP = """
from tooling import tool

@tool(precheck=lambda card, fine: {"charging": f"the card {card}"} if fine else f"The card {card} has lapsed.")
def pay(card: str, fine: bool): ...
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (shop := tmp_path_factory.mktemp("shop") / "shop.py").write_text(SHOP)
    config = {
        "upstreams": {
            "shop": {"module": str(shop)},
            "py": PYTHON_TOOLS,
            "pipe": stdio_upstream(env={"A": "${DUMMY_KEY}", "API_KEY": LITERAL}),
        },
        "tools": {"py_echo": {"redact": ["value.card"]}, "shop_pay": {"redact": ["card"]}},
        "agents": {
            "bot": {"groups": ["py", "pipe"]},
            "asker": {"groups": ["py"]},
            "payer": {"groups": ["shop"], "disclosure": "progressive"},
        },
        "rules": {"all": {"agents": ["bot"], "action": "allow"}},
    }
    env = {"DUMMY_KEY": FROM_ENVIRONMENT, "TOOLCRIB_LOG_LEVEL": "debug"}
    with Toolcrib(tmp_path_factory.mktemp("secrets"), config, env=env) as server:
        yield server


def everything_stored(server):
    return server.log + databases.dump(server.env)


@pytest.mark.parametrize(("name", "secret"), [("A", FROM_ENVIRONMENT), ("API_KEY", LITERAL)])
def test_a_configured_secret_reaches_its_upstream_and_nothing_else(server, name, secret):
    session = server.session("bot")
    receipt = session.call("pipe_env", {"name": name})
    assert text(receipt["result"]) == text(session.outcome(receipt)["result"]) == "[redacted]"
    assert text(session.call("pipe_env", {"name": name, "backwards": True})["result"]) == secret[::-1]
    session.call("pipe_inspect", {"stderr": f"started with {secret}\n"})
    session.call("py_echo", {"value": f"it is {secret}"})
    session.call(secret)
    server.post("/upstreams/pipe/sync")
    shown = json.dumps(server.get("/receipts")) + server.run("export").stdout
    assert receipt["id"] in everything_stored(server)
    assert secret not in shown + everything_stored(server)


def test_an_upstream_inherits_none_of_the_gateways_environment(server):
    session = server.session("bot")
    assert [text(session.call("pipe_env", {"name": name})["result"]) for name in ("DUMMY_KEY", "TOOLCRIB_HOME")] == [
        "",
        "",
    ]


def test_values_are_redacted_by_key_name_and_by_path_and_so_are_their_copies(server):
    value = {"card": "4000-0000-0000-0002", "password": "correct horse", "note": "plain"}
    receipt = server.session("bot").call("py_echo", {"value": value})
    assert receipt["result"]["structuredContent"] == value
    stored = server.receipt(receipt["id"])
    assert stored["arguments"]["value"]["note"] == stored["result"]["structuredContent"]["note"] == "plain"
    assert "4000-0000" not in everything_stored(server)
    assert "correct horse" not in everything_stored(server)


def test_a_held_call_runs_with_its_unredacted_arguments_which_are_then_dropped(server, tmp_path):
    session = server.session("asker")
    held = session.call("py_append", {"path": str(tmp_path / "log"), "password": "held-password"}, wait=0)
    assert "held-password" not in everything_stored(server)
    server.post(f"/receipts/{held['id']}/approve")
    assert text(session.outcome(held)["result"]) == "appended held-password"
    assert server.inside(lambda: models.Payload.objects.get(pk=held["id"]).arguments) is None


def test_the_unredacted_result_is_dropped_after_a_day(server):
    session = server.session("bot")
    receipt = session.call("py_echo", {"value": {"password": "short-lived"}})
    server.inside(lambda: models.Payload.objects.filter(pk=receipt["id"]).update(expires_at="2020-01-01T00:00Z"))
    server.inside(recovery.drop_expired_data)
    assert not server.inside(lambda: models.Payload.objects.filter(pk=receipt["id"]).exists())
    assert "short-lived" not in json.dumps(session.outcome(receipt))


def test_a_credential_lands_from_dotenv_with_no_restart(server):
    server.apply(
        upstreams={"late": stdio_upstream(env={"B": "${LATE_KEY}"})}, agents={"bot": {"groups": ["py", "pipe", "late"]}}
    )
    assert "LATE_KEY" in server.post("/upstreams/late/sync")["detail"]
    (server.home / ".env").write_bytes(b"\xef\xbb\xbfexport LATE_KEY='dummy-late-7731'\r\n")
    until(lambda: "late_env" in server.session("bot").tools())
    session = server.session("bot")
    assert text(session.call("late_env", {"name": "B", "backwards": True})["result"])[::-1] == "dummy-late-7731"
    assert text(session.call("late_env", {"name": "B"})["result"]) == "[redacted]"
    assert "dummy-late-7731" not in everything_stored(server)


def test_keys_and_tokens_are_stored_only_as_hashes(server):
    stored = everything_stored(server)
    assert not [
        token for token in (server.key("bot"), server.tokens["admin"], server.session("bot").token) if token in stored
    ]


def test_neither_a_precheck_nor_a_misshapen_call_tool_stores_a_masked_argument(server):
    session, card = server.session("payer"), {"card": "5500-0000-1234"}
    refused, held = (session.call("shop_pay", card | {"fine": fine}, wait=0) for fine in (False, True))
    assert refused["error"]["message"] == "The card [redacted] has lapsed."
    assert server.receipt(held["id"])["approval"]["evidence"] == {"charging": "the card [redacted]"}
    for caller in (session, server.session("bot")):
        for shape in ({"arguments": json.dumps(card)}, {"arguments": card, "stray": 1}, card):
            assert caller.call("call_tool", {"name": "shop_pay", **shape})["state"] == "refused"
    assert card["card"] not in everything_stored(server)
