"""A developer's machine: a scratch HOME, and the `toolcrib` program run as a hook or to connect."""

import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.services import program

TOOLCRIB = [str(Path(sys.executable).with_name("toolcrib"))]


class Laptop:
    """`variables` are added to an environment that has nothing else of this machine's."""

    def __init__(self, home, command=TOOLCRIB, **variables):
        self.home, self.command = Path(home), command
        self.home.mkdir(parents=True, exist_ok=True)
        self.env = {"HOME": str(home), "PATH": "/usr/bin:/bin", **variables}

    def run(self, *words, input="", **variables):
        options = {"env": self.env | variables, "cwd": self.home, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([*self.command, *words], input=input, **options)

    def hook(self, client, payload, *options, **variables):
        return self.run("hook", client, *options, input=json.dumps(payload), **variables)

    def connect(self, *words, **variables):
        done = self.run("connect", *words, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def files(self):
        """Every file under HOME, with its content and its mode."""
        found = (path for path in self.home.rglob("*") if path.is_file())
        return {str(path.relative_to(self.home)): (path.read_bytes(), path.stat().st_mode) for path in found}

    def kept_hooks(self):
        return sorted(self.home.glob(".config/toolcrib/outages/*/[0-9]*"))


def tls_context(folder):
    """A server's context for 127.0.0.1, whose certificate is `cert.pem` in the folder."""
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
    command = [program("openssl"), "req", "-x509", *key, *subject, "-out", "cert.pem"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context


class StubGateway(ThreadingHTTPServer):
    """Gives each of `answers` in turn, and then the last again. One is (status, headers, body), or None for silence."""

    def __init__(self, *answers, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.received, self.closing = list(answers), [], threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stub = self.server
        stub.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        answer = stub.answers.pop(0) if len(stub.answers) > 1 else stub.answers[0]
        if answer is None:
            stub.closing.wait()
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
