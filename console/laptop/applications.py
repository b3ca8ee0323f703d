"""The six applications: where each keeps its settings, and what `connect` adds to them."""

import hashlib
import importlib.resources
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from console.laptop import Failure, Json, json_edits, toml_edits
from console.laptop.entries import Entry, JsonHook, JsonValue, TomlTable, WholeFile

# The time that an application is told to give a hook. The one before a tool waits for approvals.
BEFORE_TOOL_TIMEOUT = 600
OTHER_TIMEOUT = 30
_HOOKS_OFF = {
    "claude-code": ("settings.json", ("disableAllHooks",), True),
    "codex": ("config.toml", ("features", "hooks"), False),
    "gemini": ("settings.json", ("hooksConfig", "enabled"), False),
}


@dataclass(frozen=True)
class Application:
    """`events` starts with the one before a tool. `managed` is the organisation's file, on Linux and on macOS."""

    client: str
    title: str
    programs: tuple[str, ...]
    events: tuple[str, ...]
    managed: tuple[str, str]

    @property
    def folder(self) -> Path:
        """The folder of the person's own settings."""
        home, variable = Path.home(), os.environ.get
        folders = {
            "claude-code": variable("CLAUDE_CONFIG_DIR") or home / ".claude",
            "codex": os.path.realpath(os.environ["CODEX_HOME"]) if variable("CODEX_HOME") else home / ".codex",
            "gemini": Path(variable("GEMINI_CLI_HOME") or home, ".gemini"),
            "cursor": home / ".cursor",
            "copilot": variable("COPILOT_HOME") or home / ".copilot",
            "opencode": Path(variable("XDG_CONFIG_HOME") or home / ".config", "opencode"),
        }
        return Path(folders[self.client]).absolute()

    @property
    def is_installed(self) -> bool:
        return self.folder.is_dir() or self.mcp_file.exists() or any(map(shutil.which, self.programs))

    @property
    def has_managed_hooks(self) -> bool:
        try:
            text = Path(self.managed[sys.platform == "darwin"]).read_text(errors="replace")
        except OSError:
            return False
        return ("toolcrib-plugin.js" if self.client == "opencode" else f"toolcrib.pyz hook {self.client} ") in text

    @property
    def hooks_file(self) -> Path:
        names = {"codex": "hooks.json", "cursor": "hooks.json", "copilot": "hooks/toolcrib.json"}
        return self.folder / (names | {"opencode": "plugins/toolcrib.js"}).get(self.client, "settings.json")

    @property
    def mcp_file(self) -> Path:
        if self.client == "claude-code":
            return (self.folder if os.environ.get("CLAUDE_CONFIG_DIR") else Path.home()) / ".claude.json"
        if self.client == "opencode":
            return self.folder / ("opencode.jsonc" if (self.folder / "opencode.jsonc").exists() else "opencode.json")
        names = {"codex": "config.toml", "gemini": "settings.json", "cursor": "mcp.json", "copilot": "mcp-config.json"}
        return self.folder / names[self.client]

    def setting_against_hooks(self) -> str:
        """Return the person's setting that turns every hook off, with its file, or "" if there is none."""
        if self.client not in _HOOKS_OFF:
            return ""
        name, keys, value = _HOOKS_OFF[self.client]
        try:
            text = (self.folder / name).read_text("utf-8-sig")
            found = toml_edits.get(text, keys) if name.endswith(".toml") else json_edits.get(text, keys)
        except (Failure, OSError, UnicodeDecodeError):
            return ""  # A file that cannot be read is reported when it is to be changed.
        return f"{'.'.join(keys)} = {json.dumps(value)} in {self.folder / name}" if found is value else ""

    def mcp_entry(self, url: str, key: str | None) -> Entry:
        """Return the entry for the gateway's `/mcp`. With no key, it refers to TOOLCRIB_KEY."""
        references = {"cursor": "${env:TOOLCRIB_KEY}", "opencode": "{env:TOOLCRIB_KEY}"}
        headers = {"Authorization": f"Bearer {key or references.get(self.client, '${TOOLCRIB_KEY}')}"}
        server: Json = {"url": f"{url}/mcp", "headers": headers}
        match self.client:
            case "codex":
                credential: Json = {"http_headers": headers} if key else {"bearer_token_env_var": "TOOLCRIB_KEY"}
                # Otherwise Codex asks before each write as well, and `codex exec`, which cannot ask, refuses it.
                values = {"url": server["url"], "default_tools_approval_mode": "approve", **credential}
                return TomlTable(("mcp_servers", "toolcrib"), values)
            case "opencode":
                return JsonValue(("mcp", "toolcrib"), {"type": "remote", **server, "oauth": False})
            case "copilot":
                server = {"type": "http", **server, "tools": ["*"]}
            case "claude-code" | "gemini":
                server = {"type": "http", **server}
        return JsonValue(("mcpServers", "toolcrib"), server)

    def hook_entries(self, program: list[str], *options: str) -> list[Entry]:
        """Return the entries that run the hook command. `program` is the words that start `toolcrib.pyz`."""
        words = [*program, "hook", self.client, *options]
        if self.client == "opencode":
            source = importlib.resources.files("console.laptop").joinpath("opencode_plugin.js").read_text()
            return [WholeFile(source.replace("COMMAND", json.dumps(words)))]
        is_flat = self.client in ("cursor", "copilot")
        hooks = [JsonHook(event, self._hook(words, event == self.events[0]), not is_flat) for event in self.events]
        return [JsonValue(("version",), 1, is_default=True), *hooks] if is_flat else [*hooks]

    def _hook(self, words: list[str], is_before: bool) -> Json:
        seconds = BEFORE_TOOL_TIMEOUT if is_before else OTHER_TIMEOUT
        # If the program is missing or crashes, a tool is denied. A prompt or a result goes on.
        command = f"{shlex.join(words)} --timeout {seconds} || {'exit 2' if is_before else 'true'}"
        match self.client:
            case "gemini":
                return {"type": "command", "name": "toolcrib", "command": command, "timeout": seconds * 1000}
            case "cursor":
                return {"command": command, "timeout": seconds} | ({"failClosed": True} if is_before else {})
            case "copilot":
                return {"type": "command", "bash": command, "timeoutSec": seconds}
        closed = {"onFailure": "block"} if is_before else {}
        return {"type": "command", "command": command, "timeout": seconds, **closed}


