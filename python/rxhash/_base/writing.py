"""Writes files atomically, and over nothing but an earlier result of the same kind."""

from __future__ import annotations

import contextlib
import enum
import errno
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from .. import _native
from .._errors import FormatError
from .parsing import MAX_TEXT, encoding_of, is_cut_short
from .text import StrPath, label_of, refuse_address

# Tells what a file holds: weights, by its name, or one of rxhash's results, by its marker.

#: How the media type of a signature starts.
BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle"

# The patterns are compiled on first use, which keeps them out of every command's start-up.
_WEIGHTS_NAME = (
    r"(?is).*\.(safetensors|sft|bin|pt|pth|pt2|ckpt|npy|npz|gguf|ggml|onnx|onnx_data|h5|hdf5|keras|pb|tflite"
    r"|msgpack|nemo|distcp|pkl|pickle|mlmodel|pdparams|model|tar|tar\.gz|tgz)(\.index(\.[\w-]+)?\.json)?"
)
_FIRST_KEY = r'\s*\{\s*"(format|mediaType)"\s*:\s*"([^"]*)"'
_PAGE = r'<!DOCTYPE html>\s*<html [^>]*data-format="rxhash-page"'


class ResultKind(enum.Enum):
    """The results that can be made again. A watch log, an init record and a preflight's batch can't."""

    MANIFEST = "manifest"
    WINDOWS = "manifest of windows"
    PREFLIGHT = "preflight report"
    PAGE = "report page"
    SIGNATURE = "signature"


_FORMATS = {
    "rxhash-manifest": ResultKind.MANIFEST,
    "rxhash-windows": ResultKind.WINDOWS,
    "rxhash-preflight-report": ResultKind.PREFLIGHT,
}


def has_weights_suffix(name: str) -> bool:
    """Whether it is named as weights, in any format, whether or not rxhash reads that."""
    return bool(re.fullmatch(_WEIGHTS_NAME, name))


def _top_of(text: str) -> dict[str, object]:
    """A JSON object's keys. The first is enough if it is a marker, so the text may be cut short."""
    first = re.match(_FIRST_KEY, text)
    if first:
        return {first[1]: first[2]}
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def _kind_of_result(text: str) -> ResultKind | None:
    """Which result the text is, even if it was cut short or formatted anew."""
    if re.match(_PAGE, text):
        return ResultKind.PAGE
    top = _top_of(text)
    if str(top.get("mediaType")).startswith(BUNDLE_TYPE):
        return ResultKind.SIGNATURE
    return _FORMATS.get(str(top.get("format")))


def _holds_more(text: str) -> bool:
    """Whether anything follows the result with which the text begins, such as a second one or notes."""
    if re.match(_PAGE, text):
        return bool(text.partition("</html>")[2].strip())
    if _native.is_json(text):
        return False
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return not is_cut_short(error)
    except (ValueError, RecursionError):
        return True
    return False


_DESCRIPTORS = "/proc/self/fd"


def refuse_existing(path: StrPath) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "The file exists and is never overwritten", os.fspath(path))


def check_creatable(path: StrPath) -> None:
    """Fail now, and not after long work, if `path` exists or its folder does not."""
    refuse_existing(path)
    check_folder(path)


def check_folder(path: StrPath) -> None:
    """Fail now, and not after long work, if `path` is a folder or has none to go into."""
    refuse_address(path)
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", os.fspath(path))


def names_of(path: StrPath) -> set[str]:
    """A file's name, and that of the file that it links to."""
    return {os.path.basename(os.fsdecode(each)) for each in (path, os.path.realpath(path))}


def _text_of(path: StrPath) -> str:
    """As much of a file as tells which result it is. Little is read of a file of weights."""
    with open(path, "rb") as file:
        data = file.read(1 << 16)
        encoding = encoding_of(data)
        if data.decode(encoding, "replace").lstrip()[:1] in ("{", ""):
            data += file.read(MAX_TEXT)
    return data.decode(encoding, "replace")


def _loss(path: StrPath, kind: ResultKind | None, inputs: Iterable[StrPath]) -> str | None:
    if not os.path.exists(path):
        return None
    mode = os.stat(path).st_mode
    if stat.S_ISBLK(mode):
        return "a disk"
    if not stat.S_ISREG(mode):
        return None
    for each in inputs:
        if os.path.exists(each) and os.path.samefile(path, each):
            return "an input of this command"
    # A rename asks for no leave to write to the file, and root has that leave whatever the mode says.
    if not mode & 0o222 or not os.access(path, os.W_OK):
        return "a read-only file"
    text = _text_of(path)
    if not text.strip():
        return None
    if kind is None:
        return "a file that is not empty"
    if _kind_of_result(text) is not kind:
        return f"a file that is no {kind.value}"
    if _holds_more(text):
        return f"a file that holds more than a {kind.value}"
    return None


def check_replaceable(path: StrPath, kind: ResultKind | None, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse to lose a file, unless it is empty or an earlier result of this kind, and may be written to."""
    loss = _loss(path, kind, inputs)
    if loss:
        raise FormatError(
            f"{label_of(path)}: the result would replace {loss}. Choose another name, or remove the file."
        )


def _unnamed_file(folder: str) -> BinaryIO | None:
    """A file that vanishes with the process, however that ends. None if the file system has no such files."""
    if sys.platform != "linux" or not os.path.isdir(_DESCRIPTORS):
        return None
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:
        return None
    # Under this name, the file can be read back and later be linked into its folder.
    return open(f"{_DESCRIPTORS}/{descriptor}", "r+b", opener=lambda *_: descriptor)


def _give_name(unnamed: BinaryIO, name: str) -> None:
    # Python follows the link in /proc only if it is given a descriptor, which an absolute path then ignores.
    os.link(unnamed.name, name, src_dir_fd=unnamed.fileno())


@contextlib.contextmanager
def atomic_file(
    path: StrPath, *, overwrite: bool = True, kind: ResultKind | None = None
) -> Iterator[BinaryIO]:
    """Yield a temporary file, which takes the place of `path` only if the block succeeds."""
    refuse_address(path)
    if overwrite:
        check_replaceable(path, kind)
    else:
        refuse_existing(path)
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe can't be replaced, and a folder gives the right error.
        with open(path, "wb") as device:
            yield device
        return
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".rxhash-{os.urandom(8).hex()}.tmp")
    unnamed = _unnamed_file(folder)
    try:
        with unnamed or open(temporary, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                with contextlib.suppress(FileExistsError):
                    _give_name(unnamed, target)
                    return
                _give_name(unnamed, temporary)  # Only a rename can take the place of a file.
        if not overwrite:
            _link(temporary, target)
            return
        with contextlib.suppress(OSError):
            os.chmod(temporary, os.stat(target).st_mode & 0o777)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, unnamed and unnamed.name, temporary):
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
    kind = _kind_of_result(text) if overwrite else None
    with atomic_file(path, overwrite=overwrite, kind=kind) as file:
        file.write(text.encode())


def write_json(path: StrPath, value: object, *, overwrite: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n", overwrite=overwrite)
