"""Reads the small files that llama.cpp's tools made, and writes altered copies of them."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
from support import finish_gguf

VECTORS = Path(__file__).parent.parent / "vectors" / "gguf"
#: Each model's folder, with the file that convert_hf_to_gguf.py made of it.
CONVERSIONS = [
    *("llama-bf16", "llama-q8_0", "llama3-bf16", "mixtral-bf16", "qwen2-f16", "qwen3-q8_0"),
    *("qwen2moe-bf16", "qwen3moe-bf16", "gemma-f16", "gemma2-f32", "gemma3-bf16", "gemma3-vision-bf16"),
]


def pair(name):
    return VECTORS / name.rpartition("-")[0], VECTORS / f"{name}.gguf"


class Editable:
    """A GGUF file's metadata, and its tensors as rows of bytes or numbers."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.tensors = {each.name: np.array(each.data) for each in reader.tensors}
        self.types = {each.name: each.tensor_type for each in reader.tensors}
        self.keys = {
            key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")
        }

    def save(self, path):
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"])
        for key, value in self.keys.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, data in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=self.types.get(name))
        finish_gguf(writer)
        return path


def with_config(model, folder, **changes):
    shutil.copytree(model, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def with_keys(file, folder, keys):
    edited = Editable(file)
    edited.keys = {key: value for key, value in (edited.keys | keys).items() if value is not None}
    return edited.save(folder / "edited.gguf")


def failures(result):
    """The details of the findings that have no cause, by their names."""
    return {each.name: each.detail for each in result.findings if not each.cause}
