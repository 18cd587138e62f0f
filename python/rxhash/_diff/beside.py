"""Compares what lies outside the digests: buffers, plain values, and the other files of a folder.

Each is found equal, becomes a finding, or is listed as unchecked. Only the settings of a quantised format
are left to the verdict on their weight.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TypeAlias

from .. import _native
from .._base.dtypes import BITS
from .._base.extras import UNREAD, Extra, SideFile, extra_of, is_secret
from .._formats.side_files import header_keys
from .._manifest import Manifest, extras_of, is_whole
from .._tensor.views import before_cast, cast_to
from .findings import Finding, Unchecked, Weight
from .measure import describe_change, describe_dtype, value_statistics
from .pairing.rules import Rule
from .quantized.settings import format_settings
from .sides import Side, SideTensor, content_of

Outcome: TypeAlias = Finding | Unchecked

#: The settings that change what an adapter's weights do. A difference in one is a finding.
_ADAPTER_SCALE = re.compile(
    r"(adapter_config\.json/|__metadata__/lora_adapter_metadata/(\w+\.)?)"
    r"((lora_alpha|alpha|r|use_rslora|use_dora|fan_in_fan_out|scaling|lora_parameters\.(scale|alpha|rank))$"
    r"|(alpha|rank)_pattern)"
)
#: An older PEFT leaves out the settings that it doesn't have, which then have these values.
_UNSET = {extra_of(value).digest for value in (None, False, dict[str, object]())}
#: Some formats drop an empty container.
_EMPTY = {extra_of(value).digest for value in (list[object](), dict[str, object]())}
_STATE_FILE = re.compile(
    r"optim|sched|rng|random|scaler|\.(safetensors|bin|pth?|ckpt|gguf|onnx|np[yz]|h5)$", re.I
)
_MINOR = re.compile(
    r"(^|/)(\.|readme|licen[sc]e|notice|events\.out)|\.(md|png|jpe?g|gif|svg|pdf|log)$"
    r"|/(\w+_version|_name_or_path|_commit_hash)$",
    re.I,
)


def _both_values(name: str, ours: Extra | None, theirs: Extra | None) -> str:
    """Says what each side has, as far as the values may be shown."""
    is_hidden = is_secret(name.rpartition("/")[2])
    old, new = (None if each is None or is_hidden else each.text for each in (ours, theirs))
    if ours is None or theirs is None:
        value = old or new
        return f"only the {'expected' if ours else 'actual'} side has it" + (f", as {value}" if value else "")
    if old and old == new:
        return f"both start with {old}"
    if old and new:
        return f"{old} against {new}"
    return f"it should be {old}" if old else f"it is now {new}" if new else ""


def _credential(name: str, ours: Extra, theirs: Extra, file: str = "") -> Iterator[Unchecked]:
    """A credential can't change what a model computes, and no manifest can vouch for one."""
    if ours.leaves_credential_unchecked(theirs):
        yield Unchecked(name, Weight.MINOR, "a credential is not compared", file)


def _buffers(expected: Side, actual: Side, rules: Sequence[Rule], values: bool) -> Iterator[Outcome]:
    theirs = dict(actual.manifest.buffers)
    for name, entry in expected.manifest.buffers.items():
        if (other := _other_name(name, rules, theirs)) is None:
            yield Unchecked(name)
            continue
        first, second = (
            SideTensor(entry, expected.data.get(name)),
            SideTensor(theirs.pop(other), actual.data.get(other)),
        )
        if content_of(entry) == content_of(second.entry):
            continue
        # Loaders that cast a model often leave its buffers as they are, so either form is right.
        uncast = first.data and before_cast(first.data)
        if uncast is None and _may_be_uncast(expected, first, second):
            yield Unchecked(name, detail=f"the manifest has it only as {describe_dtype(entry.dtype)}")
        elif not (
            uncast
            and (uncast.dtype, uncast.shape) == (second.entry.dtype, second.entry.shape)
            and expected.digest_as(uncast, name) == second.entry.digest
        ):
            detail = describe_change(entry, second.entry)
            statistics = value_statistics(first, second, expected.workers) if values else None
            yield Finding("buffer", name, None if other == name else other, detail, statistics)
    yield from map(Unchecked, theirs)


def _may_be_uncast(expected: Side, ours: SideTensor, theirs: SideTensor) -> bool:
    """Whether their buffer may be what a manifest's was before `cast` narrowed it, which can't be proved."""
    old, new = ours.entry, theirs.entry
    are_floats = old.dtype in _native.FLOATS and new.dtype in _native.FLOATS
    if not (are_floats and "cast" in expected.manifest.options and old.shape == new.shape):
        return False
    if BITS[old.dtype] >= BITS[new.dtype]:
        return False
    return theirs.data is None or expected.digest_as(cast_to(theirs.data, old.dtype), old.name) == old.digest


