"""Opens an adapter so that its tensors can be read in any order, and a base for its names and shapes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._base.side_file import SideFile
from .._base.text import label_of
from .._errors import FormatError, WrongTypeError
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._manifest import Manifest, Recorded
from .._ranks.team import ALONE, Team
from .._sources import walk
from .._tensor.base import Tensor
from .._tensor.source import Reading, Source
from .config import CONFIG, MLX_WEIGHTS, AdapterConfig, cannot_compute, configs_at, find_config
from .factors import Base, Shapes, refuse_other_namings
from .reading import WEIGHTS


class Adapter(NamedTuple):
    label: str
    settings: AdapterConfig
    tensors: dict[str, Tensor]
    #: The other files of its folder.
    files: Mapping[str, SideFile]


def _weights_of(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """An MLX folder also holds the earlier steps, which are no part of the adapter."""
    mlx, peft = (os.path.join(source, name) for name in (MLX_WEIGHTS, WEIGHTS))
    return mlx if os.path.isfile(mlx) and not os.path.exists(peft) else source


def _live(model: Any) -> tuple[Source, dict[str, object]]:
    from .._frameworks.torch.framework import ModuleSource
    from .._frameworks.torch.loaders.table import adapter_view

    if (view := adapter_view(model)) is None:
        raise WrongTypeError(
            f"This {type(model).__name__} has no PEFT adapter. Pass a PeftModel, or an adapter's folder."
        )
    for fault in view.faults:
        if fault.name.endswith(".scaling"):
            raise FormatError(
                f"The adapter has two scales: {fault.detail}. Saving it keeps only the config's. If the "
                "layer's is meant, save it, change lora_alpha in adapter_config.json to fit, and give that folder."
            )
    return ModuleSource(model, Reading(walk), view), {CONFIG: view.adapter_config}


def _open(
    given: object, digester: Digester, cleanup: contextlib.ExitStack
) -> tuple[str, Source, dict[str, object]]:
    """Its label, its weights, and the configs of a live one."""
    if is_module(given):
        source, configs = _live(given)
        return "The adapter", cleanup.enter_context(source), configs
    if not isinstance(given, str | os.PathLike):
        raise WrongTypeError(
            f"A {type(given).__name__} does not give an adapter's scale. Pass its folder, or a PeftModel."
        )
    source = cleanup.enter_context(digester.open(_weights_of(given)))
    if isinstance(source, Recorded) or not source.rereadable:
        raise FormatError(
            f"{label_of(given)}: its tensors can't be read out of order, as checking a merge needs: it is a stream "
            "or a manifest. Give it as a local folder."
        )
    return label_of(given), source, {}


@contextlib.contextmanager
def open_adapter(given: object, team: Team = ALONE) -> Iterator[Adapter]:
    digester = Digester(DigestOptions())
    with contextlib.ExitStack() as cleanup:
        label, source, live_configs = team.together(lambda: _open(given, digester, cleanup))
        named = {tensor.name: tensor for tensor in team.tensors(digester, source)}
        if any(name.endswith(".weight.lora_a") for name in named):
            raise cannot_compute(label, "it is a GGUF adapter, with llama.cpp's names and order of rows")
        refuse_other_namings(
            label, named, "Merge it with the tool that made it, and compare with that result."
        )

        def mergeable_config() -> AdapterConfig:
            configs = configs_at(given) if isinstance(given, str | os.PathLike) else live_configs
            config = find_config(label, [WEIGHTS], configs)
            config.require_mergeable()
            return config

        yield Adapter(label, team.together(mergeable_config), named, source.side_files)
        team.together(source.check_unchanged)


def _base_of(manifest: Manifest, label: str) -> Base:
    shapes = {name: row.shape for name, row in manifest.tensors.items()}
    renaming = ["include", "exclude", "rename", "split"]
    if any("/" in name for name in shapes):  # A whole manifest of a folder names each tensor by its file.
        renaming.append("whole")
    for option in renaming:
        if manifest.options.get(option):
            raise FormatError(
                f"{label}: the manifest was made with {option}= (--{option}), so it does not list the tensors "
                "as the model has them. Give the model, or a manifest made without that option."
            )
    return Base(_with_aliases(shapes, manifest.aliases), manifest._files)


def _with_aliases(shapes: Shapes, aliases: Mapping[str, str]) -> Shapes:
    return {**shapes, **{alias: shapes[name] for alias, name in aliases.items()}}


def read_base(given: object, options: DigestOptions) -> Base:
    """Only a source that must be read in order is read in full."""
    digester = Digester(options)
    with digester.open(given, is_expected=True) as source:
        if isinstance(source, Recorded):
            label = label_of(given) if isinstance(given, str | os.PathLike) else source.label
            return _base_of(source.manifest, label)
        if not source.rereadable:
            return _base_of(digester.read(source).manifest, source.label)
        group = digester.whole(source)
        shapes = {tensor.name: tensor.shape for tensor in group.tensors}
        return Base(_with_aliases(shapes, group.aliases or {}), source.side_files)
