"""torch files and pickles that hold more than tensors."""

import argparse
import collections
import enum
import io
import os
import pathlib
import pickle
import random
import sys
import zipfile

import numpy as np
import pytest
import torch
from support import reference_digest
from torch_support import arrays_in_torch_file

from rxhash import FormatError, diff, digest

PROTOCOLS = (2, 3, 4, 5)


class Strategy(enum.Enum):
    STEPS = "steps"


class Holder:
    def __init__(self, weight):
        self.weight, self.me, self.note = weight, self, "text"


def known_objects():
    flat = torch.arange(100.0)
    pairs = torch.view_as_complex(torch.arange(12.0).view(2, 3, 2))
    return {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "tied": [flat, flat.view(100)],
        "views": [flat[10:30], flat.view(10, 10).T, flat[:0], flat[3], flat[:2].expand(3, 2)],
        "parameter": torch.nn.Parameter(flat.bfloat16()),
        "fp8": [flat.to(torch.float8_e4m3fn), flat.clone().view(torch.bits16)],
        "arrays": [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">f4"), np.zeros((0, 2)), np.array(1)],
        "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0),
        "scalars": [np.float32(0.1), np.int64(3), np.bool_(True), 1j, range(3), None, torch.bfloat16],
        "rng": [random.Random(1), np.random.RandomState(1), np.random.default_rng(1), torch.Generator()],
        "states": [random.Random(1).getstate(), np.random.RandomState(1).get_state()],
        "args": argparse.Namespace(path=pathlib.Path("/data/x"), names={"a", "b"}, size=torch.Size([2])),
        "containers": [
            collections.Counter("aab"),
            collections.deque([1]),
            collections.defaultdict(list, a=[]),
        ],
        "lazy": [pairs, pairs.conj(), pairs.conj(), pairs.conj().T, pairs.clone().conj().imag],
        "negated": [
            torch._neg_view(each) for each in (flat.half(), flat.to(torch.int8), pairs, pairs.conj())
        ],
        "constants": [
            torch.device("cuda", 1),
            torch.strided,
            torch.qint8,
            {torch.int8, 1},
            torch.FloatTensor,
        ],
        "keys": {torch.device("cpu"): flat + 1, torch.int8: flat + 2, torch.Size([2]): flat + 3},
        "bytes": [b"\xff\0", b"", bytearray(b"ab")],
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_has_the_tensors_and_values_of_what_was_saved(tmp_path, protocol, zipped):
    content = known_objects()
    if not zipped:
        del content["fp8"]  # torch itself can't load it from the old format.
    torch.save(content, tmp_path / "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    stored, live = digest(tmp_path / "m.pt"), digest(content)
    assert (stored.tensors, stored.aliases, stored.extras) == (live.tensors, live.aliases, live.extras)
    assert None not in stored.extras.values()


def test_a_plain_pickle_and_a_compressed_archive(tmp_path):
    content = {"w": torch.arange(6.0).view(2, 3).T, "a": np.ones(2), "p": pathlib.Path("x")}
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(content))
    torch.save(content, tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert digest(tmp_path / "m.pkl") == digest(tmp_path / "z.pt") == digest(content)


def test_an_unknown_object_is_unchecked_and_its_tensors_are_compared(tmp_path):
    for name, value in (("a.pt", 1.0), ("b.pt", 2.0)):
        torch.save({"x": Holder(torch.tensor(value)), "when": Strategy.STEPS}, tmp_path / name)
    result = diff(tmp_path / "a.pt", tmp_path / "b.pt")
    assert ([each.name for each in result.findings], result.unchecked) == (["x.weight"], ["when", "x"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nothing_is_imported_or_called(tmp_path, monkeypatch, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "absent_so_far.py").write_text("thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    content = {"w": torch.ones(1), "x": Payload(), "y": np.array([Payload()])}
    torch.save(content, tmp_path / "m.pt", pickle_protocol=protocol)
    assert digest(tmp_path / "m.pt").extras == {"x": None, "y": None}
    (tmp_path / "m.pkl").write_bytes(b"\x80\2cabsent_so_far\nthing\n)R.")
    with pytest.raises(FormatError, match="no tensors"):
        digest(tmp_path / "m.pkl")
    assert not (tmp_path / "ran").exists()
    assert "absent_so_far" not in sys.modules


def test_a_tensor_with_no_digest_is_refused_by_name(tmp_path):
    flat = torch.ones(2)
    flat._is_flat_param = True
    odd = {"s": torch.eye(2).to_sparse(), "m": torch.ones(1, device="meta"), "f": flat}
    torch.save({"w": torch.ones(1)} | odd, tmp_path / "m.pt")
    for name in odd:
        with pytest.raises(FormatError, match=f"Tensor '{name}'"):
            digest(tmp_path / "m.pt", exclude=list(odd.keys() - {name}))
    assert list(digest(tmp_path / "m.pt", exclude=list(odd)).tensors) == ["w"]


@pytest.mark.parametrize("beside", [None, pathlib.Path("x"), Strategy.STEPS])
def test_an_unrelated_object_does_not_change_how_a_device_is_read(tmp_path, beside):
    for device in ("cpu", "meta"):
        torch.save({"w": torch.ones(2), "device": torch.device(device), "x": beside}, tmp_path / device)
    assert "device" in [each.name for each in diff(tmp_path / "cpu", tmp_path / "meta").findings]


class SavedAs:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_the_forms_of_other_devices_and_of_early_versions(tmp_path):
    w = torch.arange(3.0)
    from_device = torch._utils._rebuild_device_tensor_from_cpu_tensor
    content = {
        "xla": SavedAs(from_device, (w, w.dtype, "xla:0", False)),
        "parameter": SavedAs(torch.nn.Parameter, (w + 1, True)),
    }
    torch.save(content, tmp_path / "m.pt")
    assert digest(tmp_path / "m.pt") == digest({"xla": w, "parameter": w + 1})


def test_a_storage_that_is_part_of_another(tmp_path):
    path = tmp_path / "m.pt"
    torch.save({"w": torch.arange(6.0)[1:3]}, path, _use_new_zipfile_serialization=False)
    count, part = b"K\6", b"X\1\0\0\0vK\2K\4\x87"
    path.write_bytes(path.read_bytes().replace(count + b"Nt", count + part + b"t"))
    assert digest(path) == digest(torch.load(path)) == digest({"w": torch.tensor([3.0, 4.0])})


def test_a_big_endian_file_keeps_its_ties(tmp_path):
    w = torch.arange(6.0).view(2, 3)
    torch.save({"a": w, "b": w, "c": w.T, "d": w.cfloat().conj()}, tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt") as old, zipfile.ZipFile(tmp_path / "big.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, b"big" if name.endswith("byteorder") else old.read(name))
    stored = digest(tmp_path / "big.pt")
    assert stored == digest(torch.load(tmp_path / "big.pt"))
    assert stored.aliases == {"b": "a"}


@pytest.mark.filterwarnings("ignore")  # torchao warns as it is imported.
@pytest.mark.parametrize("kind", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight", "Float8WeightOnly"])
def test_a_tensor_of_torchao_reads_as_it_does_live(tmp_path, kind):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.optim.subclass_4bit import OptimState4bit

    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    ao.quantize_(model, getattr(ao, f"{kind}Config")())
    content = {"model": model.state_dict(), "state": OptimState4bit.zeros((256,))}
    torch.save(content, tmp_path / "m.pt")
    for whole in (False, True):
        stored = digest(tmp_path / "m.pt", whole=whole)
        live = digest(content, whole=whole)
        assert (stored.tensors, stored.extras) == (live.tensors, live.extras)
        assert None not in stored.extras.values()


@pytest.mark.filterwarnings("ignore")  # torch remarks on some of the damage.
@pytest.mark.parametrize("zipped", [True, False])
def test_damage_gives_the_digest_of_what_torch_loads_or_a_clear_error(tmp_path, monkeypatch, zipped):
    # With no checksums, damage to the pickle reaches its reader.
    monkeypatch.setattr("torch.serialization.get_crc32_options", lambda: False)
    path = tmp_path / "m.pt"
    content = {"p": pathlib.Path("x"), "w": torch.arange(6.0).view(2, 3).T, "h": Holder(torch.arange(3))}
    del content["h"].me
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    data = path.read_bytes()
    rng = random.Random(0)
    refused = 0
    found = set()
    for _ in range(400):
        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            manifest = digest(path)
        except FormatError:
            refused += 1
        else:
            assert manifest.digest == reference_digest("tree", arrays_in_torch_file(path)), at
            found.add(manifest.digest)
    assert refused
    assert len(found) > 1


@pytest.mark.parametrize("method", [None, zipfile.ZIP_DEFLATED])
def test_no_flipped_bit_passes_whole_unless_torch_loads_the_same(tmp_path, method):
    content = {"x": torch.arange(3.0)}
    saved = io.BytesIO()
    torch.save(content, saved)
    if method:
        packed = io.BytesIO()
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(packed, "w", method) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        saved = packed
    data = saved.getvalue()
    intact = digest(content, whole=True)
    passed = 0
    for at in range(len(data)):
        # The last entries and the end records get every bit, and each other byte gets one.
        for bit in range(8) if at > len(data) - 180 else [at % 8]:
            copy = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
            try:
                found = digest(io.BytesIO(copy), whole=True)
            except FormatError:
                continue
            if found == intact:
                passed += 1
                assert torch.load(io.BytesIO(copy))["x"].tolist() == [0, 1, 2], (at, bit)
    assert passed


def test_no_name_holds_an_address(tmp_path):
    net = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"optimizer": optimizer, "by": {Strategy.STEPS: torch.ones(1), (Holder(1), 2): 3}}
    torch.save(state, tmp_path / "a.pt")
    manifest = digest(tmp_path / "a.pt")
    assert not [name for name in (*manifest.tensors, *manifest.extras) if "0x" in name]
    assert diff(manifest, tmp_path / "a.pt").passed
    optimizer.state[net.bias]["exp_avg"] += 1
    torch.save(state, tmp_path / "b.pt")
    assert [each.name for each in diff(manifest, tmp_path / "b.pt").findings] == [
        "optimizer.state.<value 1>.exp_avg"
    ]
    for number in (0, 1):
        torch.save({torch.tensor(number): torch.ones(1)}, tmp_path / f"{number}.pt")
    assert not diff(tmp_path / "0.pt", tmp_path / "1.pt").passed
