"""Folders in which a training library keeps its checkpoint in a layout of its own, or in a subfolder."""

from __future__ import annotations

import re

from .._base.text import listed, quoted
from .._errors import ChoiceError, FormatError, UnreadFolderError, warn
from .._io.folders import Folder
from .._io.inputs import Input
from .._tensor.source import Reading, Source
from . import rank_files
from .checkpoint import Checkpoint
from .choice import METADATA, choose, has_own_weights, is_distributed_checkpoint, is_weights_name, snapshot
from .side_files import side_files
from .table import is_archive, refuse_unread

_DEEPSPEED_POINTER, _MEGATRON_POINTER = "latest", "latest_checkpointed_iteration.txt"
_MAX_POINTER = 4096
#: What torch's HuggingFaceStorageWriter and verl call the file of one rank.
_HF_SLICES = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_FSDP_SLICES = re.compile(r"model_world_size_\d+_rank_\d+\.pt")
#: What accelerate, and so the Trainer, calls a model's sharded state dict, and the files that it may put beside it.
_FSDP_MODEL = re.compile(r"pytorch_model_fsdp_\d+")
_DATA_POSITION = re.compile(r"(sampler|dl_state_dict)(_\d+)?\.bin")


def is_nemo(name: str) -> bool:
    return name.lower().endswith(".nemo")


def open_nemo(archive: Input, reading: Reading) -> Source:
    """A `.nemo` file is a tar archive of a folder, whose torch files can't be read in one pass."""
    from .archive import Unpacked

    folder = archive.resources.enter_context(Unpacked(archive))
    return open_folder(folder, folder.only_subfolder(), reading)


def _nemo_among(folder: Folder, root: str, base: str, names: list[str], reading: Reading) -> Source:
    if len(names) > 1:
        raise ChoiceError(
            f"{folder.label(base)}: it holds more than one checkpoint: {listed(names, 8)}. "
            "Give the path of the file that you mean."
        )
    archive = folder.resources.enter_context(folder.open(base + names[0]))
    if not is_archive(archive):
        refuse_unread(archive)
    source = open_nemo(archive, reading)
    inside = {f"{names[0]}/{name}": file for name, file in source.side_files.items()}
    source.side_files = side_files(folder, root, {base + names[0]}) | inside
    return source


def _pointed_at(folder: Folder, base: str, pointer: str, folders: list[str]) -> str:
    """The subfolder that a trainer would resume from."""
    name = (folder.read_if_small(base + pointer, _MAX_POINTER) or b"").decode("utf-8-sig", "replace").strip()
    if pointer == _MEGATRON_POINTER and name.isdecimal():
        name = f"iter_{int(name):07d}"
    if name not in folders:
        others = f", such as one of {listed(sorted(folders))}" if folders else ""
        raise FormatError(
            f"{folder.label(base + pointer)}: it names {quoted(name)}, which is no folder beside it. "
            f"Give the folder of the checkpoint that you mean{others}."
        )
    return f"{base}{name}/"


def resumed_from(folder: Folder, base: str) -> str:
    """The subfolder of `base` that its pointer names, or else `base` itself."""
    files, folders = folder.listing(base)
    for pointer in _DEEPSPEED_POINTER, _MEGATRON_POINTER:
        if pointer in files:
            return _pointed_at(folder, base, pointer, folders)
    return base


