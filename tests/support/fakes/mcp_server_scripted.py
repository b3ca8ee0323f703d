"""The fixture upstream, answering with whatever a test gives it, well-formed or not.

A file beside that of `--extra`, with the suffix `.results`, holds results by method. A call with the argument `result`
is answered with that, and one with `question` first puts that `{method, params}` to the client. One with `say`
first sends that text as progress and as a log message, and one with `error` is answered with that JSON-RPC error.
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[3])

from tests.support.fakes import mcp_server
from tests.support.fakes.mcp_server_tools import RpcError, text


def scripted_upstream(file, tools, results=None, era="modern", **settings):
    """An [upstreams] entry for this server, which reads its tools from `file`."""
    file.write_text(json.dumps(tools))
    file.with_suffix(".results").write_text(json.dumps(results or {}))
    flags = ["--extra", str(file), "--only-extra", "--era", era]
    return {"command": sys.executable, "args": [__file__, *flags], **settings}


class ScriptedServer(mcp_server.Server):
    def result(self, call):
        results = json.loads(Path(self.options.extra).with_suffix(".results").read_text())
        if call.method in ("initialize", "server/discover"):
            return super().result(call) | results.get("initialize", {})
        return results[call.method] if call.method in results else super().result(call)

    def call_tool(self, call, name, arguments):
        if "say" in arguments:
            call.notify("progress", progressToken=call.meta["progressToken"], progress=1, message=arguments["say"])
            call.notify("message", level="error", data={"said": arguments["say"]})
        if "error" in arguments:
            raise RpcError(*arguments["error"])
        if "question" in arguments:
            return text(json.dumps(call.ask(**arguments["question"])))
        return arguments["result"] if "result" in arguments else super().call_tool(call, name, arguments)


if __name__ == "__main__":
    mcp_server.main(ScriptedServer)
