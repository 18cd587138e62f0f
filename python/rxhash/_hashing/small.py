"""Digests of a few plain tensors, where the general path would take far longer than the hashing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .. import _manifest, _native
from .._errors import WrongTypeError
from .._frameworks.table import ShardMemory, framework_of, plain_tensor
from .._frameworks.walk import as_tensor
from .._manifest import Manifest
from .._tensor.base import Tensor, require_readable
from .digester import Digester
from .digests import hash_tensors, new_hasher
from .options import DigestOptions
from .workers import Workers


def digest_if_plain(given: Any, scheme: str, threads: int | None) -> Manifest | None:
    """The manifest of a contiguous tensor or a flat dict of them. None for all that needs the general path."""
    rows, spans, owners = [], [], {}
    shards = ShardMemory()
    for name, value in given.items() if type(given) is dict else (("", given),):
        found = plain_tensor(name, value, shards)
        # Tensors that share a storage may be tied.
        if not found or id(found[2]) in owners:
            return None
        row, span, owner = found
        owners[id(owner)] = owner
        rows.append(row)
        spans.append(span)
    if not rows:
        return None
    hasher, run = new_hasher(scheme, rows), Workers(threads).run
    hasher.update(enumerate(spans), run)
    return _manifest.build(scheme, hasher.finish(run))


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
        if (framework := framework_of(type(tensor))) and (found := framework.contiguous(tensor)):
            return _native.digest_one(found[0], is_tree)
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
    found = [(framework := framework_of(type(each))) and framework.contiguous(each) for each in items]
    if all(found):
        return _native.sha256_each([each[0] for each in found if each], workers.run)
    if all(
        type(each) is memoryview and each.format == "B" and each.c_contiguous and each.ndim for each in items
    ):
        return _native.sha256_each(items, workers.run)
    tensors = [_one_tensor(each, f"Item {number}") for number, each in enumerate(items)]
    return [row[4] for row in hash_tensors("flat", tensors, workers).rows()]
