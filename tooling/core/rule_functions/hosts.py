"""`host(url)`: the host that a client would contact. Nothing is looked up."""

import ipaddress
import re
from urllib.parse import unquote

import ada_url

# Only the form that browsers, curl and HTTP libraries all split alike: two slashes, one @ at most, and no backslash.
_URL = re.compile(
    r"(?:https?|wss?|ftp)://(?:[\w.~%!$&'()*+,;=:-]*+@)?(\[[\da-f:.]++\]|[^\x00-\x20/?#@\\:\[\]]++)(?::\d*+)?(?=[/?#]|\Z)",
    re.IGNORECASE | re.ASCII,
)
_MAX_WRITTEN_HOST = 1000


def host(url: str) -> str:
    """Return the host in lower-case ASCII with no final dot, or an IP address in its usual form.

    Raise ValueError if there is none, or if clients would disagree about it.
    """
    found = _URL.match(url)
    if not found or len(found[1]) > _MAX_WRITTEN_HOST:
        raise ValueError("it is not a plain URL")
    name = ada_url.URL(found[0]).hostname
    if name.startswith("["):
        address = ipaddress.IPv6Address(name[1:-1])
        return str(address.ipv4_mapped or address)
    written = unquote(found[1]).encode("idna").decode().lower().removesuffix(".")
    name = name.removesuffix(".")
    if re.fullmatch(r"\d+(?:\.\d+){3}", name):
        if re.search(r"(?:^|\.)0\d", written):
            raise ValueError("a leading zero is octal to some clients and decimal to others")
    elif written != name or not re.fullmatch(r"[\w-]+(?:\.[\w-]+)*", name):  # IDNA 2003 and 2008 differ over ß.
        raise ValueError("clients disagree about the name")
    return name
