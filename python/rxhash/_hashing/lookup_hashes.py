"""The hashes by which people look models up: llama.cpp's, and Civitai's AutoV2 and AutoV3."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .. import _native
from .._errors import FormatError, warn
from .._formats import gguf, safetensors
from .._formats.gguf_parts import part_of
from .._formats.table import format_of
from .._io.files import STEP
from .._io.inputs import Input
from .._sources import walk
from .._tensor.source import Reading
from .whole_files import WHOLE_FILE, HashRecipe


class Kind(NamedTuple):
    """A hash that is the first digits of the SHA-256 of a file, or of a part of it."""

    #: How a message names one such hash.
    title: str
    digits: int = 64
    is_upper: bool = False
    recipe: HashRecipe = WHOLE_FILE

    def spell(self, digest: str) -> str:
        return digest[: self.digits].upper() if self.is_upper else digest[: self.digits].lower()


def _wrong_kind(opened: Input, needed: str, kind: str) -> FormatError:
    return FormatError(
        f"{opened.label}: this is not a {needed} file, and only those have the hash {kind}. Check that it is the "
        "right file, or use --kind autov2 or sha256, which any file has."
    )


def _gguf_tensors(opened: Input) -> Iterator[bytes | memoryview]:
    """The tensors' bytes in the order of the file, without the padding between them."""
    if format_of(opened) is not gguf.FORMAT:
        raise _wrong_kind(opened, "GGUF", "gguf")
    shard = gguf.FORMAT.read(opened, Reading(walk, lenient=True))
    group, part = shard.group(), part_of(shard)
    if not any(tensor.nbytes for tensor in group.tensors):
        raise FormatError(
            f"{opened.label}: it holds no tensor data, so its hash would be that of every such file. Give a file "
            "with weights."
        )
    if part.of > 1:
        warn(f"{opened.label}: it is part {part.number} of {part.of}, and its hash covers no other part.")
    if group.stream:
        for _ in group.stream.windows(1):
            yield from (tensor.read(start, stop) for tensor, start, stop in group.stream.in_window())
        return
    for each in group.tensors:
        yield from (each.read(at, min(at + STEP, each.nbytes)) for at in range(0, each.nbytes, STEP))


def _safetensors_body(opened: Input) -> Iterator[bytes]:
    """Every byte after the header."""
    if format_of(opened) is not safetensors.FORMAT:
        raise _wrong_kind(opened, "safetensors", "autov3")
    reader = opened.reader
    length = _native.Header.json_length(reader.peek(_native.PROBE), opened.label)
    header = _native.Header.parse(reader.read(8 + length)[8:], length, True, opened.label)
    while piece := reader.read(STEP):
        yield piece
    header.check_size(reader.position, opened.label)
    for warning in header.take_warnings():
        warn(f"{opened.label}: {warning}")


KINDS = {
    "sha256": Kind("a SHA-256 digest"),
    "gguf": Kind("a SHA-256 digest", recipe=HashRecipe(pieces=_gguf_tensors)),
    "autov2": Kind("an AutoV2 hash of 10 digits", 10, is_upper=True),
    "autov3": Kind(
        "an AutoV3 hash of 12 digits", 12, is_upper=True, recipe=HashRecipe(pieces=_safetensors_body)
    ),
}
