"""torch and NumPy files."""

import contextlib
import hashlib
import json
import os
import random
import tempfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support import SCHEMES, cli, extra_memory, python, reference_digest
from torch_support import arrays_in_torch_file, small_net

from rxhash import FormatError, digest
from rxhash._hashing.workers import Workers
from rxhash._io import spool
from rxhash._io.opening import open_file
from rxhash._sources import values_in
from rxhash._tensor import views
from rxhash._tokens.ids import open_ids


@pytest.fixture
def file_tensors():
    """Opens a file for the length of the test, and gives its tensors."""
    with contextlib.ExitStack() as resources:
        yield lambda path: list(values_in(resources.enter_context(open_file(path))[0])[0].values())


@pytest.fixture
def state():
    flat = torch.randn(100)
    return small_net().state_dict() | {"view": flat[10:30], "strided": flat.view(10, 10).T, "none": flat[:0]}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("name", "zipped"), [("m.pt", True), ("pytorch_model.bin", False), ("blob", True)])
def test_a_torch_file_has_the_digest_of_its_safetensors(tmp_path, state, scheme, name, zipped):
    torch.save(state, tmp_path / name, _use_new_zipfile_serialization=zipped)
    copies = {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    safetensors.torch.save_file(copies, tmp_path / "m.safetensors")
    assert digest(tmp_path / name, scheme=scheme) == digest(tmp_path / "m.safetensors", scheme=scheme)


def test_a_recompressed_torch_file(tmp_path, state):
    torch.save(state, tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert digest(tmp_path / "z.pt") == digest(state)


def test_ties_and_settings_in_a_training_checkpoint(tmp_path):
    w = torch.randn(3)
    content = {"model": {"embed": w, "head": w}, "epoch": 3}
    torch.save(content, tmp_path / "last.ckpt")
    manifest = digest(tmp_path)
    assert (manifest, manifest.aliases, list(manifest.extras)) == (
        digest(content),
        {"model.head": "model.embed"},
        ["epoch"],
    )


def test_sharded_torch_files(tmp_path, state):
    homes = {name: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(state)}
    for file in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save({"x": torch.ones(1)}, tmp_path / name)
    assert digest(tmp_path) == digest(state)


def test_a_pickle_never_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": torch.ones(1), "x": Payload()}, tmp_path / "m.pt")
    np.save(tmp_path / "m.npy", np.array([Payload()]), allow_pickle=True)
    assert digest(tmp_path / "m.pt").extras == {"x": None}
    with pytest.raises(FormatError, match=r"m\.npy.*pointers"):
        digest(tmp_path / "m.npy")
    assert not (tmp_path / "ran").exists()


def arrays_as_loaded(path):
    """What the library that wrote the file reads from it now."""
    if path.suffix == ".pt":
        return arrays_in_torch_file(path)
    if path.suffix == ".npy":
        return {"": np.load(path)}
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.filterwarnings("ignore")  # The libraries remark on some of the damage.
@pytest.mark.parametrize("name", ["m.pt", "old.pt", "m.npy", "m.npz", "packed.npz"])
def test_a_damaged_file_gives_the_digest_of_what_loads_or_a_clear_error(tmp_path, monkeypatch, name):
    path = tmp_path / name
    w = torch.arange(60.0)
    if name.endswith(".pt"):
        torch.save({"w": w}, path, _use_new_zipfile_serialization=name == "m.pt")
    else:
        {"m.npy": np.save, "m.npz": np.savez, "packed.npz": np.savez_compressed}[name](path, w.numpy())
    content = path.read_bytes()
    # Changed values have a digest, although NumPy would stop at their checksum.
    if name == "m.npz":
        monkeypatch.setattr(zipfile.ZipExtFile, "_update_crc", lambda *_: None)
    for length in (0, 1, 7, 50, len(content) - 5):
        path.write_bytes(content[:length])
        with pytest.raises(FormatError, match=name):
            digest(path)
    rng = random.Random(0)
    outcomes = set()
    for _ in range(300):
        at = rng.randrange(len(content))
        path.write_bytes(content[:at] + rng.randbytes(1) + content[at + 1 :])
        try:
            found = digest(path).digest
        except FormatError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert found == reference_digest("tree", arrays_as_loaded(path)), at
    assert outcomes == {"refused", "read"}


def test_whole_refuses_an_npz_that_numpy_refuses(tmp_path):
    path = tmp_path / "m.npz"
    np.savez(path, w=np.ones(2))
    path.write_bytes(path.read_bytes().replace(b"   \n", b"  \t\n"))
    with pytest.raises(zipfile.BadZipFile):
        arrays_as_loaded(path)
    with pytest.raises(FormatError, match="CRC"):
        digest(path, whole=True)


def test_a_torch_file_is_neither_loaded_whole_nor_fatal_when_it_shrinks(tmp_path):
    path = tmp_path / "m.pt"
    torch.save({"w": torch.ones(1 << 27)}, path)
    assert extra_memory("import torch; from rxhash import digest", f"digest({str(path)!r})") < 60
    with pytest.raises(FormatError, match="changed"):
        digest(path, scheme="flat", progress=lambda *_: os.truncate(path, 1000))


def test_a_torch_file_is_read_without_torch(tmp_path):
    torch.save({"w": torch.ones(2, 3).T, "device": torch.device("cpu")}, tmp_path / "m.pt")
    code = "import sys, rxhash._cli; sys.modules['torch'] = None; rxhash._cli.main()"
    done = python("-c", code, "hash", tmp_path / "m.pt")
    assert reference_digest("tree", {"w": np.ones((3, 2), np.float32)}) in done.stdout


def test_a_folder_whose_torch_file_is_named_as_an_archive(tmp_path, state):
    torch.save(state, tmp_path / "model_best.pth.tar")
    torch.save({"x": torch.ones(1)}, tmp_path / "optimizer.pth.tar")
    assert digest(tmp_path) == digest(state)
    for rival in ("checkpoint.pth.tar", "other.onnx"):
        torch.save({"x": torch.ones(1)}, tmp_path / rival)
        with pytest.raises(FormatError, match=f"more than one checkpoint.*{rival}"):
            digest(tmp_path)
        (tmp_path / rival).unlink()
    torch.save({"y": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert list(digest(tmp_path).tensors) == ["y"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_numpy_files(tmp_path, scheme):
    base = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "c": base,
        "f": np.asfortranarray(base),
        "big": base.astype(">i4"),
        "0": np.array(1),
        "e": base[:0],
    }
    for write in (np.savez, np.savez_compressed):
        write(tmp_path / "m.npz", **arrays)
        assert digest(tmp_path / "m.npz", scheme=scheme).digest == reference_digest(scheme, arrays)
    for array in arrays.values():
        np.save(tmp_path / "m.npy", array)
        assert digest(tmp_path / "m.npy", scheme=scheme).digest == reference_digest(scheme, {"": array})


def test_a_second_array_in_an_npy_file_is_not_overlooked(tmp_path):
    with (tmp_path / "m.npy").open("wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.zeros(2))
    assert "second array" in cli("hash", tmp_path / "m.npy").stderr


@pytest.mark.parametrize("seed", range(40))
def test_any_range_of_a_stored_array(file_tensors, tmp_path, monkeypatch, store, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(views, "PIECE", rng.choice([300, 5000, 1 << 22]))
    monkeypatch.setattr(views, "_GAP", rng.choice([0, 40, 8192]))
    monkeypatch.setattr(spool, "IN_MEMORY", rng.choice([1, 1 << 24]))
    arrays = {}
    for name in "abc":
        shape = [rng.choice([1, 2, 7, 13]) for _ in range(rng.randint(1, 4))]
        values = np.random.default_rng(seed).integers(0, 250, shape)
        arrays[name] = values.astype(rng.choice(["u1", ">i2", "<f4", ">c8"]), order=rng.choice("CFF"))
    rng.choice([np.savez, np.savez_compressed])(path := tmp_path / "m.npz", **arrays)
    tensors = file_tensors(rng.choice([str(path), store.put("m.npz", path.read_bytes())]))
    for tensor in rng.choices(tensors, k=60):
        array = arrays[tensor.name]
        start, stop = sorted(array.itemsize * rng.randint(0, array.size) for _ in range(2))
        assert tensor.read(start, stop) == array.astype(array.dtype.newbyteorder("<")).tobytes()[start:stop]


@pytest.mark.parametrize("order", "CF")
def test_shuffled_windows_unpack_an_npz_only_a_few_times(tmp_path, monkeypatch, order):
    ids = np.random.default_rng(0).integers(0, 50_000, (2000, 64), np.int32)
    np.savez_compressed(path := tmp_path / "ids.npz", ids=np.asarray(ids, order=order))
    rows, unpacked, read = random.Random(0).sample(range(2000), 500), [], zipfile.ZipExtFile.read

    def counting(self, size=-1):
        unpacked.append(len(data := read(self, size)))
        return data

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counting)
    found = open_ids(path).window_digests(Workers(), [64 * row for row in rows], 64)
    assert found == [hashlib.sha256(ids[row].astype("<i8")).hexdigest() for row in rows]
    assert ids.nbytes < sum(unpacked) < 6 * ids.nbytes


def test_only_reading_out_of_order_needs_a_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    np.savez_compressed(path := tmp_path / "ids.npz", ids=np.arange(9000))
    assert digest(path) == digest({"ids": np.arange(9000)})
    with pytest.raises(FormatError, match=r"ids\.npz.*TMPDIR"):
        open_ids(path).window_digests(Workers(), range(8000, 0, -100), 8)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_members_hold_no_descriptors(tmp_path, write):
    arrays = {f"w{n}": np.asfortranarray(np.arange(n, n + 12.0).reshape(3, 4)) for n in range(300)}
    write(tmp_path / "m.npz", **arrays)
    code = "import resource as r, rxhash._cli; r.setrlimit(r.RLIMIT_NOFILE, (256, 256)); rxhash._cli.main()"
    assert reference_digest("tree", arrays) in python("-c", code, "hash", tmp_path / "m.npz").stdout


def test_a_fortran_array_is_neither_loaded_whole_nor_mapped(file_tensors, tmp_path):
    path = tmp_path / "m.npy"
    np.lib.format.open_memmap(path, "w+", np.float64, (20_000_000, 2), fortran_order=True)
    assert extra_memory("import numpy; from rxhash import digest", f"digest({str(path)!r})") < 160
    (tensor,) = file_tensors(str(path))
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()
    os.truncate(path, 1000)
    with pytest.raises(FormatError, match="changed"):
        tensor.read(0, 16)
