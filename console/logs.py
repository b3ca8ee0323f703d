import logging
from typing import Any


def configure(options: dict[str, Any]) -> None:
    logging.basicConfig(level=logging.WARNING)
    for name in ("tooling", "console"):
        logging.getLogger(name).setLevel(options["level"])
