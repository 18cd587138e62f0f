"""Says what a file or a folder is when rxhash does not read its format, and what to do with it."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from .._errors import UnreadFormatError

_SUM = "compare whole files with `rxhash sum`"
CONVERT = f"Convert it to safetensors, or {_SUM}."
_NO_WEIGHTS = f"Give the model's weights, or {_SUM}."


class Foreign(NamedTuple):
    what: str
    remedy: str = CONVERT
    #: A pattern for its first bytes.
    signature: bytes | None = None
    #: These name it where its first bytes don't.
    suffixes: tuple[str, ...] = ()

    def error(self, label: str, kind: type[UnreadFormatError] = UnreadFormatError) -> UnreadFormatError:
        return kind(f"{label}: it is {self.what}, which rxhash does not read as weights. {self.remedy}")


def _load_with(how: str) -> str:
    return f"Load it with {how} and digest the arrays, or {_SUM}."


def _if_trusted(expression: str) -> str:
    return f"Loading it can run code. If you trust it, digest {expression}. Otherwise {_SUM}."


def _compressed(tool: str, signature: bytes, suffix: str) -> Foreign:
    remedy = f"Decompress it first. Safetensors can also be piped in: `{tool} -dc FILE | rxhash hash -`."
    return Foreign(f"{tool}-compressed data", remedy, signature, (suffix,))


_FILES = (
    Foreign("an ONNX model", CONVERT, rb"\x08[\x03-\x1f][\x12:]", (".onnx", ".ort")),
    Foreign("the tensor data of an ONNX model", CONVERT, None, (".onnx_data", ".onnx.data")),
    Foreign("an HDF5 file, such as Keras writes", _load_with("Keras or h5py"), rb"\x89HDF\r\n", (".h5",)),
    Foreign(
        "a msgpack file, such as Flax writes",
        _load_with("flax.serialization.msgpack_restore"),
        None,
        (".msgpack",),
    ),
    Foreign("a TFLite model", CONVERT, rb"....TFL3", (".tflite",)),
    Foreign("an ExecuTorch program", CONVERT, rb"....ET\d\d", (".pte",)),
    Foreign("a TensorFlow graph or another protobuf file", CONVERT, None, (".pb",)),
    Foreign("a Core ML model", CONVERT, None, (".mlmodel",)),
    Foreign(
        "a model in one of the ggml formats that came before GGUF",
        f"Convert it to GGUF, or {_SUM}.",
        rb"(lm|fm|tj|al)gg",
    ),
    Foreign(
        "a llamafile, a program with a model inside",
        "Take the model out with `unzip FILE '*.gguf'`, and give that.",
        rb"MZqFpD=|jartsr=",
        (".llamafile",),
    ),
    Foreign(
        "a TensorRT engine",
        f"Give the checkpoint that it was built from, or {_SUM}.",
        rb"[fp]trt",
        (".engine", ".plan", ".trt"),
    ),
    Foreign("a tensorizer file", _load_with("tensorizer.TensorDeserializer"), rb"\|TZR\|", (".tensors",)),
    Foreign(
        "a pickle in an old protocol or a compressed one",
        _if_trusted("what it loads as"),
        None,
        (".pkl", ".pickle", ".joblib"),
    ),
    _compressed("zstd", rb"\x28\xb5\x2f\xfd", ".zst"),
    _compressed("xz", rb"\xfd7zXZ\0", ".xz"),
    _compressed("bzip2", rb"BZh[1-9]1AY&SY", ".bz2"),
    _compressed("lz4", rb"\x04\x22\x4d\x18", ".lz4"),
    Foreign("a 7z or RAR archive", "Unpack it, and give the folder.", rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07"),
    Foreign(
        "a Parquet or Arrow table",
        f"For a column of token ids, use `rxhash tokens` with --key. Otherwise {_SUM}.",
        rb"PAR1|ARROW1",
        (".arrow",),
    ),
    # Git without links, SMB shares, NTFS drivers and Cygwin each store a link as a small file.
    Foreign(
        "a symbolic link that a copy turned into a plain file",
        "Give the file that it pointed to, or copy the original folder again with `cp -rL`.",
        rb"\.\.?/[\w ./-]+\r?\n?\Z|XSym\n\d{4}\n|IntxLNK\x01|!<symlink>",
    ),
    Foreign("an image", _NO_WEIGHTS, rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xee]|GIF8[79]a|RIFF....WEBP"),
)
#: Zip archives, by a member that only they have.
_ZIPS = {
    "constants.pkl": Foreign("a TorchScript program", _if_trusted("torch.jit.load(path).state_dict()")),
    "archive_format": Foreign(
        "a program from torch.export (.pt2)", _if_trusted("torch.export.load(path).state_dict")
    ),
    "serialized_exported_program.json": Foreign(
        "a program from an older torch.export (.pt2)", _if_trusted("torch.export.load(path).state_dict")
    ),
    ".data/extern_modules": Foreign("a torch.package archive", _if_trusted("the model that it loads as")),
    "model.weights.h5": Foreign("a Keras model", _load_with("Keras")),
}
_ANY_ZIP = Foreign("a zip archive that is no torch file", "Unpack it, and give the folder.")
_ORBAX = Foreign("an Orbax checkpoint", "Restore it with orbax.checkpoint, and digest the tree of arrays.")
_UNZIPPED = Foreign(
    "a torch file that was unzipped",
    "Give the original, or zip it again: `python -m zipfile -c model.pt FOLDER`.",
)
_TENSORFLOW = Foreign("a TensorFlow checkpoint", _load_with("tf.train.load_checkpoint"))
_ONE_PART = Foreign(
    "one data file of a distributed checkpoint", "Give its folder, since only the metadata there names it."
)


def by_signature(name: str, start: bytes) -> Foreign | None:
    if name.endswith(".distcp"):
        # Its zip archives lie end to end, and a reader of one archive would see only the last.
        return _ONE_PART
    return next((each for each in _FILES if each.signature and re.match(each.signature, start, re.S)), None)


def by_name(name: str) -> Foreign | None:
    if re.search(r"\.data-\d+-of-\d+$", name):
        return _TENSORFLOW
    return next((each for each in _FILES if name.lower().endswith(each.suffixes)), None)


def by_members(paths: Collection[str]) -> Foreign | None:
    """What a zip archive is, or None if `torch.save` wrote it."""
    inside = {path.partition("/")[2] for path in paths}
    if "data.pkl" in inside and "constants.pkl" not in inside:
        return None
    return next((kind for name, kind in _ZIPS.items() if name in inside or name in paths), _ANY_ZIP)


def by_listing(files: Collection[str]) -> Foreign | None:
    """What a folder is."""
    if {"data.pkl", "version"} <= set(files):
        return _UNZIPPED
    return _ORBAX if {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"} & set(files) else None
