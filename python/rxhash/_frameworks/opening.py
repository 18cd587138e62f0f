"""Decides how a live Python object is read."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import _manifest
from .._base.libraries import is_instance
from .._errors import WrongTypeError
from .._manifest import Recorded
from .._tensor.source import Bulk, Group, Reading, Source
from .framework import Contents
from .iterables import IterableSource, is_pair
from .walk import Walk, flatten


class _Container(Source):
    """It is walked anew for each reading, which takes little time where its tensors go into columns."""

    def __init__(self, kind: str, container: object, contents: Contents) -> None:
        super().__init__(f"the {kind}")
        self._kind = kind
        self._container = container
        self._contents = contents

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        walk = Walk(f"The {self._kind}", bulk=bulk)
        walk.root = self._container
        walk.add_contents("", self._container, self._contents, 1)
        yield walk.finish()


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_model(value: object) -> bool:
    """A module, or a list of them, as the stages of a pipeline are."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_module, value))
    return is_module(value)


def _holds_tensors_too(result: Mapping[str, object]) -> bool:
    """A checkpoint may keep a manifest's keys beside its weights, and is then no manifest."""
    listings = ("tensors", "checksums", "tensor_metadata", "rank_results")
    return bool(
        flatten({key: each for key, each in result.items() if key not in listings}, "The mapping").tensors
    )


def _is_walked_whole(given: Any, walk: Walk) -> bool:
    """A list of `(name, tensor)` is not, since it has the names that it gives."""
    if isinstance(given, list | tuple | deque):
        return not all(is_pair(each) and walk.tensor("", each[1]) for each in given)
    if is_module(given) or isinstance(given, Mapping):
        return True
    return walk.contents(given) is not None or walk.tensor("", given) is not None


def open_object(given: Any, reading: Reading) -> Source | None:
    """None for a file object, whose bytes are in some format."""
    if is_module(given) and not reading.whole:
        from .torch.framework import ModuleSource

        return ModuleSource(given, reading)
    if _manifest.is_manifest(given) and not _holds_tensors_too(given):
        return Recorded(_manifest.from_json(given, "The mapping"))
    walk = Walk("The tensor")
    batch = walk.batch(given)
    if batch is not None and not reading.whole:
        return Source("the list", flatten(batch, "The list"))
    if reading.whole and _is_walked_whole(given, walk):
        kind = (
            "module"
            if is_module(given)
            else "mapping"
            if isinstance(given, Mapping)
            else type(given).__name__
        )
        return Source(f"the {kind}", reading.walk(given, f"The {kind}"))
    if isinstance(given, list | tuple | deque) and not hasattr(given, "_fields"):
        if given and all(map(is_module, given)):  # They are the stages of a pipeline.
            return Source("the list", flatten(given, "The list"))
        # A list that holds its tensors can be read again, which explains differences better.
        has_only_tensors = bool(given) and all(walk.tensor("", each) for each in given)
        if has_only_tensors:
            return Source("the list", flatten(given, "The list"))
        return IterableSource(given, reading.on_device)
    if (contents := walk.contents(given)) is not None:
        kind = "mapping" if isinstance(given, Mapping) else type(given).__name__
        source = _Container(kind, given, contents)
        # Any other container may compute or load its values each time that it is asked for them.
        return source if isinstance(given, dict) else Source(source.label, *source.groups())
    if walk.tensor("", given):
        walk.add("", given, 0)
        return Source("the tensor", walk.group)
    if hasattr(given, "read") or hasattr(given, "readinto"):
        return None
    if isinstance(given, set | frozenset) and any(walk.tensor("", each) for each in given):
        raise WrongTypeError(
            "A set has no order, so its tensors have no positions. Pass a list or a mapping."
        )
    if isinstance(given, Iterable):
        return IterableSource(given, reading.on_device)
    raise WrongTypeError(
        f"A {type(given).__name__} is not a source of tensors. Pass a path, a URL, a module, "
        "a tensor or array, a mapping of them, or an iterable of (name, tensor)."
    )
