"""`toolcrib serve`: run the gateway and the console."""

import errno
import logging
import os
import socket
from pathlib import Path

import djclick as click
import uvicorn
from django import db
from django.conf import settings

from console import config_outcome, tracing
from console.management.apply_output import show
from console.management.bootstrap import at_home
from console.templatetags.links import mcp_url
from tooling.accounts import users
from tooling.builtins import install
from tooling.config import apply, startup
from tooling.core.errors import Conflict, RequestError
from tooling.core.roles import Role
from tooling.models import Person

log = logging.getLogger(__name__)
EVERY_ADDRESS = ("0.0.0.0", "::")


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--workers", default=1, show_default=True, type=click.IntRange(1), help="Web processes.")
@click.option("--config", type=Path, help="Apply this file first, if it has changed.")
@at_home
def command(host: str, port: int, workers: int, config: Path | None) -> None:
    """Run the gateway and the console."""
    # Check for anything that would stop the server before making the first password, which is shown only once.
    _check_port(host, port)
    tracing.check()
    install.install_builtins()
    if config:
        _apply_if_changed(config)
    else:
        startup.clear_fault()
    if not os.environ.get("TOOLCRIB_PUBLIC_URL"):
        _set_public_url(host, port)
    click.echo(f"Console: {settings.PUBLIC_URL}\nMCP:     {mcp_url()}")
    _add_first_admin()
    db.connection.close()
    uvicorn.run(
        "console.asgi:application",
        host=host,
        port=port,
        workers=workers,
        lifespan="on",
        http="console.server.connection:HttpProtocol",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        reset_contextvars=True,  # Otherwise a pipelined request inherits the context of the one before it.
        timeout_keep_alive=75,
        timeout_worker_healthcheck=60,  # uvicorn kills a process that is slower to answer, along with its calls.
    )


def _apply_if_changed(path: Path) -> None:
    """Apply the file and print the outcome, or log why the server starts without it."""
    try:
        applied = startup.apply_if_changed(path)
    except startup.StartedWithoutFile as error:
        log.error("Starting on the stored configuration, because the file could not be applied. %s", error)
        return
    if applied:
        show(config_outcome.of_file(applied))
    else:
        click.echo(
            f"No changes. {path} is as it was, so it was not applied again. "
            "Later edits and deploys stay in force, unless you run `toolcrib apply` on it."
        )


def _check_port(host: str, port: int) -> None:
    """Raise, with a remedy, if the server could not listen on this address."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise RequestError(
                f"Port {port} is already in use. Stop what uses it, or choose another with --port."
            ) from None
        remedy = (
            "Choose a --port above 1023" if error.errno == errno.EACCES else "Give --host an address of this machine"
        )
        raise RequestError(f"Toolcrib cannot listen on port {port} of {host}. {remedy}.") from None


def _set_public_url(host: str, port: int) -> None:
    """Use the listening address as the public one, in this process and in its workers."""
    named = "127.0.0.1" if host in EVERY_ADDRESS else host
    if ":" in named:
        named = f"[{named}]"
    settings.PUBLIC_URL = os.environ["TOOLCRIB_LISTEN_URL"] = f"http://{named}:{port}"
    settings.ALLOWED_HOSTS.append(named)
    if host in EVERY_ADDRESS:
        click.echo("To be reached by any other name than localhost, set TOOLCRIB_PUBLIC_URL to the address in use.")


def _add_first_admin() -> None:
    """If there is no admin, add one and print the password."""
    if not Person.objects.filter(role=Role.ADMIN).exists():
        try:
            password = users.add("admin", Role.ADMIN, apply.COMMAND_LINE)
            click.echo(f"Log in as admin with the password {password}")
        except Conflict:
            click.echo("To add an admin, run: toolcrib user add NAME --role admin")
