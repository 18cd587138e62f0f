"""Finds the two forms of each quantised weight, and gives their findings the verdict on the weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from ..findings import Finding
from ..pairing.pairs import Pairing
from ..sides import Side
from .layout import Quantized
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


def with_quantization(
    expected: Side, actual: Side, pairing: Pairing, findings: list[Finding], values: bool
) -> list[Finding]:
    """The same findings. Those of a weight that is within its format's error have the cause `quantized`."""
    ours, theirs = (quantized_weights(side) if findings else {} for side in (expected, actual))
    if not (ours or theirs):
        return findings
    findings, paired = list(findings), {pair.name: pair.other for pair in pairing.pairs}
    # Where in the list each side's tensors are. A pair has one place under both of its names.
    our_places = {each.name: at for at, each in enumerate(findings) if each.kind != "unexpected"}
    their_places = {paired[name]: at for name, at in our_places.items() if name in paired}
    their_places |= {each.name: at for at, each in enumerate(findings) if each.kind == "unexpected"}
    for old, new in _counterparts(pairing, ours, theirs):
        places = [our_places[name] for name in _parts(old) if name in our_places]
        places += [their_places[name] for name in _parts(new) if name in their_places]
        places = list(dict.fromkeys(places))
        if _name(old) != _name(new):
            places = [at for at in places if findings[at].kind != "renamed"]
        if not places:
            continue
        # The proof loads NumPy, which a model that only changed its names should not wait for.
        from .verdict import judge

        verdict = judge(expected, old, actual, new)
        for at in places:
            finding, is_first = findings[at], at == places[0]
            is_pair = finding.kind != "unexpected" and finding.name in paired
            if is_pair and not (finding.name in _parts(old) and paired[finding.name] in _parts(new)):
                # The pairing took a tensor from outside the weight, about which the proof says nothing.
                continue
            if is_first:
                detail = verdict.detail
            else:
                detail = "part of a quantised weight" + ("" if verdict.is_proved else " that is not proved")
            if not verdict.is_proved and finding.detail and (finding.cause or finding.kind != "changed"):
                # What was proved about the stored bytes, such as a swap of two scales, still helps.
                detail = f"{finding.detail}; {detail}"
            findings[at] = dataclasses.replace(
                finding,
                detail=detail,
                values=verdict.statistics if values and is_first else None,
                cause="quantized" if verdict.is_proved else finding.cause,
            )
    return [_with_activation_note(finding) for finding in findings]


def _with_activation_note(finding: Finding) -> Finding:
    if finding.kind == "renamed" or not finding.name.endswith(_ACTIVATION_ENDINGS):
        return finding
    detail = f"{finding.detail}; it quantises activations, so weights can't prove it".removeprefix("; ")
    return dataclasses.replace(finding, detail=detail)
