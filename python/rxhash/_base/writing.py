"""Writes files atomically, and never over one that must not be lost."""

from __future__ import annotations

import codecs
import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from .._errors import FormatError
from .parsing import MAX_TEXT, encoding_of
from .places import StrPath
from .precious import is_result, is_signature, what_is_lost
from .text import label_of


def refuse_existing(path: StrPath) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "The file exists and is never overwritten", os.fspath(path))


def check_creatable(path: StrPath) -> None:
    """Fail now, and not after long work, if `path` exists or its folder does not."""
    refuse_existing(path)
    check_folder(path)


def check_folder(path: StrPath) -> None:
    """Fail now, and not after long work, if `path` is a folder or has none to go into."""
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", os.fspath(path))


def names_of(path: StrPath) -> set[str]:
    """A file's name, and that of the file that it links to."""
    return {os.path.basename(os.fsdecode(each)) for each in (path, os.path.realpath(path))}


def _text_of(path: StrPath) -> str | None:
    """What the file says, or None if it is not text. Little is read of a file of weights."""
    with open(path, "rb") as file:
        start = file.read(1 << 16)
        encoding = encoding_of(start)
        if "\0" in start.decode(encoding, "ignore"):
            return None
        try:
            # A decoder that is fed in steps does not mind a last character that is cut in two.
            return codecs.getincrementaldecoder(encoding)().decode(start + file.read(MAX_TEXT))
        except UnicodeDecodeError:
            return None


def _is_inside(path: StrPath, folder: StrPath) -> bool:
    return any(
        resolve(path).startswith(os.path.join(resolve(folder), ""))
        for resolve in (os.path.abspath, os.path.realpath)
    )


def _loss(path: StrPath, inputs: Iterable[StrPath], signing: bool) -> str | None:
    if not os.path.isfile(path):
        return "a disk" if os.path.exists(path) and stat.S_ISBLK(os.stat(path).st_mode) else None
    inputs = [each for each in inputs if os.path.exists(each)]
    if any(os.path.samefile(path, each) for each in inputs):
        return "an input of this command"
    text = _text_of(path)
    if text is not None and (not text.strip() or is_result(text) or (signing and is_signature(text))):
        return None
    is_input = any(_is_inside(path, each) for each in inputs)
    return what_is_lost(names_of(path), text) or ("a file in an input's folder" if is_input else None)


def check_replaceable(path: StrPath, inputs: Iterable[StrPath] = (), *, signing: bool = False) -> None:
    """Refuse to lose a file, unless it is empty, an earlier result, or scratch text outside `inputs`.

    A signature is replaced only by another, which `signing` announces.
    """
    if loss := _loss(path, inputs, signing):
        raise FormatError(f"{label_of(path)}: the result would replace {loss}. Choose another name.")


@contextlib.contextmanager
def atomic_file(path: StrPath, *, overwrite: bool = True, signing: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file, which takes the place of `path` only if the block succeeds."""
    if overwrite:
        check_replaceable(path, signing=signing)
    else:
        refuse_existing(path)
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe can't be replaced, and a folder gives the right error.
        with open(path, "wb") as device:
            yield device
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".rxhash-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            _link(temporary, target)
            return
        with contextlib.suppress(OSError):
            os.chmod(temporary, os.stat(target).st_mode & 0o777)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _link(temporary: str, target: str) -> None:
    try:
        os.link(temporary, target)  # Unlike a rename, this fails if the target has appeared meanwhile.
    except OSError:
        refuse_existing(target)
        os.rename(temporary, target)  # The file system has no hard links.


def write_text(path: StrPath, text: str, *, overwrite: bool = True) -> None:
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(text.encode())


def write_json(path: StrPath, value: object, *, overwrite: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n", overwrite=overwrite)
