"""Token ids in a column of a Parquet or Arrow file, or of a folder that Hugging Face datasets saved.

The rows are joined in order and copied to a temporary file, so a column may be larger than memory.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from .._base.dtypes import BITS, FROM_LIBRARY
from .._base.text import first_line, label_of, listed, printable, quoted
from .._errors import FormatError, require, warn
from .._io.inputs import FileObject, Input, RandomAccess, open_seekable
from .._io.opening import open_file, read_json
from .._tensor.base import FileTensor

_PARQUET, _ARROW_FILE, _ARROW_STREAM = "Parquet", "Arrow", "Arrow stream"
_CONTINUATION = b"\xff" * 4
_END_OF_STREAM = _CONTINUATION + bytes(4)
_SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
#: Parquet's first page has a type (data, dictionary or data of version 2), and then a size.
_PAGE_HEADERS = (b"\x15\0\x15", b"\x15\4\x15", b"\x15\6\x15")
#: A row may be a whole document, so only this many are decoded at once.
_ROWS = 1024


def _tail(file: RandomAccess) -> bytes:
    return file.read(max(file.size - 8, 0), min(file.size, 8))


def _has_schema(start: bytes) -> bool:
    """A stream opens with a length and a flatbuffer, whose table points back at a vtable that ends there."""
    if len(start) < 28 or start[4] % 8 or start[8:12] != b"\x10\0\0\0":
        return False
    back = int.from_bytes(start[24:28], "little")
    return back in (10, 12) and start[24 - back] == back and all(start[26 - back : 24 : 2][:3])


def _kind(opened: Input, file: RandomAccess) -> str | None:
    """Raw ids could begin with four such bytes, so each format must show more than those."""
    start, is_named = opened.start(), opened.label.lower().endswith(_SUFFIXES)
    if start.startswith((b"PAR1", b"PARE")) and (
        is_named or start[4:7] in _PAGE_HEADERS or _tail(file)[4:] == start[:4]
    ):
        return _PARQUET
    if start.startswith(b"ARROW1\0\0") and (
        is_named or start[8:].lstrip(b"\0").startswith(_CONTINUATION) or _tail(file).endswith(b"ARROW1")
    ):
        return _ARROW_FILE
    if start.startswith(_CONTINUATION) and (is_named or _has_schema(start)):
        return _ARROW_STREAM
    return None


def is_table(opened: Input, file: RandomAccess, has_dtype: bool) -> bool:
    """A name alone does not overrule a caller who says that the file holds raw ids."""
    if _kind(opened, file):
        return True
    is_named = opened.label.lower().endswith(_SUFFIXES)
    if is_named and has_dtype:
        warn(
            f"{opened.label}: its content is neither Parquet nor Arrow, so it is read as raw ids. If it "
            "should be a table, download or save it again."
        )
    return is_named and not has_dtype


def dataset_files(folder: str) -> list[str]:
    """The files of a dataset that `save_to_disk` wrote, in the order of its rows."""
    label, state = label_of(folder), os.path.join(folder, "state.json")
    if os.path.isfile(os.path.join(folder, "dataset_dict.json")):
        raise FormatError(f"{label}: it holds a dataset for each split. Give the subfolder of one split.")
    if not os.path.isfile(state):
        raise FormatError(f"{label}: this is a folder, and no saved dataset. Give the file with the ids.")
    content = read_json(state)
    entries = content.get("_data_files") if isinstance(content, dict) else None
    names: list[Any] = (
        [each.get("filename") if isinstance(each, dict) else None for each in entries]
        if isinstance(entries, list)
        else []
    )
    if not names or not all(isinstance(name, str) and name == os.path.basename(name) for name in names):
        raise FormatError(f"{label}: its state.json does not list its files. Save the dataset again.")
    return [os.path.join(folder, name) for name in names]


def _item_type(arrow: Any, kind: Any) -> Any:
    """The type of the values inside any lists."""
    while inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None):
        kind = inner
    return kind if arrow.types.is_integer(kind) else None


def _chosen(arrow: Any, schema: Any, key: str | None, label: str) -> tuple[str, str]:
    """The column's name and dtype."""
    kinds = {field.name: _item_type(arrow, field.type) for field in schema}
    key = schema.names[0] if key is None and len(schema.names) == 1 else key
    if key is not None and schema.names.count(key) > 1:
        raise FormatError(f"{label}: two columns are named {quoted(key)}. Rename one.")
    if key is not None and kinds.get(key) is not None:
        return key, FROM_LIBRARY[str(kinds[key])]
    if key in kinds:
        cause = (
            f"the column {quoted(str(key))} is {printable(str(schema.field(key).type))}, and ids are integers"
        )
    else:
        cause = f"it has the columns {listed(kinds, 8) or 'none'}"
    integers = [name for name, kind in kinds.items() if kind is not None]
    pick = f"Name the column with the ids by key= (--key), out of {listed(integers, 8)}. " if integers else ""
    raise FormatError(f"{label}: {cause}. {pick}For text in Parquet, give tokenizer= (--tokenizer).")


