"""Formats that rxhash recognises but can't decode. Naming them keeps a report from giving false numbers."""

from __future__ import annotations

from ..layout import Quantized, Stored, Unknown, present

_PACKED = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx", "_global_scale")
#: By the ending that gives a format away: its name, the ending of the plain weight, and those of its parts.
_FORMATS = {
    ".qweight": ("GPTQ's or AWQ's format", ".weight", (".qweight", ".qzeros", ".scales", ".g_idx")),
    "_g_idx": ("a format with reordered groups", "", _PACKED),
    "_packed": ("a packed format", "", _PACKED),
}
SUFFIXES = tuple(_FORMATS)


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    label, plain, endings = _FORMATS[suffix]
    parts = present(side, *(stem + ending for ending in endings))
    if len(parts) < 2:
        return None
    return Unknown(stem + plain, parts, f"quantised in {label}, which rxhash does not know")
