"""`toolcrib demo`: start `console.demo` in a clean environment."""

import os
import socket
import sys

import djclick as click


@click.command()
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
def command(port: int) -> None:
    """Run a real upstream and scripted agents, in a temporary home."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise click.ClickException(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Try --port."
        ) from None
    # A new process, so that none of a real installation's settings can reach the demo.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOOLCRIB_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of its processes would compile the same libraries again
    command = [sys.executable, "-P", "-m", "console.demo", str(port)]
    # The scenarios cause warnings on purpose, such as a write in doubt.
    os.execve(sys.executable, command, env | {"TOOLCRIB_LOG_LEVEL": "error", "TOOLCRIB_LOG_FORMAT": "text"})
