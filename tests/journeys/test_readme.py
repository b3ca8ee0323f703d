"""The README's five commands, from its own text: in a fresh clone, under a scratch HOME, with the real Claude Code."""

import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from tests.support import applications
from tests.support.browser import log_in, new_page
from tests.support.fakes.scripted_model import Call
from tests.support.home_setup import PASSWORD
from tests.support.server import ROOT, free_port, until

pytestmark = [pytest.mark.long, pytest.mark.applications, pytest.mark.timeout(400)]


def commands(port):
    """The first block's commands, moved to a free port."""
    block = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    block = block.replace(":8000", f":{port}").replace(" serve ", f" serve --port {port} ")
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def environment(home):
    """A new user's variables. uv keeps its cache, and what it needs to reach an index."""
    cache = subprocess.check_output(["uv", "cache", "dir"], text=True).strip()
    kept = {name: value for name, value in os.environ.items() if re.match(r"UV_(?!TOOL)|SSL_|PYENV_|\w+_PROXY$", name)}
    path = os.pathsep.join([str(home / ".local/bin"), str(applications.PROGRAMS), os.environ["PATH"]])
    return kept | {"HOME": str(home), "PATH": path, "UV_CACHE_DIR": cache, "BROWSER": "true"}


@contextmanager
def running(words, log, **options):
    """Run a command until the block ends. Gives a function that waits for a pattern in its output."""

    def printed(pattern):
        until(lambda: process.poll() is not None or re.search(pattern, log.read_text()), 100)
        found = re.search(pattern, log.read_text())
        assert found, log.read_text()
        return found[1]

    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output, **options) as process:
        try:
            yield printed
        finally:
            process.terminate()


def answers(url):
    try:
        return httpx2.get(f"{url}/readyz", trust_env=False).is_success
    except httpx2.TransportError:
        return False


def sign_in(page, address, password):
    page.goto(address)
    log_in(page, "admin", password)
    for field, value in {"#old": password, "#new": PASSWORD, "#again": PASSWORD}.items():
        page.fill(field, value)
    page.get_by_role("button", name="Change the password").click()
    page.click("button[value=allow]")


def script(clone, told):
    told["read"] = yield Call("Read", {"file_path": str(clone / ".env")})
    told["push"] = yield Call("Bash", {"command": "git push --dry-run"})


def test_five_commands_lead_to_a_denied_read_and_a_held_push(tmp_path, browser):
    applications.require()
    port, clone, home, told = free_port(), tmp_path / "project", tmp_path / "home", {}
    url, page = f"http://127.0.0.1:{port}", new_page(browser)
    install, test, serve, connect, claude = commands(port)
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    (clone / ".env").write_text("TOKEN=not-for-the-model\n")
    home.mkdir()
    options = {"cwd": clone, "env": environment(home)}

    subprocess.run(install, check=True, **options)
    assert (home / ".local/bin/toolcrib").exists()
    assert "policy tests passed" in subprocess.check_output(test, text=True, **options)
    with running(serve, tmp_path / "serve.log", **options) as served, ThreadPoolExecutor() as pool:
        password = served(r"with the password (\S+)\n")
        until(lambda: answers(url), 60)
        with running(connect, tmp_path / "connect.log", **options) as connected:
            sign_in(page, connected(r"(\S+/oauth/connect\S+)\n"), password)
            connected("(To undo)")

        conversation = pool.submit(applications.run, "claude-code", tmp_path, script(clone, told), command=claude)
        until(lambda: conversation.done() or page.request.get(f"{url}/counts").json()["/inbox"], 60)
        assert list(told) == ["read"], conversation.result()
        page.goto(f"{url}/inbox")
        assert "git push --dry-run" in page.inner_text("main")
        page.get_by_role("button", name="Deny").click()
        conversation.result()

    assert "Leave .env files and keys alone" in told["read"]
    assert "not-for-the-model" not in told["read"]
    assert "denied" in told["push"]
