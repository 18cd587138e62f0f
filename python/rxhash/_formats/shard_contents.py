"""Checks the tensors that a checkpoint's shards hold against each other and against their index."""

from __future__ import annotations

from .._base.text import quoted
from .._errors import FormatError, warn
from .._io.folders import Folder
from .choice import Choice


def superseded(folder: Folder, choice: Choice, names: dict[str, list[str]]) -> set[tuple[str, str]]:
    """Check the names in each shard against the index. Return each (shard, name) that it overrules."""
    if choice.homes is None:
        homes: dict[str, str] = {}
        for file, own in names.items():
            for name in own:
                if homes.setdefault(name, file) != file:
                    raise FormatError(
                        f"{folder.label(file)}: tensor {quoted(name)} is also in {quoted(homes[name])}, "
                        "and no index says which one counts. Download the index, or the shards again."
                    )
        return set()
    label, found, overruled = folder.label(choice.index_file or ""), set(), set()
    for file, own in names.items():
        for name in own:
            home = choice.homes.get(name)
            if home == file:
                found.add(name)
            elif home is None:
                raise FormatError(
                    f"{label}: it omits tensor {quoted(name)}, which {quoted(file)} holds. Some "
                    "loaders would "
                    "load that tensor and some would not. Add it to the index, or save the model again."
                )
            else:
                overruled.add((file, name))
    if len(found) < len(choice.homes):
        name = next(name for name in choice.homes if name not in found)
        raise FormatError(
            f"{label}: it puts tensor {quoted(name)} in {quoted(choice.homes[name])}, which lacks it. "
            "Download the index and the shards of one revision."
        )
    if overruled:
        file, name = min(overruled)
        more = f", and so are {len(overruled) - 1:,} more" if len(overruled) > 1 else ""
        warn(
            f"{label}: it takes {quoted(name)} from {quoted(choice.homes[name])}. The copy in "
            f"{quoted(file)} is ignored{more}."
        )
    return overruled
