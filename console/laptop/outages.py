"""What the gateway said to do in an outage, and the hooks that are kept until it is back."""

import json
import os
import time
import zlib

from console.laptop import Failure, Json, payloads, stored, transport

MAX_HOOKS = 5000
MAX_BYTES = 64 * 1024 * 1024
SEND_SECONDS = 30
RETRY_SECONDS = 7 * 24 * 3600  # for a hook that the gateway fails on


class Gateway:
    """The hooks route at one address under one key, with what this machine remembers of it."""

    def __init__(self, address: transport.Address, key: str) -> None:
        self.address, self._key = address, key
        self._address_prefix = f"{zlib.crc32(address.url.encode()):08x}"
        name = f"{self._address_prefix}{zlib.crc32(key.encode()):08x}"
        self._allow_file = stored.path(f"outages/{name}.allow")
        self._folder = stored.path(f"outages/{name}")

    def post(self, client: str, body: bytes, seconds: float) -> transport.Answer:
        """Send a hook, and remember what the answer says about outages."""
        answer = transport.post(self.address, f"/api/v1/hooks/{client}", body, seconds, self._key)
        setting = answer.headers.get("toolcrib-on-outage")
        try:
            if setting == "deny" or answer.real_status == 401:
                stored.remove(self._allow_file)
            elif setting == "allow" and not self.allows_calls_in_outage():
                stored.write(self._allow_file, b"")
        except OSError:
            pass  # A home that cannot be written to cannot keep hooks either, so an outage denies.
        return answer

    def allows_calls_in_outage(self) -> bool:
        return os.path.exists(self._allow_file)

    def kept(self) -> list[str]:
        """Return the names of the kept hooks, oldest first. Each is TIME_ID_CLIENT_SIZE."""
        return _kept_in(self._folder)

    def take_over_kept(self) -> int:
        """Move the hooks that were kept for this address under other keys to this key. Return their number."""
        moved = 0
        for folder in _folders():
            if folder != self._folder and os.path.basename(folder).startswith(self._address_prefix):
                for name in _kept_in(folder):
                    os.makedirs(self._folder, 0o700, exist_ok=True)
                    try:
                        os.replace(f"{folder}/{name}", f"{self._folder}/{name}")
                    except FileNotFoundError:
                        continue  # Another process has just sent it.
                    moved += 1
        return moved

    def keep(self, client: str, payload: Json, *, ran: bool) -> bool:
        """Store a hook to send later. Return False if there is no room for it."""
        outage = {"id": os.urandom(16).hex(), "at": time.time(), "ran": ran}
        body = payloads.encode(payload | {"toolcrib": payload["toolcrib"] | {"outage": outage}})
        sizes = [int(name.rpartition("_")[2]) for name in self.kept()]
        if len(sizes) >= MAX_HOOKS or sum(sizes) + len(body) > MAX_BYTES or len(body) > payloads.MAX_BODY_BYTES:
            return False
        try:
            stored.make_folder()
            stored.write(f"{self._folder}/{time.time_ns():020}_{outage['id']}_{client}_{len(body)}", body)
        except OSError:
            return False
        return True

    def send_kept_in_background(self) -> None:
        """Send the kept hooks from a process that the application does not wait for."""
        if not self.kept() or os.fork():
            return
        try:
            os.setsid()
            nowhere = os.open(os.devnull, os.O_RDWR)
            for stream in (0, 1, 2):
                os.dup2(nowhere, stream)
            os.closerange(3, 256)
            self.send_kept()
        finally:
            os._exit(0)

    def send_kept(self) -> None:
        """Send the kept hooks in order, unless another process is doing so. Stop if the gateway takes no more."""
        import fcntl

        tried: set[str] = set()
        try:
            # This looks again after the lock is released, since a process that found it taken has left its hook to us.
            while set(self.kept()) - tried:
                with open(os.open(f"{self._folder}/.lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for name in [name for name in self.kept() if name not in tried]:
                        tried.add(name)
                        self._send(name)
        except (OSError, Failure):
            pass  # The next hook that is answered tries again.

    def _send(self, name: str) -> None:
        made, _, client, _ = name.split("_")
        with open(f"{self._folder}/{name}", "rb") as stream:
            status = self.post(client, stream.read(), SEND_SECONDS).real_status
        if status in (200, 400, 413, 422) or (status == 500 and time.time() - int(made) / 1e9 > RETRY_SECONDS):
            stored.remove(f"{self._folder}/{name}")
        elif status != 500:
            raise Failure(f"HTTP {status}")


def _folders() -> list[str]:
    """Return the folders of kept hooks, one for each address and key."""
    try:
        return [entry.path for entry in os.scandir(stored.path("outages")) if entry.is_dir()]
    except FileNotFoundError:
        return []


def _kept_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name[0].isdecimal())
    except OSError:
        return []


def count_kept() -> int:
    """Return the number of kept hooks, for every address and key."""
    return sum(len(_kept_in(folder)) for folder in _folders())


def explain(answer: transport.Answer, address: transport.Address) -> str:
    """Return a sentence about an answer that is an error."""
    if answer.status == 404:
        return f"{address.url} answered HTTP 404. Check the address, and that the gateway's version has hooks."
    if 300 <= answer.status < 400:
        return f"The gateway's address redirects (HTTP {answer.status}), and a key never follows a redirect."
    try:
        detail = str(json.loads(answer.body)["detail"])[:500]
    except (ValueError, LookupError, TypeError):
        detail = ""
    return f"The gateway answered HTTP {answer.real_status}. {detail}".strip()
