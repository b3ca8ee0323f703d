"""An HTTP server that serves an OpenAPI description, records each other request as it came, and answers as told."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

DROP = "drop the connection"


def description(paths, **rest):
    return {"openapi": "3.0.3", "info": {"title": "Shop", "version": "1"}, "paths": paths, **rest}


def parameter(name, location, schema=None, **rest):
    return {"name": name, "in": location, "schema": schema or {"type": "string"}, **rest}


def body(media_type, schema, **rest):
    return {"required": True, "content": {media_type: {"schema": schema, **rest}}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        api = self.server.api
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(method=self.command, target=self.path, headers=self.headers, body=sent)
        if self.path.partition("?")[0] == "/openapi.json":
            api.downloads.append(request)
            answer = 200, {"Content-Type": "application/json"}, json.dumps(api.description).encode()
        elif self.path.startswith("/.well-known/"):  # Few REST APIs publish OAuth metadata.
            answer = 404, {}, b""
        else:
            api.requests.append(request)
            answer = api.answers.pop(0) if api.answers else (200, {"Content-Type": "application/json"}, b'{"ok":true}')
        if answer == DROP:
            self.close_connection = True
            return
        status, headers, content = answer
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextmanager
def rest_api(served=None):
    """Put `(status, headers, body)` or DROP in `answers` to decide the next ones."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.api = SimpleNamespace(url=url, description=served, requests=[], downloads=[], answers=[])
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.api
        finally:
            server.shutdown()
