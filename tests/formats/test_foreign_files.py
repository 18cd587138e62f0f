"""Intact files that rxhash does not read are told what they are, and are never called damaged."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import VECTORS, save, save_sharded, weights

from rxhash import FormatError, digest, verify

GOOD = safetensors.numpy.save(weights())
FILLER = bytes(range(1, 200))


def assert_told(source, says):
    with pytest.raises(FormatError, match=says) as caught:
        digest(source)
    assert not re.search("again|damaged|truncated|broken", str(caught.value).partition(": ")[2])


def zip_of(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return buffer.getvalue()


BY_CONTENT = {
    "ONNX": (VECTORS / "foreign/m.onnx").read_bytes(),
    "HDF5": (VECTORS / "foreign/m.h5").read_bytes(),
    "TFLite": b"\x1c\0\0\0TFL3" + FILLER,
    "before GGUF": b"tjgg\3\0\0\0" + FILLER,
    "llamafile": b"MZqFpD='\n" + FILLER,
    "TensorRT": b"ftrt\0\0\0\0" + FILLER,
    "tensorizer": b"|TZR|\4\0\0\0" + FILLER,
    "zstd -dc": b"\x28\xb5\x2f\xfd" + FILLER,
    "xz -dc": lzma.compress(GOOD),
    "bzip2 -dc": bz2.compress(GOOD),
    "gzip": gzip.compress(GOOD, mtime=0),
    "Parquet": b"PAR1" + FILLER,
    "image": b"\x89PNG\r\n\x1a\n" + FILLER,
}


@pytest.mark.parametrize("says", BY_CONTENT)
def test_by_content_under_any_name(tmp_path, says):
    for name in ("blob", "model.bin", "model.safetensors"):
        (tmp_path / name).write_bytes(BY_CONTENT[says])
        assert_told(tmp_path / name, says)
    assert_told(io.BytesIO(BY_CONTENT[says]), says)


BY_NAME = {
    "flax_model.msgpack": ((VECTORS / "foreign/flax_model.msgpack").read_bytes(), "Flax"),
    "m.keras": (zip_of("metadata.json", "config.json", "model.weights.h5"), "Keras"),
    "m.zip": (zip_of("m/model.safetensors"), "Unpack"),
    "m.onnx_data": (FILLER, "ONNX"),
    "m.engine": (FILLER, "TensorRT"),
    "m.ckpt.data-00000-of-00001": (FILLER, "TensorFlow"),
    "old.pkl": (pickle.dumps(weights(), 0), "pickle"),
    "two.pkl": (pickle.dumps(weights()) * 2, "kind of pickle"),
    "train.bin": (np.arange(9, dtype="<u8").tobytes(), "rxhash tokens"),
    "README.md": (b"# A model of ours", "rxhash sum"),
}


@pytest.mark.parametrize("name", BY_NAME)
def test_by_name_or_members(tmp_path, name):
    content, says = BY_NAME[name]
    (tmp_path / name).write_bytes(content)
    assert_told(tmp_path / name, says)


@pytest.mark.parametrize("name", ["m.onnx", "m.msgpack", "m.nemo"])
def test_a_failed_download_is_not_taken_for_what_its_name_says(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FormatError, match="git lfs pull"):
        digest(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
def test_torch_programs_and_the_advice_for_them(tmp_path, store):
    net = torch.nn.Linear(2, 2)
    torch.jit.trace(net, torch.ones(2)).save(script := tmp_path / "m.pt")
    for source in (script, io.BytesIO(script.read_bytes()), store.put("m.pt", script.read_bytes())):
        assert_told(source, r"TorchScript.*torch\.jit\.load\(path\)\.state_dict\(\)")
    assert digest(torch.jit.load(script).state_dict()) == digest(net)
    torch.export.save(torch.export.export(net, (torch.ones(2),)), program := tmp_path / "m.pt2")
    assert_told(program, r"torch\.export\.load\(path\)\.state_dict")
    assert digest(torch.export.load(program).state_dict) == digest(net)


def test_folders_and_buckets(tmp_path):
    shutil.copy(VECTORS / "foreign/m.onnx", tmp_path)
    assert_told(tmp_path, "ONNX")
    (tmp_path / "orbax").mkdir()
    (tmp_path / "orbax/_CHECKPOINT_METADATA").write_text("{}")
    assert_told(tmp_path / "orbax", "Orbax")
    assert_told("hf://buckets/org/name/model.safetensors", "bucket.*hf buckets sync")


def test_an_index_that_outlived_its_shards(tmp_path):
    index = save_sharded(tmp_path, weights(seed=1)) / "model.safetensors.index.json"
    save(tmp_path / "model.safetensors", weights())
    first, second = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    (tmp_path / first).unlink()
    assert_told(tmp_path, "more than one checkpoint")
    (tmp_path / second).unlink()
    with pytest.warns(UserWarning, match="stale"):
        assert verify(tmp_path, against=weights()).unchecked == [index.name]
    assert "model.safetensors/a" in digest(tmp_path, whole=True).tensors


def test_executorch_is_known_under_any_name(tmp_path):
    # A flatbuffer starts with the offset of its root, and then its identifier.
    (path := tmp_path / "model.bin").write_bytes(b"\x1c\0\0\0ET12" + FILLER)
    assert_told(path, "an ExecuTorch program")


@pytest.mark.parametrize(("compress", "says"), [(0, "joblib put raw data"), (3, "a compressed one")])
def test_joblib(tmp_path, compress, says):
    joblib = pytest.importorskip("joblib")
    joblib.dump({"w": np.ones(300)}, path := tmp_path / "model.joblib", compress=compress)
    assert_told(path, says)
