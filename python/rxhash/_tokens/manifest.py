"""The manifest of pinned windows, and the check of a corpus against it. Pickles name this module."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base.offsets import LEAST_EVIDENCE, OFFSETS
from .._base.parsing import check_version, hex_digest, is_count, parse_json
from .._base.text import StrPath, counted, label_of, listed, quoted, shown
from .._base.writing import write_text
from .._errors import FormatError, MismatchError, warn
from .._hashing.workers import Workers
from .._io.opening import read_bytes
from .ids import Ids
from .windows import MAX_SPLITS, checked_length, checked_starts, overlap

# The manifest of pinned windows, in our format and in the older one that projects keep.

FORMAT = "rxhash-windows"
VERSION = 1
_OLDER_DIGEST = "_tokens_sha256_int64le"
_OLDER_MARKS = (_OLDER_DIGEST, "_window_count", "_windows", "_tokens_file_sha256")


@dataclasses.dataclass(frozen=True)
class Split:
    """`sha256` covers all windows in listed order. An older manifest may lack each window's digest."""

    starts: list[int]
    sha256: str
    windows: list[str] | None
    file_sha256: str | None = None


@dataclasses.dataclass(frozen=True)
class WindowManifest:
    """Windows of `length` tokens in named splits. An older manifest may lack the corpus's figures."""

    length: int
    splits: dict[str, Split] = dataclasses.field(repr=False)
    corpus_tokens: int | None
    corpus_sha256: str | None
    provenance: dict[str, Any]

    @property
    def overlap(self) -> dict[str, Any]:
        """`within`: how many of each split's tokens repeat. `between`: the tokens that two splits share."""
        return overlap({name: split.starts for name, split in self.splits.items()}, self.length)

    def save(self, path: StrPath) -> None:
        """Write the manifest atomically."""
        write_text(path, to_text(self))

    @staticmethod
    def load(path: StrPath, *, sha256: str | None = None) -> WindowManifest:
        """Read a manifest of either format. `sha256`, if given, is checked against the file first."""
        data, label = read_bytes(path, is_json=True), label_of(path)
        actual = hashlib.sha256(data).hexdigest()
        if sha256 is not None and actual != (
            expected := hex_digest(sha256, "The manifest's expected digest")
        ):
            raise MismatchError(f"The manifest differs: {label} has the SHA-256 {actual}, not {expected}.")
        return from_json(parse_json(data, label), label)


