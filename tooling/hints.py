"""Ask Celery to do something soon. The database is the truth, so a lost hint only leaves the work to the sweep."""

import logging
from concurrent.futures import ThreadPoolExecutor

from celery import current_app

log = logging.getLogger(__name__)
_sender = ThreadPoolExecutor(1, "hints")
enabled = False  # True in a serving process; a command's hints would have no worker to reach.


def send(task: str, *ids: str) -> None:
    if enabled:
        _sender.submit(_send, task, ids)


def _send(task: str, ids: tuple[str, ...]) -> None:
    try:
        current_app.send_task(f"tooling.tasks.{task}", ids, retry=False, expires=60)
    except Exception as error:
        log.warning("The broker took no message for %s: %s", task, type(error).__name__)
