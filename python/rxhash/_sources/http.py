"""HTTP(S) downloads that resume, and that notice a short body or a changed object.

A URL may be signed, so it is never put into a message, and no exception that holds it is chained.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import http.client
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from .. import _native
from .._errors import TransferError
from .._text import printable, redacted
from .reader import Reader
from .streams import Opened

TIMEOUT = 60
#: Attempts in a row that may bring no new byte.
ATTEMPTS = 4
_BUSY = (408, 429, 500, 502, 503, 504)
_EXPIRED = (400, 401, 403, 410)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _opener() -> urllib.request.OpenerDirector:
    """urllib's usual handlers, less those that would follow a redirect to a local file or to FTP."""
    request, opener = urllib.request, urllib.request.OpenerDirector()
    for handler in (
        request.ProxyHandler,
        request.HTTPRedirectHandler,
        request.HTTPErrorProcessor,
        request.HTTPDefaultErrorHandler,
        request.UnknownHandler,
    ):
        opener.add_handler(handler())
    opener.add_handler(request.HTTPHandler())
    opener.add_handler(request.HTTPSHandler(context=_tls()))
    return opener


def _validator(headers: Any) -> str | None:
    """What proves that a later reply is of the same bytes. A weak ETag or a fresh date does not."""
    if (etag := headers["ETag"]) and not etag.startswith("W/"):
        return str(etag)
    with contextlib.suppress(TypeError, ValueError):
        if parsedate_to_datetime(headers["Last-Modified"]) < parsedate_to_datetime(headers["Date"]):
            return str(headers["Last-Modified"])
    return None


def _cause(error: BaseException) -> str:
    reason = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
    return str(reason.strerror) if isinstance(reason, OSError) and reason.strerror else type(reason).__name__


class _Retry(Exception):
    """A failure that may pass."""


class Url:
    """One remote object. `sign` gives a fresh address when the last has expired."""

    def __init__(
        self,
        address: str,
        label: str | None = None,
        *,
        sign: Callable[[], str] | None = None,
        headers: Mapping[str, str] | None = None,
        size: int | None = None,
        immutable: bool = False,
    ) -> None:
        self.label = label or printable(redacted(re.split("[?#]", address)[0]))
        self._address, self._sign, self._headers = address, sign, dict(headers or {})
        self._size, self._seen = size, False
        self.validator: str | None = None
        self.takes_ranges, self.immutable = False, immutable

    def fail(self, cause: str, remedy: str = "Try again.") -> TransferError:
        return TransferError(f"{self.label}: {cause}. {remedy}")

    def _send(self, headers: dict[str, str]) -> Any:
        try:
            parts = urllib.parse.urlsplit(self._address)
            plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            request = urllib.request.Request(
                urllib.parse.quote(plain, safe="%/:=&?~#+!$,;'@()*[]"), headers=headers
            )
            secrets = dict(self._headers)
            if parts.username is not None:
                login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
                secrets["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
            for name, value in secrets.items():
                request.add_unredirected_header(name, value)
            return _opener().open(request, timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            error.close()
            cause = f"the server answered {error.code} {http.client.responses.get(error.code, '')}".rstrip()
            if error.code in _EXPIRED and self._sign:
                self._address = self._sign()
            elif error.code not in _BUSY:
                raise self.fail(
                    cause, "Check the address, your access, and that the link has not expired."
                ) from None
            raise _Retry(cause) from None
        except (ValueError, http.client.InvalidURL):
            raise self.fail("this is not a valid URL", "Check the address.") from None
        except (OSError, http.client.HTTPException) as error:
            raise _Retry(f"the request failed ({_cause(error)})") from None

    def request(self, start: int, stop: int | None) -> Any:
        """A response whose body starts at `start`, of the same object as every earlier one."""
        headers = {"User-Agent": f"rxhash/{_native.VERSION}", "Accept-Encoding": "identity"}
        if partial := bool(start or stop):
            headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
            headers |= {"If-Range": self.validator} if self.validator else {}
        response = self._send(headers)
        validator, size = _validator(response.headers), response.length
        if response.status == 206:
            match = re.fullmatch(r"bytes (\d{1,20})-\d+/(\d{1,20})", response.headers["Content-Range"] or "")
            is_placed, size = bool(match and int(match[1]) == start), int(match[2]) if match else None
        else:
            is_placed = response.status == 200 and not start
        if not self._seen:
            self.validator, self._size, self._seen = validator, self._size or size, True
            self.takes_ranges = response.status == 206 or response.headers["Accept-Ranges"] == "bytes"
        if (self.validator and validator != self.validator) or (is_placed and self._size not in (size, None)):
            response.close()
            raise self.fail(
                "the object changed while it was being read", "Wait until its writer has finished."
            )
        if not is_placed:
            response.close()
            raise self.fail(
                "the server does not serve byte ranges" if partial else "the server sent no whole file"
            )
        return response

    @property
    def size(self) -> int:
        assert self._size is not None
        return self._size

    def end(self, stop: int | None) -> int | None:
        return stop or self._size

    def read(self, offset: int, len: int, /) -> bytes:
        if not len:
            return b""
        with contextlib.closing(Download(self, offset, offset + len)) as download:
            out = bytearray(len)
            Reader(download, self.label).readinto(memoryview(out))
            return bytes(out)

    def check_unchanged(self) -> None:
        """Each response has been checked as it came."""

    def opened(self) -> Opened:
        download = Download(self)
        download.readinto(memoryview(bytearray()))  # Connects, so that the size is known.
        file = self if self.takes_ranges and self.validator and self._size is not None else None
        name = urllib.parse.unquote(urllib.parse.urlsplit(self._address).path)
        return Opened(name, Reader(download, self.label, self._size), file, download)


class Download:
    """A range of a remote object as a stream."""

    def __init__(self, url: Url, start: int = 0, stop: int | None = None) -> None:
        self._url, self._start, self._position, self._stop = url, start, start, stop
        self._response: Any = None

    def _attempt(self, out: memoryview) -> int:
        if self._response is None:
            self._response = self._url.request(self._position, self._stop)
        end = self._url.end(self._stop)
        try:
            count: int = self._response.readinto(out if end is None else out[: end - self._position])
        except (OSError, http.client.HTTPException) as error:
            raise _Retry(f"the transfer broke after {self._position:,} bytes ({_cause(error)})") from None
        if len(out) and not count and end is not None:
            raise _Retry(f"the transfer ended early, after {self._position:,} of {end:,} bytes")
        return count

    def readinto(self, out: memoryview) -> int:
        if self._position == self._url.end(self._stop):
            return 0
        for attempt in range(ATTEMPTS):
            try:
                count = self._attempt(out)
            except _Retry as retry:
                self.close()
                cause = str(retry)
                if self._position > self._start and not (self._url.validator or self._url.immutable):
                    raise self._url.fail(
                        f"{cause}, and the server gives no ETag by which to resume it"
                    ) from None
                time.sleep(0.2 * attempt * (attempt < ATTEMPTS - 1))
            else:
                self._position += count
                return count
        raise self._url.fail(cause, "Check the address and the network, then try again.")

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None
