"""`rxhash.Hasher`: the `tree` digest of a stream of bytes."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NoReturn

from .. import _native
from .._errors import WrongTypeError
from .workers import Workers

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


#: Small updates are gathered up to this many bytes, so that their leaves fill the lanes of several threads.
_GATHERED = 24 * _native.LEAF


class Hasher:
    """The `tree` digest of a byte stream, with the methods of a `hashlib` object.

    It equals the `tensor_digest` of the same bytes, however they are cut into updates.
    """

    name = "rxhash-tree"
    digest_size = 32
    block_size = _native.LEAF

    def __init__(self, data: ReadableBuffer = b"") -> None:
        self._lock = threading.Lock()
        #: Takes the digest of each leaf that has been hashed.
        self._leaves = _native.Sha256()
        self._length = 0
        #: Its first `_waiting` bytes are those that have not been hashed yet.
        self._buffer, self._waiting = bytearray(), 0
        self.update(data)

    def update(self, data: ReadableBuffer, /) -> None:
        try:
            view = memoryview(data)
        except TypeError:
            raise WrongTypeError(
                f"A Hasher takes bytes, and not a {type(data).__name__}. Encode text, "
                "and give a tensor to tensor_digest."
            ) from None
        if view.format == "O":
            raise WrongTypeError("An array of objects holds only their addresses. Give an array of numbers.")
        if not view.nbytes:
            return
        view = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
        with self._lock:
            waiting = self._waiting
            if waiting + len(view) >= _GATHERED:
                # The bytes that complete the waiting leaves are copied, and those after them are read in place.
                head = -waiting % _native.LEAF
                end = len(view) - (len(view) - head) % _native.LEAF
                self._keep(waiting, view[:head])
                with memoryview(self._buffer)[: waiting + head] as gathered:
                    self._leaves.update(_native.leaves([gathered, view[head:end]], Workers().run))
                self._length, waiting, view = self._length + waiting + end, 0, view[end:]
            self._keep(waiting, view)
            self._waiting = waiting + len(view)

    def _keep(self, at: int, view: memoryview) -> None:
        if (end := at + len(view)) > len(self._buffer):
            self._buffer += bytes(end - len(self._buffer))
        # Assigning to a slice of the bytearray itself would first copy the bytes to a temporary one.
        memoryview(self._buffer)[at:end] = view

    def hexdigest(self) -> str:
        with self._lock:
            state = self._leaves.copy()
            state.update(_native.leaves([self._buffer[: self._waiting]], Workers().run))
            state.update((self._length + self._waiting).to_bytes(8, "little"))
        return state.hexdigest()

    def digest(self) -> bytes:
        return bytes.fromhex(self.hexdigest())

    def copy(self) -> Hasher:
        twin = Hasher()
        with self._lock:
            twin._leaves, twin._length = self._leaves.copy(), self._length
            twin._buffer, twin._waiting = self._buffer[: self._waiting], self._waiting
        return twin

    def __copy__(self) -> Hasher:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Hasher:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError("A Hasher can't be pickled. Keep its hexdigest(), or hash the bytes again.")
