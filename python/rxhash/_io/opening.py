"""Opens whatever place a user names: a path, `-`, a URL, a store's address or a file object.

The clients of remote places are imported only when one is named, which keeps start-up short.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .._base.parsing import parse_json
from .._base.text import StrPath, is_http, is_url, label_of, refuse_address
from .._errors import FormatError
from .folders import LocalFolder, Location
from .inputs import FileObject, Input, RandomAccess, Reader, local_input
from .local import open_local, sped_up


def locate(place: object) -> Location | None:
    """The folder that a place is or lies in. None for a stream that has no neighbours, such as a pipe."""
    if not isinstance(place, str | os.PathLike) or place == "-" or is_http(place):
        return None
    path = os.fsdecode(place)
    if not is_url(place):
        if os.path.isdir(path):
            return Location(LocalFolder(path), "", True)
        if not os.path.lexists(path):
            from .hub_cache import refuse_model_id

            refuse_address(path)
            refuse_model_id(path)
        is_stream = os.path.exists(path) and not os.path.isfile(path)
        folder, name = os.path.split(path)
        return None if is_stream else Location(LocalFolder(folder), name, False)
    label = label_of(path).rstrip("/")
    if path.startswith("hf://"):
        from .hub import locate_on_hub

        return locate_on_hub(path, label)
    from .stores import locate_in_store

    return locate_in_store(path, label)


def _from_store(location: Location) -> Input:
    with contextlib.ExitStack() as resources:
        folder = resources.enter_context(location.folder)
        if location.is_folder:
            raise FormatError(
                f"{folder.label(location.path)}: this is a folder. Give the address of a file in it."
            )
        opened = folder.open(location.path)
        opened.resources.enter_context(resources.pop_all())
        return opened


def _from_stream(name: str, label: str, stream: object, resources: contextlib.ExitStack) -> Input:
    opened = Input(name, Reader(sped_up(stream, resources), label))
    opened.resources.enter_context(resources)
    return opened


def _open(place: object) -> Input:
    if isinstance(place, str) and is_http(place):
        from .http import Url

        return Url(place).opened()
    if is_url(place) and (location := locate(place)):
        return _from_store(location)
    if isinstance(place, str) and place == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise FormatError("Standard input is a terminal. Pipe a safetensors file or an archive into it.")
        return _from_stream("", "standard input", sys.stdin.buffer, contextlib.ExitStack())
    if not isinstance(place, str | os.PathLike):
        name = name if isinstance(name := getattr(place, "name", ""), str) else ""
        label = label_of(name) or "the stream"
        return Input(name, Reader(place, label), FileObject.of(place, label))
    if os.path.isfile(path := os.fsdecode(place)):
        return local_input(path)
    resources = contextlib.ExitStack()
    return _from_stream(path, label_of(path), resources.enter_context(open_local(path)), resources)


def open_input(place: object) -> Input:
    """One file, to be read from front to back."""
    opened = _open(place)
    opened.expect_whole_read()
    return opened


@contextlib.contextmanager
def open_file(path: str) -> Iterator[tuple[Input, RandomAccess]]:
    """One file, to be read at any offset."""
    with _open(path) if is_url(path) else local_input(path) as opened:
        if opened.file is None:
            raise FormatError(
                f"{opened.label}: this file must be read out of order, and the server serves no byte ranges "
                "(parts of a file). Download the file first."
            )
        yield opened, opened.file


def read_bytes(path: StrPath, *, is_json: bool = False) -> bytes:
    """A small file. `is_json` says that the caller's parser would notice a download that was cut short."""
    with open_input(path) as opened:
        return opened.read_whole(is_json=is_json)


def read_json(path: StrPath) -> Any:
    return parse_json(read_bytes(path, is_json=True), label_of(path))
