"""The docs' examples, with scripted models, through Toolcrib to four real servers."""

import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import node
from tests.support.server import ROOT, Toolcrib, in_thread

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    upstreams = {
        "files": node.filesystem_upstream(folder / "work"),
        "memory": node.memory_upstream(folder / "memory.jsonl"),
        "all": node.everything_upstream(),
        "git": node.git_upstream(folder / "work"),
    }
    subprocess.run(["git", "init", "--quiet", folder / "work"], check=True)
    config = {
        "upstreams": {name: entry | {"isolation": "shared"} for name, entry in upstreams.items()},
        "agents": {"a": {"groups": list(upstreams)}},
        "rules": {"all": {"action": "allow"}, "writes": {"tools": ["files_write_file"], "action": "ask"}},
    }
    with Toolcrib(folder, config) as server:
        yield server


def example(name):
    return runpy.run_path(ROOT / f"docs/examples/{name}.py")["ask"]


async def with_openai_agents(calls, url, key):
    import agents
    from agents.testing.model import ScriptedModel, assistant_message, function_call

    agents.set_tracing_disabled(True)
    steps = [[function_call(name, arguments, call_id=name)] for name, arguments in calls]
    run = await example("with_openai_agents")(ScriptedModel([*steps, [assistant_message("Done.")]]), "Go.", url, key)
    return [str(item.output) for item in run.new_items if item.type == "tool_call_output_item"]


async def with_pydantic_ai(calls, url, key):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel

    parts = iter([*(ToolCallPart(name, arguments) for name, arguments in calls), TextPart("Done.")])
    run = await example("with_pydantic_ai")(FunctionModel(lambda *_: ModelResponse([next(parts)])), "Go.", url, key)
    return [str(p.content) for message in run.all_messages() for p in message.parts if isinstance(p, ToolReturnPart)]


@pytest.mark.parametrize("framework", [with_openai_agents, with_pydantic_ai])
def test_an_agent_uses_each_real_server_and_waits_for_an_approval(server, framework):
    name = framework.__name__
    file = server.folder / "work" / f"{name}.txt"
    steps = [
        ("files_write_file", {"path": str(file), "content": "héllo"}, "Successfully wrote"),
        ("files_read_text_file", {"path": str(file)}, "héllo"),
        ("git_git_status", {"repo_path": str(file.parent)}, file.name),
        ("memory_create_entities", {"entities": [{"name": name, "entityType": "test", "observations": []}]}, name),
        ("memory_read_graph", {}, name),
        ("all_get-sum", {"a": 20, "b": 22}, "42"),
    ]
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(in_thread, framework([step[:2] for step in steps], f"{server.url}/mcp", server.key("a")))
        [held] = server.held()
        server.post(f"/receipts/{held['id']}/approve")
        outputs = working.result()
    for (tool, _, expected), output in zip(steps, outputs, strict=True):
        assert expected in output, tool
    receipts = server.get(f"/receipts?session={held['session']}")["items"]
    assert [(r["tool"], r["state"]) for r in reversed(receipts)] == [(step[0], "succeeded") for step in steps]
