"""The applications whose hooks the gateway takes, and the form of each one's answer."""

from enum import StrEnum

from tooling.core.jsontext import Json


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    GEMINI = "gemini"
    CURSOR = "cursor"
    COPILOT = "copilot"
    OPENCODE = "opencode"


class HookEvent(StrEnum):
    BEFORE_TOOL = "before_tool"
    AFTER_TOOL = "after_tool"
    PROMPT = "prompt"
    START = "start"
    OTHER = "other"


TITLES: dict[str, str] = {
    Client.CLAUDE_CODE: "Claude Code",
    Client.CODEX: "Codex",
    Client.GEMINI: "Gemini CLI",
    Client.CURSOR: "Cursor",
    Client.COPILOT: "Copilot CLI",
    Client.OPENCODE: "opencode",
}
# The seconds that each gives a hook unless told otherwise. Cursor states none, so its figure is a cautious one.
DEFAULT_TIMEOUTS: dict[str, float] = dict.fromkeys(Client, 600) | {
    Client.GEMINI: 60,
    Client.CURSOR: 30,
    Client.COPILOT: 30,
}


def no_objection(client: Client, event: HookEvent) -> Json:
    """Return the answer that leaves the call to the application. An explicit allow would skip its own prompts."""
    if client == Client.CURSOR and event == HookEvent.BEFORE_TOOL:
        return {"permission": "allow"}
    if client == Client.CURSOR and event == HookEvent.PROMPT:
        return {"continue": True}
    return {}


def denial(client: Client, reason: str) -> Json:
    """Return the answer that stops a tool, with a reason for the model."""
    decision = {"permissionDecision": "deny", "permissionDecisionReason": reason}
    match client:
        case Client.CLAUDE_CODE | Client.CODEX:
            return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}
        case Client.COPILOT:
            return decision
        case Client.CURSOR:
            return {"permission": "deny", "user_message": reason, "agent_message": reason}
    return {"decision": "deny", "reason": reason}
