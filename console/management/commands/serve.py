import os
from pathlib import Path

import djclick as click
import uvicorn
from django import db
from django.conf import settings

from console.management.home import at_home
from console.management.reports import show
from tooling import configuration, people, registry
from tooling.core.errors import Conflict
from tooling.models import Person


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--workers", default=1, show_default=True, type=click.IntRange(1), help="Web processes.")
@click.option("--config", type=Path, help="Apply this file first.")
@at_home
def command(host: str, port: int, workers: int, config: Path | None) -> None:
    """Run the gateway and the console."""
    if not os.environ.get("TOOLCRIB_PUBLIC_URL"):
        named = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        settings.PUBLIC_URL = os.environ["TOOLCRIB_LISTEN_URL"] = f"http://{named}:{port}"
        settings.ALLOWED_HOSTS.append(named)
    registry.install_builtins()
    if config:
        show(configuration.apply_file(config))
    click.echo(f"Console: {settings.PUBLIC_URL}\nMCP:     {settings.PUBLIC_URL}/mcp")
    if not Person.objects.filter(role="admin").exists():
        try:
            password = people.add("admin", "admin", configuration.COMMAND_LINE)
            click.echo(f"Log in as admin with the password {password}")
        except Conflict:
            click.echo("To add an admin, run: toolcrib user add NAME --role admin")
    db.connection.close()
    uvicorn.run(
        "console.asgi:application",
        host=host,
        port=port,
        workers=workers,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
    )
