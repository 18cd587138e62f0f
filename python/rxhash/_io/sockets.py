"""Lets one thread break off the requests that other threads are waiting on.

urllib3 can close only idle connections, so the classes here note each socket that it opens.
"""

from __future__ import annotations

import contextlib
import contextvars
import socket
import threading
import weakref

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection


class Sockets:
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
current: contextvars.ContextVar[Sockets] = contextvars.ContextVar("sockets")


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        opened = super()._new_conn()
        # TLS takes the socket over before its handshake, so a duplicate stands in until that is done.
        current.get().add(self._connecting.enter_context(opened.dup()))
        return opened

    def connect(self) -> None:
        with contextlib.ExitStack() as self._connecting:
            super().connect()
            # Through an HTTPS proxy, urllib3 wraps the socket in an object of its own.
            current.get().add(getattr(self.sock, "socket", self.sock))


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


POOL_CLASSES = {"http": _Pool, "https": _SecurePool}
