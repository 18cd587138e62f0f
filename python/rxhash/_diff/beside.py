"""Judges what lies outside the digests: buffers, plain values, and the other files of a folder."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from .. import _native
from .._base.dtypes import BITS
from .._base.extras import BOUND_TO, UNREAD, Extra, extra_of, is_secret
from .._base.side_file import SideFile
from .._base.text import listed
from .._formats.side_files import header_keys
from .._manifest import Manifest, extras_of, is_whole
from .._tensor.views import before_cast, cast_to
from .comparison import Comparison
from .findings import Difference, Flaw, Unchecked, Weight
from .pairing.pairs import Rule
from .quantized.search import format_settings
from .sides import Side, SideTensor, content_of, describe_change, describe_dtype, new_layout, value_statistics
from .verdict import Outcome, Sort

#: The settings that change what an adapter's weights do. A difference in one is a finding.
ADAPTER_SCALE = re.compile(
    r"(adapter_config\.json/|__metadata__/lora_adapter_metadata/(\w+\.)?)"
    r"((lora_alpha|alpha|r|use_rslora|use_dora|fan_in_fan_out|scaling|lora_parameters\.(scale|alpha|rank))$"
    r"|(alpha|rank)_pattern)"
)
#: An older PEFT leaves out the settings that it doesn't have, which then have these values.
_UNSET = {extra_of(value).digest for value in (None, False, dict[str, object]())}
#: Some formats drop an empty container.
_EMPTY = {extra_of(value).digest for value in (list[object](), dict[str, object]())}
_FLAWS = {
    extra_of(math.nan).digest: Flaw(nan=True),
    extra_of(math.inf).digest: Flaw(infinite=True),
    extra_of(-math.inf).digest: Flaw(infinite=True),
}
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


def _other_name(name: str, rules: Sequence[Rule], others: Container[str]) -> str | None:
    """The name that the other side has for it: the same, or what a learnt renaming makes of it."""
    for each in (name, *(rule.apply(name) for rule in rules)):
        if each and each in others:
            return each
    return None


def _is_as_before_the_cast(expected: Side, ours: SideTensor, theirs: SideTensor) -> bool:
    """Loaders that cast a model often leave its buffers as they are, so either form is right."""
    if ours.data is None:
        return False
    uncast = before_cast(ours.data)
    new = theirs.entry
    if (uncast.dtype, uncast.shape) != (new.dtype, new.shape):
        return False
    return expected.digest_as(uncast, ours.entry.name) == new.digest


def judge_uncast(comparison: Comparison) -> Iterator[Outcome]:
    """A model keeps a tensor in its original dtype because the low bits matter, so it passes only if it is exact."""
    expected = comparison.expected
    if not comparison.request.options.rules.cast:
        return
    kept = []
    rounded = []
    for pair in comparison.waiting_pairs():
        ours = expected.tensor(pair.name)
        theirs = comparison.actual.tensor(pair.other)
        dtype = theirs.entry.dtype
        if ours.data is None or dtype == ours.entry.dtype or dtype != before_cast(ours.data).dtype:
            continue
        if _is_as_before_the_cast(expected, ours, theirs):
            kept.append(pair)
            continue
        detour = expected.digest_as(cast_to(ours.data, dtype), theirs.entry.name)
        if (ours.entry.shape, detour) == (theirs.entry.shape, theirs.entry.digest):
            rounded.append(pair.name)
    if rounded:  # They are left to the search for causes, whose usual advice is to allow a `widened` tensor.
        comparison.remarks.append(f"In the original dtype, but rounded on the way: {listed(rounded)}.")
    if kept:
        comparison.followed = "each tensor is exactly as cast, or exactly as before"
        comparison.notes.append(
            f"Not cast, and equal to the original: {listed([each.name for each in kept])}."
        )
        yield comparison.of_pairs(kept)


def _may_be_uncast(expected: Side, ours: SideTensor, theirs: SideTensor) -> bool:
    """Whether their buffer is wider than a manifest's, which `cast` has narrowed."""
    old = ours.entry
    new = theirs.entry
    if ours.data is not None or "cast" not in expected.manifest.options or old.shape != new.shape:
        return False
    return old.dtype in _native.FLOATS and new.dtype in _native.FLOATS and BITS[old.dtype] < BITS[new.dtype]


