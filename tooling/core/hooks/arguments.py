"""Turn an application's own tool call into a call to one of the five tools."""

import ntpath
import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from tooling.core.hooks.clients import Client
from tooling.core.hooks.payloads import Hook
from tooling.core.hooks.tools import HookTool
from tooling.core.jsontext import Json

MCP_ENTRY = "toolcrib"  # the name of the gateway among an application's MCP servers

# Applications' names for their tools, in lower case. No name means different things in two of them.
_SEARCHES = {"glob", "grep", "rg", "ls", "list", "list_directory", "grep_search", "search_file_content"}
_NAMES = {
    HookTool.SHELL: {"bash", "powershell", "monitor", "shell", "exec_command", "shell_command", "run_shell_command"},
    HookTool.READ: {"read", "notebookread", "read_file", "read_many_files", "view", "view_image", *_SEARCHES},
    HookTool.WRITE: {
        *("write", "edit", "multiedit", "notebookedit", "apply_patch", "patch"),
        *("write_file", "replace", "create", "delete", "strreplace", "editnotebook"),
    },
    HookTool.FETCH: {"webfetch", "web_fetch"},
}
_TOOLS = {name: tool for tool, names in _NAMES.items() for name in names}
_PATH_KEYS = ("file_path", "filePath", "path", "notebook_path", "target_notebook", "absolute_path", "dir_path", "paths")
_FOLDER_KEYS = ("workdir", "dir_path", "directory", "working_directory", "cwd")
_PATCH_KEYS = ("command", "input", "patch", "patchText")
_PATCHED_FILE = re.compile(r"^[^\S\n]*\*\*\* (?:Add File|Update File|Delete File|Move to):(.*)$", re.MULTILINE)
_URL = re.compile(r"\S*://\S+")
_ON_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\")
# A model rewords these when it tries a command again, and they do not change what runs.
_INCIDENTAL = ("description", "justification", "timeout", "timeout_ms")
# How each application starts the name of one of the gateway's MCP tools. Cursor does not name the server.
_MCP_PREFIXES = {
    Client.CLAUDE_CODE: f"mcp__{MCP_ENTRY}__",
    Client.CODEX: f"mcp__{MCP_ENTRY}__",
    Client.GEMINI: f"mcp_{MCP_ENTRY}_",
    Client.CURSOR: "MCP:",
    Client.COPILOT: f"{MCP_ENTRY}-",
    Client.OPENCODE: f"{MCP_ENTRY}_",
}


class HookCall(NamedTuple):
    tool: HookTool
    arguments: Json

    @property
    def identity(self) -> Json:
        """What must be equal for a later call to be a retry of this one."""
        own = self.arguments["input"]
        if self.tool != HookTool.SHELL or not isinstance(own, dict):
            return self.arguments
        return self.arguments | {"input": {key: value for key, value in own.items() if key not in _INCIDENTAL}}


def call_of(hook: Hook, project: str) -> HookCall:
    """Return the call that rules judge. An argument that is not found is left out, so conditions fail closed."""
    tool = _TOOLS.get(hook.tool.lower(), HookTool.OTHER)
    fields = hook.input if isinstance(hook.input, dict) else {"input": hook.input}
    cwd = resolve(hook, hook.cwd)
    own: Json
    match tool:
        case HookTool.SHELL:
            own = {"command": _command(fields)}
            if folders := _texts(fields, _FOLDER_KEYS):
                places = _places(hook, folders[0])
                cwd = places[0] if len(places) == 1 else ""
        case HookTool.READ | HookTool.WRITE:
            places = [place for path in _paths(hook, fields, tool) for place in _places(hook, path)]
            own = {"paths": list(dict.fromkeys(places))}
        case HookTool.FETCH:
            # Gemini CLI takes any number of addresses in a prompt. Several, joined, are no address to `host`.
            own = {"url": " ".join(_texts(fields, ("url",)) or _URL.findall(" ".join(_texts(fields, ("prompt",)))))}
        case HookTool.OTHER:
            own = {"name": hook.tool}
    found = {name: value for name, value in (own | {"cwd": cwd, "project": project}).items() if value}
    return HookCall(tool, found | {"input": hook.input})


def resolve(hook: Hook, path: str) -> str:
    """Return a path as the developer's machine resolved it or, failing that, joined to the hook's cwd as text."""
    return _places(hook, path)[0]


def _places(hook: Hook, path: str) -> list[str]:
    """Return each place that a path may lead to. A `..` after a link has two, as applications differ on it."""
    if found := _linked(hook, path):
        return found
    if not path or path.startswith("~"):  # Only the developer's machine knows its home folders.
        return [path]
    cwd = (_linked(hook, hook.cwd) or [hook.cwd])[0]
    paths = ntpath if _ON_WINDOWS.match(cwd) else posixpath
    return [str(paths.normpath(paths.join(cwd, path)))]


def _linked(hook: Hook, path: str) -> list[str]:
    found = hook.additions.links.get(path, []) if hook.additions else []
    return [found] if isinstance(found, str) else found


def _texts(fields: Json, keys: tuple[str, ...]) -> list[str]:
    """Return the texts under these keys, each of which may hold one or a list."""
    values = (fields.get(key) for key in keys)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if item and isinstance(item, str)]


def _command(fields: Json) -> str:
    command: Any = fields.get("command", fields.get("cmd"))
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        return shlex.join(command)
    return command if isinstance(command, str) else ""


def _paths(hook: Hook, fields: Json, tool: HookTool) -> Iterator[str]:
    """Yield every path that a call to read or write names."""
    name = hook.tool.lower()
    named = _texts(fields, (*_PATH_KEYS, "include") if name == "read_many_files" else _PATH_KEYS)
    yield from named
    if name in _SEARCHES and not named:
        yield hook.cwd
    if name in _SEARCHES:  # These choose the files whose content is searched.
        yield from (
            posixpath.join(*named[:1], files) for files in _texts(fields, ("glob", "include", "include_pattern"))
        )
    if name == "glob":  # A pattern can lead out of the folder that is searched.
        for pattern in _texts(fields, ("pattern",)):
            if pattern.startswith(("/", "~")) or ".." in pattern:
                yield pattern if pattern.startswith("~") else posixpath.join(*named[:1], pattern)
    if tool == HookTool.WRITE:
        for patch in _texts(fields, _PATCH_KEYS):
            yield from filter(None, (file.strip() for file in _PATCHED_FILE.findall(patch)))


def gateway_tool(hook: Hook) -> str | None:
    """Return the comparable name of the hook's tool, if the application names it as one of the gateway's."""
    prefix = _MCP_PREFIXES[hook.client]
    return comparable(hook.tool.removeprefix(prefix)) if hook.tool.startswith(prefix) else None


def comparable(name: str) -> str:
    """Return a tool's name without the punctuation that some applications replace."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)