def _flat(arrow: Any, column: Any, where: str) -> Any:
    while True:
        column.validate(full=True)  # The offsets in an Arrow file are otherwise believed.
        if column.null_count:
            raise FormatError(f"{where} holds a null, which is no token id. Mend or remove that row.")
        if arrow.types.is_integer(column.type):
            return column.to_numpy()
        if isinstance(column, arrow.ExtensionArray):
            column = column.storage
        else:
            column = (
                column.dictionary_decode() if arrow.types.is_dictionary(column.type) else column.flatten()
            )


def _copy_column(path: str, key: str | None, out: BinaryIO) -> str:
    """Append the column's ids to `out`, and return their dtype."""
    with open_file(path) as (opened, file):
        label, kind = opened.label, _kind(opened, file)
        if kind is None:
            raise FormatError(
                f"{label}: its content is neither Parquet nor Arrow, although its name says so. Download or "
                "save it again."
            )
        # A stream that was cut between two batches would read as a shorter one.
        if kind == _ARROW_STREAM and _tail(file) != _END_OF_STREAM:
            raise FormatError(
                f"{label}: this Arrow stream has no end mark, so it may be cut short. Save it again."
            )
        arrow = require("pyarrow", "tokens", f"{label}: reading {kind}")
        try:
            # An open file, since pyarrow would take some paths for addresses in a cloud.
            source = open_seekable(file)
            batches: Iterator[Any]
            if kind == _PARQUET:
                table = require("pyarrow.parquet", "tokens", "Reading Parquet").ParquetFile(
                    source, page_checksum_verification=True
                )
                name, dtype = _chosen(arrow, table.schema_arrow, key, label)
                batches = table.iter_batches(_ROWS, columns=[name], use_threads=False)
            elif kind == _ARROW_FILE:
                table = arrow.ipc.open_file(source)
                name, dtype = _chosen(arrow, table.schema, key, label)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = table = arrow.ipc.open_stream(source)
                name, dtype = _chosen(arrow, table.schema, key, label)
            for batch in batches:
                _append(out, _flat(arrow, batch[name], f"{label}: the column {quoted(name)}"), label)
        except FormatError:
            raise
        # A damaged length makes pyarrow ask for more bytes than any memory holds.
        except (arrow.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
            raise FormatError(
                f"{label}: this {kind} file can't be read ({first_line(error)}). Download it again."
            ) from None
        if kind == _ARROW_STREAM and source.tell() < file.size:
            raise FormatError(f"{label}: more follows the end of its Arrow stream. Save it as one stream.")
        file.check_unchanged()
        return dtype


def _append(out: BinaryIO, ids: Any, label: str) -> None:
    try:
        out.write(ids.astype(ids.dtype.newbyteorder("<"), copy=False).tobytes())
        out.flush()
    except OSError as error:
        raise FormatError(
            f"{label}: its ids can't be copied to a temporary file ({first_line(error)}). Set TMPDIR to a "
            "folder with room for them."
        ) from None


def read_column(paths: Sequence[str], key: str | None, resources: contextlib.ExitStack) -> FileTensor:
    """The ids of these files, one after the other. They can be read until `resources` is closed."""
    spool = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    dtype = _copy_column(paths[0], key, spool)
    for path in paths[1:]:
        if _copy_column(path, key, spool) != dtype:
            raise FormatError(
                f"{label_of(path)}: its ids have another dtype than the first file's. Save them again."
            )
    spool.seek(0)
    file = FileObject(spool, label_of(paths[0]))
    return FileTensor("", dtype, (8 * file.size // BITS[dtype],), file.size, 0, file)