def _judge_buffer(comparison: Comparison, name: str, other: str) -> Outcome:
    expected = comparison.expected
    actual = comparison.actual
    old = expected.manifest.buffers[name]
    new = actual.manifest.buffers[other]
    equal = Outcome(Sort.BUFFER, [name], [other])
    if content_of(old) == content_of(new):
        return equal
    ours = SideTensor(old, expected.data.get(name))
    theirs = SideTensor(new, actual.data.get(other))
    if _is_as_before_the_cast(expected, ours, theirs):
        return equal
    if _may_be_uncast(expected, ours, theirs):
        note = f"the manifest has it only as {describe_dtype(old.dtype)}"
        if theirs.data is None:
            remedy = "so compare the model itself, or give both manifests the same cast"
            return equal._replace(differences=[Difference("unchecked", name, note=f"{note}, {remedy}")])
        if expected.digest_as(cast_to(theirs.data, old.dtype), name) == old.digest:
            return equal._replace(outside=[Unchecked(name, detail=note)])
    statistics = value_statistics(ours, theirs, expected.workers) if comparison.request.values else None
    layout = new_layout(old, new)
    difference = Difference(
        "buffer",
        name,
        None if other == name else other,
        describe_change(old, new),
        statistics,
        is_plain=not layout,
        comes_with=layout,
    )
    return equal._replace(differences=[difference])


def _judge_computed(live: Side, stored: Side, comparison: Comparison) -> Iterator[Outcome]:
    from .._frameworks.settings import inner_model
    from .._frameworks.torch.loaders.twin import check_buffers
    from .._frameworks.torch.modules import survey_modules

    model = inner_model(live.module)
    rules = comparison.request.options.rules
    # These are the rank's own, since a manifest of all ranks leaves out a buffer on which they disagree.
    buffers: dict[str, Any] = survey_modules(live.module).unsaved
    names = [name for name in buffers if rules.includes(name) and not rules.excludes(name)]
    if model is None or not names:
        return
    checks = check_buffers(model, stored.manifest._files["config.json"].data)
    for name in names:
        buffer = buffers[name]
        check = checks.get(id(buffer))
        if check is None:
            continue
        items = [name] if name in live.manifest.buffers else []
        outcome = (
            Outcome(Sort.BUFFER, items) if live is comparison.expected else Outcome(Sort.BUFFER, (), items)
        )
        if not check.is_right:
            note = "it is not what config.json gives" + ("" if buffer.any() else ", but all zeros")
            flaw = Flaw(bool(buffer.isnan().any()), bool(buffer.isinf().any()))
            outcome = outcome._replace(differences=[Difference("buffer", name, note=note, flaw=flaw)])
        elif check.rows is not None:
            note = f"it has grown for a long input, and only its first {check.rows:,} rows were compared"
            outcome = outcome._replace(outside=[Unchecked(name, detail=note)])
        elif name.endswith(".inv_freq") and buffer.element_size() < 4:
            comparison.notes.append(
                f"{listed([name])} is rounded to 16 bits, as `model.to(dtype)` leaves it, which shifts the "
                "outputs for long inputs. `from_pretrained(dtype=...)` keeps it in float32."
            )
        yield outcome


def judge_computed_buffers(comparison: Comparison) -> Iterator[Outcome]:
    """No checkpoint holds a live model's computed buffers, but its config says what they should be."""
    sides = comparison.expected, comparison.actual
    for live, stored in sides, sides[::-1]:
        has_config = "config.json" in stored.manifest._files and not stored.manifest.buffers
        if live.module is not None and has_config and not comparison.request.tensors_only:
            yield from _judge_computed(live, stored, comparison)


