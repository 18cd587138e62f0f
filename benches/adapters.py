"""`lora.inspect` against the plain way."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
from common import ROUNDS, THREADS, report, title
from safetensors.numpy import save_file

from rxhash import lora
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def plain(path: Path) -> tuple[str, str, dict[str, bool]]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    state, zero = hashlib.sha256(), {}
    for name, entry in sorted(json.loads(data[8:start]).items()):
        piece = data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
        state.update(json.dumps([name, entry["shape"], entry["dtype"]], separators=(",", ":")).encode())
        state.update(piece)
        zero[name] = not any(piece)
    return hashlib.sha256(data).hexdigest(), state.hexdigest(), zero


def ours(path: Path) -> tuple[str, str, dict[str, bool]]:
    facts = lora.inspect(path, threads=THREADS).to_dict()
    zero = {name: tensor["all_zero"] for name, tensor in facts["tensors"].items()}
    return facts["files"][path.name]["sha256"], facts["adapter_sha256"], zero


if __name__ == "__main__":
    title("A fresh adapter of 200 MB")
    rng, tensors = np.random.default_rng(0), {}
    for number in range(191):
        tensors[f"layers.{number}.lora_A.weight"] = rng.random((32, 4096), np.float32)
        tensors[f"layers.{number}.lora_B.weight"] = np.zeros((4096, 32), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, path := Path(scratch, "adapter_model.safetensors"))
        is_right = timing.equals(plain(path))
        times = race(
            {way.__name__: Contender(lambda way=way: way(path), is_right) for way in (plain, ours)}, ROUNDS
        )
    report("lora.inspect", times["ours"], times["plain"], "the plain way", 5)
