"""The checks of a scan, which look for faults in what the pass over a source has learnt.

To add one, write a function and give it a line in `CHECKS`. A check may read
`inventory.source`, and adds to `inventory.unchecked` whatever it could not look at.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from .. import _native
from .._diff.quantized.layout import Entry, Stored
from .._diff.settings.contradictions import TOKEN_EMBEDDING, Release
from .._hashing.digests import hash_tensors
from .._hashing.statistics import ValueCounts, survey
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.views import part_of
from . import inside
from .problem import Problem
from .roles import BOUND, COMPUTED_TABLE, LORA, MASK, MOMENT, NORM_ERROR, is_one_magnitude, is_zero
from .values import CountedTensor, Inventory

# NaN and infinity. Both are faults, except in the few tensors that hold them by design.

_LEARNT = re.compile(r"(weight|bias|exp_avg|exp_avg_sq|momentum_buffer)$")


def _excuse_for_nan(entry: CountedTensor) -> str:
    if entry.is_unsaved and not COMPUTED_TABLE.search(entry.name):
        return "in a non-persistent buffer, which may be scratch space"
    return ""


def _excuse_for_infinity(entry: CountedTensor) -> str:
    has_only_zeros_besides = 0 < entry.survey.zeros == entry.finite
    if MASK.search(entry.name) or (has_only_zeros_besides and not _LEARNT.search(entry.name)):
        return "as in a mask"
    if BOUND.search(entry.name):
        return "as in a bound that is not set"
    return _excuse_for_nan(entry)


def _check_not_finite(inventory: Inventory) -> Iterator[Problem]:
    for entry in inventory.entries:
        if entry.survey.nan:
            excuse = _excuse_for_nan(entry)
            yield Problem("nan", entry.name, detail=excuse, is_note=bool(excuse))
    for entry in inventory.entries:
        if entry.survey.infinite:
            excuse = _excuse_for_infinity(entry)
            yield Problem("inf", entry.name, detail=excuse, is_note=bool(excuse))


# NaN and infinity among the scales of a GGUF file's quantised blocks. The rest of a block is integers.

#: For each ggml type, the length of a block, and the offsets of its float16 scale and minimum.
LAYOUTS: dict[str, tuple[int, tuple[int, ...]]] = {
    "Q4_0": (18, (0,)),
    "Q4_1": (20, (0, 2)),
    "Q5_0": (22, (0,)),
    "Q5_1": (24, (0, 2)),
    "Q8_0": (34, (0,)),
    "Q2_K": (84, (80, 82)),
    "Q3_K": (110, (108,)),
    "Q4_K": (144, (0, 2)),
    "Q5_K": (176, (0, 2)),
    "Q6_K": (210, (208,)),
    "IQ1_S": (50, (0,)),
    "IQ2_XXS": (66, (0,)),
    "IQ2_XS": (74, (0,)),
    "IQ2_S": (82, (0,)),
    "IQ3_XXS": (98, (0,)),
    "IQ3_S": (110, (0,)),
    "IQ4_NL": (18, (0,)),
    "IQ4_XS": (136, (0,)),
    "TQ1_0": (54, (52,)),
    "TQ2_0": (66, (64,)),
}
_BLOCKS_AT_ONCE = 1 << 15


def _survey_scales(tensor: Tensor, workers: Workers) -> ValueCounts:
    length, offsets = LAYOUTS[tensor.dtype]
    whole, step = ValueCounts(), length * _BLOCKS_AT_ONCE
    for start in range(0, tensor.nbytes, step):
        blocks = bytes(tensor.read(start, min(start + step, tensor.nbytes)))
        scales = bytearray(2 * (len(blocks) // length))
        for offset in offsets:
            scales[0::2], scales[1::2] = blocks[offset::length], blocks[offset + 1 :: length]
            whole = whole.plus(ValueCounts._make(_native.survey([(bytes(scales), "F16")], (1, None))[0]))
        workers.advance(len(blocks))
    return whole


def _check_scales(inventory: Inventory) -> Iterator[Problem]:
    inventory.workers.expect(sum(tensor.nbytes for tensor in inventory.quantized))
    for tensor in inventory.quantized:
        found = _survey_scales(tensor, inventory.workers)
        for kind, count in (("nan", found.nan), ("inf", found.infinite)):
            if count:
                yield Problem(kind, tensor.name, detail="in the scales of its blocks")


# Experts that are stacked in one tensor, of which some may be all zeros, or copies.

_STACK = re.compile(r"((?:.*\.)?experts)\.(?:routed_experts\.)?([^.]+)(?:\.weight)?")


def _has_room_for_a_zero_expert(stack: CountedTensor) -> bool:
    return stack.survey.zeros >= math.prod(stack.shape[1:])


def _has_experts_that_start_alike(stack: CountedTensor) -> bool:
    if stack.data is None or is_one_magnitude(stack):
        return False
    size = stack.data.nbytes // stack.shape[0]
    starts = {bytes(stack.data.read(at, at + min(size, 32))) for at in range(0, stack.data.nbytes, size)}
    return len(starts) < stack.shape[0]


def _with_experts_apart(
    matrices: list[CountedTensor], inventory: Inventory, is_suspect: Callable[[CountedTensor], bool]
) -> Iterator[CountedTensor]:
    """Each stack gives way to its experts, named as a checkpoint names them: `experts.3.down_proj.weight`.

    That happens only in a block with a suspect stack, so a healthy model is not read again.
    """
    stacks = {
        each.name: found
        for each in matrices
        if len(each.shape) == 3 and each.elements and (found := _STACK.fullmatch(each.name))
    }
    suspects = {stacks[each.name][1] for each in matrices if each.name in stacks and is_suspect(each)}
    for entry in matrices:
        if (found := stacks.get(entry.name)) is None or found[1] not in suspects or entry.data is None:
            yield entry
            continue
        names = (f"{found[1]}.{number}.{found[2]}.weight" for number in range(entry.shape[0]))
        parts = [part_of(entry.data, name, 0, number, None) for number, name in enumerate(names)]
        for part, counts in zip(parts, survey(parts, Workers(inventory.workers.threads)), strict=True):
            yield entry._replace(name=part.name, shape=part.shape, survey=counts, data=part)


# Matrices of all zeros. Many layers start so on purpose, so it is a fault only where nothing could work.

_PARTNER = {"a": "b", "b": "a", "down": "up", "up": "down"}
#: The innermost block whose matrices feed each other, so that each one's gradient passes through another.
_BLOCK = re.compile(r"((?:.*\.)?(?:mlp|ffn|feed_forward|self_attn|attn|attention|experts\.\d+))\..*weight")


def _factor(name: str) -> tuple[str, str, str] | None:
    """For a LoRA's factor: the text before its letter, the letter, and the text after it."""
    found = LORA.fullmatch(name)
    return (found[1], found[2].lower(), found[3]) if found else None