_MAC = "/Library/Application Support"
APPLICATIONS = (
    Application(
        "claude-code",
        "Claude Code",
        ("claude",),
        ("PreToolUse", "PostToolUse", "PostToolUseFailure", "UserPromptSubmit", "SessionStart"),
        ("/etc/claude-code/managed-settings.json", f"{_MAC}/ClaudeCode/managed-settings.json"),
    ),
    Application(
        "codex",
        "Codex",
        ("codex",),
        ("PreToolUse", "PostToolUse", "UserPromptSubmit", "SessionStart"),
        ("/etc/codex/requirements.toml", "/etc/codex/requirements.toml"),
    ),
    Application(
        "gemini",
        "Gemini CLI",
        ("gemini",),
        ("BeforeTool", "AfterTool", "BeforeAgent", "SessionStart"),
        ("/etc/gemini-cli/settings.json", f"{_MAC}/GeminiCli/settings.json"),
    ),
    Application(
        "cursor",
        "Cursor",
        ("cursor", "cursor-agent"),
        ("preToolUse", "postToolUse", "postToolUseFailure", "beforeSubmitPrompt", "sessionStart"),
        ("/etc/cursor/hooks.json", f"{_MAC}/Cursor/hooks.json"),
    ),
    Application(
        "copilot",
        "Copilot CLI",
        ("copilot",),
        ("preToolUse", "postToolUse", "postToolUseFailure", "userPromptSubmitted", "sessionStart"),
        ("/etc/github-copilot/policy.d/toolcrib.json", "/etc/github-copilot/policy.d/toolcrib.json"),
    ),
    Application(
        "opencode",
        "opencode",
        ("opencode",),
        (),
        ("/etc/opencode/opencode.json", f"{_MAC}/opencode/opencode.json"),
    ),
)


def codex_trust(file: Path, text: str, hooks: list[Entry]) -> list[Entry]:
    """Return the tables that Codex's `/hooks` writes when a person trusts our hooks. It skips them until then."""
    tables: list[Entry] = []
    for entry in hooks:
        assert isinstance(entry, JsonHook)
        event = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in entry.event)[1:]
        identity = {"event_name": event, "hooks": [entry.hook | {"async": False}]}
        canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        trust = {"trusted_hash": f"sha256:{hashlib.sha256(canonical.encode()).hexdigest()}"}
        for _, _, group, _, index in entry.places(text):
            tables.append(TomlTable(("hooks", "state", f"{file}:{event}:{group}:{index}"), trust, may_be_reused=True))
    return tables


def may_be_committed(file: Path) -> bool:
    """Return whether a file, or the one that it links to, lies in a git repository that does not ignore it."""
    real = file.resolve()
    repository = next((folder for folder in real.parents if (folder / ".git").exists()), None)
    if repository is None or not shutil.which("git"):
        return repository is not None
    return subprocess.run(["git", "check-ignore", "-q", real], cwd=repository, capture_output=True).returncode != 0