def _refuse_unread_parts(label: str, files: list[str], weights: list[str]) -> None:
    if len(weights) > 1 and all(map(_HF_SLICES.fullmatch, weights)):
        raise UnreadFolderError(
            f"{label}: it is a distributed checkpoint saved as safetensors. Each file holds one rank's slices, "
            "and none says how large a whole tensor is. Consolidate it first, as "
            "HuggingFaceStorageWriter(enable_consolidation=True) does, and give the result."
        )
    ranks = list(filter(_FSDP_SLICES.fullmatch, weights))
    if len(ranks) > 1 and all("_world_size_" in name for name in weights):
        raise UnreadFolderError(
            f"{label}: its model is split among FSDP ranks ({listed(ranks)}), which rxhash can't join. Merge "
            "them, or save with torch.distributed.checkpoint. To check a copy of the files, use `rxhash sum`."
        )
    if weights == ["common.pt"] and "metadata.json" in files:
        raise FormatError(
            f"{label}: it is a Megatron checkpoint with no {METADATA}, and common.pt holds only its settings. "
            "If it is in the older zarr format, which rxhash does not read, load it with Megatron and save it "
            "as torch_dist. Otherwise copy all of its files."
        )


def _fsdp_model(folder: Folder, root: str, base: str, names: list[str], reading: Reading) -> Source:
    from .dcp import DistributedCheckpoint

    if len(names) > 1:
        raise ChoiceError(
            f"{folder.label(base)}: it holds more than one model: {listed(names, 8)}. "
            "Give the folder of the one that you mean."
        )
    return DistributedCheckpoint(folder, f"{base}{names[0]}/", reading, root, prefix="model.")


def _in_layout(folder: Folder, root: str, base: str, reading: Reading) -> Source | None:
    """None for a folder whose files' names tell its checkpoint. The user gave `root`, which `base` lies in."""
    files, folders = folder.listing(base)
    if is_distributed_checkpoint(folder, base, files):
        from .dcp import DistributedCheckpoint

        return DistributedCheckpoint(folder, base, reading, root)
    weights = sorted(filter(is_weights_name, files))
    _refuse_unread_parts(folder.label(base), files, weights)
    # A folder that is given with only one weights file has that file's digest, whoever wrote it.
    is_lone_file = base == root and len(weights) == 1
    if is_lone_file and rank_files.is_deepspeed_file(weights[0]) and weights[0].endswith("_optim_states.pt"):
        warn(
            f"{folder.label(base)}: its only weights file, {quoted(weights[0])}, is one rank's optimizer state. "
            f"The model is in {rank_files.DEEPSPEED_MODEL}, on the machine of rank 0."
        )
    if weights and not is_lone_file and all(map(rank_files.is_deepspeed_file, weights)):
        return rank_files.deepspeed(folder, root, base, reading)
    sharded = sorted(filter(_FSDP_MODEL.fullmatch, folders))
    others = [name for name in files if not _DATA_POSITION.fullmatch(name)]
    if sharded and not has_own_weights(folder, base, others):
        return _fsdp_model(folder, root, base, sharded, reading)
    if has_own_weights(folder, base, files):
        return None
    if any(map(rank_files.is_rank_folder, folders)):
        return rank_files.megatron(folder, root, base, reading)
    if names := sorted(name for name in files if is_nemo(name) and not name.startswith(".")):
        return _nemo_among(folder, root, base, names, reading)
    if pointer := next((name for name in (_DEEPSPEED_POINTER, _MEGATRON_POINTER) if name in files), None):
        inner = _pointed_at(folder, base, pointer, folders)
    elif "model_config.yaml" in files and "model_weights" in folders:  # NeMo 1
        inner = f"{base}model_weights/"
    elif {"context", "weights"} <= set(folders):  # NeMo 2
        inner = f"{base}weights/"
    elif "snapshots" in folders and not base:
        inner = snapshot(folder, base)
        return _in_layout(folder, inner, inner, reading)
    else:
        return None
    return _in_layout(folder, root, inner, reading) or Checkpoint.in_folder(
        folder.label(root), folder, choose(folder, reading, inner)._replace(base=root), reading
    )


def open_folder(folder: Folder, base: str, reading: Reading) -> Source:
    """The one checkpoint in a folder."""
    return _in_layout(folder, base, base, reading) or Checkpoint.in_folder(
        folder.label(base), folder, choose(folder, reading, base), reading
    )
