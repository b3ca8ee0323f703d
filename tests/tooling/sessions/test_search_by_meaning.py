"""Search with a real embedding model, which is downloaded from the hub."""

import sys

import psutil
import pytest

from tests.support.server import Toolcrib, in_thread, until
from tests.tooling.sessions.test_catalogs import define, offering
from tooling import models
from tooling.runtime import locks

pytestmark = pytest.mark.long
MODEL = "Xenova/all-MiniLM-L6-v2"
BILLING = [define("get_invoice", "Fetch one invoice."), define("refund", "Give a customer money back.")]


def config(folder):
    return {
        "upstreams": {
            "billing": offering(folder, "billing", *BILLING),
            "maps": offering(folder, "maps", define("route", "Plan a drive."), define("weather", "Get a forecast.")),
            "vault": offering(folder, "vault", define("repay", "Reimburse the buyer.")),
        },
        "agents": {"lean": {"groups": ["billing", "maps"], "disclosure": "progressive"}, "nothing": {"groups": []}},
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meaning")
    with Toolcrib(folder, config(folder), env={"TOOLCRIB_SEARCH_MODEL": MODEL}) as server:
        found(server.session("lean"), "invoice")
        yield server


def search(session, query):
    return session.post("search", {"query": query})


def found(session, query):
    """Wait until embeddings take part, and return the names found."""
    answer = until(lambda: (answer := search(session, query))["semantic"] and answer, 90)
    return [tool["name"] for tool in answer["tools"]]


def stored(server):
    return set(server.inside(lambda: list(models.Embedding.objects.values_list("id", flat=True))))


def test_other_words_find_a_granted_tool_and_no_other(server):
    session = server.session("lean")
    names = found(session, "reimburse the buyer")
    assert names[0] == "billing_refund"
    assert not {"vault_repay", "maps_weather"} & set(names)
    assert "billing_refund" not in found(session.child(groups=["maps"]), "reimburse the buyer")
    assert search(server.session("nothing"), "reimburse the buyer")["tools"] == []


@pytest.mark.parametrize("query", ["how cold is it", "humidity"])
def test_a_weak_similarity_is_enough_among_few_tools(server, query):
    assert found(server.session("lean"), query) == ["maps_weather"]


def test_over_mcp(server):
    async def ask():
        async with server.mcp("lean") as client:
            return (
                await client.call_tool(
                    "search_capabilities",
                    {"query": "Will it rain or be sunny tomorrow? " + "Thank you. " * 3 + " " * 2000 + "invoice"},
                )
            ).structured_content

    answer = in_thread(ask())
    assert (answer["semantic"], [tool["name"] for tool in answer["tools"]]) == (True, ["maps_weather"])


@pytest.mark.parametrize("query", ["asdfghjkl", "xqzv wkrp", "?!?!", "blorf snagglewump", "\0"])
def test_nonsense_finds_nothing(server, query):
    assert found(server.session("lean"), query) == []


def test_keywords_count_by_meaning_and_an_exact_name_still_leads(server):
    session, before = server.session("lean"), stored(server)
    assert found(session, "feed my dogs") == []
    server.apply(tools={"maps_route": {"keywords": ["puppy food", "pet meals", "billing_refund"]}})
    assert found(session, "feed my dogs") == ["maps_route"]
    assert found(session, "billing_refund")[0] == "billing_refund"
    assert len(stored(server) - before) == 1


def test_a_restart_embeds_nothing_again_and_drops_unused_vectors(server):
    before = stored(server)
    server.inside(lambda: models.Embedding.objects.create(id="old", vector=b"", used_at="2020-01-01T00:00Z").id)
    embedded = server.log.count("for search.")
    server.stop()
    server.start(env={"HF_HUB_OFFLINE": "1"})
    assert found(server.session("lean"), "will it rain")[0] == "maps_weather"
    assert (stored(server), server.log.count("for search.")) == (before, embedded)
    assert f"{MODEL} loads" in server.run("doctor", check=False).stdout


def test_a_folder_works_and_words_match_while_another_process_embeds(server, tmp_path):
    folder = next((server.home / "models").glob("models--*/snapshots/*"))

    def hold():
        sys.held = locks.try_exclusive("embedding")
        return sys.held.__enter__()

    other = Toolcrib(tmp_path, config(tmp_path), env={"TOOLCRIB_SEARCH_MODEL": str(folder)})
    assert other.inside(hold)
    with other:
        assert "0 of" in other.run("doctor", check=False).stdout
        session = other.session("lean")
        answer = search(session, "invoice")
        assert (answer["semantic"], answer["tools"][0]["name"], stored(other)) == (False, "billing_get_invoice", set())
        other.inside(lambda: sys.held.__exit__(None, None, None))
        assert found(session, "will it rain")[0] == "maps_weather"


@pytest.mark.parametrize("cause", ["no such folder", "no ONNX weights", "toolcrib[search]"])
def test_a_model_that_cannot_load_is_explained_and_words_still_match(tmp_path, cause):
    env = {"TOOLCRIB_SEARCH_MODEL": str(tmp_path / "absent" if cause == "no such folder" else tmp_path)}
    if cause == "toolcrib[search]":
        (tmp_path / "fastembed.py").write_text("raise ModuleNotFoundError('No module named fastembed')")
        env["PYTHONPATH"] = str(tmp_path)
    with Toolcrib(tmp_path, config(tmp_path), env=env) as server:
        until(lambda: cause in server.log, 60)
        answer = search(server.session("lean"), "invoice")
        assert (answer["semantic"], answer["tools"][0]["name"]) == (False, "billing_get_invoice")
        doctor = server.run("doctor", check=False)
        assert doctor.returncode == 1
        assert cause in " ".join(doctor.stdout.split())


def test_without_a_model_nothing_of_it_is_loaded(tmp_path):
    with Toolcrib(tmp_path, config(tmp_path), cold=True) as server:
        assert search(server.session("lean"), "invoice")["semantic"] is False
        libraries = [library.path for library in psutil.Process(server.process.pid).memory_maps()]
        assert [path for path in libraries if "numpy" in path or "onnxruntime" in path] == []


def test_a_long_error_is_cut_between_words(tmp_path):
    server = Toolcrib(tmp_path, config(tmp_path), env={"TOOLCRIB_SEARCH_MODEL": "misspelt " * 40})
    assert "misspelt […]" in " ".join(server.run("doctor", check=False).stdout.split())
