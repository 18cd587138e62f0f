"""Digests of a few plain tensors, where the general path would take far longer than the hashing."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from .. import _manifest, _native
from .._errors import WrongTypeError
from .._frameworks.table import frameworks, reader_of
from .._frameworks.walk import Walk, as_tensor
from .._manifest import Manifest
from .._tensor.base import Tensor, require_readable
from .digester import Digester
from .digests import hash_tensors
from .options import DigestOptions
from .workers import Workers


def digest_if_plain(given: Any, scheme: str, threads: int | None) -> Manifest | None:
    """The manifest of a contiguous tensor or a flat dict of them. None for all that needs the general path."""
    columns = _native.Columns()
    pairs = given.items() if type(given) is dict else [("", given)]
    if columns.extend(Walk("").intake, "", iter(pairs), 0) or not columns or columns.on_devices():
        return None
    if len(columns) > 1 and (columns.split_off_tied(set()) or columns.repeats_a_name([])):
        return None
    return _manifest.build(scheme, columns.digest(scheme, Workers(threads).run, False))


@functools.lru_cache(64)
def _reader_for(kind: type) -> _native.Reader:
    """By the time that there is a value of this type, its library has been imported."""
    return reader_of(frameworks())


def _one_tensor(value: object, what: str) -> Tensor:
    if (tensor := as_tensor("", value)) is None:
        raise WrongTypeError(f"{what} is a {type(value).__name__}. Give a tensor, an array or bytes.")
    require_readable([tensor])
    return tensor


def tensor_digest(tensor: object, *, scheme: str = "tree") -> str:
    """One tensor's digest in hex, as a manifest would list it. It covers the bytes, and not the dtype or shape.

    Under `strict`, which covers those and the name too, the name is empty.
    """
    if (is_tree := scheme == "tree") or scheme == "flat":
        if type(tensor) is bytes:
            return _native.digest_one(tensor, is_tree)
        kind: type = type(tensor)
        span = _reader_for(kind).span(tensor)
        if span is not None:
            return _native.digest_one(span, is_tree)
    return (
        Digester(DigestOptions.among({"scheme": scheme}))
        .hash([_one_tensor(tensor, "The tensor")])
        .rows()[0][4]
    )


def sha256_many(buffers: Iterable[object]) -> list[str]:
    """The plain SHA-256 of each buffer, array or tensor, in hex. They are hashed side by side, on all cores.

    All of them are held until the call returns, so an iterator must not reuse one buffer for the next.
    """
    if isinstance(buffers, str | bytes | bytearray | memoryview) or not isinstance(buffers, Iterable):
        raise WrongTypeError(f"sha256_many takes a list of buffers, and not one {type(buffers).__name__}.")
    items, workers = list(buffers), Workers()
    if set(map(type, items)) <= {bytes, bytearray}:
        return _native.sha256_each(items, workers.run)
    spans = list(map(reader_of(frameworks()).span, items))
    if not any(each is None for each in spans):
        return _native.sha256_each(spans, workers.run)
    if all(
        type(each) is memoryview and each.format == "B" and each.c_contiguous and each.ndim for each in items
    ):
        return _native.sha256_each(items, workers.run)
    tensors = [_one_tensor(each, f"Item {number}") for number, each in enumerate(items)]
    return [row[4] for row in hash_tensors("flat", tensors, workers).rows()]
