"""What the usual names of tensors, and their figures, say about their roles."""

from __future__ import annotations

import math
import re

from .values import CountedTensor

#: A table that a formula gives, so that every layer has the same one and all its values are finite.
COMPUTED_TABLE = re.compile(
    r"(inv_freq|(cos|sin)_cached?|freqs_cis|position_ids|relative_position_index|relative_coords_table"
    r"|quant_map)$"
)
MASK = re.compile(r"(masks?|masked_bias|(attn|attention|logits)_bias|(attn|attention)\.bias)$")
#: Quantization observers, clamps and a trainer's best score all start at infinity.
BOUND = re.compile(r"(^|[._])((min|max)(_vals?)?|best(_[a-z_]+)?|kth_value)$")
LORA = re.compile(r"(?i)(.*lora[._](?:embedding_)?)(a|b|down|up)((?:\..*)?)")
MOMENT = re.compile(r"(^|[./_])(exp_avg|exp_avg_sq|momentum_buffer|square_avg|mu|nu)($|[./])")
#: The core's norms are this exact, and their last digits depend on the pieces in which a tensor was read.
NORM_ERROR = 1e-5


def is_zero(entry: CountedTensor) -> bool:
    return entry.survey.zeros == entry.elements


def is_one_magnitude(entry: CountedTensor) -> bool:
    """Constants, masks and identities have one magnitude wherever they are not zero."""
    survey = entry.survey
    return math.isclose(
        survey.norm, survey.largest * math.sqrt(entry.finite - survey.zeros), rel_tol=NORM_ERROR
    )
