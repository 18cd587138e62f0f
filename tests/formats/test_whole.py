"""`whole=True`, which leaves nothing outside the digest."""

import collections
import dataclasses
import enum
import hashlib
import io
import json
import os
import pathlib
import pickle
import random
import shutil
import struct
import tarfile

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import cli, extra_memory

from rxhash import FormatError, Manifest, MismatchError, diff, digest, verify

FROZEN = pathlib.Path(__file__).parents[1] / "frozen" / "manifest-2.json"
WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3), "b.weight": torch.ones(2)}


class Strategy(enum.StrEnum):
    STEPS = "steps"
    NEVER = "no"


@dataclasses.dataclass
class Arguments:
    when: Strategy
    dtype: torch.dtype
    folder: pathlib.Path


def whole(source, **options):
    return digest(source, whole=True, **options)


def names(manifest):
    return sorted([*manifest.tensors, *manifest.extras])


def findings(*sides, **options):
    return {each.name: each.detail for each in diff(*sides, **options).findings}


def write_checkpoint(path, lr=0.5, protocol=2, indent=None):
    (path / "sub").mkdir(parents=True)
    safetensors.torch.save_file(WEIGHTS, path / "model.safetensors", {"format": "pt", "step": "7"})
    state = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": lr, "betas": (0.9, 1)}]}
    torch.save(state, path / "optimizer.pt", pickle_protocol=protocol)
    config = {"rope_theta": 1e4, "id2label": {"0": "é"}, "a.b": {}, "vocab": {f"t{n}": n for n in range(257)}}
    (path / "config.json").write_text(json.dumps(config, indent=indent, sort_keys=bool(indent)))
    (path / "sub" / "notes.txt").write_bytes(bytes(range(251)) * 300)
    (path / "empty").touch()
    return path


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint")


@pytest.mark.parametrize("scheme", ["tree", "flat"])
def test_the_definition_by_hashlib(folder, scheme):
    def sha(data):
        return hashlib.sha256(data).digest()

    def u64(number):
        return struct.pack("<Q", number)

    def field(text):
        return u64(len(text.encode())) + text.encode()

    def tensor(dtype, shape, data):
        leaves = b"".join(sha(data[at : at + 65536]) for at in range(0, len(data), 65536))
        return dtype, shape, sha(leaves + u64(len(data)) if scheme == "tree" else data)

    vocabulary = json.dumps({f"t{n}": n for n in range(257)}, sort_keys=True, separators=(",", ":"))
    texts = {
        "model.safetensors/__metadata__.step": '"7"',
        "optimizer.pt/param_groups.0.lr": "0.5",
        "optimizer.pt/param_groups.0.betas": "[0.9,1]",
        "config.json/rope_theta": "10000.0",
        'config.json/id2label."0"': '"\\u00e9"',
        'config.json/"a.b"': "{}",
        "config.json/vocab": vocabulary,
        "args.pkl/__class__": f"<name {__name__}.Arguments>",
        "args.pkl/when.__class__": f"<name {__name__}.Strategy>",
        "args.pkl/when.__args__": '["steps"]',
        "args.pkl/dtype": "<name torch.int8>",
        "args.pkl/folder": "<path '/a'>",
        "set.pkl": '<set "a",1>',
    }
    (folder / "args.pkl").write_bytes(pickle.dumps(Arguments(Strategy.STEPS, torch.int8, pathlib.Path("/a"))))
    (folder / "set.pkl").write_bytes(pickle.dumps({1, "a"}))
    entries = {name: ("VALUE", (), sha(text.encode())) for name, text in texts.items()} | {
        "model.safetensors/a.weight": tensor("F32", (2, 3), struct.pack("<6f", *range(6))),
        "model.safetensors/b.weight": tensor("F32", (2,), struct.pack("<2f", 1, 1)),
        "optimizer.pt/state.0.exp_avg": tensor("F32", (2,), struct.pack("<2f", 1, 1)),
        "sub/notes.txt": tensor("U8", (75300,), bytes(range(251)) * 300),
        "empty": tensor("U8", (0,), b""),
    }
    stream = field(f"rxhash/1/{scheme}") + u64(len(entries))
    for name, (dtype, shape, value) in sorted(entries.items()):
        stream += field(name) + field(dtype) + u64(len(shape)) + b"".join(map(u64, shape)) + value
    manifest = whole(folder, scheme=scheme)
    assert (names(manifest), manifest.digest) == (sorted(entries), sha(stream).hex())