def to_text(manifest: WindowManifest) -> str:
    content = {
        "format": FORMAT,
        "version": VERSION,
        "length": manifest.length,
        "corpus": {"tokens": manifest.corpus_tokens, "sha256": manifest.corpus_sha256},
        "provenance": manifest.provenance,
        "overlap": manifest.overlap,
        "splits": {
            name: {key: value for key, value in vars(split).items() if value}
            for name, split in manifest.splits.items()
        },
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def pick_split(manifest: WindowManifest, name: str) -> Split:
    if name not in manifest.splits:
        raise FormatError(
            f"The manifest has no split {quoted(name)}, only {listed(manifest.splits)}. Pick one with "
            "--split."
        )
    return manifest.splits[name]


def _object(value: object, what: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise FormatError(f"{what} is {shown(value)}, not an object. Restore the file.")
    return value or {}


def _optional_digest(value: object, what: str) -> str | None:
    return None if value is None else hex_digest(value, what)


def _older_split(data: Mapping[str, Any], name: str) -> dict[str, Any]:
    starts, windows = data[f"{name}_starts"], data.get(f"{name}_windows")
    if isinstance(starts, list) and data.get(f"{name}_window_count", len(starts)) != len(starts):
        raise FormatError(
            f"The split {quoted(name)} has {len(starts)} starts, unlike its window count. Restore the file."
        )
    if windows is not None:
        entries = (
            [_object(each, f"A window of {quoted(name)}") for each in windows]
            if isinstance(windows, list)
            else []
        )
        if [each.get("start") for each in entries] != starts:
            raise FormatError(f"The windows of {quoted(name)} are not those of its starts. Restore the file.")
        if any(each.get("stored_tokens", data["seqlen"]) != data["seqlen"] for each in entries):
            raise FormatError(f"A window of {quoted(name)} does not have seqlen tokens. Restore the file.")
        windows = [each.get("token_sha256_int64le") for each in entries]
    digests = {
        "sha256": data.get(name + _OLDER_DIGEST),
        "file_sha256": data.get(f"{name}_tokens_file_sha256"),
    }
    return {"starts": starts, "windows": windows, **digests}


def _from_older(data: Mapping[str, Any], label: str) -> dict[str, Any]:
    names = [key.removesuffix("_starts") for key in data if key.endswith("_starts")]
    # A key such as "excluded_starts", with no digest of any kind, is some other note.
    names = [name for name in names if any(name + mark in data for mark in _OLDER_MARKS)]
    digested = [key.removesuffix(_OLDER_DIGEST) for key in data if key.endswith(_OLDER_DIGEST)]
    if unplaced := [name for name in digested if name not in names]:
        warn(f"{label}: it has a digest but no starts for {listed(unplaced)}, which is not checked.")
    dataset = data["dataset"] if isinstance(data.get("dataset"), Mapping) else {}
    return {
        "length": data["seqlen"],
        "corpus": {
            "tokens": dataset.get("total_tokens"),
            "sha256": dataset.get("token_stream_sha256_int64le"),
        },
        "provenance": {key: dataset.get(key) for key in ("text_sha256", "tokenizer_sha256")},
        "splits": {name: _older_split(data, name) for name in names},
    }


def _split(name: str, entry: Mapping[str, Any], length: int, total: int | None) -> Split:
    where = f"Split {quoted(name)}: "
    starts, windows = checked_starts(entry.get("starts"), length, total, where), entry.get("windows")
    if windows is not None:
        if not isinstance(windows, list) or len(windows) != len(starts):
            raise FormatError(f"{where}It does not have one digest for each start. Restore the file.")
        windows = [hex_digest(each, f"{where}A window's digest") for each in windows]
    file_digest = _optional_digest(entry.get("file_sha256"), f"{where}Its file's digest")
    return Split(starts, hex_digest(entry.get("sha256"), f"{where}Its digest"), windows, file_digest)


def from_json(data: object, label: str) -> WindowManifest:
    if not isinstance(data, Mapping) or (data.get("format") != FORMAT and "seqlen" not in data):
        raise FormatError(
            f"{label}: this is not a manifest of token windows. Write one with `rxhash tokens pin`."
        )
    if data.get("format") == FORMAT:
        check_version(dict(data), VERSION, label)
    try:
        data = data if data.get("format") == FORMAT else _from_older(data, label)
        length, corpus = checked_length(data.get("length")), _object(data.get("corpus"), "corpus")
        total, entries = corpus.get("tokens"), _object(data.get("splits"), "splits")
        if total is not None and not is_count(total):
            raise FormatError(f"The corpus's length is {shown(total)}. Restore the file.")
        if not 0 < len(entries) <= MAX_SPLITS:
            raise FormatError(
                f"It has {len(entries)} splits with starts and a digest, and needs 1 to {MAX_SPLITS}. "
                "Restore the file."
            )
        splits = {
            name: _split(name, _object(entry, "A split"), length, total) for name, entry in entries.items()
        }
        provenance = {
            key: hex_digest(value, key) if key in ("text_sha256", "tokenizer_sha256") else value
            for key, value in _object(data.get("provenance"), "provenance").items()
            if value is not None
        }
        return WindowManifest(
            length, splits, total, _optional_digest(corpus.get("sha256"), "The corpus's digest"), provenance
        )
    except FormatError as error:
        raise FormatError(f"{label}: {error}") from None


# Checks a corpus against a manifest, and says which link of the chain broke.

# Finds that the pinned windows are all still in a corpus, a few tokens from where they were.

#: Windows are read in pieces of this many tokens, since one may be as long as the corpus.
_PIECE = 1 << 16


def _fitting(ids: Ids, split: Split, length: int, offset: int) -> list[int]:
    return [n for n, start in enumerate(split.starts) if 0 <= start + offset <= ids.count - length]


def _matches(ids: Ids, split: Split, length: int, offset: int, workers: Workers) -> bool:
    """Whether each window that lies inside the corpus at this offset has its pinned digest there."""
    fitting = _fitting(ids, split, length, offset)
    if not split.windows:
        moved = [start + offset for start in split.starts]
        return len(fitting) == len(moved) and ids.digest(workers, moved, length) == split.sha256
    # One window rules out nearly every offset, so it is tried before the rest.
    return all(
        ids.window_digests(workers, [split.starts[n] + offset for n in some], length)
        == [split.windows[n] for n in some]
        for some in (fitting[:1], fitting[1:])
        if some
    )


def _is_beyond_chance(ids: Ids, starts: Sequence[int], length: int, offset: int) -> bool:
    """Whether the windows vary, and the offset mends more than a change at their edge would break."""
    mended, varies = 0, False
    for start in starts:
        for at in range(start, end := min(start + length, ids.count), _PIECE):
            now, pinned = ids.windows([at, at + offset], min(_PIECE, end - at))
            mended += int(np.count_nonzero(now != pinned))
            varies = varies or bool((pinned != pinned[0]).any())
            if varies and mended >= max(LEAST_EVIDENCE, abs(offset) + 1):
                return True
    return False


def _describe_offset(ids: Ids, splits: Sequence[Split], length: int, workers: Workers) -> str | None:
    """Name the one offset at which the windows match. Repeating data matches at several, and gets none."""
    total, found = sum(len(split.starts) for split in splits), {}
    for offset in OFFSETS:
        starts = [split.starts[n] for split in splits for n in _fitting(ids, split, length, offset)]
        if 2 * len(starts) >= total and all(_matches(ids, each, length, offset, workers) for each in splits):
            found[offset] = starts
            if len(found) > 1:
                return None
    for offset, starts in found.items():
        if _is_beyond_chance(ids, starts, length, offset):
            outside = total - len(starts)
            rest = f", except {outside:,} of {total:,} that would reach outside the corpus" if outside else ""
            return (
                f"Every window matches at an offset of {offset}{rest}. The corpus has "
                f"{'gained' if offset > 0 else 'lost'} {counted(abs(offset), 'token')} before them, such as a BOS."
            )
    return None


def _input_faults(ids: Ids, manifest: WindowManifest) -> list[str]:
    faults = []
    for what in ("text", "tokenizer"):
        expected, actual = (each.provenance.get(f"{what}_sha256") for each in (manifest, ids))
        if expected and actual and expected != actual:
            faults.append(f"The {what} differs: its SHA-256 is {actual}, not {expected}.")
    return faults


def _corpus_fault(ids: Ids, manifest: WindowManifest, workers: Workers) -> str | None:
    if manifest.corpus_tokens not in (None, ids.count):
        return f"The corpus differs: it has {ids.count:,} tokens, not {manifest.corpus_tokens:,}."
    if manifest.corpus_sha256 and (actual := ids.digest(workers)) != manifest.corpus_sha256:
        return f"The corpus differs: its token digest is {actual}, not {manifest.corpus_sha256}."
    return None


def _window_fault(ids: Ids, name: str, split: Split, length: int, workers: Workers) -> str | None:
    fitting = [number for number, start in enumerate(split.starts) if start + length <= ids.count]
    bad = set(range(len(split.starts))) - set(fitting)
    if split.windows and fitting:
        digests = ids.window_digests(workers, [split.starts[number] for number in fitting], length)
        bad.update(
            number for number, digest in zip(fitting, digests, strict=True) if digest != split.windows[number]
        )
    if bad:
        first = min(bad)
        how = "differs" if split.starts[first] + length <= ids.count else "ends past the corpus"
        return (
            f"Window {first} of {quoted(name)}, at start {split.starts[first]}, is the first bad one: "
            f"it {how}. "
            f"{len(bad):,} of {len(split.starts):,} windows are bad."
        )
    if (actual := ids.digest(workers, split.starts, length)) != split.sha256:
        which = (
            "Each window alone matches, so the manifest is at fault"
            if split.windows
            else "The manifest has no digest for each window, so it can't say which"
        )
        return f"The windows of {quoted(name)} differ: together their digest is {actual}, not {split.sha256}. {which}."
    return None


def check(ids: Ids, manifest: WindowManifest, names: Sequence[str], workers: Workers) -> None:
    splits = {name: pick_split(manifest, name) for name in names}
    if not any(split.starts for split in splits.values()) and not manifest.corpus_sha256:
        raise FormatError("The manifest pins no tokens, and a check of nothing never passes. Pin them again.")
    inputs, corpus = _input_faults(ids, manifest), _corpus_fault(ids, manifest, workers)
    windows = [
        fault
        for name, split in splits.items()
        if (fault := _window_fault(ids, name, split, manifest.length, workers))
    ]
    if corpus or windows:
        lines = [
            *inputs,
            *filter(None, [corpus]),
            *(windows or ["The pinned windows themselves are intact."]),
        ]
        if windows and (offset := _describe_offset(ids, [*splits.values()], manifest.length, workers)):
            lines.append(offset)
        raise MismatchError("\n".join(lines))
    matching = (
        "The tokens still match"
        if manifest.corpus_sha256
        else "The windows match, but the rest is not pinned"
    )
    for fault in inputs:
        warn(f"{fault} {matching}.")
