"""The table of libraries whose rules are followed, and the fallback for when those rules can't be read."""

from __future__ import annotations

import contextlib
import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from ...._base.text import first_line
from ...._errors import FormatError, RxhashError, warn
from ..modules import contents_of, unwrapped, without_wrappers
from . import lightning, peft, sentence_transformers, transformers
from .view import CheckpointView, Listing

#: The first that knows a module and gives a view of it decides.
_LIBRARIES = (sentence_transformers, peft, transformers)


class RulesUnavailable(Exception):
    """Its text is a sentence for the user."""


@contextlib.contextmanager
def _internals_of(library: str) -> Iterator[None]:
    try:
        yield
    except RxhashError:
        raise
    except Exception as error:  # Another version of an internal interface can raise anything.
        version = getattr(sys.modules.get(library), "__version__", "")
        raise RulesUnavailable(
            f"rxhash can't follow the loading rules of {library} {version} ({first_line(error)}), so the "
            "model's tensors were taken as they are, under their own names."
        ) from error


def _entries(module: torch.nn.Module) -> dict[str, Any]:
    return dict(cast("Mapping[str, Any]", contents_of(module).children))


class Fit(enum.Enum):
    """How a module fits a checkpoint, as far as a glance shows. Asking a library for its rules takes longer."""

    #: Most likely no rule matters.
    AS_IT_IS = enum.auto()
    #: It has each of the checkpoint's names and shapes, but its dtypes or its ties need the rules.
    BY_NAME = enum.auto()
    BY_RULES = enum.auto()


def fit_of(module: torch.nn.Module, listing: Listing) -> Fit:
    model = unwrapped(module)
    if not (lightning.wrote(listing) or any(each.knows(model) for each in _LIBRARIES)):
        return Fit.AS_IT_IS
    live = _entries(module)
    if not all(
        name in live and shape in (None, getattr(live[name], "shape", None))
        for name, shape in listing.shapes.items()
    ):
        return Fit.BY_RULES
    ties = vars(model).get("all_tied_weights_keys") or {}
    dtypes = {getattr(each, "dtype", None) for each in live.values()}
    is_mixed = torch.float32 in dtypes and not dtypes.isdisjoint((torch.float16, torch.bfloat16))
    are_tied = all(name in live and live[name] is live.get(twin) for name, twin in ties.items())
    return Fit.AS_IT_IS if are_tied and not is_mixed else Fit.BY_NAME


def checkpoint_views(module: torch.nn.Module, listing: Listing) -> list[CheckpointView]:
    """The ways in which this checkpoint may hold the module. There are none for an ordinary module."""
    if lightning.wrote(listing):
        return [lightning.view(_entries(module), listing)]
    views = _library_views(module, listing)
    saved_as = {without_wrappers(name, module): name for name in (*listing.shapes, *listing.values)}
    if all(plain == name for plain, name in saved_as.items()):
        return views
    live = _entries(module)
    entries = {saved_as.get(name, name): value for name, value in live.items()}
    if len(entries) < len(live):
        return views
    faults = [each for view in views[:1] for each in view.faults if each.name != "active_adapters"]
    return [CheckpointView("with the names that its wrappers add", entries, faults=faults), *views]


def _library_views(module: torch.nn.Module, listing: Listing) -> list[CheckpointView]:
    model = unwrapped(module)
    for library in _LIBRARIES:
        if library.knows(model):
            live = _entries(module)
            with _internals_of(library.LIBRARY):
                if views := library.views(model, live, listing):
                    return list(views)
    return []


def folder_rules(
    expected: Listing, actual: Listing
) -> tuple[transformers.FolderRules, transformers.FolderRules] | None:
    """How the class that the actual folder names would load each. None if transformers has no such class."""
    try:
        with _internals_of(transformers.LIBRARY):
            name = actual.architecture
            return transformers.folder_rules(name, expected), transformers.folder_rules(name, actual)
    except RulesUnavailable:
        return None


def loaded_parts(listing: Listing) -> dict[str, transformers.LoadedPart]:
    """It is empty if transformers has no class of the name that the folder gives."""
    try:
        with _internals_of(transformers.LIBRARY):
            return transformers.loaded_parts(listing)
    except RulesUnavailable:
        return {}


def adapter_view(module: torch.nn.Module) -> CheckpointView | None:
    """The module's active adapter as PEFT would save it, if it has one."""
    if not peft.knows(model := unwrapped(module)):
        return None
    try:
        with _internals_of(peft.LIBRARY):
            return peft.as_saved(model, _entries(module))
    except RulesUnavailable as error:
        raise FormatError(
            f"This version of PEFT doesn't show its adapter to rxhash ({first_line(error.__cause__ or error)}). "
            "Save the adapter, and inspect its folder."
        ) from None


def saved_view(module: torch.nn.Module) -> CheckpointView | None:
    """The module as its `save_pretrained` would write it, if it has one."""
    model = unwrapped(module)
    if library := next((each for each in _LIBRARIES if each.knows(model)), None):
        live = _entries(module)
        try:
            with _internals_of(library.LIBRARY):
                view: CheckpointView = library.as_saved(model, live)
            for fault in view.faults[:1]:
                warn(f"as_saved: {fault.detail}, which a digest of the saved tensors does not show.")
            return view
        except RulesUnavailable as error:
            warn(f"as_saved: {error} The digest may not be that of its folder.")
    return None
