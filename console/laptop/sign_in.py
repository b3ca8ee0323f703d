"""Get a personal key: the person consents in a browser, which brings a code back to a port on loopback."""

import base64
import hashlib
import json
import secrets
import socket
import threading
import webbrowser
from http.server import BaseHTTPRequestHandler
from queue import Empty, SimpleQueue
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from console.laptop import Failure, outages, transport

WAIT_SECONDS = 600
# With no icon named, a browser would ask for one after the listener has gone.
_PAGE_START = '<!doctype html><html lang="en"><title>Toolcrib</title><link rel="icon" href="data:,"><p>'


class _Listener(ThreadingTCPServer):
    """Waits for the browser. It has threads because browsers open connections on which they send nothing."""

    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Callback)
        self.state = secrets.token_urlsafe(32)
        self.answers: SimpleQueue[dict[str, str]] = SimpleQueue()


class _Callback(BaseHTTPRequestHandler):
    server: _Listener

    def do_GET(self) -> None:
        answer = dict(parse_qsl(urlsplit(self.path).query))
        if not secrets.compare_digest(answer.get("state", "").encode(), self.server.state.encode()):
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        outcome = "You allowed this machine." if answer.get("code") else "You denied the sign-in. Nothing was changed."
        self.wfile.write(f"{_PAGE_START}{outcome} You can close this page, and return to your terminal.\n".encode())
        self.server.answers.put(answer)

    def log_message(self, *_: object) -> None:
        """Log nothing, since a request's line has the code."""


def get_key(address: transport.Address) -> str:
    """Sign the person in, and return their new key."""
    verifier = secrets.token_urlsafe(48)
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    with _Listener() as listener:
        query = {"port": listener.server_address[1], "state": listener.state, "code_challenge": challenge}
        page = f"{address.url}/oauth/connect?{urlencode(query | {'machine': socket.gethostname()})}"
        print(f"Sign in with a browser on this machine. If none opens, go to:\n  {page}", flush=True)
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()  # It may wait for the browser.
        try:
            code = listener.answers.get(timeout=WAIT_SECONDS).get("code")
        except Empty:
            raise Failure("Nobody signed in. With no browser here, set TOOLCRIB_KEY to a personal key.") from None
        finally:
            listener.shutdown()
    if not code:
        raise Failure("The sign-in was denied, so nothing was changed.")
    body = json.dumps({"code": code, "code_verifier": verifier}).encode()
    answer = transport.post(address, "/oauth/connect/key", body, 30)
    if answer.status != 200:
        raise Failure(outages.explain(answer, address))
    issued = json.loads(answer.body)
    print(f"Signed in as {issued['person']}, acting as the agent {issued['agent']}.")
    return str(issued["key"])
