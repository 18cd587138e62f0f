"""Finds the two forms of each quantised weight, and judges all their tensors by the proof of that weight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from ..comparison import Comparison
from ..findings import Difference
from ..pairing.pairs import Pair, Pairing
from ..sides import Side
from ..verdict import Outcome, Sort
from .formats.torchao import CONTEXT, settled
from .layout import Layout, Quantized, Shape, Stored
from .table import quantized_weights

#: A quantised weight, or the name of a plain tensor.
Form: TypeAlias = Quantized | str
#: These are calibrated on data, so no weight says what they should be.
_ACTIVATION_ENDINGS = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
    *("act_quant_scale", "act_quant_zero_point", "act_per_tensor_scale"),
)


def _parts(form: Form) -> tuple[str, ...]:
    return (form,) if isinstance(form, str) else form.parts


def _counterparts(
    pairing: Pairing, ours: Mapping[str, Quantized], theirs: Mapping[str, Quantized]
) -> Iterator[tuple[Form, Form]]:
    """The expected and the actual form of each weight that either side has quantised."""
    old, new = _forms(pairing.expected, ours), _forms(pairing.actual, theirs)
    paired = {pair.name: pair.other for pair in pairing.pairs}
    by_codes = {_parts(form)[0]: name for name, form in new.items()}
    taken = old.keys() & new.keys()
    for name, form in old.items():
        other: str | None = name
        if name not in new:
            renamed = (by_codes.get(paired.get(_parts(form)[0], "")), *(r.apply(name) for r in pairing.rules))
            other = next((each for each in renamed if each in new and each not in taken), None)
        if other is not None:
            taken.add(other)
            if name in ours or other in theirs:
                yield form, new[other]


def _forms(side: Side, weights: Mapping[str, Quantized]) -> dict[str, Form]:
    parts = {part for weight in weights.values() for part in weight.parts}
    plain: dict[str, Form] = {name: name for name in side.names if name not in parts}
    return plain | dict(weights)


def _name(form: Form) -> str:
    return form if isinstance(form, str) else form.name


def _joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))


class _Waiting:
    """The stored tensors that still wait, with what is known of them without any proof."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._pairs = {pair.name: pair for pair in comparison.pairing.pairs}
        self._paired = {pair.other for pair in comparison.pairing.pairs}
        self._missing = set(comparison.pairing.missing)
        self._unexpected = set(comparison.pairing.unexpected)

    def has_pair(self, names: Iterable[str]) -> bool:
        return any(name in self._pairs for name in names)

    def pairs(self, ours: Iterable[str]) -> list[Pair]:
        waiting = self._comparison.our_waiting
        return [self._pairs[name] for name in ours if name in self._pairs and name in waiting]

    def outcome(self, ours: tuple[str, ...], theirs: tuple[str, ...]) -> Outcome:
        """It leaves out a tensor that is paired with one from elsewhere, about which a proof says nothing."""
        comparison = self._comparison
        pairs = [pair for pair in self.pairs(ours) if pair.other in theirs]
        alone = [name for name in ours if name in comparison.our_waiting and name not in self._pairs]
        added = [name for name in theirs if name in comparison.their_waiting and name not in self._paired]
        explained = {}
        for pair in pairs:
            renamed = Difference("renamed", pair.name, pair.other, str(pair.rule or ""))
            explained[pair.name] = [*comparison.explain(pair), renamed][0]
        differences = []
        for name in ours:
            if name in explained:
                differences.append(explained[name])
            elif name in alone and name in self._missing:
                differences.append(comparison.missing(name))
        differences += (comparison.unexpected(name) for name in added if name in self._unexpected)
        paired = comparison.of_pairs(pairs)
        return paired._replace(
            ours=[*paired.ours, *alone], theirs=[*paired.theirs, *added], differences=differences
        )