def _lone_buffer(name: str, other: Side) -> Outcome:
    if other.manifest.extras.get(name, "") is None:
        note = "the other side has no one value of it, as when its ranks disagree"
        return Outcome(Sort.BUFFER, differences=[Difference("unchecked", name, note=note)])
    return Outcome(Sort.BUFFER, outside=[Unchecked(name)])


def judge_buffers(comparison: Comparison) -> Iterator[Outcome]:
    """A checkpoint holds no non-persistent buffers, so one that only one side has is outside."""
    our_waiting, their_waiting = comparison.waiting[Sort.BUFFER]
    unpaired = dict.fromkeys(name for name in comparison.actual.manifest.buffers if name in their_waiting)
    for name in [name for name in comparison.expected.manifest.buffers if name in our_waiting]:
        other = _other_name(name, comparison.pairing.rules, unpaired)
        if other is None:
            yield _lone_buffer(name, comparison.actual)._replace(ours=[name])
        else:
            del unpaired[other]
            yield _judge_buffer(comparison, name, other)
    for name in unpaired:
        yield _lone_buffer(name, comparison.expected)._replace(theirs=[name])


def _other_value(name: str, ours: Extra | None, theirs: Extra | None) -> Difference:
    flaw = _FLAWS.get(theirs.digest) if theirs else None
    return Difference("extra", name, note=_both_values(name, ours, theirs), flaw=flaw)


def _covered_values(ours: Mapping[str, Extra], theirs: Mapping[str, Extra]) -> Outcome:
    """The values of whole manifests. Their digests cover them, so no difference is excused."""
    differences = []
    for name in ours.keys() | theirs.keys():
        first = ours.get(name)
        second = theirs.get(name)
        if not (first and second and first.digest == second.digest):
            differences.append(_other_value(name, first, second))
    shared = len(ours.keys() & theirs.keys())
    return Outcome(Sort.VALUE, list(ours), list(theirs), differences, (), shared, shared > 0)


def _is_excused(name: str, value: Extra, unread: set[str]) -> bool:
    """For a value that only one side has. What the other could not read may hold what this one lists under it."""
    parents = itertools.accumulate(name.split("."), "{}.{}".format)
    return value.digest in _EMPTY or not unread.isdisjoint(parents)


def judge_values(comparison: Comparison) -> Iterator[Outcome]:
    ours = extras_of(comparison.expected.manifest)
    given = extras_of(comparison.actual.manifest)
    if is_whole(comparison.expected.manifest):
        yield _covered_values(ours, given)
        return
    theirs = dict(given)
    unpaired = theirs.keys() - ours.keys()
    for name in sorted(ours.keys() - theirs.keys()):
        other = _other_name(name, comparison.pairing.rules, unpaired)
        if other is not None:
            unpaired.remove(other)
            theirs[name] = theirs.pop(other)
    has_other_names = bool(comparison.pairing.rules or comparison.request.options.rules.rename)
    # A side with no values at all, such as a safetensors file, can't be expected to have any of them.
    both_record = all(any(each.digest for each in side.values()) for side in (ours, theirs))
    unread = {name for side in (ours, theirs) for name, each in side.items() if each.digest is None}
    # The settings of a quantised format are left to the verdict on their weight.
    settled = format_settings(comparison.expected, comparison.actual)
    differences = []
    outside: list[Unchecked] = []
    for name in sorted((ours.keys() | theirs.keys()) - settled):
        first = ours.get(name)
        second = theirs.get(name)
        if first and second and first.agrees_with(second):
            outside += _credential(name, first, second)
            continue
        if name.endswith(BOUND_TO) and not (first and second):
            continue  # Only a live optimizer beside its model knows its parameters. A file has their positions.
        if name.endswith(BOUND_TO) and has_other_names:
            outside.append(Unchecked(name))
            continue
        is_excused = not (first and second) and _is_excused(name, first or second or UNREAD, unread)
        if name in unread or not both_record or is_excused:
            outside.append(Unchecked(name))
        else:
            differences.append(_other_value(name, first, second))
    yield Outcome(Sort.VALUE, list(ours), list(given), differences, outside)


