"""Reads the adapter of a live PEFT model, as the files that its `save_pretrained` would write, and its base."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._base.libraries import is_instance
from .._errors import FormatError, WrongTypeError
from .._frameworks.torch.framework import ModuleSource
from .._frameworks.torch.loaders.table import adapter_view
from .._frameworks.torch.loaders.view import CheckpointView
from .._frameworks.torch.modules import survey_modules
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.workers import Workers
from .._io.inputs import Input, Reader
from .._ranks.choice import needs_ranks, team_of
from .._sources import walk
from .._tensor.base import Tensor
from .._tensor.numbers import pieces_of
from .._tensor.source import Reading
from .config import CONFIG
from .reading import WEIGHTS, AdapterContents, read_files

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LABEL = "the model"


def _safetensors(tensors: Sequence[Tensor]) -> Iterator[bytes | memoryview]:
    """The pieces of a file that holds the tensors, so that the adapter is never copied whole."""
    ends = itertools.accumulate(tensor.nbytes for tensor in tensors)
    entries = {
        each.name: {"dtype": each.dtype, "shape": each.shape, "data_offsets": [end - each.nbytes, end]}
        for each, end in zip(tensors, ends, strict=True)
    }
    header = json.dumps(entries).encode()
    yield len(header).to_bytes(8, "little") + header
    for tensor in tensors:
        for _, piece in pieces_of(tensor):
            yield piece


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes | memoryview]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer).cast("B")
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(out), len(self._rest))
        out[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _view_of(model: Any) -> CheckpointView:
    view = adapter_view(model)
    if view is None:
        raise WrongTypeError(
            f"This {type(model).__name__} has no PEFT adapter. Pass a PeftModel, or an adapter's folder."
        )
    return view


def read_live_adapter(model: Any, workers: Workers) -> tuple[AdapterContents, list[str]]:
    """The active adapter, and what keeps it from acting on the model as its config says."""
    team = team_of(needs_ranks(model))
    view = team.together(lambda: _view_of(model))
    tensors = team.tensors(
        Digester(DigestOptions(threads=workers.threads)), ModuleSource(model, Reading(walk), view)
    )

    def read() -> AdapterContents:
        files = {
            WEIGHTS: _Pieces(_safetensors(sorted(tensors, key=lambda tensor: tensor.name))),
            CONFIG: io.BytesIO(json.dumps(view.adapter_config).encode()),
        }
        openers = {name: lambda name=name: Input(name, Reader(files[name], _LABEL)) for name in files}
        return read_files(_LABEL, openers, workers)._replace(files={})

    faults = itertools.chain(*team.on_each_rank(lambda: view.faults))
    return team.on_rank(0, read), list(dict.fromkeys(fault.detail for fault in faults))


#: The classes that wrap a module, each with the attribute that holds it.
_WRAPPERS = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("peft.peft_model", "PeftModel", "base_model"),
    ("peft.tuners.tuners_utils", "BaseTuner", "model"),
    ("peft.tuners.tuners_utils", "BaseTunerLayer", "base_layer"),
    ("peft.utils.other", "AuxiliaryTrainingWrapper", "original_module"),
)


def without_adapter(module: Any) -> Any:
    """The base of a PEFT model. It shares the model's tensors, and the model is left as it is."""
    root = survey_modules(module).root  # That root has no wrapper of a stack.
    if any(vars(each).get("merged_adapters") for each in root.modules()):
        raise FormatError(
            "The model's adapter is merged into its weights, so they are no longer the base's. Call "
            "unmerge_adapter() first, or compare with a tap of the merged weights, which is exact."
        )
    return base_of(root)


def base_of(module: Any, keeps_saved_modules: bool = False) -> Any:
    """With `keeps_saved_modules`, the trained copies of `modules_to_save` stand in the place of their originals."""
    if keeps_saved_modules and is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
        for adapter in module.active_adapters:
            if adapter in module.modules_to_save:
                return base_of(module.modules_to_save[adapter], keeps_saved_modules)
    for library, kind, attribute in _WRAPPERS:
        if is_instance(module, library, kind):
            return base_of(getattr(module, attribute), keeps_saved_modules)
    children = {}
    for name, child in module._modules.items():
        children[name] = None if child is None else base_of(child, keeps_saved_modules)
    if children == module._modules:
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children, _hf_peft_config_loaded=False)
    if vars(module).get(
        "_hf_peft_config_loaded"
    ):  # transformers then remembers the names of the adapter's file.
        vars(twin)["_weight_conversions"] = None
    return twin
