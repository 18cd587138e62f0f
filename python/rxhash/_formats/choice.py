"""Picks the one checkpoint in a folder that a loader would use. It looks at names, not at tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._base.parsing import parse_json
from .._base.text import listed, quoted, shown
from .._base.writing import has_weights_suffix
from .._errors import (
    ChoiceError,
    FormatError,
    NeedsOptionError,
    TransferError,
    UnreadFolderError,
    VariantError,
    warn,
)
from .._io.folders import Folder
from .._tensor.source import Reading
from . import foreign
from .gguf import model_among
from .table import RANKS

_NAME = re.compile(
    r"(?P<stem>.+?)(?:-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})(?:\.(?P<late>\w+))?)?"
    rf"\.(?P<format>{'|'.join(RANKS)})(?P<index>\.index(?:\.(?P<indexed>[\w-]+))?\.json)?",
    re.I | re.S,
)
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_VARIANTS = ("fp32", "fp16", "bf16", "fp8", "ema", "non_ema")
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|openvino_\w+)([_-]\d+)?"
)
#: What libraries call the file of a whole model.
_MAIN_STEM = re.compile(
    r"((diffusion_pytorch|pytorch|open_clip(_pytorch)?|tf|flax|rust)_)?model|consolidated(\.\d+)?|weights",
    re.I,
)
#: Weights that have no rank. Of these, rxhash reads GGUF and `.pth.tar`, where a folder has no others.
_UNRANKED = re.compile(
    r"(?P<stem>[^.].*)\.(gguf|ggml|onnx|h5|hdf5|keras|msgpack|ot|tflite|nemo|pb|pdparams|pte|engine|plan"
    r"|mlmodel|llamafile|tensors|sft|distcp|pth\.tar|data-\d+-of-\d+)",
    re.I | re.S,
)
METADATA = ".metadata"
MAX_CONFIG = 16 << 20
MAY_BE_SHORT = "a set of shards that is counted from 0 may be short by this last one, as it has no index"
_NO_WEIGHTS_EXPECTED = re.compile("Tokenizer|Scheduler|Processor|Extractor|Guid|Watermark")


class Choice(NamedTuple):
    """The files of one checkpoint, of a pipeline's component, or of a module of sentence-transformers."""

    files: list[str]
    index_file: str | None = None
    #: From the index: each tensor's file.
    homes: dict[str, str] | None = None
    #: Goes in front of each tensor's name.
    prefix: str = ""
    #: The shard that would be the last, in a set whose numbers don't tell whether there is one.
    doubtful: str | None = None


class FolderChoice(NamedTuple):
    """What was chosen from a folder."""

    choices: list[Choice]
    #: The folder that was chosen from, or None if the user named a file.
    base: str | None = None

    @property
    def files(self) -> list[str]:
        return [file for choice in self.choices for file in choice.files]


class _Name(NamedTuple):
    file: str
    stem: str
    variant: str | None
    rank: int
    is_index: bool
    number: int
    count_: int


def _parse(file: str, wanted: str | None) -> _Name | None:
    match = _NAME.fullmatch(file)
    if not match or file.startswith("."):
        return None
    stem, variant, rank = match["stem"], match["late"] or match["indexed"], RANKS[match["format"].lower()]
    base, _, suffix = stem.rpartition(".")
    # A dot alone makes no variant: "sd_xl_base_1.0" is a plain name.
    if base and suffix not in RANKS and (base in _STEMS or suffix in (*_VARIANTS, wanted)):
        stem, variant = base, variant or suffix
    if rank and _NOT_WEIGHTS.fullmatch(stem):
        return None
    return _Name(
        file, stem, variant, rank, bool(match["index"]), int(match["number"] or 0), int(match["count"] or 0)
    )


def is_weights_name(file: str) -> bool:
    return _parse(file, None) is not None


