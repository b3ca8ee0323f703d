"""Read any application's hook payload into one form."""

import contextlib
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tooling.core import jsontext, limits
from tooling.core.errors import RequestError
from tooling.core.hooks.clients import Client, HookEvent
from tooling.core.jsontext import Json

_EVENT_NAMES = {
    HookEvent.BEFORE_TOOL: ("pretooluse", "beforetool", "tool.execute.before"),
    HookEvent.AFTER_TOOL: ("posttooluse", "posttoolusefailure", "aftertool", "tool.execute.after"),
    HookEvent.PROMPT: ("userpromptsubmit", "userpromptsubmitted", "beforeagent", "beforesubmitprompt", "chat.message"),
    HookEvent.START: ("sessionstart",),
}
_EVENTS = {name: event for event, names in _EVENT_NAMES.items() for name in names}
_TOOL_KEYS = ("tool_name", "toolName", "tool")
_RESULT_KEYS = ("tool_response", "tool_output", "toolResult", "tool_result", "output", "error", "error_message")
# Gemini CLI gives a command's exit status only in the lines that it adds to the output for the model.
_GEMINI_EXIT = re.compile(
    r"\nExit Code: [1-9]\d*\n(?:(?:Signal|Background PIDs): .*\n)*Process Group PGID: \d+\s*(?:</\w+>\s*)?\Z"
)
_Seconds = Annotated[float, Field(ge=0, le=limits.DEADLINE_SECONDS)]


class Outage(BaseModel):
    """Marks a hook that could not reach the gateway, and is sent afterwards."""

    model_config = ConfigDict(strict=True)

    id: Annotated[str, Field(pattern=r"^[!-~]{16,64}$")]
    at: Annotated[float, Field(ge=0, lt=2**33)]
    ran: bool = False


class Additions(BaseModel):
    """What `toolcrib hook` adds to a payload, under the key `toolcrib`."""

    model_config = ConfigDict(strict=True)

    # By a path as the payload gives it, that path with its links resolved, or each place that it may lead to.
    links: dict[str, str | Annotated[list[str], Field(min_length=1)]] = {}
    project: str = ""
    timeout: _Seconds | None = None  # what the application gives this hook
    waited: _Seconds = 0
    receipt: str = ""  # the held call that an earlier request of this hook waited for
    outage: Outage | None = None


@dataclass(frozen=True)
class Hook:
    """One event of a conversation."""

    client: Client
    event: HookEvent
    conversation: str  # the application's id for it
    cwd: str
    start_folder: str  # where the application says that the conversation began, or else `cwd`
    additions: Additions | None  # None if the application posted the payload itself
    tool: str = ""  # the application's name for it
    input: Any = None
    call_id: str = ""  # Gemini CLI and Copilot CLI give none.
    result: Any = None
    has_failed: bool = False
    prompt: str = ""
    is_from_person: bool = False  # whether a person wrote the prompt, as far as the application says

    @property
    def outage(self) -> Outage | None:
        return self.additions.outage if self.additions else None


def dialect(client: Client, payload: Json) -> Client:
    """Return the application that wrote a payload. Cursor also runs the hooks in Claude Code's settings."""
    return Client.CURSOR if client == Client.CLAUDE_CODE and "cursor_version" in payload else client


def event_of(payload: Json) -> HookEvent:
    """Return the event that a payload is for. Copilot CLI names none, so there the fields tell."""
    if name := _text(payload, "hook_event_name"):
        return _EVENTS.get(name.lower(), HookEvent.OTHER)
    if _text(payload, *_TOOL_KEYS):
        return HookEvent.BEFORE_TOOL if _first(payload, *_RESULT_KEYS) is None else HookEvent.AFTER_TOOL
    if "prompt" in payload or "parts" in payload:
        return HookEvent.PROMPT
    if "source" in payload:
        return HookEvent.START
    raise RequestError("The payload names no event and no tool.")


def read(client: Client, payload: Json) -> Hook:
    """Return the hook that a payload describes, or raise RequestError."""
    event = event_of(payload)
    conversation = _text(payload, "conversation_id", "session_id", "sessionId", "sessionID")
    if not conversation and event != HookEvent.OTHER:
        raise RequestError("The payload has no id for its conversation.")
    tool = _text(payload, *_TOOL_KEYS)
    if not tool and event in (HookEvent.BEFORE_TOOL, HookEvent.AFTER_TOOL):
        raise RequestError("The payload names no tool.")
    additions = _additions(payload)
    roots = payload.get("workspace_roots")
    root = roots[0] if isinstance(roots, list) and roots and isinstance(roots[0], str) else ""
    cwd = _text(payload, "cwd") or root
    return Hook(
        client=dialect(client, payload),
        event=event,
        conversation=conversation,
        cwd=cwd,
        start_folder=(additions.project if additions else "") or root or cwd,
        additions=additions,
        tool=tool,
        input=_parsed(_first(payload, "tool_input", "toolArgs", "args")),
        call_id=jsontext.storable(_text(payload, "tool_use_id", "callID"), limits.LABEL_CHARACTERS),
        result=_first(payload, *_RESULT_KEYS),
        has_failed=_has_failed(payload),
        prompt=_prompt(payload),
        is_from_person=payload.get("source", "user") == "user" and not payload.get("agent_id"),
    )


def _first(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _text(fields: Json, *keys: str) -> str:
    return next((fields[key] for key in keys if fields.get(key) and isinstance(fields[key], str)), "")


def _parsed(value: Any) -> Any:
    """Return a tool's input or output, which some applications send as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parsed if isinstance(parsed := jsontext.loads(value), dict) else value
    return {} if value is None else value


def _additions(payload: Json) -> Additions | None:
    try:
        return Additions.model_validate(payload["toolcrib"]) if "toolcrib" in payload else None
    except ValidationError as error:
        fault = error.errors()[0]
        raise RequestError(f"{'.'.join(['toolcrib', *map(str, fault['loc'][:2])])[:200]}: {fault['msg']}") from None


def _has_failed(payload: Json) -> bool:
    """Return whether an after-hook reports a failure: by its event, an error or a command's exit status."""
    if _text(payload, "hook_event_name").lower().endswith("failure") or payload.get("error"):
        return True
    parts = (
        _first(payload, "tool_response", "toolResult", "tool_result", "metadata"),
        _parsed(payload.get("tool_output")),
    )
    return any(
        part.get("error")
        or part.get("isError")
        or _first(part, "resultType", "result_type") not in (None, "success")
        or _first(part, "exit", "exit_code", "exitCode")
        or (payload.get("tool_name") == "run_shell_command" and _GEMINI_EXIT.search(_text(part, "llmContent")[-500:]))
        for part in parts
        if isinstance(part, dict)
    )


def _prompt(payload: Json) -> str:
    """Return the prompt's text. opencode and Gemini CLI mark what they added themselves, such as a file."""
    parts = payload.get("parts")
    if not isinstance(parts, list):
        return _text(payload, "prompt").partition("--- Content from referenced files ---")[0]
    written = (part for part in parts if isinstance(part, dict) and not part.get("synthetic"))
    return "\n".join(_text(part, "text") for part in written if part.get("type") == "text")
