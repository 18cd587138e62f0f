"""Sees a SentenceTransformer or a CrossEncoder as its folder holds it.

Its first module is saved in the folder itself, and each later one in a subfolder such as `2_Dense`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...._base.libraries import is_instance
from . import transformers
from .view import CheckpointView, Listing

LIBRARY = "sentence_transformers"


def knows(module: torch.nn.Module) -> bool:
    return any(is_instance(module, LIBRARY, name) for name in ("SentenceTransformer", "CrossEncoder"))


def _under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): each for name, each in named.items() if name.startswith(prefix)}


def _view(
    model: Any, live: Mapping[str, Any], view_of: Callable[[Any, dict[str, Any]], CheckpointView]
) -> CheckpointView:
    (first_name, first), *later = model.named_children()
    prefix = f"{first_name}."
    view = CheckpointView("", _under(prefix, live))
    for path, inner in first.named_modules(prefix=first_name):
        if transformers.knows(inner):
            prefix = f"{path}."
            view = view_of(inner, _under(prefix, live))
            break
    folders = {name: f"{at}_{type(module).__name__}/" for at, (name, module) in enumerate(later, 1)}
    for name, value in live.items():
        if not name.startswith(prefix):
            owner, _, rest = name.partition(".")
            saved_as = folders[owner] + rest if owner in folders else name
            view.entries[transformers.free_name(saved_as, view.entries)] = value
    view.description = f"as sentence-transformers loads a folder into {type(model).__name__}"
    view.is_plain = False
    return view


def views(model: Any, live: Mapping[str, Any], listing: Listing) -> list[CheckpointView]:
    # The subfolders are for the later modules, so the inner model must not pass them over.
    shapes = {name: shape for name, shape in listing.shapes.items() if "/" not in name}
    root = listing._replace(shapes=shapes)
    return [_view(model, live, lambda inner, own: transformers.views(inner, own, root)[0])]


def as_saved(model: Any, live: Mapping[str, Any]) -> CheckpointView:
    return _view(model, live, transformers.as_saved)
