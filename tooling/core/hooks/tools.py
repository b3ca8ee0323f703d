"""The five tools of a hooks upstream, which are the same for every application."""

from enum import StrEnum

from tooling.core.jsontext import Json
from tooling.core.receipt_states import Effect


class HookTool(StrEnum):
    SHELL = "shell"
    READ = "read"
    WRITE = "write"
    FETCH = "fetch"
    OTHER = "other"


EFFECTS: dict[str, Effect] = {
    HookTool.SHELL: Effect.WRITE,
    HookTool.READ: Effect.READ,
    HookTool.WRITE: Effect.WRITE,
    HookTool.FETCH: Effect.READ,
    HookTool.OTHER: Effect.WRITE,
}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


_PATHS = {"paths": {"type": "array", "items": _text("An absolute path, with its links resolved.")}}
_OWN: dict[str, tuple[str, Json]] = {
    HookTool.SHELL: ("runs a shell command", {"command": _text("The command line.")}),
    HookTool.READ: ("reads, lists or searches files", _PATHS),
    HookTool.WRITE: ("creates, edits, moves or deletes files", _PATHS),
    HookTool.FETCH: ("fetches a web address", {"url": _text("The address.")}),
    HookTool.OTHER: ("uses any other tool", {"name": _text("The application's name for the tool.")}),
}
_SHARED = {
    "cwd": _text("The folder in which the tool runs."),
    "project": _text("The folder in which the conversation began."),
    "input": {"description": "The application's own input for the tool."},
}


def listing() -> list[Json]:
    """Return the tools as an upstream lists them."""
    return [
        {
            "definition": {
                "name": str(tool),
                "description": f"A coding agent {does}. Its application asks first, and runs the call itself.",
                "inputSchema": {"type": "object", "properties": own | _SHARED},
            },
            "effect": str(EFFECTS[tool]),
        }
        for tool, (does, own) in _OWN.items()
    ]
