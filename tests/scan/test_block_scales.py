"""`scan` finds a quantised block with NaN or infinity exactly where the `gguf` package decodes one."""

import io

import gguf
import numpy as np
import pytest
from support import VECTORS, finish_gguf

from rxhash import scan
from rxhash._scan.checks import LAYOUTS


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_pair_of_bytes_in_a_block(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    length = gguf.GGML_QUANT_SIZES[kind][1]
    writer, expected = gguf.GGUFWriter(tmp_path / "m.gguf", "llama"), set()
    for at in range(0, length, 2):
        blocks = np.ones((3, length), np.uint8)
        blocks[2, at : at + 2] = np.array([np.nan], "<f2").view(np.uint8)
        writer.add_tensor(f"t{at}", blocks, raw_dtype=kind)
        if np.isnan(gguf.dequantize(blocks, kind)).any():
            expected.add(("nan", f"t{at}"))
    finish_gguf(writer)
    assert expected
    assert {(each.kind, each.name) for each in scan(tmp_path / "m.gguf").problems} == expected


def test_an_infinite_scale_in_a_converted_model(tmp_path):
    path = VECTORS / "gguf/llama-q8_0.gguf"
    assert (scan(path).healthy, scan(path).to_dict()["unchecked_names"]) == (True, ["__metadata__"])
    tensor = next(each for each in gguf.GGUFReader(path).tensors if each.tensor_type.name == "Q8_0")
    data = bytearray(path.read_bytes())
    data[tensor.data_offset : tensor.data_offset + 2] = np.float16("inf").tobytes()
    (tmp_path / "m.gguf").write_bytes(data)
    assert f"inf         {tensor.name}: in the scales of its blocks" in str(scan(tmp_path / "m.gguf"))
    assert tensor.name in scan(io.BytesIO(data)).to_dict()["unchecked_names"]