def _other_name(name: str, rules: Sequence[Rule], others: Container[str]) -> str | None:
    """The name that the other side has for it: the same, or what a learnt renaming makes of it."""
    return next(
        (each for each in (name, *(rule.apply(name) for rule in rules)) if each and each in others), None
    )


def _extras(
    ours: Mapping[str, Extra], theirs: Mapping[str, Extra], rules: Sequence[Rule]
) -> Iterator[Outcome]:
    unpaired = theirs.keys() - ours.keys()
    renamed = {_other_name(name, rules, unpaired): name for name in ours.keys() - theirs.keys()}
    theirs = {renamed.get(name, name): extra for name, extra in theirs.items()}
    # A side with no values at all, such as a safetensors file, can't be expected to have any of them.
    both_record = all(any(each.digest for each in side.values()) for side in (ours, theirs))
    unread = {name for side in (ours, theirs) for name, each in side.items() if each.digest is None}
    for name in sorted(ours.keys() | theirs.keys()):
        first, second = ours.get(name), theirs.get(name)
        if first and second and first.agrees_with(second):
            yield from _credential(name, first, second)
            continue
        # What one side could not read may hold what the other side lists under it.
        parents = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        is_excused = not (first and second) and (
            not unread.isdisjoint(parents) or (first or second or UNREAD).digest in _EMPTY
        )
        if name in unread or not both_record or is_excused:
            yield Unchecked(name)
        else:
            yield Finding("extra", name, detail=_both_values(name, first, second))


def _covered_values(ours: Mapping[str, Extra], theirs: Mapping[str, Extra]) -> Iterator[Finding]:
    """The values of whole manifests. Their digests cover them, so no difference is excused."""
    for name in sorted(ours.keys() | theirs.keys()):
        first, second = ours.get(name), theirs.get(name)
        if not (first and second and first.digest == second.digest):
            yield Finding("extra", name, detail=_both_values(name, first, second))


def _keys(file: str, ours: Mapping[str, Extra], theirs: Mapping[str, Extra]) -> Iterator[Outcome]:
    for key in sorted(ours.keys() | theirs.keys()):
        first, second, name = ours.get(key), theirs.get(key), f"{file}/{key}" if key else file
        if first and second and first.agrees_with(second):
            yield from _credential(name, first, second, file)
            continue
        detail = _both_values(name, first, second)
        if not _ADAPTER_SCALE.match(name):
            yield Unchecked(name, Weight.MINOR if _MINOR.search(name) else Weight.DIFFERS, detail, file)
        elif not all(each is None or each.digest in _UNSET for each in (first, second)):
            yield Finding("extra", name, detail=detail)


def _files(ours: Mapping[str, SideFile], theirs: Mapping[str, SideFile]) -> Iterator[Outcome]:
    for name in sorted(ours.keys() | theirs.keys()):
        first, second = ours.get(name, SideFile()), theirs.get(name, SideFile())
        if first.keys is not None and second.keys is not None:
            yield from _keys(name, first.keys, second.keys)
        elif note := first.note or second.note:
            yield Unchecked(name, Weight.SUSPECT, note)
        else:
            is_state = _STATE_FILE.search(name) and not name.startswith(".")
            yield Unchecked(
                name, Weight.STATE if is_state else Weight.MINOR if _MINOR.search(name) else Weight.OTHER
            )


def _metadata(*sides: Side) -> Iterator[Outcome]:
    """A safetensors header's own keys. No manifest records them, so both files must be at hand."""
    headers = [side.source.headers for side in sides]
    if all(headers):
        yield from _keys("__metadata__", *map(header_keys, headers))


def _placeholders(*manifests: Manifest) -> Iterator[Unchecked]:
    """DeepSpeed's ZeRO-3 leaves a tensor of shape [0] in the place of each parameter that it shards."""
    names = {name for each in manifests for name, shape in each._table.empty_tensors() if shape == [0]}
    for name in sorted(names):
        if name.endswith(("weight", "bias")):
            yield Unchecked(name, Weight.SUSPECT, "the shape is [0], as that of a ZeRO-3 placeholder is")


def compare_beside(expected: Side, actual: Side, rules: Sequence[Rule], values: bool) -> Iterator[Outcome]:
    ours, theirs = expected.manifest, actual.manifest
    yield from _buffers(expected, actual, rules, values)
    if is_whole(ours):
        yield from _covered_values(extras_of(ours), extras_of(theirs))
    else:
        settings = format_settings(expected, actual)
        outcomes = _extras(extras_of(ours), extras_of(theirs), rules)
        yield from (each for each in outcomes if each.name not in settings)
    yield from _files(ours._files, theirs._files)
    yield from _metadata(expected, actual)
    yield from _placeholders(ours, theirs)


def outside_the_digest(manifest: Manifest) -> Iterator[Outcome]:
    """Everything that a bare digest says nothing about."""
    if not is_whole(manifest):
        yield from map(Unchecked, (*manifest.aliases, *manifest.buffers, *manifest.extras))
    yield from _files(manifest._files, {})
    yield from _placeholders(manifest)
