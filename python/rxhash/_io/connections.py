"""Sends requests through urllib3, waits between attempts, and breaks off those that are no longer wanted.

A URL may be signed, so it is kept out of messages and logs. Errors are raised after the `except` block
has ended, because `raise ... from None` would still leave urllib3's error in `__context__`.
"""

from __future__ import annotations

import base64
import contextlib
import contextvars
import logging
import re
import socket
import ssl
import threading
import time
import urllib.parse
import urllib.request
import weakref
from collections.abc import Iterator, Mapping

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError, InvalidHeader

from .. import _native
from .._errors import TransferError

# Lets one thread break off the requests that other threads are waiting on.
#
# urllib3 can close only idle connections, so the classes here note each socket that it opens.


class _Sockets:
    """The sockets of one pool of connections."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def add(self, opened: socket.socket) -> None:
        with self._lock:
            self._open.add(opened)
        if self.closed.is_set():
            self.shut_down()

    def shut_down(self) -> None:
        """End every read and write, now and from now on. Each socket is still closed by its user."""
        self.closed.set()
        with self._lock:
            for each in self._open:
                # A TLS socket's own `shutdown` would remove the decryption from under a thread that reads.
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(each, socket.SHUT_RDWR)


#: Where new sockets are noted. It is set only while a thread sends one of rxhash's requests.
_current: contextvars.ContextVar[_Sockets] = contextvars.ContextVar("sockets")


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        opened = super()._new_conn()
        # TLS takes the socket over before its handshake, so a duplicate stands in until that is done.
        _current.get().add(self._connecting.enter_context(opened.dup()))
        return opened

    def connect(self) -> None:
        with contextlib.ExitStack() as self._connecting:
            super().connect()
            # Through an HTTPS proxy, urllib3 wraps the socket in an object of its own.
            _current.get().add(getattr(self.sock, "socket", self.sock))


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


_POOL_CLASSES = {"http": _Pool, "https": _SecurePool}


TIMEOUT = 60
#: Attempts in a row that may bring no new byte. Their pauses add up to 1.5 s.
ATTEMPTS = 4
#: As many, for a server that has answered and so is no wrong address. Their pauses add up to 23.5 s.
ATTEMPTS_IN_OUTAGE = 8
BACKOFF = 0.25
_LONGEST_PAUSE = 8
#: Attempts that have taken this many seconds were slow to fail, and have ridden out an outage already.
_OUTAGE = 60
#: The longest wait, in seconds, that a server may ask for. The hub counts requests over five minutes.
MAX_WAIT = 300
MAX_REDIRECTS = 10
#: The statuses of a server that may answer if it is asked again.
BUSY = (408, 429, 500, 502, 503, 504)
#: Idle connections that are kept for one host. This is more than the ranges that are fetched at once.
_POOL = 32
_URL_PUNCTUATION = "%/:=&?~#+!$,;'@()*[]"

# urllib3 logs whole URLs. These filters drop its records about our requests, and about no others.
for _module in ("connection", "connectionpool", "poolmanager"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _: _current.get(None) is None)


@contextlib.contextmanager
def _sending(through: _Sockets) -> Iterator[None]:
    token = _current.set(through)
    try:
        yield
    finally:
        _current.reset(token)


def refuse_if_closed(closed: threading.Event, label: str) -> None:
    if closed.is_set():
        raise TransferError(f"{label}: it was closed while it was being read. Open it again.")


class Setback(Exception):
    """A failure that may pass. `headers` are those of the reply, if there was one."""

    def __init__(self, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.headers = headers


class GaveUpError(TransferError):
    """Every attempt met a setback."""


class Attempts:
    """The tries at one step. urllib3's `Retry` counts them and times the pauses.

    It is not handed to urllib3's request, so that a body that breaks off shares one count with a
    refused connection, and so that the body of an error reply, which may be endless, is never read.
    """

    def __init__(self, label: str, closed: threading.Event | None = None, has_answered: bool = False) -> None:
        """Setting `closed` ends a pause at once, with an error. `has_answered` is about earlier steps."""
        self._closed = closed or threading.Event()
        self._label = label
        self._has_answered = has_answered
        self._started = time.monotonic()
        self._retry = urllib3.Retry(
            total=ATTEMPTS_IN_OUTAGE - 1, backoff_factor=BACKOFF, backoff_max=_LONGEST_PAUSE
        )

    def _asked_wait(self, headers: Mapping[str, str]) -> float:
        # The hub says when its count of requests starts again in a header of its own.
        if spent := re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", "")):
            return int(spent[1])
        with contextlib.suppress(InvalidHeader, ValueError, OverflowError):
            return self._retry.parse_retry_after(headers.get("Retry-After", "0"))
        return 0

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        # The steps are short because Ctrl-C does not end the wait for an event on Windows.
        while (left := deadline - time.monotonic()) > 0:
            self._closed.wait(min(left, 0.2))
            refuse_if_closed(self._closed, self._label)

    def wait(self, setback: Setback) -> None:
        """Return when it is time to try again, or raise if it is time to give up."""
        seconds = self._asked_wait(setback.headers or {})
        if seconds > MAX_WAIT:
            raise GaveUpError(
                f"{self._label}: {setback}, and asks for a wait of more than {MAX_WAIT} s. Try again later."
            )
        if setback.headers is not None:
            self._has_answered = True
        is_outage = self._has_answered and time.monotonic() - self._started < _OUTAGE
        failed = len(self._retry.history) + 1
        if failed >= (ATTEMPTS_IN_OUTAGE if is_outage else ATTEMPTS):
            raise GaveUpError(f"{self._label}: {setback}. Check the address and the network, then try again.")
        self._retry = self._retry.increment()
        self._pause(seconds or self._retry.get_backoff_time())


def cause_of(error: BaseException) -> str:
    """The system's words for what lies under an error of urllib3, whose own words may quote the URL."""
    while not (isinstance(error, OSError) and error.strerror):
        inner = [each for each in (error.__cause__, *error.args) if isinstance(each, BaseException)]
        if not inner:
            return type(error).__name__
        error = inner[0]
    return error.strerror