def _judge_keys(file: str, ours: Mapping[str, Extra], theirs: Mapping[str, Extra]) -> Outcome:
    differences = []
    outside: list[Unchecked] = []
    for key in sorted(ours.keys() | theirs.keys()):
        first = ours.get(key)
        second = theirs.get(key)
        name = f"{file}/{key}" if key else file
        if first and second and first.agrees_with(second):
            outside += _credential(name, first, second, file)
            continue
        if not ADAPTER_SCALE.match(name):
            weight = Weight.MINOR if _MINOR.search(name) else Weight.DIFFERS
            outside.append(Unchecked(name, weight, _both_values(name, first, second), file))
        elif not all(each is None or each.digest in _UNSET for each in (first, second)):
            differences.append(_other_value(name, first, second))
    return Outcome(Sort.FILE, differences=differences, outside=outside)


def compare_adapter_scales(name: str, ours: SideFile, theirs: SideFile) -> Sequence[Difference]:
    if ours.keys is None or theirs.keys is None:
        return ()
    return _judge_keys(name, ours.keys, theirs.keys).differences


def unread_file(name: str, note: str = "") -> Unchecked:
    if note:
        return Unchecked(name, Weight.SUSPECT, note)
    if _STATE_FILE.search(name) and not name.startswith("."):
        return Unchecked(name, Weight.STATE)
    return Unchecked(name, Weight.MINOR if _MINOR.search(name) else Weight.OTHER)


def judge_files(comparison: Comparison) -> Iterator[Outcome]:
    ours = comparison.expected.manifest._files
    theirs = comparison.actual.manifest._files
    our_waiting, their_waiting = comparison.waiting[Sort.FILE]
    for name in sorted(our_waiting | their_waiting):
        first = ours.get(name, SideFile())
        second = theirs.get(name, SideFile())
        if first.is_same(second):
            outcome = Outcome(Sort.FILE)
        elif first.keys is not None and second.keys is not None:
            outcome = _judge_keys(name, first.keys, second.keys)
        else:
            outcome = Outcome(Sort.FILE, outside=[unread_file(name, first.note or second.note)])
        yield outcome._replace(ours=our_waiting & {name}, theirs=their_waiting & {name})


def judge_metadata(comparison: Comparison) -> Iterator[Outcome]:
    """A safetensors header's own keys. No manifest records them, so both files must be at hand."""
    ours = comparison.expected.source.headers
    theirs = comparison.actual.source.headers
    if ours and theirs:
        yield _judge_keys("__metadata__", header_keys(ours), header_keys(theirs))


def placeholders(*manifests: Manifest) -> Outcome:
    """DeepSpeed's ZeRO-3 leaves a tensor of shape [0] in the place of each parameter that it shards."""
    empty = [{name for name, shape in each._table.empty_tensors() if shape == [0]} for each in manifests]
    note = "the shape is [0], as that of a ZeRO-3 placeholder is, so its values were not compared"
    names = set.intersection(*empty)
    # A healthy model may have an empty tensor as a marker, but none that it calls a weight or a bias.
    if not any(name.endswith(("weight", "bias")) for name in names):
        return Outcome(Sort.TENSOR)
    return Outcome(Sort.TENSOR, differences=[Difference("unchecked", name, note=note) for name in names])


def judge_placeholders(comparison: Comparison) -> Iterator[Outcome]:
    yield placeholders(comparison.expected.manifest, comparison.actual.manifest)
