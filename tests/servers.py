"""A small HTTP server on loopback, whose files can misbehave."""

import contextlib
import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.route, _, self.query = self.path.partition("?")
        self.server.app.handle(self)

    do_POST = do_DELETE = do_HEAD = do_GET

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
def serving(app):
    """Serve `app.handle`, and set `app.url`."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.app, app.url = app, f"http://127.0.0.1:{server.server_port}"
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
