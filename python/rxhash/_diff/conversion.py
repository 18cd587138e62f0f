"""Tells whether one of two sides is a GGUF conversion of the other, and hears that comparison."""

from __future__ import annotations

import json

from .._base.text import quoted
from .._errors import FormatError
from .._formats.gguf import METADATA
from .comparison import Comparison, Request
from .converted.recognition import FAMILIES, NEEDS_PACKAGE, has_ggml_names, has_package
from .judges import context_of, hear
from .opening import ACTUAL, EXPECTED, TwoSides
from .sides import Side
from .verdict import Evidence

_WITH_AN_ADAPTER = (
    "A merge and a GGUF conversion are checked one at a time. Check the merged model with the adapter, and "
    "then the GGUF file against that model."
)
_WITH_A_SIGNATURE = (
    "One of the two models is a GGUF conversion, whose tensors are renamed and rearranged, and a signature "
    "has only digests. Verify the signed model with the key, and then compare the two without it: rxhash "
    "verify FILE.gguf --against ORIGINAL. Or have each one signed."
)
_NEEDS_NO_CAST = (
    "The check of a GGUF conversion already allows for the converter's changes of dtype, so try it without "
    "--cast (cast=)."
)
_NOT_WHOLE = (
    "One of the two models is a GGUF file and the other is not, so they can't hold the same files. To check "
    "the conversion, leave out --whole (whole=)."
)


def _config(side: Side) -> object:
    config = getattr(side.module, "config", None)
    if config is not None and hasattr(config, "to_json_string"):
        return json.loads(config.to_json_string(use_diff=False))
    file = side.manifest._files.get("config.json")
    if file and file.keys is None:
        raise FormatError(
            f"The config.json of {side.source.label} can't be read as JSON, so the GGUF file's settings can't "
            "be checked. Repair it, or give the weights' file in place of the folder to check the tensors alone."
        )
    return file.content if file else None


def gguf_place(pair: tuple[Side, Side]) -> int | None:
    """Which side is a GGUF file with llama.cpp's names, if the other has a model's own names."""
    are_gguf = [side.source.gguf_metadata is not None or METADATA in side.manifest._files for side in pair]
    if not any(are_gguf):
        return None
    names = [{*side.names, *side.left_out} for side in pair]
    are_ggml = list(map(has_ggml_names, names))
    if are_ggml[EXPECTED] == are_ggml[ACTUAL] or not all(names):
        return None
    place = are_ggml.index(True)
    return place if are_gguf[place] else None


def whole_remarks(pair: tuple[Side, Side]) -> list[str]:
    """In a whole digest a name may start with its file's, and a GGUF file's metadata is among the values."""
    are_ggml = [has_ggml_names([name.rpartition("/")[2] for name in side.names]) for side in pair]
    if are_ggml[EXPECTED] == are_ggml[ACTUAL]:
        return []
    is_gguf = any("general.architecture" in key for key in pair[are_ggml.index(True)].manifest.extras)
    return [_NOT_WHOLE] if is_gguf else []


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


def hear_conversion(sides: TwoSides, pair: tuple[Side, Side], place: int, request: Request) -> Evidence:
    """`pair[place]` is the GGUF file. A tensor that is bit for bit the converter's needs no `allow`."""
    if request.merge:
        raise FormatError(_WITH_AN_ADAPTER)
    metadata = pair[place].source.gguf_metadata
    if metadata is not None and str(metadata.get("general.architecture")) not in FAMILIES:
        comparison = Comparison(*pair, request)
        comparison.remarks.append(_unknown(metadata.get("general.architecture")))
        return sides.heard(lambda: hear(comparison), pair, request.allow)
    if request.is_signed:
        raise FormatError(_WITH_A_SIGNATURE)
    _require_values(pair)
    if not has_package():
        raise FormatError(f"Checking a GGUF conversion {NEEDS_PACKAGE}")
    from .converted.check import ConversionJudge

    rules = request.options.rules
    # A pattern names a tensor as one side does, and the other side must still have its counterpart.
    comparison = Comparison(*(sides.unfiltered(pair) if rules.filters else pair), request)
    model = comparison.actual if place == EXPECTED else comparison.expected

    def hear_converted() -> Evidence:
        return hear(comparison, [ConversionJudge(comparison, _config(model), place == EXPECTED)])

    evidence = sides.heard(hear_converted, pair, request.allow)
    (ledger,) = evidence.ledgers
    if not ledger.has_values and not ledger.differences:
        raise FormatError(
            f"No tensor of {model.source.label} is left to compare, and a check of nothing never passes. "
            "Change include= (--include) or exclude= (--exclude) so that some tensors remain."
        )
    is_cast_at_fault = rules.cast and not all(each.cause for each in ledger.differences)
    notes = evidence.context.notes
    if is_cast_at_fault:
        notes += (_NEEDS_NO_CAST,)
    context = context_of(*pair, request)._replace(names=tuple(pair[EXPECTED].manifest.tensors), notes=notes)
    return Evidence([ledger], context._replace(compared_settings=evidence.context.compared_settings))
