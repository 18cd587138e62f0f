"""Servers on loopback: files over HTTP that can misbehave, a stand-in for the hub, and real S3."""

import contextlib
import gzip
import hashlib
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connected.add(self)
        try:
            super().handle()
        finally:
            self.server.connected.remove(self)

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.route, _, self.query = self.path.partition("?")
        self.server.app.handle(self)

    do_POST = do_DELETE = do_HEAD = do_CONNECT = do_GET

    def reply(self, content, status=200, headers=None, cut=None):
        headers = headers or {}
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[:cut])
        self.close_connection |= cut is not None

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


@contextlib.contextmanager
def serving(app, tls=None):
    """Serve `app.handle`. Set `app.url`, and `app.connected` to the connections that are open."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.app, app.url = app, f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.connected = app.connected = set()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield app
        finally:
            server.shutdown()


class Files:
    """An object store. `cuts` gives, for each of the next replies, the length at which it breaks off."""

    def __init__(self):
        self.files, self.requests, self.cuts = {}, [], []
        self.etags = self.ranges = True
        self.signature = None
        self.after_reply = lambda: None

    def put(self, name, content):
        self.files[f"/{name}"] = content
        return f"{self.url}/{name}?signature={self.signature or 'SECRET'}"

    def handle(self, request):
        self.requests.append(request.headers)
        if self.signature and request.query != f"signature={self.signature}":
            return request.reply(b"expired", 403)
        if request.route not in self.files:
            return request.reply(b"no such key", 404)
        content, status = self.files[request.route], 200
        headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'} if self.etags else {}
        if self.ranges:
            headers["Accept-Ranges"] = "bytes"
            # Like some real stores, it ignores If-Range.
            if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or ""):
                start, stop = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
                content, status = content[start:stop], 206
        cut = self.cuts.pop(0) if self.cuts else None
        self.after_reply()
        return request.reply(content, status, headers, cut)


@dataclass
class Fault:
    """How one reply differs from a proper one."""

    #: What marks the body's end: "length", "chunked" or "close".
    framing: str = "length"
    #: The connection breaks after this fraction of the body.
    cut: float | None = None
    #: An error status, sent in place of the file.
    status: int | None = None
    headers: dict = field(default_factory=dict)
    #: The file is replaced by other bytes, from this reply on.
    replaces: bool = False
    gzips: bool = False
    ignores_range: bool = False
    #: It serves at most this many bytes of a range, and says so.
    most: int | None = None
    hides_total: bool = False
    #: It serves a range that starts this much earlier, and says so.
    early: int = 0
    #: Its body starts this much earlier than it says, or later if this is negative.
    surplus: int = 0


class Unreliable:
    """Serves one file at every path. Each reply has the next of `faults`, and then has the fault `always`."""

    def __init__(self, content, faults=(), always=None, etag="strong"):
        self.content, self.faults, self.always, self.etag = content, iter(faults), always or Fault(), etag
        self.requests, self.version = [], 0

    def handle(self, request):
        self.requests.append(request.headers)
        fault = next(self.faults, self.always)
        if fault.status:
            return request.reply(b"not now", fault.status, fault.headers)
        self.version += fault.replaces
        body = self.content[:-9] + bytes(9) if self.version else self.content
        status, headers = 200, {"Accept-Ranges": "bytes"}
        headers |= {"strong": {"ETag": f'"{self.version}"'}, "weak": {"ETag": 'W/"0"'}, None: {}}[self.etag]
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")
        if asked and not fault.ignores_range:
            start, stop = max(int(asked[1]) - fault.early, 0), min(int(asked[2] or len(body)) + 1, len(body))
            if start >= stop:
                return request.reply(b"", 416)
            stop = min(stop, start + (fault.most or stop))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{'*' if fault.hides_total else len(body)}"
            status, body = 206, body[max(start - fault.surplus, 0) : stop]
        if fault.gzips:
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        if fault.framing == "length":
            headers["Content-Length"] = len(body)
        elif fault.framing == "chunked":
            chunks = [body[at : at + 5000] for at in range(0, len(body), 5000)]
            body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
            headers["Transfer-Encoding"] = "chunked"
        request.send_response(status)
        for name, value in (headers | fault.headers).items():
            request.send_header(name, value)
        request.end_headers()
        request.close_connection = fault.cut is not None or fault.framing == "close"
        return request.wfile.write(body if fault.cut is None else body[: int(fault.cut * len(body))])


class FakeHub:
    """Sends clients on to a store for each file, as the hub does.

    `refusals` maps "/api/", "/tree/" and "/org/" to the statuses and headers of their next replies.
    Its listing has a page for each file, and its description of the repository names none.
    """

    def __init__(self, store, content, knows_accept=True, name="model.safetensors"):
        self.store, self.content, self.knows_accept = store, content, knows_accept
        self.refusals, self.resolved, self.names = {}, 0, [name]
        self.routes = []

    def handle(self, request):
        self.routes.append(request.route)
        part = "/tree/" if "/tree/" in request.route else request.route[:5]
        if refusals := self.refusals.get(part):
            return request.reply(b"", *refusals.pop(0))
        if part == "/api/":
            return request.reply({"id": "org/model", "sha": "a" * 40})
        if part == "/tree/":
            page = int(request.query.partition("cursor=")[2] or 0)
            entry = {"type": "file", "path": self.names[page], "size": len(self.content), "oid": "c" * 40}
            more = {"Link": f'<{self.url}{request.route}?cursor={page + 1}>; rel="next"'}
            return request.reply([entry], 200, more if self.names[page + 1 :] else {})
        self.resolved += 1
        headers = {
            "X-Repo-Commit": "a" * 40,
            "X-Linked-Etag": hashlib.sha256(self.content).hexdigest(),
            "X-Linked-Size": len(self.content),
        }
        wants_description = "xet-fileinfo" in (request.headers["Accept"] or "") or not self.knows_accept
        if request.command == "HEAD" and wants_description:
            return request.reply({}, 200, headers | {"X-Xet-Hash": "b" * 64})
        address = f"{self.store.url}/blob?signature={self.store.signature}"
        return request.reply(b"", 302, headers | {"Location": address})


@contextlib.contextmanager
def running_s3(folder):
    """Run an S3 server with the bucket "models", point the AWS variables at it, and give a client."""
    fsspec = pytest.importorskip("fsspec")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, which `make test` installs where there is micromamba")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": "SECRET"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with contextlib.ExitStack() as stack:
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
    command = [
        "weed",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += [
        f"-dir={folder}",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=64",
        "-master.raftHashicorp",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": "SECRET",
            "DEFAULT_REGION": "us-east-1",
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            system = fsspec.filesystem("s3", skip_instance_cache=True)
            system.mkdir("models")
            yield system
        finally:
            server.kill()
