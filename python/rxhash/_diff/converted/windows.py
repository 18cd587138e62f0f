"""Compares which of Gemma's layers attend through the sliding window."""

from __future__ import annotations

from ..._base.extras import Extra
from ..._formats.side_files import json_keys

#: A config with more layers than this is damaged, and fails by its count.
_MAX_LAYERS = 1024


def layer_types(pattern: object, layers: int) -> Extra | None:
    """What config.json would hold for a pattern, which is a period or a flag for each layer.

    A long list in a config is known only by its digest, so the two are compared in this form.
    """
    if isinstance(pattern, int) and pattern >= 0 and layers <= _MAX_LAYERS:
        pattern = [not pattern or (at + 1) % pattern for at in range(layers)]
    if not isinstance(pattern, list):
        return None
    ((_, value),) = json_keys(["sliding_attention" if each else "full_attention" for each in pattern])
    return value
