"""Run a real client application against a scripted model, under a scratch HOME and with its own network use off."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tomli_w

from tests.support import node
from tests.support.fakes.scripted_model import Anthropic, Gemini, Responses, ScriptedModel

PROGRAMS = Path(__file__).parents[1] / "apps/node_modules/.bin"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _add_settings(file, settings):
    write(file, json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def _claude_code(home, url):
    switches = ["DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"]
    env = dict.fromkeys([*switches, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"], "1")
    env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "ENABLE_TOOL_SEARCH": "false"}
    return ["claude", "-p", "Go.", "--allowedTools", "mcp__toolcrib,Bash,Read,Write"], env


def _codex_models(home):
    """Write a catalog that has the scripted model, since Codex offers `apply_patch` only to a model that it knows."""
    env = {"HOME": str(home), "PATH": os.environ["PATH"]}
    listed = subprocess.run([PROGRAMS / "codex", "debug", "models", "--bundled"], env=env, capture_output=True)
    model = next(model for model in json.loads(listed.stdout)["models"] if not model.get("tool_mode"))
    write(home / "models.json", json.dumps({"models": [model | {"slug": "scripted", "supports_search_tool": False}]}))
    return str(home / "models.json")


def _codex(home, url):
    settings = {
        "model_catalog_json": _codex_models(home),
        "model": "scripted",
        "model_provider": "scripted",
        "sandbox_mode": "danger-full-access",  # Its sandbox cannot start in a container.
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "features": {"plugins": False, "apps": False},
        "model_providers": {
            "scripted": {"name": "scripted", "base_url": url, "env_key": "MODEL_KEY", "wire_api": "responses"}
        },
    }
    file = home / ".codex/config.toml"
    write(file, tomli_w.dumps(settings) + "\n" + file.read_text())
    return ["codex", "exec", "--skip-git-repo-check", "Go."], {"MODEL_KEY": "dummy"}


def _gemini_cli(home, url):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }
    _add_settings(home / ".gemini/settings.json", settings)
    env = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "dummy", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    return ["gemini", "-m", "gemini-2.5-flash", "--yolo", "-p", "Go."], env


def _opencode(home, url):
    provider = {"npm": "@ai-sdk/anthropic", "options": {"baseURL": url, "apiKey": "dummy"}, "models": {"model": {}}}
    settings = {"autoupdate": False, "model": "scripted/model", "provider": {"scripted": provider}}
    _add_settings(home / ".config/opencode/opencode.json", settings)
    switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | {"npm_config_offline": "true"}
    return ["opencode", "run", "Go."], env


APPLICATIONS = {
    "claude-code": (Anthropic, _claude_code),
    "codex": (Responses, _codex),
    "gemini-cli": (Gemini, _gemini_cli),
    "opencode": (Anthropic, _opencode),
}


def require():
    node.node(22)
    if not PROGRAMS.is_dir():
        pytest.skip("the client applications are not installed: run `npm install --prefix tests/apps`")


def place(folder, file):
    """Where a personal file, named from `~`, or a project's file lies for an application that is run in `folder`."""
    return folder / "home" / file[2:] if file.startswith("~/") else folder / "project" / file


def run(client, folder, script, command=None, **variables):
    """Run the application through one conversation, and return the model that it spoke to.

    `command` replaces the usual one, which lets every tool run.
    """
    api, prepare = APPLICATIONS[client]
    home, project = folder / "home", folder / "project"
    home.mkdir(exist_ok=True)
    project.mkdir(exist_ok=True)
    with ScriptedModel(api, script) as model:
        usual, env = prepare(home, model.url)
        program, *words = command or usual
        env |= {"HOME": str(home), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1", **variables}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
        done = subprocess.run([PROGRAMS / program, *words], env=env, cwd=project, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert model.started, done.stdout + done.stderr
    return model