def discard(response: urllib3.BaseHTTPResponse) -> None:
    """Be done with a reply. Its connection is used again only if the body was read to its end."""
    if response.length_remaining == 0:
        response.drain_conn()
    response.close()
    response.release_conn()


def _origin(address: str) -> tuple[str, str | None, int]:
    parts = urllib.parse.urlsplit(address)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _split_login(address: str, header: str) -> tuple[str, dict[str, str]]:
    """The address without its `user:password@`, and the header that carries them."""
    parts = urllib.parse.urlsplit(address)
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if parts.username is None:
        return plain, {}
    login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return plain, {header: f"Basic {base64.b64encode(login).decode()}"}


def _new_manager(proxy: str | None, is_secure: bool) -> urllib3.PoolManager:
    # Python's default context trusts the system's certificates, or those of SSL_CERT_FILE.
    tls = ssl.create_default_context() if is_secure else None
    if proxy is None:
        manager = urllib3.PoolManager(maxsize=_POOL, ssl_context=tls)
    else:
        plain, login = _split_login(proxy if "://" in proxy else f"http://{proxy}", "Proxy-Authorization")
        manager = urllib3.ProxyManager(plain, proxy_headers=login, maxsize=_POOL, ssl_context=tls)
    manager.pool_classes_by_scheme = _POOL_CLASSES
    return manager


class Connections:
    """A pool of connections, which threads may share. Any thread may close it, and that is final."""

    def __init__(self) -> None:
        self._lock, self._sockets = threading.Lock(), _Sockets()
        self.closed = self._sockets.closed
        self._managers: dict[tuple[str | None, bool], urllib3.PoolManager] = {}

    def _manager(self, address: str, label: str) -> urllib3.PoolManager:
        parts = urllib.parse.urlsplit(address)
        proxy = urllib.request.getproxies().get(parts.scheme)
        if proxy and urllib.request.proxy_bypass(parts.netloc):
            proxy = None
        with self._lock, contextlib.suppress(ValueError):
            if (key := (proxy, parts.scheme == "https")) not in self._managers:
                self._managers[key] = _new_manager(*key)
            return self._managers[key]
        raise TransferError(
            f"{label}: the proxy in {parts.scheme}_proxy is not an HTTP(S) address. Correct or unset it."
        )

    def _follow(
        self, address: str, label: str, headers: Mapping[str, str], home: str, secrets: Mapping[str, str]
    ) -> tuple[urllib3.BaseHTTPResponse, str]:
        # Each hop is sent by itself, because the proxy and the secret headers depend on its host.
        common = {"User-Agent": f"rxhash/{_native.VERSION}", "Accept-Encoding": "identity", **headers}
        secrets = {**secrets, **_split_login(home, "Authorization")[1]}
        for _ in range(MAX_REDIRECTS + 1):
            refuse_if_closed(self.closed, label)
            plain, login = _split_login(address, "Authorization")
            response = self._manager(plain, label).request(
                "GET",
                plain,
                headers={**common, **(secrets if _origin(address) == _origin(home) else login)},
                timeout=TIMEOUT,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            if not (location := response.get_redirect_location()):
                return response, address
            discard(response)
            # Headers are decoded as Latin-1, so this gives back the bytes that the server sent.
            address = urllib.parse.urljoin(address, urllib.parse.quote(location, _URL_PUNCTUATION, "latin-1"))
            if urllib.parse.urlsplit(address).scheme not in ("http", "https"):
                raise TransferError(
                    f"{label}: it redirects to an address that is not HTTP. Check the address."
                )
        raise TransferError(f"{label}: it redirects more than {MAX_REDIRECTS} times. Check the address.")

    def get(
        self, address: str, label: str, headers: Mapping[str, str], home: str, secrets: Mapping[str, str]
    ) -> tuple[urllib3.BaseHTTPResponse, str]:
        """The reply, with its body unread, and the address that gave it after any redirects.

        `secrets` are headers that are sent only to the scheme, host and port of the address `home`.
        """
        failure: Exception
        try:
            with _sending(self._sockets):
                return self._follow(address, label, headers, home, secrets)
        except TransferError:
            raise
        except (ValueError, HTTPError) as error:
            if isinstance(error, ValueError):
                failure = TransferError(f"{label}: this is not a valid URL. Check the address.")
            else:
                failure = Setback(f"the request failed ({cause_of(error)})")
        raise failure

    def post(
        self, address: str, label: str, headers: Mapping[str, str], body: bytes, timeout: urllib3.Timeout
    ) -> urllib3.BaseHTTPResponse:
        """One request, with no retry. It follows no redirect, which could lead a key to another host."""
        with _sending(self._sockets):
            return self._manager(address, label).request(
                "POST",
                address,
                body,
                headers=headers,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            )

    def close(self) -> None:
        """Close the idle connections, break off the busy ones and the pauses, and refuse new requests."""
        self._sockets.shut_down()
        with self._lock:
            managers, self._managers = self._managers, {}
        for manager in managers.values():
            # `clear` would leave the sockets open until the pools are garbage. The pools can't be iterated.
            for key in manager.pools.keys():  # noqa: SIM118
                if pool := manager.pools.get(key):
                    pool.close()
