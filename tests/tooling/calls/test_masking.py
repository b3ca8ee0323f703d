"""What an agent receives when a result holds a configured secret, or a kind of value that a rule masks."""

import json
import secrets

import pytest

from tests.support import databases, node
from tests.support.fakes.mcp_server_scripted import scripted_upstream
from tests.support.hooks import Conversation
from tests.support.raw_mcp_client import META, RawMcpClient
from tests.support.server import Toolcrib, text

TOKEN = "a1" + secrets.token_hex(12)
CARD = "4" + "1" * 15
BOTH, MASKED = f"{TOKEN} and {CARD}", "[redacted] and [masked:card]"


def tool(name, card=None):
    output = {"outputSchema": {"type": "object", "properties": {"card": card}, "required": ["card"]}} if card else {}
    return {"name": name, "inputSchema": {"type": "object"}, **output}


def says(words, **fields):
    return {"content": [{"type": "text", "text": words}], **fields}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masking")
    tools = [
        tool("get"),
        tool("open"),
        tool("typed", {"type": "integer"}),
        tool("fixed", {"type": "string", "pattern": "^41+$"}),
    ]
    results = {
        "initialize": {"capabilities": {"tools": {}, "resources": {}, "prompts": {}}},
        "resources/read": {"contents": [{"uri": "a:b", "text": BOTH}]},
        "prompts/list": {"prompts": [{"name": "greet", "description": TOKEN}]},
        "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": TOKEN}}]},
    }
    config = {
        "upstreams": {
            "crm": scripted_upstream(folder / "tools.json", tools, results, env={"KEY": "${TOKEN}"}),
            "local": {"hooks": True, "keep_results": True},
        },
        "agents": {"bot": {"groups": ["crm", "code"]}, "dev": {"groups": ["local"]}},
        "rules": {
            "all": {"action": "allow"},
            "cards": {"tools": ["crm_get", "crm_typed", "crm_fixed", "local_*"], "mask": ["card"]},
        },
    }
    env = {"TOKEN": TOKEN, "PLACE": str(folder), "LOGIN": "jsmith1984", "TOOLCRIB_CLIENT_METADATA_HOSTS": "none"}
    with Toolcrib(folder, config, env=env) as server:
        yield server


def test_a_result_is_masked_for_the_agent_its_replay_and_the_ledger_and_counted(server):
    session = server.session("bot")
    arguments = {"result": says(BOTH, structuredContent={"card": CARD})}
    receipt = session.call("crm_get", arguments, key="once")
    awaited = RawMcpClient(server, session.token, "modern").call("await_call", receipt=receipt["id"])
    again, stored = session.call("crm_get", arguments, key="once"), server.receipt(receipt["id"])
    for result in (receipt["result"], again["result"], stored["result"], awaited):
        assert (text(result), result["structuredContent"]) == (MASKED, {"card": "[masked:card]"})
    assert stored["masked"] == {"card": 1, "configured_secret": 1}
    assert "1 card, 1 configured secret" in server.console().get(f"/receipts/{receipt['id']}").text
    assert text(session.call("crm_open", {"result": says(BOTH)})["result"]) == f"[redacted] and {CARD}"
    assert session.call("crm_get", {"result": says("nothing")})["masked"] is None


def test_errors_progress_logs_and_questions_are_masked(server):
    client = RawMcpClient(server, "bot", "modern", {"elicitation": {}})
    meta = {"progressToken": 1, META + "logLevel": "debug"}
    arguments = {"say": BOTH, "error": [-32000, BOTH]}
    with client.stream("tools/call", name="crm_get", arguments=arguments, _meta=meta) as messages:
        received = list(messages)
    assert json.dumps(received).count(MASKED) == 3
    assert server.receipt(received[-1]["result"]["_meta"]["toolcrib/receipt"]["id"])["masked"]["card"] == 1
    params = {"message": BOTH, "requestedSchema": {"type": "object", "properties": {}}}
    asked = client.call("crm_get", question={"method": "elicitation/create", "params": params})
    (question,) = asked["inputRequests"].values()
    assert question["params"] == params | {"message": MASKED}
    answers = {key: {"action": "decline"} for key in asked["inputRequests"]}
    arguments = {"question": {"method": "elicitation/create", "params": params}}
    state = {"requestState": asked["requestState"], "inputResponses": answers}
    assert "decline" in text(client.result("tools/call", name="crm_get", arguments=arguments, **state))


def test_a_configured_secret_is_masked_in_resources_and_prompts(server):
    client = RawMcpClient(server, "bot", "modern")
    assert client.result("resources/read", uri="a:b")["contents"][0]["text"] == f"[redacted] and {CARD}"
    assert client.result("prompts/list")["prompts"][0]["description"] == "[redacted]"
    assert client.result("prompts/get", name="crm_greet")["messages"][0]["content"]["text"] == "[redacted]"


def test_structured_content_fits_its_schema_or_is_given_as_text(server):
    session = server.session("bot")
    typed = session.call("crm_typed", {"result": says(CARD, structuredContent={"card": int(CARD)})})
    assert typed["result"]["structuredContent"] == {"card": 0}
    fixed = session.call("crm_fixed", {"result": says("ok", structuredContent={"card": CARD})})
    assert (fixed["state"], fixed["result"]["isError"]) == ("succeeded", True)
    assert "structuredContent" not in fixed["result"]
    assert '{"card":"[masked:card]"}\nNote from Toolcrib: the call succeeded' in text(fixed["result"])


def test_a_script_gets_its_inner_calls_masked(server):
    code = f"call_tool('crm_get', {{'result': {says(CARD)}}})[::-1]"
    result = server.session("bot").call("execute_code", {"code": code})["result"]
    assert result["structuredContent"] == {"result": "[masked:card]"[::-1]}


def test_a_result_kept_from_a_hook_is_masked(server):
    other_card = "5" * 12 + "4444"
    receipt = Conversation(server).shell("cat cards").report(tool_response={"stdout": f"paid\n{other_card}"})
    assert "[masked:card]" in text(receipt["result"])
    assert receipt["masked"] == {"card": 1}
    assert other_card not in databases.dump(server.env)


@pytest.mark.long
def test_server_everything_gives_ordinary_variables_but_not_the_token(server):
    env = {"GIVEN": "${TOKEN}", "FOLDER": "${PLACE}", "WHO": "${LOGIN}", "PORT": "${UNSET:-654321}"}
    server.apply(upstreams={"every": node.everything_upstream(env=env)}, agents={"other": {"groups": ["every"]}})
    server.post("/upstreams/every/sync")
    seen = json.loads(text(server.session("other").call("every_get-env")["result"]))
    assert [seen[name] for name in env] == ["[redacted]", str(server.folder), "jsmith1984", "654321"]