def _judge_weight(comparison: Comparison, stored: _Waiting, old: Form, new: Form) -> Iterator[Outcome]:
    outcome = stored.outcome(_parts(old), _parts(new))
    is_renamed = _name(old) != _name(new)
    # Within one weight, a part's new name belongs to the format. A new name for the weight does not.
    parts = [each for each in outcome.differences if not (is_renamed and each.kind == "renamed")]
    if not parts:
        return
    # The proof loads NumPy, which a model that only changed its names should not wait for.
    from .proof import prove

    is_repacked = any(each.is_rearranged and each.name == _parts(old)[0] for each in parts)
    proof = prove(comparison.expected, old, comparison.actual, new, is_repacked)
    differences: list[Difference] = []
    for part in parts:
        is_first = not differences
        if is_first:
            note = proof.detail
        elif proof.is_proved:
            note = "part of a quantised weight"
        else:
            note = "part of a quantised weight that is not proved"
        if not proof.is_proved and (part.cause or part.kind != "changed" or part.is_rearranged):
            note = _joined(
                part.note, note
            )  # What the stored bytes show, such as a swap of scales, still helps.
        differences.append(
            part._replace(
                note=note,
                values=proof.statistics if comparison.request.values and is_first else None,
                cause="quantized" if proof.is_proved else part.cause,
                is_plain=False,
                where=None if proof.is_proved else part.where,
                comes_with=() if proof.is_proved else part.comes_with,
                is_part=part.kind == "unexpected" and (proof.is_proved or not is_first),
            )
        )
    if is_renamed:
        rules = [rule for rule in comparison.pairing.rules if rule.apply(_name(old)) == _name(new)]
        differences.append(Difference("renamed", _name(old), _name(new), str(rules[0]) if rules else ""))
    if proof.is_proved and not stored.has_pair(_parts(old)):
        outcome = outcome._replace(compared=1, has_values=True)
    yield outcome._replace(differences=differences)


def _with_activation_note(difference: Difference) -> Difference:
    note = _joined(difference.note, "it quantises activations, so weights can't prove it")
    return difference._replace(note=note)


def _judge_activation_scales(comparison: Comparison) -> Iterator[Outcome]:
    pairing = comparison.pairing
    pairs = [pair for pair in comparison.waiting_pairs() if pair.name.endswith(_ACTIVATION_ENDINGS)]
    explained = [difference for pair in pairs for difference in comparison.explain(pair)]
    yield comparison.of_pairs(pairs, list(map(_with_activation_note, explained)))
    missing, unexpected = (
        [name for name in names if name in waiting and name.endswith(_ACTIVATION_ENDINGS)]
        for names, waiting in (
            (pairing.missing, comparison.our_waiting),
            (pairing.unexpected, comparison.their_waiting),
        )
    )
    unpaired = [*map(comparison.missing, missing), *map(comparison.unexpected, unexpected)]
    yield Outcome(Sort.TENSOR, missing, unexpected, list(map(_with_activation_note, unpaired)))


def judge_quantized(comparison: Comparison) -> Iterator[Outcome]:
    """The tensors of a weight that is within its format's error get the cause `quantized`."""
    ours = quantized_weights(comparison.expected)
    theirs = quantized_weights(comparison.actual)
    if not (ours or theirs):
        return
    stored = _Waiting(comparison)
    for old, new in _counterparts(comparison.pairing, ours, theirs):
        yield from _judge_weight(comparison, stored, old, new)
    yield from _judge_activation_scales(comparison)


# Finds the plain values that only describe a quantised format which the other side doesn't use.


def _storage(side: Side, weight: Quantized) -> tuple[tuple[str, Shape], ...]:
    """The dtype and shape of the codes and the scales."""
    return tuple((entry.dtype, entry.shape) for entry in map(side.entry, weight.parts[:2]))


def _settled(
    side: Side, weights: Mapping[str, Quantized], other: Side, others: Mapping[str, Quantized]
) -> Iterator[str]:
    stored = {_storage(other, weight) for weight in others.values()}
    for name, weight in weights.items():
        # Between weights that are stored alike, a setting may be the only difference, so it is compared.
        if isinstance(weight, Layout) and _storage(side, weight) not in stored:
            yield from settled(
                Stored.of(side), weight, other.entry(name).dtype if name in other.names else None
            )


def format_settings(expected: Side, actual: Side) -> set[str]:
    """Their weights have findings already, whose verdict covers these values."""
    ours, theirs = ({name for name in side.manifest.extras if CONTEXT in name} for side in (expected, actual))
    if not (ours or theirs):
        return set()
    old, new = quantized_weights(expected), quantized_weights(actual)
    still_open = ours.difference(_settled(expected, old, actual, new))
    still_open |= theirs.difference(_settled(actual, new, expected, old))
    return (ours | theirs) - still_open