def _dead_blocks(weights: list[CountedTensor]) -> set[str]:
    """The names of the matrices in blocks that have several, all of them zero."""
    blocks: dict[str, list[CountedTensor]] = {}
    for entry in weights:
        if found := _BLOCK.fullmatch(entry.name):
            blocks.setdefault(found[1], []).append(entry)
    dead = (block for block in blocks.values() if len(block) > 1 and all(map(is_zero, block)))
    return {entry.name for block in dead for entry in block}


def _check_zeros(inventory: Inventory) -> Iterator[Problem]:
    # Caches, masks and tables of indexes are often zero. Integers count only as quantized weights.
    saved = [each for each in inventory.entries if not each.is_unsaved]
    matrices = [
        each for each in saved if each.is_matrix and (each.is_floating or each.name.endswith("weight"))
    ]
    matrices = list(_with_experts_apart(matrices, inventory, _has_room_for_a_zero_expert))
    if not (zeroed := list(filter(is_zero, matrices))):
        return
    weights = [each for each in matrices if not _factor(each.name) and not MOMENT.search(each.name)]
    # What a filter has left out may be the part that is not zero.
    dead = set() if inventory.is_partial else _dead_blocks(weights)
    # One layer may start at zero beside a bias that does not, but no model of several layers does.
    is_blank = not inventory.is_partial and all(map(is_zero, matrices if len(weights) > 1 else saved))
    # Some kinds of adapter start with nothing but zeros.
    is_blank &= not all(each.name.startswith("base_model.") for each in saved)
    factors = {_factor(each.name) for each in zeroed}
    for name in (each.name for each in zeroed):
        if MOMENT.search(name):
            is_note, detail = True, "as in an optimizer's state for a weight that has had no gradient"
        elif factor := _factor(name):
            is_note = (factor[0], _PARTNER[factor[1]], factor[2]) not in factors
            detail = (
                "as one factor of a fresh LoRA is" if is_note else "both factors, so the LoRA can't learn"
            )
        elif is_blank:
            is_note, detail = False, "as is every matrix of the source"
        elif TOKEN_EMBEDDING.search(name):
            is_note, detail = False, "so the model can't tell tokens apart"
        elif name in dead:
            is_note, detail = False, "as is every matrix of its block, so it can't learn"
        else:
            is_note, detail = True, "right only if it starts at zero and is not yet trained"
        yield Problem("zeros", name, detail=detail, is_note=is_note)


