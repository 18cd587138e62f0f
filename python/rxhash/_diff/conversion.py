"""Reads two sides of which one may be a GGUF conversion of the other, and sums up that comparison."""

from __future__ import annotations

import copy
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from .._base.extras import Extra
from .._base.text import quoted
from .._errors import FormatError
from .._formats.gguf_parts import METADATA
from .._formats.side_files import json_keys
from .._frameworks.opening import is_module
from .._hashing.transforms import Transforms
from .beside import compare_beside
from .compare import by_kind, compare, in_report_order
from .converted.families import FAMILIES
from .converted.recognition import NEEDS_PACKAGE, has_ggml_names, has_package
from .findings import Finding, Unchecked
from .opening import ACTUAL, EXPECTED, TwoSides
from .sides import Side
from .summary import Summary

_NEEDS_NO_CAST = (
    "The check of a GGUF conversion already allows for the converter's changes of dtype, so try it without "
    "--cast (cast=)."
)
_NOT_WHOLE = (
    "One of the two models is a GGUF file and the other is not, so they can't hold the same files. To check "
    "the conversion, leave out --whole (whole=)."
)


def _config(given: Any, side: Side) -> Mapping[str, Extra] | None:
    if is_module(given) and hasattr(getattr(given, "config", None), "to_json_string"):
        return dict(json_keys(json.loads(given.config.to_json_string(use_diff=False))))
    file = side.manifest._files.get("config.json")
    if file and file.keys is None:
        raise FormatError(
            f"The config.json of {side.source.label} can't be read as JSON, so the GGUF file's settings can't "
            "be checked. Repair it, or give the weights' file in place of the folder to check the tensors alone."
        )
    return file.keys if file else None


def gguf_place(pair: tuple[Side, Side], left_out: tuple[set[str], set[str]]) -> int | None:
    """Which side is a GGUF file with llama.cpp's names, if the other has a model's own names."""
    are_gguf = [side.source.gguf_metadata is not None or METADATA in side.manifest._files for side in pair]
    if not any(are_gguf):
        return None
    names = [{*side.names, *more} for side, more in zip(pair, left_out, strict=True)]
    are_ggml = list(map(has_ggml_names, names))
    if are_ggml[EXPECTED] == are_ggml[ACTUAL] or not all(names):
        return None
    return place if are_gguf[place := are_ggml.index(True)] else None


def with_whole_advice(summary: Summary, pair: tuple[Side, Side]) -> Summary:
    """In a whole digest a name may start with its file's, and a GGUF file's metadata is among the values."""
    are_ggml = [has_ggml_names([name.rpartition("/")[2] for name in side.names]) for side in pair]
    if are_ggml[EXPECTED] == are_ggml[ACTUAL]:
        return summary
    is_gguf = any("general.architecture" in key for key in pair[are_ggml.index(True)].manifest.extras)
    return dataclasses.replace(summary, remarks=(_NOT_WHOLE,)) if is_gguf else summary


def _require_values(pair: tuple[Side, Side]) -> None:
    for which, side in zip(("expected", "actual"), pair, strict=True):
        if not side.source.rereadable or not side.names.keys() <= {*side.data, *side.manifest.aliases}:
            raise FormatError(
                f"Checking a GGUF conversion needs the values of both models, and the {which} one gives only "
                "digests, as a manifest, a stream or a download does. Give both as local files."
            )


def _unknown(architecture: object) -> str:
    if architecture is None:
        return (
            "The GGUF file names no architecture, so its conversion was not checked. If the model is split "
            "into several files, give the first one: it names the architecture, and rxhash finds the others "
            "from it."
        )
    return (
        f"The GGUF file's architecture, {quoted(str(architecture))}, is unknown to rxhash, so this says nothing "
        f"about whether it was converted rightly. The known ones are {', '.join(FAMILIES)}."
    )


def _unfiltered(sides: TwoSides, pair: tuple[Side, Side]) -> tuple[Side, Side]:
    """A pattern names a tensor as one side does, and the other side must still have its counterpart."""
    transforms: Transforms = copy.copy(sides.digester.transforms)
    if not transforms.filters:
        return pair
    transforms.include, transforms.exclude, transforms.filters = {}, {}, False
    ours, theirs = (sides.read(at, transforms, pair[at].source)[0] for at in (EXPECTED, ACTUAL))
    return ours, theirs


def compare_converted(sides: TwoSides, pair: tuple[Side, Side], place: int, values: bool) -> Summary:
    """`pair[place]` is the GGUF file. A tensor that is bit for bit the converter's needs no `allow`."""
    transforms, metadata = sides.digester.transforms, pair[place].source.gguf_metadata
    if metadata is not None and str(architecture := metadata.get("general.architecture")) not in FAMILIES:
        return dataclasses.replace(compare(*pair, values), remarks=(_unknown(architecture),))
    _require_values(pair)
    if not has_package():
        raise FormatError(f"Checking a GGUF conversion {NEEDS_PACKAGE}")
    from .converted.check import ConversionCheck

    full = _unfiltered(sides, pair)
    model, file = full[1 - place], full[place]
    check = ConversionCheck(
        model, file, _config(sides.given[1 - place], model), transforms, place == EXPECTED
    )
    outcomes = [*compare_beside(*pair, (), values), *check.run(values)]
    if not check.links and not any(isinstance(each, Finding) for each in outcomes):
        raise FormatError(
            f"No tensor of {model.source.label} is left to compare, and a check of nothing never passes. "
            "Change include= (--include) or exclude= (--exclude) so that some tensors remain."
        )
    findings = by_kind(each for each in outcomes if isinstance(each, Finding))
    unchecked = in_report_order(each for each in outcomes if isinstance(each, Unchecked))
    for side in full:
        side.source.check_unchanged()
    expected, actual = (side.manifest for side in pair)
    return Summary(
        findings=findings,
        expected=str(expected),
        actual=str(actual),
        compared=len(check.links),
        unchecked=len(unchecked),
        options={"expected": expected.options, "actual": actual.options},
        names=tuple(expected.tensors),
        allowed=frozenset(finding for finding in findings if finding.cause == "converted"),
        unchecked_entries=unchecked,
        measured=values,
        notes=(_NEEDS_NO_CAST,) if transforms.cast and not all(each.cause for each in findings) else (),
    )
