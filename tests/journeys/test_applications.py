"""Claude Code, Codex, Gemini CLI and opencode, each given the configuration that the console prints."""

import html
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import applications, node
from tests.support.fakes.scripted_model import Call
from tests.support.laptop import Laptop
from tests.support.server import Toolcrib, lines, stdio_upstream

pytestmark = [pytest.mark.long, pytest.mark.applications]

REPLAY = "nothing ran now"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    applications.require()
    folder = tmp_path_factory.mktemp("applications")
    shared = {"trust_annotations": True, "isolation": "shared"}
    upstreams = {
        "notes": stdio_upstream("--log", folder / "writes", **shared),
        "files": node.filesystem_upstream(folder, **shared),
    }
    agents = {
        f"{client}-{kind}": {"groups": list(upstreams), **settings}
        for client in applications.APPLICATIONS
        for kind, settings in {"waits": {}, "pending": {"hold": 0}, "replays": {}}.items()
    }
    rules = {"replays": {"agents": ["*-replays"], "action": "allow"}}
    with Toolcrib(folder, {"upstreams": upstreams, "agents": agents, "rules": rules}) as server:
        yield server


def connect(server, client, agent, folder):
    """Make a key in the console and do as its page says. Return a function that runs one conversation."""
    with server.console() as admin:
        page = admin.post(f"/agents/{agent}/keys", data={"label": "laptop", "days": 1}).text
    pattern = rf'Paste this into <code>([^<]+)</code>([^<]*)</small>\s*<button[^>]+"setup-{client}".*?<pre[^>]*>([^<]+)'
    file, advice, text = map(html.unescape, re.search(pattern, page, re.S).groups())
    applications.write(applications.place(folder, file), text)
    variables = {"TOOLCRIB_KEY": re.search(r'id="new-key">([^<]+)', page)[1]} if "TOOLCRIB_KEY" in advice else {}
    return lambda script: applications.run(client, folder, script, **variables)


def receipts(server, agent):
    return [(one["tool"], one["state"]) for one in reversed(server.get(f"/receipts?agent={agent}")["items"])]


def writes(server, key):
    return sum(key in line for line in lines(server.folder / "writes"))


@pytest.mark.parametrize("client", applications.APPLICATIONS)
def test_it_lists_reads_and_waits_for_a_write_to_be_approved(server, client, tmp_path):
    agent = f"{client}-waits"
    expected = server.session(agent).tools()

    def approve():
        [held] = server.held(agent=agent)
        assert writes(server, agent) == 0
        server.post(f"/receipts/{held['id']}/approve")

    def script():
        yield Call("notes_echo", {"text": "héllo"})
        approval = pool.submit(approve)
        yield Call("notes_write", {"key": agent})
        approval.result()

    with ThreadPoolExecutor(1) as pool:
        model = connect(server, client, agent, tmp_path)(script())
    assert sorted(re.sub(r"^.*toolcrib[_/]+", "", name) for name in model.offered) == sorted(expected)
    read, written = model.results
    assert "héllo" in read
    assert f"wrote {agent}" in written
    assert writes(server, agent) == 1
    assert receipts(server, agent) == [("notes_echo", "succeeded"), ("notes_write", "succeeded")]


@pytest.mark.parametrize("client", applications.APPLICATIONS)
def test_it_is_told_that_a_write_is_pending_and_gets_the_result_with_await_call(server, client, tmp_path):
    agent = f"{client}-pending"

    def script():
        pending = yield Call("notes_write", {"key": agent})
        assert "await_call" in pending
        assert writes(server, agent) == 0
        receipt = re.search(r"rcp_\w+", pending)[0]
        server.post(f"/receipts/{receipt}/approve")
        server.receipt(receipt, wait=20)
        yield Call("await_call", {"receipt": receipt})

    model = connect(server, client, agent, tmp_path)(script())
    assert f"wrote {agent}" in model.results[1]
    assert writes(server, agent) == 1
    assert receipts(server, agent) == [("notes_write", "succeeded")]


def in_turn(*calls):
    for call in calls:  # noqa: UP028 (`yield from` would send each result to the tuple)
        yield call


@pytest.mark.parametrize("client", ["claude-code", "codex"])
def test_a_call_that_comes_again_with_its_id_is_replayed_and_the_model_reads_so(server, client, tmp_path):
    agent = f"{client}-replays"
    file = server.folder / f"{client}.txt"
    plain = Call("notes_write", {"key": agent}, f"call_{uuid.uuid4().hex}")
    structured = Call("files_write_file", {"path": str(file), "content": "x"}, f"call_{uuid.uuid4().hex}")
    again = [plain, structured, plain._replace(id=None)]
    converse = connect(server, client, agent, tmp_path)
    if client == "codex":
        results = converse(in_turn(plain, structured, *again)).results
    else:  # Claude Code drops an id that comes twice in a conversation, but its conversations share a session.
        results = converse(in_turn(plain, structured)).results + converse(in_turn(*again)).results
    assert [REPLAY in result for result in results] == [False, False, True, True, False]
    assert "Successfully wrote" in results[3]
    assert writes(server, agent) == 2
    assert [tool for tool, _ in receipts(server, agent)] == ["notes_write", "files_write_file", "notes_write"]


def test_an_opencode_subagent_works_in_its_conversations_session(server, tmp_path):
    server.apply(upstreams={"local": {"hooks": True}}, agents={"delegates": {"groups": ["local", "notes"]}})
    laptop = Laptop(tmp_path / "home", PATH=str(applications.PROGRAMS))
    laptop.connect(server.url, TOOLCRIB_KEY=server.key("delegates"))

    def script():
        yield Call("task", {"description": "Look", "prompt": "List the files.", "subagent_type": "general"})
        yield Call("bash", {"command": "ls", "description": "List"})

    applications.run("opencode", tmp_path, script())
    made = server.get("/receipts?agent=delegates")["items"]
    assert [receipt["tool"] for receipt in made] == ["local_shell", "local_other"]
    [session] = {receipt["session"] for receipt in made}
    prompts = [item for item in server.get("/events?limit=500")["items"] if item["kind"] == "session.prompted"]
    assert [(item["session"], item["data"]["from_person"]) for item in prompts] == [(session, True), (session, False)]
