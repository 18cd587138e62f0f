"""A result of each kind and cause. Run under a release, this writes the samples that later releases must open.

python tests/frozen_results.py NUMBER
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
from support import FROZEN, VECTORS, save, weights

import rxhash

W, V = weights("w", "v", shape=(8, 8)).values()


def pair(actual, **options):
    return rxhash.diff({"w": W, "v": V}, {"v": V} | actual, **options)


def buffered(value):
    import torch

    module = torch.nn.Module()
    module.register_buffer("w", torch.tensor(W))
    module.register_buffer("table", torch.full((2,), value), persistent=False)
    return module


def quantized():
    scale = np.abs(W).max(1, keepdims=True) / 127
    actual = {"l.weight": np.rint(W / scale).astype(np.int8), "l.weight_scale": scale}
    return rxhash.diff({"l.weight": W}, actual, allow="quantized")


def merged(folder, size):
    a, b = W[:2], V[:, :2] * np.float32(size)
    factors = {"base_model.model.l.lora_A.weight": a, "base_model.model.l.lora_B.weight": b}
    save(folder / "adapter_model.safetensors", factors)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    return rxhash.diff({"l.weight": W}, {"l.weight": W + b @ a}, adapter=folder)


def fine_tune():
    base = weights(*(f"layers.{layer}.weight" for layer in range(6)))
    return rxhash.diff(base, {name: each * each for name, each in base.items()}, values=True)


def with_files(folder):
    for name, count in ("a", 1), ("b", 2):
        save(folder / name / "model.safetensors", {"w": W})
        (folder / name / "trainer_state.json").write_text(json.dumps({"global_step": count}))
        (folder / name / "README.md").write_text(name)
    return rxhash.diff(folder / "a", folder / "b")


def signed(folder, change):
    from signing_support import Signed

    model = Signed(folder)
    try:
        return model.verify(change(model.source))
    except rxhash.MismatchError as error:
        return error.diff


def tampered(source):
    (source / "sub" / "a.txt").write_text("b")
    save(source / "model.safetensors", weights("a", "b", "c", "d", seed=1))
    return source


def scanned(folder):
    save(folder / "model.safetensors", {"w": W * np.float32("nan"), "v": V, "zeros.weight": 0 * V})
    (folder / "README.md").write_text("A model")
    rxhash.digest(folder).save(folder / "manifest.json")
    return rxhash.scan(folder)


def results(scratch):
    def folder(name):
        (scratch / name).mkdir()
        return scratch / name

    return {
        "identical": pair({"w": W}),
        "missing": pair({}),
        "unexpected": pair({"w": W, "u": W + V}),
        "renamed": pair({"model.w": W}, allow="renamed"),
        "widened": pair({"w": W.astype(np.float64)}),
        "rounded": pair({"w": W.astype(np.float16)}),
        "reshaped": pair({"w": W.reshape(4, 16)}),
        "zeroed": pair({"w": np.zeros_like(W)}),
        "swapped": pair({"w": V.copy(), "v": W}),
        "reordered": pair({"w": W[::-1]}),
        "changed": pair({"w": np.where(W > 2, np.float32("nan"), W * V)}, values=True),
        "unchecked": merged(folder("unchecked"), 0),
        "buffer": rxhash.diff(buffered(1.0), buffered(2.0)),
        "extra": rxhash.diff({"w": W, "lr": 0.1}, {"w": W, "lr": 0.2}),
        "sliced": pair({"w": W[4:]}),
        "padded": pair({"w": np.pad(W, ((0, 4), (0, 0)))}),
        "repeated": pair({"w": np.tile(W, (2, 1))}),
        "permuted": pair({"w": W[:, ::-1]}),
        "scaled": pair({"w": W * 2}),
        "offset": pair({"w": W + 1}),
        "reinterpreted": pair({"w": W.view(np.int32)}),
        "truncated": pair({"w": (W.view(np.uint32) & 0xFFFF0000).view(np.float32)}),
        "quantized": quantized(),
        "merged": merged(folder("merged"), 1),
        "converted": rxhash.diff(VECTORS / "gguf/llama", VECTORS / "gguf/llama-bf16.gguf"),
        "fine-tune": fine_tune(),
        "files": with_files(folder("files")),
        "signed": signed(folder("signed"), lambda source: source),
        "signed tensors": signed(folder("tensors"), lambda source: source / "model.safetensors"),
        "signed and changed": signed(folder("changed"), tampered),
        "scan": scanned(folder("scan")),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        made = results(Path(scratch))
    (FROZEN / f"results-{sys.argv[1]}.pickle").write_bytes(pickle.dumps(made))
    shown = [
        f"{json.dumps(name)}: {json.dumps({'json': each.to_dict(), 'report': str(each)})}"
        for name, each in made.items()
    ]
    (FROZEN / f"results-{sys.argv[1]}.json").write_text("{\n" + ",\n".join(shown) + "\n}\n")
