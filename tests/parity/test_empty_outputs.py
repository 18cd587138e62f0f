"""Empty outputs never earn a pass."""

import contextlib
import json
from pathlib import Path

import pytest

import rxhash
from rxhash._parity.files import read_pair


@pytest.mark.parametrize("empty", [[], [[], []], {"data": [], "dtype": "float32", "shape": [0]}])
def test_a_number_beside_empty_outputs_earns_no_pass(tmp_path: Path, empty: object) -> None:
    path = tmp_path / "out.json"
    path.write_text(json.dumps({"logprobs": empty, "step": 1}))
    with pytest.raises(rxhash.FormatError, match="'logprobs' is empty in both"):
        read_pair((str(path), str(path)), None, contextlib.ExitStack())
    path.write_text(json.dumps({"scores": empty, "logits": [1.5]}))
    assert read_pair((str(path), str(path)), None, contextlib.ExitStack()).unchecked == ["scores"]
