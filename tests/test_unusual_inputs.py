"""Unusual but honest inputs to lora, parity, tokens, watch and the weight checker."""

import contextlib
import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import rxhash
from rxhash._cli.lora import print_report
from rxhash._parity.files import read_pair


def adapter(folder: Path, b: float, bias: float, **config: object) -> rxhash.lora.AdapterReport:
    tensors = {
        "q.lora_A.weight": np.ones((2, 4), "f4"),
        "q.lora_B.weight": np.full((4, 2), b, "f4"),
        "q.lora_B.bias": np.full(4, bias, "f4"),
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, **config}))
    return rxhash.lora.inspect(folder)


def test_an_adapter_whose_bias_moved_is_not_fresh(tmp_path: Path) -> None:
    assert adapter(tmp_path, 0, 0).to_dict()["fresh"]
    assert adapter(tmp_path, 0, 1).to_dict()["why_not_fresh"] == ["the bias of a B factor is not zero"]


@pytest.mark.parametrize(("init", "is_said"), [("pissa_niter_4", True), (False, True), ("gaussian", False)])
def test_an_init_that_looks_trained_is_named(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], init: object, is_said: bool
) -> None:
    assert print_report(adapter(tmp_path, 1, 0, init_lora_weights=init), "trained", None, False) == 0
    assert ("whether training moved it" in capsys.readouterr().out) == is_said


def test_a_pickled_adapter_is_not_called_absent(tmp_path: Path) -> None:
    (tmp_path / "adapter_model.bin").write_bytes(b"PK")
    with pytest.raises(rxhash.FormatError, match=r"adapter_model\.bin.*safe_serialization"):
        rxhash.lora.inspect(tmp_path)


@pytest.mark.parametrize("empty", [[], [[], []], {"data": [], "dtype": "float32", "shape": [0]}])
def test_a_number_beside_empty_outputs_earns_no_pass(tmp_path: Path, empty: object) -> None:
    path = tmp_path / "out.json"
    path.write_text(json.dumps({"logprobs": empty, "step": 1}))
    with pytest.raises(rxhash.FormatError, match="'logprobs' is empty in both"):
        read_pair((str(path), str(path)), None, contextlib.ExitStack())
    path.write_text(json.dumps({"scores": empty, "logits": [1.5]}))
    assert read_pair((str(path), str(path)), None, contextlib.ExitStack()).unchecked == ["scores"]


@pytest.mark.parametrize(
    ("name", "data"), [("a.json", b"[1, 2]"), ("a.txt", b"1 2\n"), ("a.bin.gz", gzip.compress(bytes(8)))]
)
def test_encoded_ids_are_not_read_as_raw(tmp_path: Path, name: str, data: bytes) -> None:
    (tmp_path / name).write_bytes(data)
    with pytest.raises(rxhash.FormatError, match=r"not (raw|the) ids"):
        rxhash.token_digest(tmp_path / name, dtype="uint8")
    (tmp_path / "a.bin").write_bytes(data)
    assert rxhash.token_digest(tmp_path / "a.bin", dtype="uint8") == rxhash.token_digest(list(data))


def test_a_key_for_an_array_with_no_name(tmp_path: Path) -> None:
    np.save(tmp_path / "a.npy", np.arange(4))
    with pytest.raises(rxhash.FormatError, match="Leave out key="):
        rxhash.token_digest(tmp_path / "a.npy", key="ids")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's memory maps.")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r+", "r", "c"])
def test_scrambling_never_writes_to_a_mapped_file(tmp_path: Path, mode: str) -> None:
    torch = pytest.importorskip("torch")
    np.save(tmp_path / "w.npy", np.ones((4, 4), "f4"))
    model = torch.nn.Linear(4, 4).share_memory()
    model.weight = torch.nn.Parameter(torch.from_numpy(np.load(tmp_path / "w.npy", mmap_mode=mode)))
    checker = rxhash.StrictWeightChecker(model, scramble=True)
    checker.run("snapshot")
    if mode != "c":
        with pytest.raises(rxhash.FormatError, match="'weight' is mapped from the file"):
            checker.run("reset_tensors")
    else:
        checker.run("reset_tensors")
    assert checker.run("compare")["matched"] == (mode != "c")
    assert (np.load(tmp_path / "w.npy") == 1).all()


def test_watch_gives_true_advice() -> None:
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    watch = rxhash.watch(model, torch.optim.SGD(model.parameters()))
    with watch, pytest.raises(TypeError, match="Give one glob"):
        watch.assert_frozen(["weight", "bias"])
    with pytest.raises(rxhash.RxhashError, match="has taken no step"):
        watch.assert_moved()
