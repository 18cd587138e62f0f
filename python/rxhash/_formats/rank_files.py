"""Training checkpoints that have a torch file for each model-parallel rank: DeepSpeed's, and Megatron's older ones.

Such a file holds the model under one key. It is the whole model only if there was one such rank, and the
files don't say how the ranks' slices join, so anything else is refused. ZeRO-3's do say so: see `zero_3`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._base.extras import extra_of
from .._base.side_file import SideFile
from .._base.text import listed
from .._errors import FormatError, NeedsOptionError, warn
from .._io.folders import Folder
from .._tensor.source import Bulk, Group, Reading, Source
from .._tensor.views import renamed
from .side_files import side_files
from .table import read_shard

DEEPSPEED_MODEL = "mp_rank_00_model_states.pt"
_DEEPSPEED_FILE = re.compile(
    r"(.+_)?mp_rank_\d+_(model|optim)_states\.pt|layer_\d+(-model_\d+)?-model_states\.pt"
)
_RANK_FOLDER = re.compile(r"mp_rank_\d+(_\w+)?|tp_rank_\d+_pp_rank_\d+")
_MEGATRON_MODELS = ("model_optim_rng.pt", "model_rng.pt")
_PARALLEL_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")
_SAVE_WHOLE = "Load it with the library that saved it, and save the whole model"
_MEGATRON_REMEDY = f"{_SAVE_WHOLE}, or a distributed checkpoint (--ckpt-format torch_dist)."


def is_deepspeed_file(name: str) -> bool:
    return bool(_DEEPSPEED_FILE.fullmatch(name))


def is_rank_folder(name: str) -> bool:
    return bool(_RANK_FOLDER.fullmatch(name))


def _split_error(label: str, sign: str, remedy: str = f"{_SAVE_WHOLE}.") -> FormatError:
    return FormatError(
        f"{label}: its model is split among ranks or files ({sign}), which rxhash can't join. {remedy} "
        "To check a copy of the files as they are, pass whole=True (--whole)."
    )


class _ModelInFile(Source):
    """The model that a file holds under `key`, with the model's own names."""

    def __init__(self, folder: Folder, root: str, path: str, key: str, reading: Reading) -> None:
        super().__init__(folder.label(root))
        self._input = folder.resources.enter_context(folder.open(path))
        saved, prefix = read_shard(self._input, reading).group(), f"{key}."
        self.model = Group(
            (
                renamed(each, each.name[len(prefix) :])
                for each in saved.tensors
                if each.name.startswith(prefix)
            ),
            extras={
                name[len(prefix) :]: each for name, each in saved.extras.items() if name.startswith(prefix)
            },
        )
        #: The plain values beside the model. They count as the keys of a config file do.
        self.settings = {name: each for name, each in saved.extras.items() if not name.startswith(prefix)}
        unread = [each.name for each in saved.tensors if not each.name.startswith(prefix)]
        unread += (name for name, each in self.settings.items() if each.digest is None)
        file = path.removeprefix(root)
        self.side_files = side_files(folder, root, {path})
        self.side_files[file] = SideFile({name: each for name, each in self.settings.items() if each.digest})
        self.side_files |= {f"{file}/{name.partition('.')[0]}": SideFile() for name in unread}

    def is_above_one(self, setting: str) -> bool:
        return self.settings.get(setting, extra_of(None)) not in (extra_of(None), extra_of(1))

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        return iter([self.model])

    def check_unchanged(self) -> None:
        self._input.check_unchanged()


def _refuse_without_frozen(label: str, lenient: bool) -> None:
    cause = f"{label}: it was saved with exclude_frozen_parameters, so it may hold only part of the model."
    if not lenient:
        raise NeedsOptionError(f"{cause} Pass lenient=True (--lenient) to digest the part that it holds.")
    warn(cause)


def deepspeed(folder: Folder, root: str, base: str, reading: Reading) -> Source:
    """`base` is the folder of one tag, and `root` the folder that the user gave."""
    label = folder.label(base)
    files = folder.listing(base)[0]
    models = sorted(name for name in files if name.endswith("model_states.pt"))
    if models and all(re.fullmatch(r"zero_pp_rank_\d+_mp_rank_00_model_states\.pt", name) for name in models):
        from .zero_3 import Zero3Checkpoint  # It loads NumPy.

        joined = Zero3Checkpoint(folder, root, base, reading)
        if joined.lacks_frozen:
            _refuse_without_frozen(label, reading.lenient)
        return joined
    if not models:
        raise FormatError(
            f"{label}: this DeepSpeed checkpoint lacks {DEEPSPEED_MODEL}, which holds the model. "
            "Wait until it has been saved, or copy it from the machine of rank 0."
        )
    if models != [DEEPSPEED_MODEL]:
        raise _split_error(label, listed(models))
    source = _ModelInFile(folder, root, base + DEEPSPEED_MODEL, "module", reading)
    # A copy may lack the other files, so the settings are asked too.
    if source.is_above_one("mp_world_size"):
        raise _split_error(label, "mp_world_size is above 1")
    if any(name.startswith("num_experts.") for name in source.settings):
        raise _split_error(label, "its experts have files of their own")
    if not source.model.tensors:
        raise _split_error(label, f"{DEEPSPEED_MODEL} has no layers, as with a pipeline")
    # ZeRO-2 lists the frozen parameters, even if there are none, unless it was told to leave them out.
    is_stage_2 = source.settings.get("ds_config.zero_optimization.stage") == extra_of(2)
    if is_stage_2 and source.settings.get("frozen_param_shapes") == extra_of(None):
        _refuse_without_frozen(label, reading.lenient)
    return source


def megatron(folder: Folder, root: str, base: str, reading: Reading) -> Source:
    """`base` is the folder of one iteration, and `root` the folder that the user gave."""
    label, ranks = folder.label(base), sorted(filter(is_rank_folder, folder.listing(base)[1]))
    if ranks != ["mp_rank_00"]:
        raise _split_error(label, listed(ranks), _MEGATRON_REMEDY)
    files = folder.listing(inner := f"{base}mp_rank_00/")[0]
    if (file := next((name for name in _MEGATRON_MODELS if name in files), None)) is None:
        raise _split_error(label, f"mp_rank_00 has no {_MEGATRON_MODELS[0]}", _MEGATRON_REMEDY)
    source = _ModelInFile(folder, root, inner + file, "model", reading)
    for size in _PARALLEL_SIZES:
        if source.is_above_one(f"args.{size}"):
            raise _split_error(label, f"{size} is above 1", _MEGATRON_REMEDY)
    return source
