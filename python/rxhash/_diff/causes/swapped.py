"""The actual tensor holds what another tensor of the expected side holds."""

from __future__ import annotations

from ..._base.text import quoted
from .. import contents
from .examination import ExaminedPair, Explanation


def explain(pair: ExaminedPair) -> Explanation | None:
    shared, expected = pair.shared, pair.shared.expected
    # A `strict` digest covers the name, so tensors of different names can be compared only by their bytes.
    if shared.scheme == "strict" and not (expected.data and shared.actual.data):
        return None
    content = shared.actual_contents.get(pair.names.other)
    owners = shared.expected_by_content.get(content, []) if content else []
    # A name that is tied to this tensor is no other tensor.
    owner = next((name for name in owners if expected.names[name] != expected.names[pair.names.name]), None)
    if owner is None:
        return None
    # Constant tensors, such as the ones of a fresh norm, are often equal by chance. So a constant
    # counts as swapped only if its owner has lost it.
    data = pair.theirs.data
    if owner not in shared.displaced and data is not None and contents.is_constant(data):
        return None
    return Explanation(f"holds {quoted(owner)}", owner)
