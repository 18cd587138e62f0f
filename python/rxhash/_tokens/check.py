"""Checks a corpus against a manifest, and says which link of the chain broke."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.text import quoted
from .._errors import FormatError, MismatchError, warn
from .._hashing.workers import Workers
from .ids import Ids
from .manifest import Split, WindowManifest, pick_split
from .offset import describe_offset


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
        if windows and (offset := describe_offset(ids, [*splits.values()], manifest.length, workers)):
            lines.append(offset)
        raise MismatchError("\n".join(lines))
    matching = (
        "The tokens still match"
        if manifest.corpus_sha256
        else "The windows match, but the rest is not pinned"
    )
    for fault in inputs:
        warn(f"{fault} {matching}.")
