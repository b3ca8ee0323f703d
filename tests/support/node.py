"""Real MCP programs from npm and PyPI. A test that asks for one which is absent is skipped."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "node_modules/@modelcontextprotocol"
GIT_SERVER = "mcp-server-git==2026.10.19"


@functools.cache
def node(at_least=20):
    path = shutil.which("node")
    version = path and subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    if not version or int(version[1:].partition(".")[0]) < at_least:
        pytest.skip(f"Node {at_least} or later is not on PATH")
    return path


def package(name):
    """The folder of one of tests/package.json's packages."""
    if not (PACKAGES / name).is_dir():
        pytest.skip("the Node packages are not installed: run `npm install --prefix tests`")
    return PACKAGES / name


def script(name):
    """The program of such a package."""
    (relative,) = json.loads((package(name) / "package.json").read_text())["bin"].values()
    return str(package(name) / relative)


def filesystem_upstream(folder, **settings):
    """This and the following give an [upstreams] entry."""
    return {"command": node(), "args": [script("server-filesystem"), str(folder)], **settings}


def memory_upstream(file, **settings):
    return {"command": node(), "args": [script("server-memory")], "env": {"MEMORY_FILE_PATH": str(file)}, **settings}


def everything_upstream(**settings):
    return {"command": node(), "args": [script("server-everything"), "stdio"], **settings}


def git_upstream(repository, **settings):
    return {"command": _git_python(), "args": ["-m", "mcp_server_git", "--repository", str(repository)], **settings}


@functools.cache
def _git_python():
    """Its dependencies are not ours, so uv keeps an environment for it."""
    if not (shutil.which("uv") and shutil.which("git")):
        pytest.skip("mcp-server-git needs uv and git on PATH")
    command = ["uv", "tool", "run", "--compile-bytecode", "--from", GIT_SERVER, "python", "-c"]
    done = subprocess.run([*command, "import sys; print(sys.executable)"], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"mcp-server-git could not be installed: {done.stderr.strip()[-200:]}")
    return done.stdout.strip()