# Tensors with equal bytes in separate places. These are notes, as cloned layers and experts start so.

#: So many bytes hold whole elements of every dtype.
_SAMPLE = 256
_HEAD = re.compile(r"(^|\.)(lm_head|output|embed_out|proj_out|decoder)\.weight$")


def _is_distinctive(entry: CountedTensor) -> bool:
    """Whether its values could only be another tensor's by copying."""
    if is_one_magnitude(entry):
        return False
    is_index = not entry.is_floating and not entry.is_matrix
    return not (is_index or entry.is_unsaved or COMPUTED_TABLE.search(entry.name))


def _alike(
    entries: Iterable[CountedTensor], key: Callable[[CountedTensor], Hashable]
) -> list[list[CountedTensor]]:
    """The groups of two or more that share a key."""
    groups: dict[Hashable, list[CountedTensor]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return [group for group in groups.values() if len(group) > 1]


def _sample(entry: CountedTensor) -> bytes:
    assert entry.data is not None
    return bytes(entry.data.read(0, min(_SAMPLE, entry.data.nbytes)))


def _candidates(entries: Iterable[CountedTensor]) -> Iterator[CountedTensor]:
    """Those that may have a copy. In most models there are none, and nothing has to be hashed."""
    for group in _alike(
        entries, lambda each: (each.dtype, each.shape, each.survey._replace(norm=0, zero_runs=()))
    ):
        near: dict[str, CountedTensor] = {}
        for first, second in itertools.pairwise(sorted(group, key=lambda each: each.survey.norm)):
            if math.isclose(first.survey.norm, second.survey.norm, rel_tol=NORM_ERROR):
                near |= {first.name: first, second.name: second}
        if all(each.data for each in near.values()):
            yield from itertools.chain.from_iterable(_alike(near.values(), _sample))
        else:
            yield from near.values()


def _check_copies(inventory: Inventory) -> Iterator[Problem]:
    entries = list(_with_experts_apart(inventory.entries, inventory, _has_experts_that_start_alike))
    candidates = list(_candidates(filter(_is_distinctive, entries)))
    digests = {each.name: each.digest for each in candidates}
    if unhashed := [each.data for each in candidates if each.data]:
        # These workers report no progress, because a second read is not in the total that was announced.
        rows = hash_tensors("tree", unhashed, Workers(inventory.workers.threads)).rows()
        digests |= {row[0]: row[4] for row in rows}
    proved = (each for each in entries if each.name in digests)
    for group in _alike(proved, lambda each: (each.dtype, each.shape, digests[each.name])):
        first, *others = sorted(
            (each.name for each in group), key=lambda name: not TOKEN_EMBEDDING.search(name)
        )
        for name in others:
            is_tied = TOKEN_EMBEDDING.search(first) and (TOKEN_EMBEDDING.search(name) or _HEAD.search(name))
            detail = "as when a tied embedding is stored twice" if is_tied else ""
            yield Problem("copy", name, first, detail, is_note=True)


# A folder's settings, which must load and must describe its weights.


def _check_settings(inventory: Inventory) -> Iterator[Problem]:
    if not inventory.source.is_model_folder:
        return
    counted = {entry.name: entry for entry in inventory.entries}
    counted |= {alias: counted[name] for alias, name in inventory.aliases.items() if name in counted}
    entries: dict[str, Entry] = {**inventory.uncounted, **counted}

    def data(name: str) -> Tensor | None:
        return counted[name].data if name in counted else None

    def have_equal_digests(name: str, other: str) -> bool | None:
        digests = {counted[name].digest, counted[other].digest}
        return None if None in digests else len(digests) == 1

    tensors = Stored(entries, entries.__getitem__, data, {})
    workers = Workers(inventory.workers.threads)
    release = Release(inventory.source.side_files, tensors, have_equal_digests, inventory.is_partial, workers)
    for name, detail, is_note in itertools.chain(release.contradictions(), release.refusals()):
        yield Problem("setting", name, detail=detail, is_note=is_note)


CHECKS: tuple[Callable[[Inventory], Iterable[Problem]], ...] = (
    _check_not_finite,
    _check_scales,
    _check_zeros,
    inside.check_holes,
    inside.check_factors,
    inside.check_magnitudes,
    _check_settings,
    _check_copies,
)
