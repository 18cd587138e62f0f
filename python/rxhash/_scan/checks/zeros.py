"""Matrices of all zeros. Many layers start so on purpose, so it is a fault only where nothing could work."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..inventory import CountedTensor, Inventory
from ..problem import Problem
from .roles import TOKEN_EMBEDDING
from .stacks import with_experts_apart

_LORA = re.compile(r"(?i)(.*lora[._](?:embedding_)?)(a|b|down|up)((?:\..*)?)")
_PARTNER = {"a": "b", "b": "a", "down": "up", "up": "down"}
_MOMENT = re.compile(r"(^|[./_])(exp_avg|exp_avg_sq|momentum_buffer|square_avg|mu|nu)($|[./])")
#: The innermost block whose matrices feed each other, so that each one's gradient passes through another.
_BLOCK = re.compile(r"((?:.*\.)?(?:mlp|ffn|feed_forward|self_attn|attn|attention|experts\.\d+))\..*weight")


def _is_zero(entry: CountedTensor) -> bool:
    return entry.survey.zeros == entry.elements


def _factor(name: str) -> tuple[str, str, str] | None:
    """For a LoRA's factor: the text before its letter, the letter, and the text after it."""
    found = _LORA.fullmatch(name)
    return (found[1], found[2].lower(), found[3]) if found else None


def _dead_blocks(weights: list[CountedTensor]) -> set[str]:
    """The names of the matrices in blocks that have several, all of them zero."""
    blocks: dict[str, list[CountedTensor]] = {}
    for entry in weights:
        if found := _BLOCK.fullmatch(entry.name):
            blocks.setdefault(found[1], []).append(entry)
    dead = (block for block in blocks.values() if len(block) > 1 and all(map(_is_zero, block)))
    return {entry.name for block in dead for entry in block}


def check(inventory: Inventory) -> Iterator[Problem]:
    # Caches, masks and tables of indexes are often zero. Integers count only as quantized weights.
    saved = [each for each in inventory.entries if not each.is_unsaved]
    matrices = [
        each for each in saved if each.is_matrix and (each.is_floating or each.name.endswith("weight"))
    ]
    matrices = list(with_experts_apart(matrices, inventory))
    if not (zeroed := list(filter(_is_zero, matrices))):
        return
    weights = [each for each in matrices if not _factor(each.name) and not _MOMENT.search(each.name)]
    # What a filter has left out may be the part that is not zero.
    dead = set() if inventory.is_partial else _dead_blocks(weights)
    # One layer may start at zero beside a bias that does not, but no model of several layers does.
    is_blank = not inventory.is_partial and all(map(_is_zero, matrices if len(weights) > 1 else saved))
    factors = {_factor(each.name) for each in zeroed}
    for name in (each.name for each in zeroed):
        if _MOMENT.search(name):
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
