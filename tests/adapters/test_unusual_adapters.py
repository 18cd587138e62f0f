"""Adapters that are valid, but easy to misjudge."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import rxhash
from rxhash._cli.lora import print_report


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
    assert print_report(adapter(tmp_path, 1, 0, init_lora_weights=init), "trained", None, False) == is_said
    assert ("whether training moved it" in capsys.readouterr().out) == is_said
