"""A coding agent's conversation, as the hooks that Claude Code posts."""

import uuid


class Conversation:
    def __init__(self, server, agent="dev", *, cwd="/home/dev/shop", key=None):
        self.server, self.key, self.cwd, self.id = server, key or server.key(agent), cwd, str(uuid.uuid4())

    def post(self, event, **fields):
        payload = {"session_id": self.id, "cwd": self.cwd, "hook_event_name": event, **fields}
        return self.server.api("POST", "/hooks/claude-code", payload, by=self.key)

    def before(self, tool, tool_input, **fields):
        fields = {"tool_name": tool, "tool_input": tool_input, "tool_use_id": f"toolu_{uuid.uuid4().hex}", **fields}
        return Answer(self, fields, self.post("PreToolUse", **fields))

    def shell(self, command, **fields):
        return self.before("Bash", {"command": command}, **fields)

    def prompt(self, text, source="user"):
        assert self.post("UserPromptSubmit", prompt=text, source=source).json() == {}


class Answer:
    def __init__(self, conversation, fields, response):
        assert response.status_code == 200, response.text
        self.conversation, self.fields, self.headers = conversation, fields, response.headers
        self.id = response.headers.get("toolcrib-receipt")
        self.denial = response.json() and response.json()["hookSpecificOutput"]["permissionDecisionReason"]

    @property
    def receipt(self):
        return self.conversation.server.receipt(self.id)

    def report(self, event="PostToolUse", **fields):
        """Post the after-hook, and return the receipt."""
        own = {name: value for name, value in self.fields.items() if name != "toolcrib"}
        assert self.conversation.post(event, **own, **fields).json() == {}
        return self.id and self.receipt
