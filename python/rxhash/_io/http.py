"""Proves that the replies to HTTP(S) requests are pieces of one unchanged object, and all of it."""

from __future__ import annotations

import contextlib
import http.client
import re
import threading
import urllib.parse
import zlib
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import urllib3

from .._base.text import label_of
from .._errors import TransferError
from .connections import BUSY, Attempts, Connections, Setback, cause_of, discard
from .inputs import STEP, Input, Reader, UnprovedEndError
from .tar import GZIP_MAGIC, Gunzip

_EXPIRED = (400, 401, 403, 410)
#: Stores repeat whatever Content-Encoding an upload gave them. These values leave the bytes as they are.
_NO_ENCODING = {"", "identity", "none", "binary", "utf-8", "utf8", "aws-chunked"}
_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})/(?:(\d{1,20})|\*)")


def _validator(headers: Mapping[str, str]) -> str | None:
    """What proves that a later reply is of the same bytes. A weak ETag or a fresh date does not."""
    if (etag := headers.get("ETag")) and not etag.startswith("W/"):
        return etag
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if parsedate_to_datetime(headers["Last-Modified"]) < parsedate_to_datetime(headers["Date"]):
            return headers["Last-Modified"]
    return None


def _encoding(headers: Mapping[str, str]) -> str:
    """How the body was compressed, or nothing if it is the object's own bytes."""
    names = headers.get("Content-Encoding", "").lower().replace("x-gzip", "gzip").split(",")
    if (transfer := headers.get("Transfer-Encoding", "").lower()) not in ("", "chunked", "identity"):
        names.append(f"transfer {transfer}")
    return ",".join(name.strip() for name in names if name.strip() not in _NO_ENCODING)


class _Version(NamedTuple):
    """What the first reply said about the object. Later replies must say the same."""

    validator: str | None
    etag: str | None
    encoding: str


class _Reply(NamedTuple):
    response: urllib3.BaseHTTPResponse
    #: The offset in the object at which the body stops, where that is known.
    stop: int | None

    @property
    def is_chunked(self) -> bool:
        return self.response.headers.get("Transfer-Encoding", "").lower() == "chunked"