def metadata_among(files: Iterable[str]) -> list[str]:
    """What describes a distributed checkpoint: one file, or one for each rank if they saved on their own."""
    found = [file for file in files if re.fullmatch(r"(__\d{1,9})?\.metadata", file)]
    return [METADATA] if METADATA in found else sorted(found, key=lambda file: (len(file), file))


def has_own_weights(folder: Folder, base: str, files: list[str]) -> bool:
    """Whether `choose` finds the checkpoint among the folder's own files."""
    if any(is_weights_name(file) or file.lower().endswith(".gguf") for file in files):
        return True
    return "model_index.json" in files or ("config.json" in files and bool(_named_by_config(folder, base)))


def is_distributed_checkpoint(folder: Folder, base: str, files: list[str]) -> bool:
    if not any(file.endswith(".distcp") for file in files) and not {METADATA, "common.pt"} <= set(files):
        return False
    # Megatron keeps its arguments in common.pt, and Lightning its progress in meta.pt.
    names = [
        name
        for name in _weights(files, None)
        if name.file not in ("common.pt", "meta.pt") and not name.file.endswith(".npy")
    ]
    if names and not any(map(_is_main, names)):
        raise _compete(folder.label(base), [METADATA, *(name.file for name in names)])
    return not names


def _inside(folder: Folder, base: str, file: str, label: str, listings: dict[str, set[str]]) -> str:
    """The path of a file that an index or a config names. `listings` saves listing a folder twice."""
    parts = [part for part in file.split("/") if part != "."]
    if not parts or ".." in parts or "" in parts or re.search(r"[\\\0]|^\w:", file):
        raise FormatError(
            f"{label}: the shard name {quoted(file)} leaves the folder. Use an index file whose shards are "
            "in its own folder."
        )
    path = base + "/".join(parts)
    parent = path.removesuffix(parts[-1])
    if parent not in listings:
        listings[parent] = set(folder.listing(parent)[0])
    if parts[-1] not in listings[parent]:
        raise FormatError(
            f"{label}: it names the shard {quoted(file)}, which is missing. Download that shard."
        )
    return path


