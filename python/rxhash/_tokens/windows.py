"""The windows of a corpus: where they start, and how they are read and written out."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._base.parsing import decode, parse_json
from .._base.text import cell_error, label_of, printable, quoted, shown
from .._base.writing import atomic_file, check_creatable
from .._errors import FormatError, WrongTypeError, require
from .._hashing.whole_files import sha256_file
from .._hashing.workers import Workers
from .._io.opening import read_bytes
from .._tensor.numbers import Array, as_bytes
from .ids import open_ids

# Where windows start: checking starts, picking them, reading them, and how their windows overlap.

MAX_SPLITS = 256
#: A line such as "1,024" or "1 024", which may be one number.
_GROUPED = re.compile(r'\s*"?([1-9]\d{0,2}((,\d{3})+|( \d{3})* 0\d\d( \d{3})*))"?[\s,;]*(#.*)?')


def checked_length(length: object) -> int:
    if isinstance(length, bool) or not isinstance(length, Integral) or not 0 < int(length) < 1 << 62:
        raise FormatError(f"The window length is {shown(length)}. Give a number of tokens, 1 or more.")
    return int(length)


def checked_starts(
    starts: object, length: int, total: int | None, where: str = "", distinct: bool = True
) -> list[int]:
    values = starts.tolist() if hasattr(starts, "tolist") else starts
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise WrongTypeError(f"{where}The starts are {shown(starts)}. Give a list of integers.")
    values = list(values)
    if not values:
        raise FormatError(
            f"{where}There are no starts, and a check of nothing never passes. Give at least one."
        )
    if set(map(type, values)) != {int}:
        for start in values:
            if isinstance(start, bool) or not isinstance(start, Integral):
                raise WrongTypeError(
                    f"{where}The start {shown(start)} is not an integer. Give token positions."
                )
        values = list(map(int, values))
    last = (1 << 62 if total is None else total) - length
    if min(values) < 0 or max(values) > last:
        start = next(start for start in values if not 0 <= start <= last)
        corpus = "" if total is None else f" in the corpus of {total:,}"
        raise FormatError(
            f"{where}The window of {length:,} tokens at start {shown(start)} does not fit{corpus}. "
            "Move or drop it."
        )
    if distinct and len(set(values)) < len(values):
        start = next(a for a, b in itertools.pairwise(sorted(values)) if a == b)
        raise FormatError(f"{where}The start {start} is listed twice. Keep one.")
    return values


def evenly(count: int, length: int, total: int) -> list[int]:
    """Starts from the corpus's first token to its last whole window."""
    if count > total - length + 1:
        raise FormatError(
            f"{count:,} windows of {length:,} tokens don't fit in a corpus of {total:,}. Ask for fewer."
        )
    return [number * (total - length) // max(count - 1, 1) for number in range(count)]


class _StartsLine(NamedTuple):
    number: int
    text: str
    starts: list[int]


def _parse_line(line: str, where: str) -> list[int]:
    content, mark, comment = line.partition("#")
    if error := cell_error(mark + comment):
        raise FormatError(
            f"{where}: {quoted(error)} is a spreadsheet's error, where a window's start position should be. "
            "Mend or remove it."
        )
    # A space that does not break a line groups the digits of one number, so it separates nothing.
    words = [word.strip() for word in re.findall(r'[^ \t,;"]+', content) if word.strip()]
    for word in words:
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", word):
            raise FormatError(f"{where}: the start {quoted(word)} is not an integer. Mend or remove it.")
    return list(map(int, words))


def _has_index(rows: list[list[int]]) -> bool:
    """Whether the rows are numbered in their first column, in any order."""
    numbers = sorted(row[0] for row in rows)
    return len(rows) > 1 and numbers == list(range(numbers[0], numbers[0] + len(rows)))


def _first_line_of_table(lines: list[_StartsLine]) -> _StartsLine | None:
    """Where the lines prove to be a table, whose columns can't all be starts, and not a wrapped list."""
    wide = [line for line in lines if len(line.starts) > 1]
    # pandas leaves the cell above its index empty, and calls a column with no name 0.
    if wide and re.match(r'("")?[,;\t]', lines[0].text) and len(wide[0].starts) == len(lines[0].starts) + 1:
        return lines[0]
    rows, flat = [line.starts for line in wide], [start for line in wide for start in line.starts]
    # The index of a filtered frame has gaps. It still breaks the rising order of a wrapped list.
    are_pairs = len(rows) > 1 and len(flat) == 2 * len(rows) and flat != sorted(set(flat))
    return wide[0] if _has_index(rows) or are_pairs else None


def _from_text(text: str, label: str) -> list[int]:
    lines = [
        _StartsLine(number, line, starts)
        for number, line in enumerate(text.splitlines(), 1)
        if (starts := _parse_line(line, f"{label}, line {number}"))
    ]
    table = _first_line_of_table(lines)
    if table and not _GROUPED.fullmatch(table.text):
        raise FormatError(
            f"{label}, line {table.number}: {quoted(table.text)} looks like a row of a table, such as one "
            "with pandas' index column. Write one start on each line, with no commas or spaces in it: in "
            "pandas, pass index=False and header=False."
        )
    for line in lines:
        if ambiguous := _GROUPED.fullmatch(line.text):
            raise FormatError(
                f"{label}, line {line.number}: {quoted(ambiguous[1])} may be one start or several. Use "
                "spaces between starts, and no commas or spaces in them."
            )
    return [start for line in lines for start in line.starts]


def read_starts(path: str) -> object:
    """A `.npy` file, JSON (a list, or an object of splits), or integers between white space or commas."""
    label = label_of(path)
    if path.lower().endswith(".npy"):
        with open_ids(path) as ids:
            table = ids.windows([0], ids.count).reshape(ids.tensor.shape)
        if table.ndim == 2 and table.shape[1] > 1 and _has_index(table.tolist()):
            raise FormatError(f"{label}: its first column numbers the rows. Save only the starts.")
        return table.ravel().tolist()
    text = decode(read_bytes(path), label)
    starts = parse_json(text, label) if text.lstrip().startswith(("[", "{")) else _from_text(text, label)
    if not starts:
        raise FormatError(f"{label}: it lists no starts. Write one integer on each line.")
    return starts


def _covered(starts: Array, length: int) -> int:
    return length + int(np.minimum(np.diff(np.sort(starts)), length).sum())


def overlap(splits: Mapping[str, list[int]], length: int) -> dict[str, Any]:
    """`within`: how many of each split's tokens repeat. `between`: the tokens that two splits share."""
    starts = {name: np.array(each, np.int64) for name, each in splits.items()}
    covered = {name: _covered(each, length) for name, each in starts.items()}
    between = [
        {
            "splits": [a, b],
            "tokens": covered[a] + covered[b] - _covered(np.concatenate([starts[a], starts[b]]), length),
        }
        for a, b in itertools.combinations(starts, 2)
    ]
    return {
        "within": {name: len(each) * length - covered[name] for name, each in starts.items()},
        "between": between,
    }


# Writes rebuilt windows to a new file, and reads them back before the file gets its name.


def _write_pt(windows: Array, file: BinaryIO) -> None:
    torch = require("torch", "torch", "Writing a .pt file")
    # A fresh tensor through a stream: a view, or a path's name, would change the file's bytes.
    torch.save(torch.from_numpy(windows).clone(), file)


def _write_npy(windows: Array, file: BinaryIO) -> None:
    np.save(file, windows, allow_pickle=False)


def _write_safetensors(windows: Array, file: BinaryIO) -> None:
    entry = {"dtype": "I64", "shape": windows.shape, "data_offsets": [0, windows.nbytes]}
    header = json.dumps({"tokens": entry}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    file.write(as_bytes(windows))


_WRITERS = {".pt": _write_pt, ".npy": _write_npy, ".safetensors": _write_safetensors}


def check_destination(path: str) -> None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _WRITERS:
        raise FormatError(
            f"{printable(path)}: the name does not give a format. End it with .pt, .npy or .safetensors."
        )
    if suffix == ".pt":
        require("torch", "torch", "Writing a .pt file")
    check_creatable(path)


def _read_back(path: str) -> tuple[str, tuple[int, ...], str]:
    """The dtype, shape and token digest. No mapping of the file is kept, or Windows could not rename it."""
    with open_ids(path) as stored:
        return stored.tensor.dtype, stored.tensor.shape, stored.digest(Workers())


def write_windows(windows: Array, path: str, digest: str) -> str:
    """Return the SHA-256 of the file."""
    with atomic_file(path, overwrite=False) as file:
        try:
            _WRITERS[os.path.splitext(path)[1].lower()](windows, file)
        except RuntimeError as error:  # How torch reports a failed write.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        if _read_back(file.name) != ("I64", windows.shape, digest):
            raise FormatError(
                f"{printable(path)}: what was read back is not what was written. Check the disk."
            )
        return sha256_file(file.name)