def test_a_stored_manifest_keeps_opening(folder):
    assert verify(folder, against=FROZEN).identical
    assert pickle.loads(pickle.dumps(Manifest.load(FROZEN))) == whole(folder)


def test_a_manifest_whose_values_were_edited_is_refused(tmp_path):
    for edit in (lambda data: data["extras"].popitem(), lambda data: data.update(version=1)):
        edit(data := json.loads(FROZEN.read_text()))
        (tmp_path / "m.json").write_text(json.dumps(data))
        with pytest.raises(FormatError, match="damaged"):
            Manifest.load(tmp_path / "m.json")


def test_protocol_and_indentation_play_no_part(tmp_path, folder):
    assert whole(write_checkpoint(tmp_path / "other", protocol=5, indent=2)) == whole(folder)


def test_unequal_values_have_unequal_digests():
    values = [1, 1.0, True, "1", None, 0.0, -0.0, [], {}, [1], [[1]], {1}, b"1", torch.tensor(1), *Strategy]
    values += ["steps", {1: 1}, {"1": 1}, {True: 1}, {"": 1}, {"a": {"b": 1}}, {"a.b": 1}, {"a": {}}]
    found = [whole({"w": torch.ones(1), "x": value}) for value in values]
    assert len({*found, whole({"w": torch.ones(1)})}) == len(values) + 1


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_file_has_the_digest_of_what_was_saved(tmp_path, protocol):
    w, loop = torch.ones(3), [1]
    loop.append(loop)
    (scaled := torch.ones(2)).scale = torch.tensor(3.0)
    content = {
        "tied": [w, w],
        "scaled": scaled,
        "args": Arguments(Strategy.NEVER, torch.bfloat16, pathlib.Path("out")),
        "rng": [random.Random(1), np.random.default_rng(1), np.random.RandomState(1).get_state()],
        "other": [torch.device("cpu"), np.float32(0.1), os.path.join, loop],
        "keys": {Strategy.STEPS: 1, (1, b"x"): {Strategy.NEVER}},
    }
    torch.save(content, tmp_path / "m.pt", pickle_protocol=protocol)
    assert findings(content, tmp_path / "m.pt", whole=True) == {}
    assert whole(tmp_path / "m.pt") == whole(content | {"tied": [w, w.clone()]})
    assert "scaled.scale" in whole(content).tensors


class SavedArray(np.ndarray):
    def __reduce__(self):
        maker, arguments, state = super().__reduce__()
        return maker, arguments, (*state, vars(self))


def subclass(base, *slots):
    """It is given a name in this module, so that it can be pickled."""
    name = "_".join(["Sub", base.__name__, *slots])
    globals()[name] = type(name, (base,), {"__module__": __name__} | ({"__slots__": slots} if slots else {}))
    return globals()[name]


ITEMS = {list: [1], set: [1], frozenset: [1], collections.deque: [1], dict: {"a": 1}, str: "a", float: 1.5}
WITHOUT_SLOTS = {tuple: [1], int: 1, bytes: b"a", collections.UserDict: {"a": 1}}
SUBCLASSES = [(subclass(base), items) for base, items in (ITEMS | WITHOUT_SLOTS).items()]
SUBCLASSES += [(subclass(base, "position"), items) for base, items in ITEMS.items()]
SUBCLASSES += [(SavedArray, (0,)), (subclass(torch.Tensor), [1.0])]


