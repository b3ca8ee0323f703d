"""A model server on loopback that streams a script's tool calls in Anthropic's, OpenAI's or Gemini's format."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Call(NamedTuple):
    """`tool` is Toolcrib's name for it, without the application's prefix, or the name of the application's own.

    `arguments` is text for a tool that takes no JSON.
    """

    tool: str
    arguments: dict | str
    id: str | None = None


class Anthropic:
    @staticmethod
    def tools(body):
        return [tool["name"] for tool in body.get("tools", ())]

    @staticmethod
    def results(body):
        blocks = [block for message in body["messages"] for block in message["content"] if isinstance(block, dict)]
        return [block["content"] for block in blocks if block["type"] == "tool_result"]

    @staticmethod
    def events(call):
        if call:
            block = {"type": "tool_use", "id": call.id, "name": call.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": uuid.uuid4().hex, "type": "message", "role": "assistant", "model": "scripted", "content": []}
        return [
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ]


class Responses:
    @staticmethod
    def tools(body):
        grouped = [f"{group['name']}/{tool['name']}" for group in body["tools"] for tool in group.get("tools", ())]
        return grouped + [tool["name"] for tool in body["tools"] if "name" in tool and "tools" not in tool]

    @staticmethod
    def results(body):
        return [item["output"] for item in body["input"] if item.get("type", "").endswith("_call_output")]

    @staticmethod
    def events(call):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if call and isinstance(call.arguments, str):
            item = {"type": "custom_tool_call", "call_id": call.id, "name": call.tool, "input": call.arguments}
        elif call:
            namespace, _, name = call.tool.rpartition("/")
            item = {"type": "function_call", "call_id": call.id, "name": name, "arguments": json.dumps(call.arguments)}
            item |= {"namespace": namespace} if namespace else {}
        response = {"id": uuid.uuid4().hex}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]


class Gemini:
    @staticmethod
    def tools(body):
        return [tool["name"] for group in body.get("tools", ()) for tool in group.get("functionDeclarations", ())]

    @staticmethod
    def results(body):
        parts = [part for message in body["contents"] for part in message["parts"]]
        return [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]

    @staticmethod
    def events(call):
        part = {"functionCall": {"name": call.tool, "args": call.arguments}} if call else {"text": "Done."}
        return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


class ScriptedModel(ThreadingHTTPServer):
    """`script` is a generator that yields each Call, and is sent its result as the model would read it."""

    def __init__(self, api, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.api = api
        self.script = script
        self.offered = []
        self.results = []
        self.started = False
        self.fault = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        if self.fault:
            raise self.fault

    def next_call(self, body):
        """The call to make in answer to this request, or None to end the turn."""
        tools = self.api.tools(body)
        ours = [name for name in tools if "toolcrib" in name]
        if not ours:  # Claude Code is still connecting, or the application wants a title for the conversation.
            return Call("WaitForMcpServers", {}, uuid.uuid4().hex) if "WaitForMcpServers" in tools else None
        self.offered = ours
        if self.started and (results := self.api.results(body)):  # A subagent starts with none.
            self.results.append(json.dumps(results[-1], ensure_ascii=False))
        self.started = True
        try:
            call = self.script.send(self.results[-1] if self.results else None)
        except StopIteration:
            return None
        names = [call.tool] if call.tool in tools else [name for name in ours if name.endswith(call.tool)]
        assert len(names) == 1, f"{call.tool} is not one of {tools}"
        name = names[0]
        return Call(name, call.arguments, call.id or f"call_{uuid.uuid4().hex}")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not (body.get("stream") or "streamGenerateContent" in self.path):
            self.send_error(404)
            return
        try:
            call = self.server.next_call(body)
        except Exception as fault:  # The test raises it, once the application has ended.
            self.server.fault, call = fault, None
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in self.server.api.events(call):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass
