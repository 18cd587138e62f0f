"""Compares two settings value by value, and shows both values, or the place where two long ones part."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Mapping

from ..._base.extras import Extra
from ..._base.side_file import extra_of_json, json_values
from ..._base.text import MASK, quoted
from ..findings import Difference, Unchecked, Weight
from ..verdict import Outcome, Sort

#: Where a file came from, and what changes only how fast the model runs.
_PROVENANCE = re.compile(
    r"(^|[./])((transformers|peft|_diffusers)_version|__version__(\..*)?|_?(base_model_)?name_or_path"
    r"|_commit_hash|_from_model_config|revision"
    r"|auto_mapping(\..*)?|inference_mode|use_cache)$"
)
#: A value whose JSON is longer than this is shown only where it parts from the other.
_SHORT = 60
#: That many characters are shown before the place, and twice as many after it.
_CONTEXT = 15


def is_provenance(name: str) -> bool:
    return bool(_PROVENANCE.search(name))


def _parting(old: object, new: object) -> tuple[list[str], object, object]:
    """The way to the first place where two values differ, and what each has there."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in itertools.chain(old, new):
            if old.get(key) != new.get(key):
                way, old, new = _parting(old.get(key), new.get(key))
                return [quoted(key), *way], old, new
    elif max(len(json.dumps(old)), len(json.dumps(new))) <= _SHORT:
        pass
    elif isinstance(old, list) and isinstance(new, list):
        for at, (ours, theirs) in enumerate(itertools.zip_longest(old, new)):
            if ours != theirs:
                way, ours, theirs = _parting(ours, theirs)
                return [f"item {at:,}", *way], ours, theirs
    elif isinstance(old, str) and isinstance(new, str):
        at = len(os.path.commonprefix([old, new]))
        shown = slice(max(at - _CONTEXT, 0), at + 2 * _CONTEXT)
        return [f"character {at:,}"], old[shown], new[shown]
    return [], old, new


def _shown(value: object) -> tuple[str, object]:
    """For the report, and for the JSON."""
    text = json.dumps(value, ensure_ascii=False)
    if value is None:
        return "nothing", None
    if len(text) > _SHORT:
        return f"{text[:_SHORT]}...", f"{text[:_SHORT]}..."
    # JSON has no NaN or infinity.
    return text, json.loads(text, parse_constant=str)


def setting_difference(name: str, old: object, new: object) -> Difference:
    key = name.rpartition("/")[2]
    if extra_of_json(old, key).text is None or extra_of_json(new, key).text is None:
        note = "the values are not shown, as they may hold a credential"
        return Difference("setting", name, note=note, both_values=(MASK, MASK))
    way, old, new = _parting(old, new)
    old_text, old = _shown(old)
    new_text, new = _shown(new)
    note = f"{old_text} against {new_text}"
    if way:
        note = f"at {', '.join(way)}: {note}"
    return Difference("setting", name, note=note, both_values=(old, new))


def compare_values(title: str, ours: object, theirs: object) -> Outcome:
    """Two JSON values, whose keys are named under `title`. A key that is null equals one that is absent."""
    old = dict(json_values(ours))
    new = dict(json_values(theirs))
    differences = []
    outside = []
    for key in sorted(old.keys() | new.keys()):
        name = f"{title}/{key}" if key else title
        first = old.get(key)
        second = new.get(key)
        if first == second or {repr(first), repr(second)} <= {"None", "{}"}:
            continue
        # Values that agree by their digests differ only in a credential, or are both NaN.
        if is_provenance(name) or extra_of_json(first, key).agrees_with(extra_of_json(second, key)):
            outside.append(Unchecked(name, Weight.MINOR))
        else:
            differences.append(setting_difference(name, first, second))
    return Outcome(Sort.FILE, differences=differences, outside=outside)


def compare_digests(title: str, ours: Mapping[str, Extra], theirs: Mapping[str, Extra]) -> Outcome:
    """For a file of which a manifest has only the keys' digests, so that no loader can be asked."""
    differences = []
    outside = []
    for key in sorted(ours.keys() | theirs.keys()):
        name = f"{title}/{key}" if key else title
        first = ours.get(key)
        second = theirs.get(key)
        if first and second and first.agrees_with(second):
            if first.leaves_credential_unchecked(second):
                outside.append(Unchecked(name, Weight.MINOR))
        elif is_provenance(name):
            outside.append(Unchecked(name, Weight.MINOR))
        elif first and second:
            texts = [each.text or "another value" for each in (first, second)]
            differences.append(Difference("setting", name, note=" against ".join(texts)))
        else:
            note = (
                f"only the {'expected' if first else 'actual'} side has it, and the manifest holds too little to "
                "show whether that matters. Compare the folders, or make the manifest again"
            )
            differences.append(Difference("unchecked", name, note=note))
    return Outcome(Sort.FILE, differences=differences, outside=outside)
