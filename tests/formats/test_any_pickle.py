"""torch files and pickles that hold more than tensors."""

import argparse
import collections
import enum
import os
import pathlib
import pickle
import random
import sys
import zipfile

import numpy as np
import pytest
import torch

from rxhash import FormatError, diff, digest

PROTOCOLS = (2, 3, 4, 5)


class Strategy(enum.Enum):
    STEPS = "steps"


class Holder:
    def __init__(self, weight):
        self.weight, self.me, self.note = weight, self, "text"


def known_objects():
    flat = torch.arange(100.0)
    return {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "tied": [flat, flat.view(100)],
        "views": [flat[10:30], flat.view(10, 10).T, flat[:0], flat[3], flat[:2].expand(3, 2)],
        "parameter": torch.nn.Parameter(flat.bfloat16()),
        "fp8": flat.to(torch.float8_e4m3fn),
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
    content = {"w": torch.ones(1), "s": torch.eye(2).to_sparse(), "c": torch.tensor([1j]).conj()}
    torch.save(content, tmp_path / "m.pt", pickle_protocol=4)
    for exclude, says in (("c", "'s' is a sparse"), ("s", "'c' is conjugated")):
        with pytest.raises(FormatError, match=says):
            digest(tmp_path / "m.pt", exclude=exclude)
    assert list(digest(tmp_path / "m.pt", exclude=["s", "c"]).tensors) == ["w"]


@pytest.mark.parametrize("zipped", [True, False])
def test_damage_gives_a_digest_or_a_clear_error(tmp_path, zipped):
    path, rng, refused = tmp_path / "m.pt", random.Random(0), 0
    content = {"p": pathlib.Path("x"), "w": torch.ones(2, 2).T, "a": np.ones(2), "h": Holder(np.float32(1))}
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    data = path.read_bytes()
    for _ in range(400):
        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
        try:
            digest(path)
        except FormatError:
            refused += 1
    assert refused