def from_index(folder: Folder, path: str, data: object) -> Choice:
    label, base = folder.label(path), path[: path.rfind("/") + 1]
    weight_map = data.get("weight_map") if isinstance(data, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise FormatError(f"{label}: its weight_map is not a map of tensors to files. Download it again.")
    listings: dict[str, set[str]] = {}
    paths = {file: _inside(folder, base, file, label, listings) for file in sorted(set(weight_map.values()))}
    return Choice(sorted(set(paths.values())), path, {name: paths[file] for name, file in weight_map.items()})


def _of_variant(names: list[_Name], wanted: str | None, label: str) -> list[_Name]:
    variants = {name.variant for name in names}
    if wanted is None and len(variants) == 1:
        return names
    if wanted not in variants:
        others = listed(sorted(variant or "(default)" for variant in variants))
        what = f"no variant {quoted(wanted)}" if wanted else "no default variant"
        raise VariantError(f"{label}: it has {what}, only {others}. Pick one with variant= (--variant).")
    return [name for name in names if name.variant == wanted]


def _shard_set(shards: list[_Name], base: str, label: str) -> Choice:
    numbers, count = {shard.number for shard in shards}, shards[0].count_
    first = 0 if 0 in numbers else 1
    if len(shards) != len(numbers) or max(numbers) > count:
        raise FormatError(
            f"{label}: the shards {listed(s.file for s in shards)} are misnumbered: a number appears "
            "twice, or is above the count in the names. Move the files that belong to another set out of "
            "the folder."
        )
    # Sets that count from 0 end at either count - 1 or count.
    absent = next((n for n in range(first, first + count) if n not in numbers), None)
    if absent is not None:
        raise FormatError(
            f"{label}: shard {absent} of {count} is missing from the set of {quoted(shards[0].file)}. "
            "Download it."
        )
    choice = Choice([base + shard.file for shard in sorted(shards, key=lambda shard: shard.number)])
    if first or count in numbers:
        return choice
    last = re.sub(r"-\d+(-of-\d+)(?!.*-of-)", lambda match: f"-{match[1][4:]}{match[1]}", shards[0].file)
    warn(
        f"{label}: it has no {quoted(last)}. The shards are numbered from 0 and no index file lists them, so "
        "the set may be complete or may be short by that file. Check whether the original has it."
    )
    return choice._replace(doubtful=base + last)


def _compete(label: str, rivals: Iterable[str]) -> FormatError:
    return ChoiceError(
        f"{label}: it holds more than one checkpoint: {listed(rivals, 8)}. These files compete, so "
        "give the path of the file or index that you mean, or move the others to another folder."
    )


def _is_main(name: _Name) -> bool:
    return bool(_MAIN_STEM.fullmatch(name.stem)) and not name.file.lower().endswith(".npy")


def _refuse_stand_in(folder: Folder, base: str, winner: _Name, names: list[_Name]) -> None:
    """A file that is not named as a model's must not win over one that may be the model."""
    if _is_main(winner):
        return
    files, folders = folder.listing(base)
    is_array = winner.file.lower().endswith(".npy")
    # A file of the same stem is the same model in another format, and a lone array is no model.
    rivals = [
        name.file for name in names if name.stem != winner.stem and not name.file.lower().endswith(".npy")
    ]
    if winner.stem == "adapter_model":  # Under FSDP the Trainer saves the adapter a second time.
        rivals = [file for file in rivals if file != "pytorch_model_fsdp.bin"]
    for file in sorted(files):
        match = _UNRANKED.fullmatch(file)
        if match is None or (file.endswith(".pth.tar") and _NOT_WEIGHTS.fullmatch(match["stem"])):
            continue
        if is_array or not f"{match['stem']}.".startswith((f"{winner.stem}.", f"{winner.stem}-")):
            rivals.append(file)
    # A trainer leaves its earlier checkpoints in subfolders, beside the final adapter.
    for inner in sorted(folders)[:64] if winner.stem != "adapter_model" else ():
        held = [] if inner.startswith(".") else folder.listing(f"{base}{inner}/")[0]
        if any(map(_is_main, _weights(held, None))) or any(
            file.endswith((".distcp", "_states.pt")) for file in held
        ):
            rivals.append(f"{inner}/")
    if rivals:
        raise _compete(folder.label(base), [winner.file, *rivals])


def _named_by_config(folder: Folder, base: str) -> Choice | None:
    """transformers loads the file that `transformers_weights` names, whatever else the folder holds."""
    try:
        text = folder.read_if_small(base + "config.json", MAX_CONFIG) or b""
    except TransferError:
        raise  # To go on could digest another file than the one that loads.
    except (FormatError, OSError):
        return None  # The report names it as unchecked.
    if b"transformers_weights" not in text.replace(b"\0", b""):  # The NULs are those of UTF-16.
        return None
    label = folder.label(base + "config.json")
    config = parse_json(text, label)
    name = config.get("transformers_weights") if isinstance(config, dict) else None
    if name is None:
        return None
    path = _inside(folder, base, str(name), label, {})
    return from_index(folder, path, folder.json(path)) if path.endswith(".json") else Choice([path])


def _is_stale(folder: Folder, base: str, index: _Name, names: list[_Name]) -> bool:
    """Whether an index outlived all of its shards, as when a model is saved unsharded over a sharded one."""
    single = index._replace(is_index=False, file="")
    if not index.is_index or all(name._replace(file="") != single for name in names):
        return False
    data = folder.json(base + index.file)
    homes = data.get("weight_map") if isinstance(data, dict) else None
    if not isinstance(homes, dict) or not homes:
        return False
    files = {str(file).removeprefix("./") for file in homes.values()}
    present = files.intersection(folder.listing(base)[0])
    if present and present != files:
        raise _compete(
            folder.label(base), [index.file, *(n.file for n in names if n._replace(file="") == single)]
        )
    return not present and not any("/" in file for file in files)


def _pick(folder: Folder, base: str, names: list[_Name], wanted: str | None) -> Choice:
    choice = _pick_by_rank(folder, base, names, wanted)
    files = {file.removeprefix(base) for file in (*choice.files, choice.index_file or "")}
    winner = max((name for name in names if name.file in files), key=lambda name: name.is_index)
    others = [name for name in names if name.file not in files and wanted in (None, name.variant)]
    _refuse_stand_in(folder, base, winner, others)
    return choice


def _pick_by_rank(folder: Folder, base: str, names: list[_Name], wanted: str | None) -> Choice:
    label = folder.label(base)
    names = _of_variant(names, wanted, label)
    best = min(name.rank for name in names)
    names = [name for name in names if name.rank == best]
    for index in [name for name in names if _is_stale(folder, base, name, names)]:
        warn(f"{label}: {quoted(index.file)} is stale, since none of its shards is there, so it is ignored.")
        names.remove(index)
    if any(name.is_index and name.stem != "consolidated" for name in names):
        # Mistral ships the same model twice, and loaders take the indexed one.
        indexes = [name for name in names if name.is_index and name.stem != "consolidated"]
        names = indexes + [
            name for name in names if not name.is_index and not name.stem.startswith("consolidated")
        ]
    indexes = [name for name in names if name.is_index]
    indexed = [from_index(folder, base + name.file, folder.json(base + name.file)) for name in indexes]
    covered = {file for choice in indexed for file in choice.files}
    rivals = [name.file for name in indexes]
    sets: dict[tuple[str, int], list[_Name]] = {}
    singles, stale = [], []
    for name in names:
        if name.is_index or base + name.file in covered:
            continue
        if not name.count_:
            singles.append(name.file)
        elif any(index.stem == name.stem for index in indexes):
            stale.append(name.file)
        else:
            sets.setdefault((name.stem, name.count_), []).append(name)
    rivals += singles + [shards[0].file for shards in sets.values()]
    if len(rivals) > 1:
        raise _compete(label, rivals)
    if stale:
        warn(f"{label}: the index does not name {listed(stale)}, so they are ignored.")
    if indexed:
        return indexed[0]
    return Choice([base + singles[0]]) if singles else _shard_set(sets.popitem()[1], base, label)


def _weights(files: list[str], wanted: str | None) -> list[_Name]:
    return [name for file in sorted(files) if (name := _parse(file, wanted))]


def _named_as_archives(files: list[str]) -> list[_Name]:
    """torch's ImageNet example calls its torch files `.pth.tar`, and many trainers follow it."""
    names = []
    for file in sorted(files):
        name = _parse(file[: -len(".tar")], None) if file.lower().endswith(".pth.tar") else None
        if name:
            names.append(name._replace(file=file))
    return names


def _part(folder: Folder, base: str, part: str, files: list[str], variant: str | None) -> Choice | None:
    """The weights in a subfolder that a loader reads as a part of the model. `files` are that subfolder's."""
    inner = f"{base}{part}/"
    choice = _named_by_config(folder, inner) if "config.json" in files else None
    names = _weights(files, variant)
    if choice is None and names:
        # As in diffusers, a part that lacks the variant falls back to its default files.
        choice = _pick(folder, inner, names, variant if _has_variant(files, variant) else None)
    return choice._replace(prefix=f"{part}/") if choice else None


def _has_variant(files: list[str], variant: str | None) -> bool:
    return any(name.variant == variant for name in _weights(files, variant))


def _pipeline(folder: Folder, base: str, folders: list[str], reading: Reading) -> list[Choice]:
    index, label = folder.json(base + "model_index.json"), folder.label(base)
    if not isinstance(index, dict):
        raise FormatError(
            f"{label}: model_index.json holds {shown(index)}, not a pipeline. Download it again."
        )
    listed_parts = {key: value for key, value in index.items() if isinstance(value, list) and len(value) == 2}
    parts = {key: kind for key, (_, kind) in listed_parts.items() if isinstance(kind, str)}
    choices, has_variant = [], False
    for part in sorted(parts if listed_parts else folders):
        files = folder.listing(f"{base}{part}/")[0] if part in folders else None
        choice = _part(folder, base, part, files or [], reading.variant)
        if choice:
            choices.append(choice)
            has_variant |= _has_variant(files or [], reading.variant)
        elif (files is None or "config.json" in files) and not _NO_WEIGHTS_EXPECTED.search(
            parts.get(part, "")
        ):
            cause = f"{label}: the pipeline's component {quoted(part)} has no weights."
            if not reading.lenient:
                raise NeedsOptionError(
                    f"{cause} Download them, or pass lenient=True (--lenient) to go on without that "
                    "component."
                )
            warn(cause)
    if reading.variant and not has_variant:
        raise ChoiceError(f"{label}: no component has the variant {quoted(reading.variant)}. Check its name.")
    return choices


# sentence-transformers keeps modules, such as a dense layer, in the subfolders that modules.json names.


class _Module(NamedTuple):
    #: Its subfolder, which is empty for the module in the folder itself.
    path: str
    #: The name of its class, with the package.
    kind: str
    files: list[str]


def _module(folder: Folder, base: str, path: str, kind: str) -> _Module:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or re.search(r"[\\\0]|^/|^\w:", path):
        raise FormatError(
            f"{folder.label(base)}: the path of its module {quoted(path)} leaves the folder. Save the model again."
        )
    inner = base
    for part in parts:
        if part not in folder.listing(inner)[1]:  # A module with nothing to save often has no folder.
            return _Module("/".join(parts), kind, [])
        inner += f"{part}/"
    return _Module("/".join(parts), kind, folder.listing(inner)[0])


def _routed(folder: Folder, base: str, module: _Module) -> Iterator[_Module]:
    """The module itself, or for a router the modules in the subfolders that its config names."""
    configs = [name for name in ("router_config.json", "config.json") if name in module.files]
    if not configs or not module.kind.endswith((".Router", ".Asym")):
        yield module
        return
    prefix = f"{module.path}/" if module.path else ""
    for name, kind in folder.json(base + prefix + configs[0])["types"].items():
        inner = _module(folder, base, prefix + name, kind)
        if inner.path != module.path:
            yield from _routed(folder, base, inner)


def _modules(folder: Folder, base: str) -> list[_Module]:
    files, folders = folder.listing(base)
    if "modules.json" not in files or not folders:
        return []
    modules: list[_Module] = []
    try:
        for entry in folder.json(base + "modules.json"):
            modules += _routed(folder, base, _module(folder, base, entry["path"], entry.get("type", "")))
    except TransferError:
        raise
    except (FormatError, OSError, KeyError, TypeError, AttributeError) as error:
        # Where no weights can be skipped, a damaged list is left to the comparison of the settings.
        if not any(_weights(folder.listing(f"{base}{name}/")[0], None) for name in folders):
            return []
        if isinstance(error, FormatError | OSError):
            raise
        raise FormatError(
            f"{folder.label(base)}: its modules.json or its router's config does not say where the modules are, "
            "so it is unknown which subfolders hold the model's weights. Download it again."
        ) from None
    return modules


def _weights_of(folder: Folder, base: str, modules: list[_Module], variant: str | None) -> list[Choice]:
    """The weights of those modules that lie in subfolders."""
    files = {module.path: module.files for module in modules if module.path}
    choices = [_part(folder, base, path, files[path], variant) for path in sorted(files)]
    return [choice for choice in choices if choice]


def _all_in_subfolders(folder: Folder, base: str, variant: str | None) -> list[Choice]:
    """For a folder with no weights of its own. A dense layer alone must not pass for the model."""
    modules = _modules(folder, base)
    for module in modules:
        is_main = module is modules[0] or module.kind.endswith("Transformer")
        if is_main and not (module.path and _weights(module.files, variant)):
            return []
    if variant and not any(_has_variant(module.files, variant) for module in modules):
        return []
    return _weights_of(folder, base, modules, variant)


def snapshot(folder: Folder, base: str) -> str:
    """The current revision of a repository in the Hugging Face cache."""
    revisions = folder.listing(base + "snapshots/")[1]
    if "main" in folder.listing(base + "refs/")[0]:
        main = folder.read(base + "refs/main").decode(errors="replace").strip()
        revisions = [main] if main in revisions else revisions
    if len(revisions) != 1:
        raise ChoiceError(
            f"{folder.label(base)}: this cached repository has {len(revisions)} revisions, and none is main. "
            "Give the path of one folder under snapshots/."
        )
    return f"{base}snapshots/{revisions[0]}/"


def _where_to_look(folder: Folder, base: str, folders: list[str]) -> str:
    """The remedy for a folder with no weights. A subfolder that plainly has none is not suggested."""

    def may_hold_weights(name: str) -> bool:
        try:
            files, inner = folder.listing(f"{base}{name}/")
        except (FormatError, OSError):
            return True
        return bool(inner) or any(has_weights_suffix(file) or file == "data.pkl" for file in files)

    names = sorted(name for name in folders if not name.startswith("."))
    if likely := list(filter(may_hold_weights, names[:16])) + names[16:]:
        return f"Give the folder that holds the weights, such as one of {listed(likely)}."
    if re.search(r"snapshots[/\\][0-9a-f]{40}[/\\]?$", folder.label(base)):
        return "They were not downloaded, or a copy of the cache left out its links. Run `hf download`."
    return "Give the folder that holds the weights."


def choose(folder: Folder, reading: Reading, base: str = "") -> FolderChoice:
    files, folders = folder.listing(base)
    if "model_index.json" in files:
        return FolderChoice(_pipeline(folder, base, folders, reading), base)
    own = _named_by_config(folder, base) if "config.json" in files else None
    names = _weights(files, reading.variant)
    if own is None and names:
        own = _pick(folder, base, names, reading.variant)
    if own:
        return FolderChoice([own, *_weights_of(folder, base, _modules(folder, base), reading.variant)], base)
    if "snapshots" in folders and not base:
        return choose(folder, reading, snapshot(folder, base))
    if parts := model_among(folder, base, files, reading):
        return FolderChoice([Choice(parts)], base)
    names = _named_as_archives(files)
    if names:
        return FolderChoice([_pick(folder, base, names, reading.variant)], base)
    choices = _all_in_subfolders(folder, base, reading.variant)
    if choices:
        return FolderChoice(choices, base)
    if kind := foreign.by_listing(files):
        raise kind.error(folder.label(base), UnreadFolderError)
    unreadable = sorted(file for file in files if _UNRANKED.fullmatch(file) and not file.endswith(".pth.tar"))
    if unreadable:
        kind = foreign.by_name(unreadable[0])
        remedy = f"{quoted(unreadable[0])} is {kind.what}. {kind.remedy}" if kind else foreign.CONVERT
        raise UnreadFolderError(
            f"{folder.label(base)}: its weights, {listed(unreadable)}, are in a format that rxhash can't read. "
            f"{remedy}"
        )
    suffixes = [f".{suffix}" for suffix in sorted(RANKS, key=RANKS.__getitem__)] + [".gguf"]
    raise ChoiceError(
        f"{folder.label(base)}: it holds no weights file ({', '.join(suffixes[:-1])} or {suffixes[-1]}). "
        f"{_where_to_look(folder, base, folders)}"
    )
