"""The CRC of each member of a zip archive, which torch and NumPy write. torch does not check it on loading."""

from __future__ import annotations

import functools
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from ... import _native
from ..._base.text import first_line, listed
from ..._base.writing import has_weights_suffix
from ..._errors import FormatError
from ..._hashing.workers import Workers
from ..._io.files import STEP, open_seekable
from .files import Files
from .outcome import Checksum, unreadable

KIND = "zip CRC"
_REMEDY = "Download or copy it again, or use another checkpoint"
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError)
_MAX_THREADS = 8
#: No intact file of such a name is empty or starts with zeros, whereas a .bin may.
_ZIP_NAME = r"(?i)(^|/)[^./][^/]*\.(pt|pth|npz)$"


class _Start:
    """The first bytes of a file, as a file of their own."""

    def __init__(self, file: _native.File, size: int) -> None:
        self.size, self.read, self.check_unchanged = size, file.read, file.check_unchanged


def _is_intact(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    if member.header_offset < 0:
        return False
    try:
        with archive.open(member) as data:
            while data.read(STEP):  # `zipfile` compares the CRC when it comes to the end.
                pass
    except _DAMAGE:
        return False
    return True


def _check_file(name: str, file: _native.File, pool: Executor, workers: Workers) -> Checksum:
    # A distributed checkpoint's file is many archives in a row, and each can be found from its end.
    is_chain, end, without = name.endswith(".distcp"), file.size, 0
    while end > 0:
        try:
            archive = zipfile.ZipFile(open_seekable(_Start(file, end)))
        except _DAMAGE:
            if is_chain:
                return Checksum(name, KIND, "unchecked", "not all of it can be read as zip archives")
            cause = "its zip directory can't be read, so it is cut short or damaged"
            return Checksum(name, KIND, "failed", f"{cause}. {_REMEDY}")
        members, damaged = [each for each in archive.infolist() if each.CRC], []
        without += sum(1 for each in archive.infolist() if each.file_size and not each.CRC)
        workers.expect(sum(each.compress_size for each in members))
        results = (map if is_chain else pool.map)(functools.partial(_is_intact, archive), members)
        for member, is_intact in zip(members, results, strict=True):
            damaged += [] if is_intact else [member.filename]
            workers.advance(member.compress_size)
        file.check_unchanged()
        if damaged:
            cause = f"the zip CRC of {listed(damaged, 3)} fails, so the file changed after it was saved"
            return Checksum(name, KIND, "failed", f"{cause}. {_REMEDY}")
        end = min(end - 1, *(each.header_offset for each in archive.infolist()), end) if is_chain else 0
    if without:
        return Checksum(name, KIND, "unchecked", "it was saved without CRCs, or without some")
    return Checksum(name, KIND, "ok")


def check(files: Files, workers: Workers) -> Iterator[Checksum]:
    pool = ThreadPoolExecutor(min(workers.threads, _MAX_THREADS))
    try:
        for name in files.present():
            if files.is_folder and not has_weights_suffix(name):
                continue
            try:
                file = _native.File(files.path(name))
                if (start := file.read(0, min(file.size, 64))).startswith(b"PK\3\4"):
                    yield _check_file(name, file, pool, workers)
                elif files.is_folder and not any(start) and re.search(_ZIP_NAME, name):
                    cause = "it starts with zeros" if start else "it is empty"
                    yield Checksum(
                        name, KIND, "failed", f"{cause}, as when a save or a copy is cut off. {_REMEDY}"
                    )
            except (OSError, FormatError) as error:
                yield unreadable(name, KIND, error)
            except (NotImplementedError, RuntimeError) as error:  # It is encrypted, or packed in a rare way.
                yield Checksum(name, KIND, "unchecked", first_line(error))
    finally:
        pool.shutdown(cancel_futures=True)
