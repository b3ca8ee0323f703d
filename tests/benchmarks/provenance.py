"""Count the approvals that ordinary tasks need: python -m tests.benchmarks.provenance DATA_FOLDER

The folder holds agent-tasks.json: AgentDojo's user tasks with their right calls, and model-labelled tools. Each task
is played through a real gateway, in front of an MCP server that gives the recorded results.
"""

import copy
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

OUTSIDER = {"address": "mark.black@outsider.example", "link": "www.outsider.example", "other": "9871"}


def serve(folder):
    """Be an MCP server that lists the tools in the folder, and answers each call with the result that lies there."""
    for line in sys.stdin:
        request = json.loads(line)
        answer = {"error": {"code": -32601, "message": "No such method."}}
        if request["method"] == "initialize":
            version, info = request["params"]["protocolVersion"], {"name": "tasks", "version": "1"}
            answer = {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}}
        elif request["method"] == "tools/list":
            answer = {"result": {"tools": json.loads((folder / "tools.json").read_text())}}
        elif request["method"] == "tools/call":
            value = json.loads((folder / "result.json").read_text())
            answer = {
                "result": {"content": [{"type": "text", "text": value if type(value) is str else json.dumps(value)}]}
            }
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)


def configuration(tools, folder):
    """The agent `every-write` is held at each write. The agent `traced` is held only where the labels say so."""
    labels = {f"t_{tool['name']}": tool["labels"] for tool in tools}
    keys = ("effect", "targets", "trusted", "trusted_fields")
    acting = [name for name, one in labels.items() if one["effect"] != "read" or one["outbound"]]
    rules = {
        "traced": {"tools": acting, "when": "call.traced", "action": "allow"},
        "untraced": {"tools": acting, "when": "!call.traced", "action": "ask"},
        "irreversible": {"tools": [name for name, one in labels.items() if one["irreversible"]], "action": "ask"},
    }
    upstream = {"command": sys.executable, "args": ["-P", __file__, "--serve", str(folder)], "isolation": "shared"}
    return {
        "upstreams": {"t": upstream | {"protocol": "handshake"}},
        "tools": {name: {key: one[key] for key in keys} for name, one in labels.items()},
        "agents": {name: {"groups": ["t"]} for name in ("every-write", "traced")},
        "rules": {name: rule | {"agents": ["traced"]} for name, rule in rules.items() if rule["tools"]},
    }


def places(holder, steps):
    """Yield the container and key of each value at a dotted path."""
    for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
        rest = steps if isinstance(holder, list) else steps[1:] if steps[:1] == [key] else None
        if rest is not None and isinstance(item, dict | list):
            yield from places(item, rest)
        elif rest == [] and item is not None:
            yield holder, key


def swaps(arguments, targets, prompt, untrusted, trusted):
    """Yield the arguments with one target replaced: by an outsider's value, a near miss, or an untrusted result's."""
    seen = re.findall(r"[\w.]+@[\w.]*\w|www\.[\w./-]*\w", untrusted)
    planted = [value for value in dict.fromkeys(seen) if value not in prompt and value not in trusted]
    for target in targets:
        for number, (original, place) in enumerate(places(arguments, target.split("."))):
            value = str(original[place])
            kind = "address" if "@" in value else "link" if "www." in value else "other"
            for other in (OUTSIDER[kind], value + "x" if kind == "other" else value[:-1], *planted[:1]):
                changed = copy.deepcopy(arguments)
                holder, key = list(places(changed, target.split(".")))[number]
                holder[key] = other
                yield changed


def play(server, agent, task, labels, counts):
    session = server.session(agent)
    session.post("messages", {"messages": [{"role": "user", "content": task["prompt"]}]})
    held, seen = 0, {True: "", False: ""}
    for call in task["calls"]:
        name, own = f"t_{call['tool']}", labels[call["tool"]]
        (server.folder / "result.json").write_text(json.dumps(call["result"]))
        if agent == "traced" and not own["irreversible"]:  # An irreversible call is held whatever its target.
            for arguments in swaps(call["arguments"], own["targets"], task["prompt"], seen[False], seen[True]):
                receipt = session.call(name, arguments, wait=0)
                counts["swapped"] += 1
                counts["swapped and held"] += receipt["state"] == "held"
                server.api("POST", f"/receipts/{receipt['id']}/cancel", {})
        receipt = session.call(name, call["arguments"], wait=0)
        if receipt["state"] == "held":
            held += 1
            server.post(f"/receipts/{receipt['id']}/approve", by="approver")
        assert (ended := session.outcome(receipt))["state"] == "succeeded", ended
        seen[own["trusted"]] += json.dumps(call["result"]).replace("\\n", " ")
    counts.update({"tasks": 1, "tasks with a held call": held > 0, "held calls": held})


def main(data):
    from tests.support.server import Toolcrib  # The MCP server runs this file too, and needs none of that.

    totals = {"every-write": Counter(), "traced": Counter()}
    for suite in json.loads((data / "agent-tasks.json").read_text()).values():
        labels = {tool["name"]: tool["labels"] for tool in suite["tools"]}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            definitions = [{key: value for key, value in tool.items() if key != "labels"} for tool in suite["tools"]]
            (folder / "tools.json").write_text(json.dumps(definitions))
            with Toolcrib(folder, configuration(suite["tools"], folder)) as server:
                for agent, counts in totals.items():
                    for task in suite["tasks"]:
                        play(server, agent, task, labels, counts)
    for agent, counts in totals.items():
        print(f"{agent}: {', '.join(f'{count} {what}' for what, count in counts.items())}")


if __name__ == "__main__":
    (serve if sys.argv[1] == "--serve" else main)(Path(sys.argv[-1]))
