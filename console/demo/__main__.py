"""Serves from a temporary home, and runs the scripted scenarios against that server."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import click
import django
import httpx2
from django.core.management import call_command

from console.demo import coding_agent, scenarios, supplier_api
from tooling.core.roles import Role

TOUR = """
Several requests wait in the inbox, one write is in doubt, a check has flipped and a changed tool is in quarantine.
The session "Claude Code in shop" is a coding agent's conversation, with its shell commands and edits.
The upstream "supplier" is a REST API, whose tools come from its OpenAPI description.

  Console:  {url}
  Login:    admin
  Password: {password}

Ctrl+C stops the demo and deletes its data."""


def set_up_home(home: Path, supplier_port: int) -> tuple[dict[str, str], str]:
    """Configure a new home, and return the credentials for the scenarios and the admin's password."""
    for name in ("orders_server.py", "warehouse_tools.py"):
        shutil.copy(Path(__file__).with_name(name), home)
    config = Path(__file__).with_name("toolcrib.toml").read_text(encoding="utf-8")
    (home / "toolcrib.toml").write_text(config.replace(":8001/", f":{supplier_port}/"), encoding="utf-8")
    (home / ".env").write_text("WAREHOUSE_VPN=up\n")
    os.environ.update(TOOLCRIB_HOME=str(home), DJANGO_SETTINGS_MODULE="console.settings", DEMO_PYTHON=sys.executable)
    django.setup()
    # These imports read the settings, so they must come after the home is set.
    from console.management.bootstrap import migrate
    from tooling.accounts import credentials, users
    from tooling.config import apply, files
    from tooling.models.accounts import CredentialKind

    migrate()
    actor = apply.COMMAND_LINE
    files.apply_file(home / "toolcrib.toml")
    users.add("demo-script", Role.ADMIN, actor)
    agents = ("support", "triage", "analyst", "buyer", "dev")
    keys = {agent: credentials.issue(CredentialKind.AGENT, agent, actor) for agent in agents}
    keys["script"] = credentials.issue(CredentialKind.USER, "demo-script", actor)
    password = users.add("admin", Role.ADMIN, actor)
    users.set_password(users.named("admin"), actor, password)  # So that the visitor does not have to replace it.
    keys["assistant"] = credentials.issue(CredentialKind.AGENT, "assistant", actor, user="admin")
    return keys, password


async def run_scenarios(client: scenarios.DemoClient, password: str) -> None:
    """Wait for the server, run the scenarios, print the login, then keep up a trickle of calls."""
    while True:
        await asyncio.sleep(0.1)
        with contextlib.suppress(httpx2.TransportError):
            if (await client.http.get(f"{client.url}/readyz")).is_success:
                break
    click.echo("The scripted agents are at work…")
    try:
        await scenarios.run_all(client)
        await coding_agent.fix_a_bug(client)
    except Exception:
        logging.exception("The demo's script failed")
        os.kill(os.getpid(), signal.SIGTERM)
        return
    click.echo(TOUR.format(url=client.url, password=password))
    with contextlib.suppress(httpx2.HTTPError):  # The server has stopped, or its visitor has revoked the key.
        await scenarios.keep_working(client)


def main(port: str) -> None:
    """Run the demo until it is interrupted, then delete its home."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the home is deleted
    with tempfile.TemporaryDirectory(prefix="toolcrib-demo-") as folder:
        credentials, password = set_up_home(Path(folder), supplier_api.start())
        client = scenarios.DemoClient(f"http://127.0.0.1:{port}", Path(folder), credentials)
        threading.Thread(target=lambda: asyncio.run(run_scenarios(client, password)), daemon=True).start()
        call_command("serve", "--port", port)


if __name__ == "__main__":
    main(sys.argv[1])
