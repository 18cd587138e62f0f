"""Text as a source of ids: rows, joined by a separator and encoded once with no special tokens."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence

from .._base.parsing import MAX_TEXT, check_size, decode, parse_json
from .._base.text import StrPath, first_line, label_of, listed, printable, quoted, shown
from .._errors import FormatError, require
from .._io.inputs import open_seekable
from .._io.opening import open_file, read_bytes
from .ids import Ids, open_ids

SEPARATOR, FIELD = "\n\n", "text"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def _checked(value: object, where: str, field: str) -> str:
    if isinstance(value, dict):
        if field not in value:
            raise FormatError(
                f"{where}: it has no {quoted(field)}, only {listed(value) or 'nothing'}. Name the field with --field."
            )
        value = value[field]
    if not isinstance(value, str):
        raise FormatError(f"{where}: {quoted(field)} is {shown(value)}, not text. Mend or remove that row.")
    return value


def _parquet_rows(path: str, field: str) -> Iterator[str]:
    label = label_of(path)
    arrow, parquet = (
        require(module, "tokens", "Reading Parquet") for module in ("pyarrow", "pyarrow.parquet")
    )
    try:
        # An open file, since pyarrow would take some paths for addresses in a cloud.
        with open_file(path) as (_, file), parquet.ParquetFile(open_seekable(file)) as table:
            _checked(dict.fromkeys(table.schema_arrow.names, ""), label, field)
            values = (
                value
                for batch in table.iter_batches(256, columns=[field])
                for value in batch[field].to_pylist()
            )
            for number, value in enumerate(values, 1):
                yield _checked(value, f"{label}, row {number}", field)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FormatError(
            f"{label}: this Parquet file can't be read ({first_line(error)}). Download it again."
        ) from None


def _rows(path: str, field: str) -> Generator[str, None, None]:
    label, start = label_of(path), b""
    suffix = os.path.splitext(label)[1].lower()
    if os.path.isfile(path):
        with open(path, "rb") as file:
            start = file.read(8)
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        yield from _parquet_rows(path, field)
        return
    # Line ends read as Python's open() reads them, so that a checkout on Windows has the same ids.
    text = decode(read_bytes(path), label).replace("\r\n", "\n").replace("\r", "\n")
    if suffix not in (".jsonl", ".ndjson", ".json"):
        yield text
    elif text.lstrip().startswith("["):
        yield from (
            _checked(row, f"{label}, item {n}", field) for n, row in enumerate(parse_json(text, label), 1)
        )
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _checked(parse_json(line, where := f"{label}, line {number}"), where, field)


def _tokenizer_file(name: str) -> str:
    if os.path.isdir(name):
        found = [path for file in _TOKENIZER_FILES if os.path.isfile(path := os.path.join(name, file))]
        if not found:
            raise FormatError(
                f"{printable(name)}: it has none of {listed(_TOKENIZER_FILES)}. Give the tokenizer's file."
            )
        return found[0]
    if (
        os.path.exists(name)
        or name.endswith((".json", ".model"))
        or not re.fullmatch(r"(hf://)?\w[\w.-]*/[\w.-]+(@\S+)?", name)
    ):
        return name
    hub = require("huggingface_hub", "remote", "A tokenizer from the hub")
    repository, _, revision = name.removeprefix("hf://").partition("@")
    for file in _TOKENIZER_FILES:
        try:
            return str(hub.hf_hub_download(repository, file, revision=revision or None))
        except hub.errors.EntryNotFoundError:
            continue
        except Exception as error:  # The hub's client has errors of many kinds.
            raise FormatError(
                f"{printable(name)}: this is no local path, and the hub says: {first_line(error)}. Check it."
            ) from None
    raise FormatError(
        f"{printable(name)}: no tokenizer file could be fetched from the hub. Check the name and the network."
    )


def _encode(model: bytes, text: str, label: str) -> tuple[str, list[int]]:
    is_json = model.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    kind = "tokenizers" if is_json else "sentencepiece"
    library = require(kind, "tokens", f"{label}: this tokenizer")
    try:
        if not is_json:
            return kind, library.SentencePieceProcessor(model_proto=model).encode(text)
        tokenizer = library.Tokenizer.from_str(decode(model, label))
        # A tokenizer.json may ask for both, which would silently cut the corpus or add to it.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return kind, tokenizer.encode(text, add_special_tokens=False).ids
    except Exception as error:  # `tokenizers` raises the bare class.
        raise FormatError(
            f"{label}: the tokenizer can't be used ({first_line(error)}). Give a tokenizer.json or a "
            "SentencePiece model."
        ) from None


def encode_text(paths: Sequence[str], tokenizer: str, separator: str, field: str) -> Ids:
    label, tokenizer = ", ".join(map(label_of, paths)), _tokenizer_file(tokenizer)
    model, rows, size = read_bytes(tokenizer), [], 0
    for path in paths:
        with contextlib.closing(_rows(path, field)) as coming:
            for row in coming:
                rows.append(row)
                check_size(size := size + len(row) + len(separator), label, MAX_TEXT)
    text = separator.join(rows)
    try:
        text_digest = hashlib.sha256(text.encode()).hexdigest()
    except UnicodeEncodeError:
        raise FormatError(
            f"{label}: the text holds half of a surrogate pair, which is not Unicode. Mend it."
        ) from None
    kind, encoded = _encode(model, text, label_of(tokenizer))
    if not encoded:
        raise FormatError(
            f"{label}: the text gives no tokens, and a check of nothing never passes. Check the file."
        )
    ids = open_ids(encoded)
    ids.label = label
    ids.provenance = {
        "text_sha256": text_digest,
        "tokenizer_sha256": hashlib.sha256(model).hexdigest(),
        "tokenizer_kind": kind,
        "separator": separator,
        "field": field,
    }
    return ids


def open_corpus(
    source: object,
    recorded: Mapping[str, object] | None = None,
    *,
    dtype: object = None,
    key: str | None = None,
    tokenizer: StrPath | None = None,
    separator: str | None = None,
    field: str | None = None,
) -> contextlib.AbstractContextManager[Ids]:
    """Ids, or text with a tokenizer. `recorded` is a manifest's provenance, which gives defaults.

    An `Ids` that is passed in belongs to the caller, and stays open after the `with` block.
    """
    if isinstance(source, Ids):
        return contextlib.nullcontext(source)
    if tokenizer is None:
        return open_ids(source, dtype, key)
    sources = source if isinstance(source, list | tuple) else [source]
    paths = [os.fsdecode(each) for each in sources if isinstance(each, str | os.PathLike)]
    if len(paths) < len(sources):
        raise FormatError(
            "A tokenizer is given, so the source must be the path of a text file. For token ids, leave out "
            "tokenizer= (--tokenizer)."
        )
    recorded = recorded or {}
    separator = str(recorded.get("separator", SEPARATOR) if separator is None else separator)
    field = str(field or recorded.get("field", FIELD))
    return encode_text(paths, os.fsdecode(tokenizer), separator, field)
