"""Two servers that act as a release page and its storage do: redirects, signed URLs, ranges and cuts."""

import hashlib
import re
import ssl
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass
class Host:
    folder: Path
    url: str = ""
    storage_url: str = ""
    busy: list = field(default_factory=list)  # a Retry-After for each of the next requests
    cut_after_bytes: int | None = None  # of every answer
    front_requests: list = field(default_factory=list)  # the headers of each
    storage_requests: list = field(default_factory=list)
    statuses: list = field(default_factory=list)  # that the storage gave
    signed: dict = field(default_factory=dict)  # each signature is good for one request
    answers: dict = field(
        default_factory=dict
    )  # for a path, the status, body and headers of its next requests


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body[: self.server.host.cut_after_bytes] if status in (200, 206) else body)

    def log_message(self, *_):
        pass


class _Front(_Handler):
    def do_GET(self):
        host = self.server.host
        host.front_requests.append(self.headers)
        path = host.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if host.answers.get(self.path):
            status, body, headers = host.answers[self.path].pop(0)
            self.answer(status, body, **headers)
        elif host.busy:
            self.answer(429, Retry_After=host.busy.pop(0))
        elif path.is_dir():
            links = "".join(f'<a href="{file.name}">{file.name}</a>' for file in path.iterdir())
            self.answer(200, links.encode(), Content_Type="text/html")
        elif path.is_file():
            # As on GitHub, the stored file's URL does not hold its name.
            signature = f"sig=a%2Bb%3D{len(host.front_requests)}"
            host.signed[signature] = path
            self.answer(302, Location=f"{host.storage_url}/blob?{signature}")
        else:
            self.answer(404)


class _Storage(_Handler):
    def do_GET(self):
        host = self.server.host
        host.storage_requests.append(self.headers)
        path = host.signed.pop(urlsplit(self.path).query, None)
        data = path.read_bytes() if path else b""
        tag = f'"{hashlib.sha256(data).hexdigest()[:16]}"'
        start = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if path is None or "Authorization" in self.headers:
            status, body, headers = 403, b"", {}
        elif self.headers.get("If-None-Match") == tag:
            status, body, headers = 304, b"", {}
        elif start and self.headers.get("If-Range", tag) == tag:
            last = min(int(start[2] or len(data)), len(data) - 1)
            status, body = 206, data[int(start[1]) : last + 1]
            headers = {"Content_Range": f"bytes {start[1]}-{last}/{len(data)}"}
        else:
            status, body, headers = 200, data, {}
        host.statuses.append(status)
        self.answer(status, body, ETag=tag, **headers)


def self_signed(folder):
    """One file with a key and a certificate for the loopback's names."""
    path = folder / "loopback.pem"
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", path)
    names = ("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1")
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", path], check=True, capture_output=True)
    return path


@contextmanager
def redirecting(folder, certificate=None):
    host = Host(folder)
    front, storage = (ThreadingHTTPServer(("127.0.0.1", 0), handler) for handler in (_Front, _Storage))
    scheme = "https" if certificate else "http"
    host.url = f"{scheme}://127.0.0.1:{front.server_port}"
    host.storage_url = f"{scheme}://localhost:{storage.server_port}"
    for server in (front, storage):
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.host = host
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    try:
        yield host
    finally:
        for server in (front, storage):
            server.shutdown()
            server.server_close()