class Url:
    """One remote object.

    Args:
        sign: Gives a fresh address when the last has expired.
        headers: Secret headers, which are sent to the address's own origin and to no other.
        immutable: Whether the address can only ever name these bytes.
        connections: A pool to share, which its owner closes. By default the object has its own.
    """

    def __init__(
        self,
        address: str,
        label: str | None = None,
        *,
        sign: Callable[[], str] | None = None,
        headers: Mapping[str, str] | None = None,
        size: int | None = None,
        immutable: bool = False,
        connections: Connections | None = None,
    ) -> None:
        self.label = label or label_of(address)
        self._address, self._sign, self._secrets = address, sign, dict(headers or {})
        #: Where the address last redirected to. Ranges go straight there, since a hub limits its redirects.
        self._target = address
        self._connections, self._owns_connections = connections or Connections(), connections is None
        self._lock, self.closed = threading.Lock(), self._connections.closed
        self._version: _Version | None = None
        self._immutable, self._takes_ranges = immutable, False
        self.known_size = size

    def fail(self, cause: str, remedy: str = "Try again.") -> TransferError:
        return TransferError(f"{self.label}: {cause}. {remedy}")

    def _changed(self) -> TransferError:
        return self.fail("the object changed while it was being read", "Wait until its writer has finished.")

    def _unusable(self, cause: str) -> TransferError:
        return self.fail(cause, "Download the file first.")

    @property
    def can_resume(self) -> bool:
        """Whether bytes from several replies can be put together."""
        return self._immutable or bool(self._version and self._version.validator)

    @property
    def has_answered(self) -> bool:
        return self._version is not None

    def _send(self, headers: Mapping[str, str]) -> urllib3.BaseHTTPResponse:
        with self._lock:
            address, target = self._address, self._target
        try:
            response, reached = self._connections.get(target, self.label, headers, address, self._secrets)
        except Setback:
            self._move(target, address)
            raise
        if response.status < 300:
            self._move(target, reached)
            return response
        discard(response)
        status = response.status
        cause = f"the server answered {status} {http.client.responses.get(status, '')}".rstrip()
        if status in BUSY:
            raise Setback(cause, response.headers)
        if target != address:
            self._move(target, address)
        elif status in _EXPIRED and self._sign:
            with self._lock:
                if self._address == address:  # Otherwise another thread has renewed it.
                    self._address = self._target = self._sign()
        elif status == 416:
            raise self.fail(cause)
        else:
            raise self.fail(cause, "Check the address, your access, and that the link has not expired.")
        raise Setback(cause)

    def _move(self, old: str, new: str) -> None:
        with self._lock:
            if self._target == old:
                self._target = new

    def _extent(self, response: urllib3.BaseHTTPResponse, start: int) -> tuple[int | None, int | None]:
        """Where a body that must begin at `start` stops, and the object's size, as the headers give them."""
        length, stated = response.length_remaining, response.headers.get("Content-Range")
        if response.status == 200 and start:
            raise self._unusable("the server does not serve byte ranges")
        if response.status == 200 and stated is None:
            return length, length
        if response.status not in (200, 206):
            raise self.fail("the server sent no whole file")
        if not (match := _RANGE.fullmatch((stated or "").strip())) or int(match[1]) != start:
            raise self._unusable("the server sent another range than the one that was asked for")
        stop, size = int(match[2]) + 1, int(match[3]) if match[3] else self.known_size
        if size is None:
            raise self._unusable("the server sent a range, and does not say how long the whole file is")
        if not start < stop <= size or length not in (None, stop - start):
            raise self.contradiction()
        return stop, size

    def contradiction(self) -> TransferError:
        return self._unusable("the length of the server's reply contradicts its headers")

    def _accept(self, response: urllib3.BaseHTTPResponse, start: int, is_ranged: bool) -> _Reply:
        headers = response.headers
        found = _Version(_validator(headers), headers.get("ETag"), _encoding(headers))
        # Only a whole body can be unpacked, so only a request for the whole may be answered with gzip.
        is_whole = response.status == 200 and not is_ranged
        with self._lock:
            first = self._version or found._replace(encoding="gzip" * (is_whole and found.encoding == "gzip"))
            if found.encoding != first.encoding:
                raise self._unusable("the server compressed its reply in a way that hides the file's bytes")
            if first.validator and found[:2] != first[:2]:
                raise self._changed()
            stop, size = self._extent(response, start)
            if size is not None and self.known_size not in (size, None):
                raise self._changed()
            if self._version is None:
                self._version = first
                self._takes_ranges = response.status == 206 or headers.get("Accept-Ranges") == "bytes"
            self.known_size = self.known_size if size is None else size
            return _Reply(response, self.known_size if stop is None else stop)

    def request(self, start: int, stop: int | None) -> _Reply:
        """A reply whose body starts at `start`, of the same object as every earlier one."""
        headers = {}
        if start or stop:
            headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
            if self._version and self._version.validator:
                headers["If-Range"] = self._version.validator
        response = self._send(headers)
        try:
            return self._accept(response, start, bool(headers))
        except BaseException:
            discard(response)
            raise

    @property
    def size(self) -> int:
        assert self.known_size is not None
        return self.known_size

    def read(self, offset: int, len: int, /) -> bytes:
        pieces = []
        with contextlib.closing(Download(self, offset, offset + len)) as download:
            while piece := download.read(len):
                pieces.append(piece)
        return b"".join(pieces)

    def check_unchanged(self) -> None:
        """Each reply has been checked as it came."""

    def close(self) -> None:
        """Close its connections, unless they are shared."""
        if self._owns_connections:
            self._connections.close()

    def opened(self) -> Input:
        """The object as a stream. Closing that also closes this object."""
        with contextlib.ExitStack() as owned:
            download = owned.enter_context(contextlib.closing(Download(self)))
            # This runs first, since a reply can't be closed while another thread waits for its bytes.
            owned.callback(self.close)
            download.connect()
            name = urllib.parse.unquote(urllib.parse.urlsplit(self._address).path)
            reader = Reader(download, self.label, self.known_size)
            if self._version and self._version.encoding and not _is_own_gzip(name, reader):
                opened = Input(name, Reader(Gunzip(reader), self.label))
            else:
                is_file = self._takes_ranges and self.can_resume and self.known_size is not None
                opened = Input(name, reader, self if is_file else None)
            opened.resources = owned.pop_all()
            return opened


