"""The gateway's address and the key, from the environment or from what `connect` stored."""

import json
import os

from console.laptop import Failure, Json
from console.laptop.transport import Address


def path(name: str = "") -> str:
    """Return the path of one of our files. It depends on HOME alone, since applications hide other variables."""
    return os.path.join(os.path.expanduser("~/.config/toolcrib"), name)


def make_folder() -> None:
    """Make our folder, and have git ignore all that it will hold: many people keep ~/.config in a repository."""
    if not os.path.exists(path(".gitignore")):
        write(path(".gitignore"), b"*\n")


def write(file: str, content: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, so that no reader sees a part of it."""
    folder, name = os.path.split(file)
    os.makedirs(folder, 0o700, exist_ok=True)
    draft = os.path.join(folder, f".{name}.{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.chmod(draft, mode)
        os.replace(draft, file)
    except OSError:
        remove(draft)
        raise


def remove(file: str) -> None:
    """Delete a file, if it exists."""
    try:
        os.unlink(file)
    except FileNotFoundError:
        pass


def read(name: str) -> Json:
    """Return the object in one of our JSON files, which is empty if there is no such file."""
    try:
        with open(path(name), "rb") as stream:
            return dict(json.loads(stream.read()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError):
        raise Failure(f"{path(name)} cannot be read. Delete it, and run `toolcrib connect URL` again.") from None


def key_from_environment() -> str:
    key = os.environ.get("TOOLCRIB_KEY", "").strip()
    if not all(character.isascii() and (character.isalnum() or character in "_-") for character in key):
        raise Failure("TOOLCRIB_KEY has characters that no key has.")
    return key


def connection(url: str = "") -> tuple[Address, str]:
    """Return the address and the key for a hook. The stored key goes only to the address that it was stored for."""
    origin = "--url" if url else "TOOLCRIB_URL"
    url, key = url or os.environ.get("TOOLCRIB_URL", ""), key_from_environment()
    saved = read("connection.json")
    address = Address(url or saved["url"], os.environ.get("SSL_CERT_FILE", "")) if url or saved else None
    if address and address.url == saved.get("url"):
        key = key or saved["key"]
        address.ca_file = saved.get("ca_file") or address.ca_file
    if address and saved and not key:
        raise Failure(
            f"{origin} names {address.url}, but the stored key is for {saved['url']}. "
            f"Change {origin}, or run `toolcrib connect` with that address."
        )
    if not (address and key):
        raise Failure("Toolcrib is not set up here. Run `toolcrib connect URL`, or set TOOLCRIB_URL and TOOLCRIB_KEY.")
    return address, key
