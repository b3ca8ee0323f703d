"""Where `toolcrib apply` sends a file: to this host's home, or to a gateway's API."""

import asyncio
import os
from pathlib import Path
from typing import Any

import aiohttp
import click
import django
from yarl import URL

from tooling.core import config_file, jsontext
from tooling.core.config_validation import BadConfiguration
from tooling.core.jsontext import Json
from tooling.runtime import http_client

TIMEOUT_SECONDS = 300


def read(path: Path) -> str:
    """Return the file's text. Call this once: the file may be a pipe, or may change while a question is open."""
    try:
        return config_file.read(path)
    except BadConfiguration as error:
        raise click.ClickException(f"{path}: {error}") from None


def to_home(path: Path, text: str, **options: Any) -> Json:
    """Apply the file to this host's database, and return the outcome."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
    django.setup()
    # These read the settings, which makes a home. A CI job that uses --url needs none.
    from console import config_outcome
    from console.management.bootstrap import at_home
    from tooling.config import apply, files

    @at_home
    def run() -> Json:
        with files.faults_named_after(path):
            applied = files.apply_text(text, apply.COMMAND_LINE, str(path.resolve()), files.Options(**options))
        return config_outcome.of_file(applied, dry_run=options["dry_run"])

    return run()


def to_gateway(url: str, path: Path, text: str, **options: Any) -> Json:
    """Apply the file through a gateway's API, and return the outcome."""
    token = os.environ.get("TOOLCRIB_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise click.ClickException("Set TOOLCRIB_TOKEN to an admin's token. `toolcrib user token NAME` makes one.")
    body = {"toml": text, "path": str(path.resolve()), **options}
    try:
        status, answer = asyncio.run(_put(_route(url), token, body))
    except (aiohttp.ClientError, OSError) as error:
        raise click.ClickException(
            f"The gateway gave no answer: {str(error) or 'it took too long'}. "
            "Use --dry-run to see whether anything is left to apply."
        ) from None
    if status == 200 and "diff" in answer:
        return answer
    if "detail" not in answer:
        raise click.ClickException(f"That address answered {status}, and not as Toolcrib does. Check --url.")
    lines = str(answer["detail"]).splitlines()
    raise click.ClickException("\n".join(f"{path}: {line}" if status == 422 else line for line in lines))


def _route(url: str) -> URL:
    """Return the address of `PUT /config`, given that of the console, the API or the MCP endpoint."""
    try:
        parsed = URL(url.strip())
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.user:
        raise click.ClickException("--url must be the gateway's whole address, such as https://toolcrib.example.com")
    return parsed.with_path(parsed.path.rstrip("/").removesuffix("/api/v1").removesuffix("/mcp") + "/api/v1/config")


async def _put(url: URL, token: str, body: Json) -> tuple[int, Json]:
    """Send the request, and return the status and the JSON object that answers it, or an empty one."""
    headers, timeout = {"Authorization": f"Bearer {token}"}, aiohttp.ClientTimeout(TIMEOUT_SECONDS)
    async with http_client.guarded_session() as http, http.put(url, json=body, headers=headers, timeout=timeout) as got:
        try:
            answer = jsontext.loads(await got.read())
        except ValueError:
            answer = {}
        return got.status, answer if isinstance(answer, dict) else {}
