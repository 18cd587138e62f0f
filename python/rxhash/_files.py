"""Reads small files as people save them, and writes files atomically."""

import codecs
import contextlib
import errno
import io
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias, TypeGuard

from ._errors import FormatError
from ._precious import is_result, what_is_lost
from ._text import label_of, quoted, shown

StrPath: TypeAlias = str | os.PathLike[str]

MAX_TEXT = 256 << 20
_WRITER_WAIT_SECONDS = 2
_HEX = re.compile("[0-9a-f]{64}")


def check_size(size: int, label: str, limit: int = MAX_TEXT) -> None:
    if size > limit:
        raise FormatError(
            f"{label}: the file is over the limit of {limit >> 20} MiB for its kind. "
            "Check that it is the right file."
        )


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path))


class _StartedPipe(io.RawIOBase):
    """A pipe whose first byte was taken to see if it has a writer, with that byte put back."""

    def __init__(self, pipe: io.FileIO, start: bytes) -> None:
        self._pipe, self._start = pipe, start

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._pipe.fileno()

    def readinto(self, buffer: Any) -> int | None:
        view = memoryview(buffer).cast("B")
        if not self._start or not view.nbytes:
            return self._pipe.readinto(view)
        view[:1], self._start = self._start, b""
        return 1

    def close(self) -> None:
        self._pipe.close()
        super().close()


def open_input(path: StrPath) -> BinaryIO:
    """Open a local file, device or pipe. A plain `open` would wait for ever on a pipe with no writer."""
    if os.name != "posix" or not stat.S_ISFIFO(os.stat(path).st_mode):
        return open(path, "rb")
    with contextlib.ExitStack() as cleanup:
        pipe = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
        cleanup.callback(pipe.close)
        deadline = time.monotonic() + _WRITER_WAIT_SECONDS
        while (start := pipe.read(1)) == b"":  # With a writer that has sent nothing yet, it is None.
            if time.monotonic() > deadline:
                raise FormatError(
                    f"{label_of(path)}: this pipe is empty and has no writer. Start the writer first."
                )
            time.sleep(0.02)
        os.set_blocking(pipe.fileno(), True)
        cleanup.pop_all()
    return io.BufferedReader(_StartedPipe(pipe, start or b""))


def read_bytes(path: StrPath, limit: int = MAX_TEXT, *, is_json: bool = False) -> bytes:
    """`is_json` says that the caller's parser notices a download that was cut short."""
    if is_url(path):
        from ._sources.streams import open_stream

        with contextlib.closing(open_stream(path)) as opened:
            opened.reader.notices_cuts = is_json
            return opened.reader.read_small_file(limit)
    label = label_of(path)
    with open_input(path) as file:
        check_size(os.fstat(file.fileno()).st_size, label, limit)
        return read_all(file, label, limit)


def read_all(file: Any, label: str, limit: int = MAX_TEXT) -> bytes:
    data = bytearray()
    while piece := file.read(1 << 20):
        data += piece
        check_size(len(data), label, limit)
    return bytes(data)


def encoding_of(start: bytes) -> str:
    """UTF-8, or the UTF-16 that Windows tools write. Either codec drops a byte order mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode(data: bytes, label: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise FormatError(f"{label}: byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None


def parse_json(text: bytes | str, label: str) -> Any:
    """Parse JSON. A repeated key is refused, since readers disagree about which one counts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            seen = set()
            for key, _ in pairs:
                if key in seen:
                    raise FormatError(f"{label}: the key {quoted(key)} appears twice. Keep only one.")
                seen.add(key)
        return result

    text = decode(text, label) if isinstance(text, bytes) else text
    try:
        return json.loads(text, object_pairs_hook=unique)
    except FormatError:
        raise
    except RecursionError:
        cause = "the JSON is nested too deeply"
    except ValueError as error:
        cause = f"this is not valid JSON ({error})" if text.strip() else "the file is empty"
        if text.startswith("version https://git-lfs"):
            raise FormatError(f"{label}: this is a Git LFS pointer. Run `git lfs pull`.") from None
    raise FormatError(f"{label}: {cause}. Restore the file, or write it again.")


def read_json(path: StrPath) -> Any:
    return parse_json(read_bytes(path, is_json=True), label_of(path))


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 64


def hex_digest(value: object, what: str) -> str:
    """A digest as someone typed or saved it, in its normal form."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if not _HEX.fullmatch(text):
        raise FormatError(f"{what} is {shown(value)}, not a SHA-256 digest. It must be 64 hex digits.")
    return text


def check_version(data: dict[str, Any], newest: int, label: str) -> None:
    version = data.get("version")
    if not is_count(version) or version < 1:
        raise FormatError(f"{label}: its version is {shown(version)}. Restore the file, or write it again.")
    if version > newest:
        raise FormatError(
            f"{label}: it has format version {version}, and this rxhash reads up to {newest}. Upgrade rxhash."
        )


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


def _loss(path: StrPath, inputs: Iterable[StrPath]) -> str | None:
    if not os.path.isfile(path):
        return "a disk" if os.path.exists(path) and stat.S_ISBLK(os.stat(path).st_mode) else None
    inputs = [each for each in inputs if os.path.exists(each)]
    if any(os.path.samefile(path, each) for each in inputs):
        return "an input of this command"
    text = _text_of(path)
    if text is not None and (not text.strip() or is_result(text)):
        return None
    is_input = any(_is_inside(path, each) for each in inputs)
    return what_is_lost(names_of(path), text) or ("a file in an input's folder" if is_input else None)


def check_replaceable(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse to lose a file, unless it is empty, an earlier result, or scratch text outside `inputs`."""
    if loss := _loss(path, inputs):
        raise FormatError(f"{label_of(path)}: the result would replace {loss}. Choose another name.")


@contextlib.contextmanager
def atomic_file(path: StrPath, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file, which takes the place of `path` only if the block succeeds."""
    if overwrite:
        check_replaceable(path)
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
