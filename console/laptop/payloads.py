"""What the hook command reads in an application's payload, and what it adds to it."""

import json
import os

from console.laptop import Json

MAX_BODY_BYTES = 4 * 1024 * 1024 - 4096  # The gateway's limit, less room for what a later try adds.
MAX_PATH_CHARACTERS = 4096
_BEFORE = ("pretooluse", "beforetool", "tool.execute.before")
_INPUTS = ("tool_input", "toolArgs", "args")
_RESULTS = ("tool_response", "tool_output", "tool_result", "toolResult", "output", "metadata", "error", "error_message")
_PROMPTS = ("prompt", "initialPrompt", "parts", "attachments")
_PATCH_LINES = ("*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: ")
_PROJECT_VARIABLES = {
    "claude-code": "CLAUDE_PROJECT_DIR",
    "gemini": "GEMINI_PROJECT_DIR",
    "cursor": "CURSOR_PROJECT_DIR",
}


def is_before_tool(payload: Json) -> bool:
    """Return whether a tool waits for this hook. A payload that cannot be told counts as one, and so fails closed."""
    if isinstance(event := payload.get("hook_event_name"), str) and event:
        return event.lower() in _BEFORE
    if "toolName" in payload:  # Copilot names no event.
        return payload.get("toolResult") is None and payload.get("error") is None
    return "tool_name" in payload or not payload.keys() & {"prompt", "source"}


def is_about_tool(payload: Json) -> bool:
    return bool(payload.keys() & {"tool_name", "toolName", "tool"})


def sender(client: str, payload: Json) -> str:
    """Return the application that sent a payload. Cursor and Copilot also run the hooks in Claude Code's settings."""
    if client == "claude-code" and "cursor_version" in payload:
        return "cursor"
    if client == "claude-code" and "timestamp" in payload and not payload.keys() & {"transcript_path", "tool_use_id"}:
        return "copilot"
    return client


def has_own_hook(application: str, payload: Json) -> bool:
    """Return whether Cursor's or Copilot's own file runs our hook for this event."""
    copilot = os.environ.get("COPILOT_HOME") or "~/.copilot"
    file = "~/.cursor/hooks.json" if application == "cursor" else f"{copilot}/hooks/toolcrib.json"
    event = str(payload.get("hook_event_name"))
    event = "userPromptSubmitted" if event == "UserPromptSubmit" else event[:1].lower() + event[1:]
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            hooks = json.loads(stream.read())["hooks"][event]
        commands = [hook.get("command") or hook.get("bash", "") for hook in hooks if not hook.get("matcher")]
        return any("toolcrib.pyz" in command and f" hook {application} " in command for command in commands)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def no_objection(application: str, payload: Json) -> bytes:
    """Return the answer with which the application goes on as if there were no hook."""
    if application == "cursor" and is_before_tool(payload):
        return b'{"permission": "allow"}'
    if application == "cursor" and payload.get("hook_event_name") == "beforeSubmitPrompt":
        return b'{"continue": true}'
    return b"{}"


def local_facts(application: str, payload: Json) -> Json:
    """Return what only this machine knows: where paths lead, and the folder in which the conversation began."""
    folders = [text for text in _strings([payload.get("cwd"), payload.get("workspace_roots")]) if text]
    cwd = os.path.expanduser(folders[0]) if folders else ""
    links = {text: _resolved(text, "") for text in folders}
    for text in _strings([_tool_input(payload.get(name)) for name in _INPUTS]):
        names = [text] if "\n" not in text else []
        if "*** " in text:
            lines = (line.strip() for line in text.split("\n"))
            names += [line.partition(": ")[2].strip() for line in lines if line.startswith(_PATCH_LINES)]
        for name in names:
            if 0 < len(name) <= MAX_PATH_CHARACTERS and name not in links:
                links[name] = _resolved(name, cwd)
    facts: Json = {"links": {text: path for text, path in links.items() if path != text}}
    if project := os.environ.get(_PROJECT_VARIABLES.get(application, "")):
        facts["project"] = os.path.realpath(project)
    return facts


def _tool_input(value: object) -> object:
    """Return a tool's input, which Copilot and Cursor may give as JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _resolved(text: str, cwd: str) -> str | list[str]:
    """Return where a path leads, or both places if that depends on the application.

    The system follows a link before it takes a `..`. Some applications, such as Codex, first remove `..` as text.
    """
    try:
        path = os.path.join(cwd, os.path.expanduser(text))
        real = os.path.realpath(path)
        as_text = os.path.realpath(os.path.normpath(path)) if ".." in path else real
    except ValueError:  # It has a character that no path has.
        return text
    return real if real == as_text else [real, as_text]


def encode(payload: Json) -> bytes:
    """Return a request's body, with a result or a prompt shortened to fit. A tool's input is never shortened."""
    for keep in (None, 256 * 1024, 4096, 64, 0):
        names = () if keep is None else payload.keys() & {*_RESULTS, *_PROMPTS}
        shortened = payload | {name: _shortened(payload[name], keep or 0) for name in names}
        # A lone surrogate has no UTF-8 form, and this writes it as JSON's own escape.
        body = json.dumps(shortened, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
        if len(body) <= MAX_BODY_BYTES:
            break
    return body


def _shortened(value: object, keep: int) -> object:
    """Cut each string to `keep` characters, and each list or object to about as many items."""
    if isinstance(value, str) and len(value) > keep:
        return f"{value[:keep]}\n[{len(value) - keep:,} more characters were left out]"
    if isinstance(value, list):
        return [_shortened(item, keep) for item in value[:keep]]
    if isinstance(value, dict):
        return {name: _shortened(item, keep) for name, item in list(value.items())[: keep + 16]}
    return value
