"""Turns whatever a user passes into named tensors. A source knows nothing of schemes."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _manifest, _native
from .._errors import WrongTypeError
from .._files import is_url
from .._manifest import Manifest
from .._text import label_of
from .base import RandomAccess, Reading, Source, Tensor, is_http, is_instance


def open_source(source: Any, reading: Reading) -> Source | Manifest:
    if isinstance(source, Manifest | Source):
        return source
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        if (isinstance(source, str) and (path == "-" or is_http(path))) or _is_pipe(path):
            return _open_stream(source, reading)
        if is_url(source):
            from .remote import open_remote

            return open_remote(path, reading)
        from .local import open_path

        return open_path(path, reading)
    return _open_object(source, reading)


def open_file(path: str) -> tuple[RandomAccess, str]:
    """One local or remote file, and its label."""
    if is_url(path):
        from .remote import remote_file

        return remote_file(path)
    return _native.File(path), label_of(path)


def file_tensors(path: str) -> list[Tensor]:
    """The tensors of one local or remote weights file."""
    if is_url(path):
        from .remote import remote_shard

        return remote_shard(path).group().tensors
    from .local import open_shard

    return open_shard(path, Reading()).group().tensors


def _is_pipe(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _open_stream(source: Any, reading: Reading) -> Source | Manifest:
    from .streams import open_stream, stream_source

    return stream_source(open_stream(source), reading)


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def _holds_tensors_too(result: Mapping[str, Any]) -> bool:
    """A checkpoint may keep a manifest's keys beside its weights, and is then no manifest."""
    from .walk import flatten

    listings = ("tensors", "checksums", "tensor_metadata", "rank_results")
    return bool(
        flatten({key: each for key, each in result.items() if key not in listings}, "The mapping").tensors
    )


def _open_object(source: Any, reading: Reading) -> Source | Manifest:
    from .memory import Pairs
    from .walk import as_tensor, flatten, is_container

    if is_module(source):
        from .torch_modules import ModuleSource, as_checker_lists_it

        return (
            Source("the module", as_checker_lists_it(source)) if reading.as_checker else ModuleSource(source)
        )
    if _manifest.is_manifest(source) and not _holds_tensors_too(source):
        return _manifest.from_json(source, "The mapping")
    is_sequence = isinstance(source, list | tuple | deque) and not hasattr(source, "_fields")
    if not is_sequence and is_container(source):
        kind = "mapping" if isinstance(source, Mapping) else type(source).__name__
        return Source(f"the {kind}", flatten(source, f"The {kind}"))
    if as_tensor("", source):
        return Source("the tensor", flatten(source, "The tensor"))
    if hasattr(source, "read") or hasattr(source, "readinto"):
        return _open_stream(source, reading)
    if isinstance(source, Iterable):
        return Pairs(source)
    raise WrongTypeError(
        f"A {type(source).__name__} is not a source of tensors. Pass a path, a URL, a module, "
        "a tensor or array, a mapping of them, or an iterable of (name, tensor)."
    )