@pytest.mark.parametrize(("kind", "items"), SUBCLASSES)
def test_an_attribute_of_a_subclass_counts_as_in_its_file(tmp_path, kind, items):
    found = set()
    for position in (1, 2):
        value = kind(items)
        value.position = torch.tensor(position) if isinstance(value, torch.Tensor) else position
        torch.save({"c": value}, tmp_path / "m.pt")
        assert whole({"c": value}) == whole(tmp_path / "m.pt")
        found.add(whole({"c": value}))
    assert len(found) == 2


def test_attributes_that_pickle_drops_or_an_item_hides(tmp_path):
    class Scaled(np.ndarray):
        pass

    array = np.ones(2).view(Scaled)
    array.scale = 2
    assert names(whole({"a": array})) == ["a", "a.scale"]
    assert names(whole({"a": np.memmap(tmp_path / "map", mode="w+", shape=2)})) == ["a"]
    mapping = collections.OrderedDict(step=1)
    mapping.step = 1
    assert whole(mapping) == whole({"step": 1})
    mapping.step = 2
    with pytest.raises(FormatError, match="step"):
        whole(mapping)


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.tables = {"mask": torch.ones(2)}
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": torch.amp.GradScaler("cpu"),
    }


def test_live_objects_are_the_same_after_a_restore():
    first, second = training(0), training(1)
    first["scaler"].scale(first["model"](torch.randn(4, 2)).square().sum()).backward()
    first["scaler"].step(first["optimizer"])
    first["scaler"].update()
    first["scheduler"].step()
    before = whole(first)
    assert "No optimizer state on the actual side" in str(diff(before, second))
    torch.save({name: each.state_dict() for name, each in first.items()}, saved := io.BytesIO())
    for name, state in torch.load(io.BytesIO(saved.getvalue())).items():
        second[name].load_state_dict(state)
    assert whole(second) == before
    second["model"].cache[0] = second["model"].tables["mask"][0] = 2
    second["scheduler"].last_epoch = 9
    found = findings(before, second)
    assert found.keys() == {"model.cache", "model.tables.mask", "scheduler.last_epoch"}
    assert found["scheduler.last_epoch"] == "1 against 9"


def test_values_alone_can_be_checked_but_nothing_never_passes(tmp_path):
    whole({"step": 1}).save(tmp_path / "m.json")
    assert verify({"step": 1}, against=tmp_path / "m.json").identical
    with pytest.raises(MismatchError, match="step"):
        verify({"step": 2}, against=tmp_path / "m.json")
    with pytest.raises(FormatError, match="nothing never passes"):
        verify({"model": {}}, against={"model": {}}, whole=True)


def test_diff_names_the_file_the_key_and_both_values(tmp_path, folder):
    other = write_checkpoint(tmp_path / "other", lr=0.25)
    (other / "sub" / "notes.txt").write_text("x")
    (other / "extra.json").write_text("{}")
    found = findings(folder, other, whole=True)
    assert found.keys() == {"optimizer.pt/param_groups.0.lr", "sub/notes.txt", "extra.json"}
    assert found["optimizer.pt/param_groups.0.lr"] == "0.5 against 0.25"
    assert verify(other, against=folder, whole=True, exclude=["optimizer.pt", "sub", "extra.json"]).identical


def test_a_whole_side_is_never_compared_with_one_that_is_not(folder):
    plain, full = digest(folder), whole(folder)
    assert diff(full, folder).identical
    for sides, options in (((plain, full), {}), ((full, plain), {}), ((plain, folder), {"whole": True})):
        with pytest.raises(FormatError, match="made without whole"):
            diff(*sides, **options)
    with pytest.raises(FormatError, match="Pass whole=True"):
        diff(folder, full)
    assert verify(folder, against=str(full), whole=True).unchecked == []


