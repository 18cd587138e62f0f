"""Recognises GGUF's architectures, names and block types.

The gguf package is loaded only where there is something to prove.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..comparison import Comparison
from ..findings import Difference
from ..pairing.pairs import Pair
from ..quantized.layout import NEEDS_BYTES
from ..sides import Side
from ..verdict import Outcome

# The architectures whose conversion rxhash knows, by the names that GGUF files give them.


class Architecture(NamedTuple):
    #: The values of `model_type` in config.json that the converter gives this architecture.
    model_types: tuple[str, ...]
    #: Whether the rows of Q and K are interleaved for llama.cpp's rotary embedding.
    permutes: bool = False
    #: Whether the 1 that the model adds to a norm's weight is stored with it.
    adds_one: bool = False
    #: Whether the output head is the embedding, if config.json does not say.
    ties_head: bool = False
    #: The converter may cut the embedding down to the family's tokenizer, which has this many tokens.
    tokens: int | None = None
    #: Every so many layers, one does without the sliding window, unless a setting says otherwise.
    window_period: int | None = None


FAMILIES = {
    "llama": Architecture(("llama", "mistral", "mixtral"), permutes=True),
    "qwen2": Architecture(("qwen2",)),
    "qwen2moe": Architecture(("qwen2_moe",)),
    "qwen3": Architecture(("qwen3",)),
    "qwen3moe": Architecture(("qwen3_moe",)),
    "gemma": Architecture(("gemma",), adds_one=True, ties_head=True),
    "gemma2": Architecture(("gemma2",), adds_one=True, ties_head=True, window_period=2),
    "gemma3": Architecture(
        ("gemma3", "gemma3_text"), adds_one=True, ties_head=True, tokens=262_144, window_period=6
    ),
}


NEEDS_PACKAGE = "needs the gguf package: pip install 'rxhash[gguf]'"
_LOOSE_BOUNDS = (
    "The GGUF file records an importance matrix (imatrix), which lets llama-quantize clip elements, so its "
    "quantised tensors were held to looser bounds."
)
_BLOCK_TYPE = re.compile(r"[IT]?Q\d_\w+|[A-Z]{2}FP4")
_GGML_NAME = re.compile(r"token_embd\.|blk\.\d")


def has_package() -> bool:
    return importlib.util.find_spec("gguf") is not None


def has_ggml_names(names: Collection[str]) -> bool:
    return any(map(_GGML_NAME.match, names))


def is_weighted(side: Side) -> bool:
    """Whether llama-quantize recorded that it used an importance matrix."""
    return any(key.startswith("quantize.imatrix.") for key in side.source.gguf_metadata or ())


def note_loose_bounds(comparison: Comparison, side: Side) -> None:
    """For a side of which a tensor has passed as quantised."""
    if is_weighted(side) and _LOOSE_BOUNDS not in comparison.notes:
        comparison.notes.append(_LOOSE_BOUNDS)


def _proved(comparison: Comparison, pair: Pair, plain: Difference) -> Difference:
    """`plain` is what the pair's bytes show, if they are taken as no more than bytes."""
    ours = comparison.expected.tensor(pair.name)
    theirs = comparison.actual.tensor(pair.other)
    if (
        plain.kind != "changed"
        or plain.cause
        or ours.entry.shape != theirs.entry.shape
        or not ours.entry.nbytes
    ):
        return plain
    is_retyped = ours.entry.dtype != theirs.entry.dtype
    if ours.data is None or theirs.data is None or not has_package():
        need = NEEDS_BYTES if has_package() else f"checking it {NEEDS_PACKAGE}"
        return plain._replace(note=f"{plain.note}; {need}") if is_retyped else plain
    from .proof import Proof, RowRecipe, RowRun, row_count

    # The side with fewer bytes is the one that was quantised.
    is_reversed = ours.entry.nbytes < theirs.entry.nbytes
    source, target = (theirs.data, ours.data) if is_reversed else (ours.data, theirs.data)
    quantized = comparison.expected if is_reversed else comparison.actual
    proof = Proof(source, target, is_weighted(quantized))
    recipe = RowRecipe((RowRun(0, 0, row_count(source.shape)),))
    statistics = proof.statistics(recipe, is_reversed) if comparison.request.values else None
    if not is_retyped:
        return plain._replace(values=statistics)
    verdict = proof.judge(recipe, may_be_converted=False)
    if verdict.cause:
        note_loose_bounds(comparison, quantized)
        return plain._replace(note=verdict.detail, cause=verdict.cause, values=statistics, comes_with=())
    note = verdict.detail
    if _BLOCK_TYPE.fullmatch(source.dtype):
        note += "; if both were made from one original, check each against that"
    return plain._replace(note=note, values=statistics)


def judge_block_types(comparison: Comparison) -> Iterator[Outcome]:
    """The pairs in which a side has one of ggml's block types, as between a GGUF file and its quantisation."""
    pairs = comparison.waiting_pairs()
    ours = {comparison.expected.entry(pair.name).dtype for pair in pairs}
    theirs = {comparison.actual.entry(pair.other).dtype for pair in pairs}
    block_types = set(filter(_BLOCK_TYPE.fullmatch, ours | theirs))
    for pair in pairs if block_types else ():
        dtypes = comparison.expected.entry(pair.name).dtype, comparison.actual.entry(pair.other).dtype
        if not block_types.isdisjoint(dtypes):
            yield comparison.of_pairs(
                [pair], [_proved(comparison, pair, each) for each in comparison.explain(pair)]
            )