def _is_own_gzip(name: str, reader: Reader) -> bool:
    """Some servers call a `.gz` file gzip-encoded as it is, and others compress it a second time."""
    with contextlib.suppress(zlib.error):
        inside = zlib.decompressobj(31).decompress(reader.peek(1 << 16), 2)
        return name.lower().endswith((".gz", ".tgz")) and inside != GZIP_MAGIC
    return False


class Download:
    """A range of a remote object as a stream, from as many replies as it takes."""

    def __init__(self, url: Url, start: int = 0, stop: int | None = None) -> None:
        self._url, self._start, self._position, self._stop = url, start, start, stop
        self._reply: _Reply | None = None

    def _end(self) -> int | None:
        return self._url.known_size if self._stop is None else self._stop

    def _receive(self, reply: _Reply, most: int) -> bytes:
        try:
            # `read` would throw away the chunks that it has gathered when a later one breaks off.
            return reply.response.read1(most) if reply.is_chunked else reply.response.read(most)
        except urllib3.exceptions.HTTPError as error:
            cause = cause_of(error)
        if cause == "IncompleteRead":
            raise self._ended_early()
        raise Setback(f"the transfer broke after {self._position:,} bytes ({cause})")

    def _ended_early(self) -> Setback:
        whole = "" if (end := self._end()) is None else f" of {end:,}"
        return Setback(f"the transfer ended early, after {self._position:,}{whole} bytes")

    def _body_ended(self, reply: _Reply) -> None:
        """Judge a body that ended before any offset at which it was known to stop."""
        if reply.stop is not None:
            raise self._url.contradiction() if reply.is_chunked else self._ended_early()
        if not reply.is_chunked:
            raise UnprovedEndError(
                f"{self._url.label}: the server does not say how long the file is, so a transfer that broke "
                "would look whole. Download the file first."
            )
        self._stop = self._position  # The last chunk is marked as the last.

    def _attempt(self, most: int) -> bytes:
        reply = self._reply = self._reply or self._url.request(self._position, self._stop)
        most = min([most, *(end - self._position for end in (reply.stop, self._end()) if end is not None)])
        if not most:
            return b""
        if not (data := self._receive(reply, most)):
            self._body_ended(reply)
        elif self._position + len(data) == reply.stop:
            # A body with no length of its own may run on, and then its bytes are not those of its range.
            with contextlib.suppress(Setback):
                if reply.response.length_remaining is None and self._receive(reply, 1):
                    raise self._url.contradiction()
            self.close()
        self._position += len(data)
        return data

    def _persist(self, most: int) -> bytes:
        attempts, cause = None, "the server sent only a part of it"
        while True:
            if self._reply is None and self._position > self._start and not self._url.can_resume:
                raise self._url.fail(f"{cause}, and the server gives no ETag by which to resume it")
            try:
                return self._attempt(most)
            except Setback as error:
                setback, cause = error, str(error)
            self.close()
            attempts = attempts or Attempts(self._url.label, self._url.closed, self._url.has_answered)
            attempts.wait(setback)

    def connect(self) -> None:
        """Fetch the headers, so that the object's size is known if the server gives it."""
        self._persist(0)

    def read(self, most: int) -> bytes:
        return b"" if self._position == self._end() else self._persist(min(most, STEP))

    def close(self) -> None:
        if self._reply is not None:
            discard(self._reply.response)
            self._reply = None
