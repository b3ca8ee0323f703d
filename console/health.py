"""`/healthz` and `/readyz`. They are open, so they say nothing of the configuration."""

from django import db

from console.exchange import Exchange
from tooling import checks, runtime, worlds
from tooling.core.errors import Unavailable


async def alive(exchange: Exchange) -> None:
    await exchange.answer(200, b'{"status":"alive"}')


async def ready(exchange: Exchange) -> None:
    try:
        world = await runtime.blocking(worlds.latest)
    except db.Error:
        raise Unavailable("The database is not answering.") from None
    if runtime.stopping.is_set():
        raise Unavailable("The server is shutting down.")
    if not checks.ready(world):
        raise Unavailable("An upstream's first sync is still under way.")
    await exchange.answer(200, b'{"status":"ready"}')
