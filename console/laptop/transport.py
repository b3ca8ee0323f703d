"""One POST to the gateway, within a time limit. It follows no redirect and uses no proxy."""

import _thread
import os
import socket

from console.laptop import TYPE_CHECKING, Failure

if TYPE_CHECKING:
    from collections.abc import Callable
    from io import BufferedIOBase
    from typing import TypeVar

    T = TypeVar("T")

CONNECT_SECONDS = 5
MAX_ANSWER_BYTES = 1024 * 1024


class Outage(Failure):
    """The gateway cannot be reached, does not answer in time, or says that it is unavailable."""


class Answer:
    """An HTTP response. The names of its headers are in lower case."""

    def __init__(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body

    @property
    def real_status(self) -> int:
        """The status, or that of the error behind a denial, which has to come with 200."""
        error = self.headers.get("toolcrib-error", "")
        return int(error) if error.isdecimal() else self.status


class Address:
    """The gateway's address. `ca_file` has the certificates to trust in place of the system's."""

    def __init__(self, url: str, ca_file: str = "") -> None:
        scheme, _, rest = url.strip().rstrip("/").removesuffix("/mcp").partition("://")
        self.authority, slash, path = rest.partition("/")
        self.path, self.is_secure, self.ca_file = slash + path, scheme.lower() == "https", ca_file
        self.url = f"{scheme.lower()}://{self.authority.lower()}{self.path}"
        host, colon, port = self.authority.rpartition(":")
        if not colon or self.authority.endswith("]"):
            host, port = self.authority, "443" if self.is_secure else "80"
        is_plain = rest.isascii() and rest.isprintable() and not set(rest) & set(" @?#\"'\\")
        if not (scheme.lower() in ("http", "https") and is_plain and host and port.isdecimal() and int(port) < 65536):
            raise Failure("The gateway's address must look like https://toolcrib.example.com.")
        self.host, self.port = host.strip("[]"), int(port)


def call_with_timeout(seconds: float, work: "Callable[[], T]") -> "T":
    """Return what `work` returns, or raise TimeoutError. A socket's own time-out would not cover a name's look-up."""
    results: list[T] = []
    errors: list[Exception] = []
    done = _thread.allocate_lock()
    done.acquire()

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)
        done.release()

    _thread.start_new_thread(run, ())
    if not done.acquire(timeout=max(seconds, 0)):
        raise TimeoutError
    if errors:
        raise errors[0]
    return results[0]


def post(address: Address, path: str, body: bytes, seconds: float, key: str = "") -> Answer:
    """Send JSON, and return the answer. Raise Outage, or Failure for an error that is not temporary."""
    head = f"POST {address.path}{path} HTTP/1.1\r\nHost: {address.authority}\r\nUser-Agent: toolcrib\r\n"
    head += f"Authorization: Bearer {key}\r\n" if key else ""
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    try:
        answer = call_with_timeout(seconds, lambda: _exchange(address, head.encode() + body, seconds))
    except TimeoutError:
        raise Outage(f"Toolcrib at {address.url} did not answer in time.") from None
    except OSError as error:
        if type(error).__name__ in ("SSLError", "SSLCertVerificationError"):  # `ssl` may not have been imported.
            raise Failure(f"No secure connection to {address.url} could be made: {error}") from None
        raise Outage(f"Toolcrib at {address.url} cannot be reached: {error.strerror or error}.") from None
    except (ValueError, IndexError):
        raise Failure(f"The answer from {address.url} is not valid HTTP.") from None
    if answer.real_status in (502, 503, 504):
        raise Outage(f"Toolcrib at {address.url} is unavailable (HTTP {answer.real_status}).")
    return answer


def _exchange(address: Address, request: bytes, seconds: float) -> Answer:
    with _connect_securely(address) if address.is_secure else _connect(address) as connection:
        connection.settimeout(seconds + 1)
        try:
            connection.sendall(request)
        except ConnectionError:
            pass  # A server that refuses a request early stops reading it, and its answer says why.
        with connection.makefile("rb") as stream:
            return _read_answer(stream)


def _connect(address: Address) -> socket.socket:
    # A host given as bytes spares the import of the IDNA codec.
    return socket.create_connection((address.host.encode(), address.port), CONNECT_SECONDS)  # type: ignore[arg-type]


def _connect_securely(address: Address) -> socket.socket:
    import ssl

    def connect(**trusted: str) -> socket.socket:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not trusted:
            context.load_default_certs()
        else:
            try:
                context.load_verify_locations(**trusted)
            except OSError as error:
                raise Failure(f"The certificates in {address.ca_file} cannot be read: {error.strerror}.") from None
        plain = _connect(address)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(plain, server_hostname=address.host.encode())

    if address.ca_file:
        return connect(cafile=address.ca_file)
    # OpenSSL reads one certificate from the system's folder, but parses all of its bundle, which is far slower.
    folder = ssl.get_default_verify_paths().capath
    if folder and os.listdir(folder):
        try:
            return connect(capath=folder)
        except ssl.SSLCertVerificationError:
            pass
    return connect()


def _read_answer(stream: "BufferedIOBase") -> Answer:
    if not (first := stream.readline(MAX_ANSWER_BYTES)):
        raise ConnectionError("it closed the connection")
    status, headers = int(first.split()[1]), {}
    while line := stream.readline(MAX_ANSWER_BYTES).strip():
        name, _, value = line.decode("latin-1").partition(":")
        headers[name.lower()] = value.strip()
    if headers.get("transfer-encoding", "").lower() == "chunked":
        body = b""
        while size := int(stream.readline(100).partition(b";")[0], 16):
            body += _read_exactly(stream, size + 2, MAX_ANSWER_BYTES - len(body))[:-2]
    elif "content-length" in headers:
        body = _read_exactly(stream, int(headers["content-length"]), MAX_ANSWER_BYTES)
    else:
        body = stream.read(MAX_ANSWER_BYTES)
    return Answer(status, headers, body)


def _read_exactly(stream: "BufferedIOBase", size: int, limit: int) -> bytes:
    if not 0 <= size <= limit:
        raise ValueError
    if len(data := stream.read(size)) < size:
        raise ConnectionError("it closed the connection")
    return data
