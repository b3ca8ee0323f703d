"""Turn TOOLCRIB_BROKER_URL into Celery's settings, with the safe defaults that Celery lacks."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

_TIMEOUTS = {"socket_timeout": 3, "socket_connect_timeout": 3}  # A broker that hangs must count as unavailable.


def celery_settings(url: str) -> dict[str, Any]:
    """Return the settings for this URL, or raise ValueError. With no URL the broker is in memory."""
    if not url:
        return {"broker_url": "memory://localhost", "broker_transport": "console.memory_broker:Transport"}
    settings: dict[str, Any] = {"broker_url": url, "broker_transport_options": _TIMEOUTS}
    address, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    match urlsplit(address).scheme:
        case "rediss" if "ssl_cert_reqs" not in options:
            settings["broker_url"] = f"{address}?{'&'.join(filter(None, ['ssl_cert_reqs=required', query]))}"
        case "amqps":
            settings["broker_use_ssl"] = {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None}  # None: the URL's
        case "sentinel":
            if not options.get("master_name"):
                raise ValueError("end it with ?master_name=NAME, the name under which the sentinels know the master")
            sentinel_options = _TIMEOUTS | {"password": options.get("sentinel_password")}
            transport = {"master_name": options["master_name"], "sentinel_kwargs": sentinel_options}
            settings = {"broker_url": address, "broker_transport_options": _TIMEOUTS | transport}
    return settings