def test_a_manifest_may_lie_in_its_folder(folder):
    before = whole(folder)
    for name in (".rxhash", ".cache"):
        (folder / name).mkdir()
        (folder / name / "x").touch()
    (folder / ".gitattributes").touch()
    assert cli("hash", folder, "--whole", "-o", folder / "m.json").returncode == 0
    assert whole(folder) == before
    assert sorted(verify(folder, against=folder / "m.json").unchecked) == [
        ".cache/",
        ".gitattributes",
        "m.json",
    ]
    (folder / ".env").touch()
    assert whole(folder) != before


def test_what_cannot_be_covered_is_an_error_until_it_is_excluded(folder):
    expected = whole(folder, exclude="optimizer.pt")
    os.truncate(folder / "optimizer.pt", 300)
    for options in ({}, {"include": "*.weight"}):
        with pytest.raises(FormatError, match=r"truncated.*exclude='optimizer.pt'"):
            whole(folder, **options)
    assert whole(folder, exclude="optimizer.pt") == expected
    for value in (lambda: 1, (n for n in ()), torch.eye(2).to_sparse(), {torch.ones(1): 1}):
        with pytest.raises(FormatError, match="exclude='x'"):
            whole({"w": torch.ones(1), "x": value})
        assert names(whole({"w": torch.ones(1), "x": value}, exclude="x")) == ["w"]


def test_a_link_in_a_circle_is_an_error(folder):
    (folder / "loop").symlink_to(folder)
    with pytest.raises(FormatError, match="circle"):
        whole(folder)


def test_files_that_only_look_like_a_format_are_bytes(tmp_path):
    files = {"tokens.bin": b"\x80\2abc", "a.json": b"{} // note", "a.zip": b"PK\3\4", "b.json": b""}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert whole(tmp_path) == digest(files)


def test_sharding_plays_no_part(folder):
    expected = whole(folder)
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-0000{n + 1}-of-00002.safetensors" for n, name in enumerate(WEIGHTS)}
    for name, file in homes.items():
        safetensors.torch.save_file({name: WEIGHTS[name]}, folder / file, {"step": "7"})
    index = {"metadata": {"total_size": 32}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert whole(folder) == expected
    safetensors.torch.save_file(WEIGHTS, folder / homes["a.weight"])
    assert f"{homes['a.weight']}/b.weight" in whole(folder).tensors
    (folder / homes["a.weight"]).unlink()
    with pytest.raises(FormatError, match="missing"):
        whole(folder)


def test_a_distributed_checkpoint_in_a_subfolder(tmp_path):
    for threads in (1, 2):
        writer = dcp.FileSystemWriter(tmp_path / str(threads) / "fsdp", thread_count=threads)
        dcp.save({"m": WEIGHTS, "lr": 0.5, "when": pathlib.Path("x")}, storage_writer=writer, no_dist=True)
    assert names(whole(tmp_path / "1")) == ["fsdp/lr", "fsdp/m.a.weight", "fsdp/m.b.weight", "fsdp/when"]
    assert whole(tmp_path / "1") == whole(tmp_path / "2")
    assert whole(tmp_path / "1" / "fsdp") == whole({"m": WEIGHTS, "lr": 0.5, "when": pathlib.Path("x")})


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_an_archive_has_the_digest_of_its_folder(tmp_path, folder, mode):
    with tarfile.open(tmp_path / "c.tar", mode) as archive:
        archive.add(folder, "runs/checkpoint")
    assert whole(tmp_path / "c.tar") == whole(folder)


def test_a_folder_in_a_store_and_in_the_hub_cache(tmp_path, folder):
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        fsspec.filesystem("memory").pipe(f"/whole/{path.relative_to(folder)}", path.read_bytes())
    shutil.copytree(folder, tmp_path / "repo" / "snapshots" / "abc")
    (tmp_path / "repo" / "blobs").mkdir()
    assert whole("memory://whole") == whole(tmp_path / "repo") == whole(folder)


def test_a_large_file_is_not_loaded(tmp_path):
    (tmp_path / "data.arrow").touch()
    os.truncate(tmp_path / "data.arrow", 1 << 29)
    assert extra_memory("from rxhash import digest", f"digest({str(tmp_path)!r}, whole=True)") < 60
