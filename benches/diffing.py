"""Comparisons of a model, its folder, and checkpoints that differ in one tensor or in all."""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from common import MODELS, ROUNDS, THREADS, model_folder, reference, report, report_cost, title
from safetensors.torch import load_file, save_file

import rxhash
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def compare(original: str, copy: str, name: str, offset: int) -> None:
    shutil.copyfile(original, copy)
    with open(copy, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    checks = [timing.lists(timing.expected(timing.mapped(path), "tree")) for path in (original, copy)]
    both = Contender(
        lambda: [rxhash.digest(path, threads=THREADS) for path in (original, copy)],
        lambda manifests: all(check(each) for check, each in zip(checks, manifests, strict=True)),
    )
    diff = Contender(
        lambda: rxhash.diff(original, copy, threads=THREADS),
        lambda result: [(f.kind, f.name) for f in result.findings] == [("changed", name)],
    )
    times = race({"both": both, "diff": diff}, ROUNDS)
    report(name[-34:], times["diff"], times["both"], "digesting both", round(1 / 1.2, 3))


def whole_folder(scratch: str) -> None:
    original = model_folder(MODELS[0])
    copy = Path(shutil.copytree(original, f"{scratch}/copy"))
    digest = str(rxhash.digest(original))

    def check(name: str, has_settings: bool) -> Contender:
        return Contender(
            lambda: rxhash.verify(copy / name, against=original / name, threads=THREADS),
            lambda result: (
                result.to_dict()["actual"] == digest
                and result._summary.context.compared_settings == has_settings
            ),
        )

    times = race({"weights": check("model.safetensors", False), "folder": check("", True)}, 3 * ROUNDS)
    report_cost("verify of the folder", times["folder"], times["weights"], "its weights", 1.15)


def with_itself_and_another(scratch: str) -> None:
    folder = model_folder(MODELS[0])
    path = folder / "model.safetensors"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    for name, parameter in model.named_parameters():
        parameter.data = tensors[name]  # As it is loaded, it is a mapping of the very file.
    torch.manual_seed(0)
    tuned = f"{scratch}/tuned.safetensors"
    save_file({name: each * (1 + 0.02 * torch.randn_like(each)) for name, each in tensors.items()}, tuned)
    digest = rxhash.digest(path)

    def differing(values: bool) -> Contender:
        return Contender(
            lambda: rxhash.diff(path, tuned, values=values, threads=THREADS),
            lambda found: [each.kind for each in found.findings] == ["changed"] * len(tensors),
        )

    contenders = {
        "base": timing.ours(tensors, reference(tensors), threads=THREADS),
        "verify(model, against=folder)": Contender(
            lambda: rxhash.verify(model, against=folder, threads=THREADS),
            lambda result: result.to_dict()["actual"] == str(digest),
        ),
        "diff of files that all differ": differing(False),
        "with values": differing(True),
    }
    times = race(contenders, 2 * ROUNDS)
    for work, goal in zip(list(contenders)[1:], (1.8, 3.3, 5), strict=True):
        report_cost(work, times[work], times["base"], "one digest", goal)


if __name__ == "__main__":
    title(f"{MODELS[0]}, a copy with its config and tokenizer")
    with tempfile.TemporaryDirectory() as scratch:
        with_itself_and_another(scratch)
        whole_folder(scratch)
    title(f"{MODELS[1]}, one bit flipped in its largest tensor or in a typical one")
    path = str(model_folder(MODELS[1]) / "model.safetensors")
    arrays = timing.mapped(path)
    start = (
        min(array.ctypes.data for array in arrays.values())
        - Path(path).stat().st_size
        + sum(a.nbytes for a in arrays.values())
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in (max(arrays, key=lambda name: arrays[name].nbytes), "model.encoder.layers.5.fc1.weight"):
            compare(
                path,
                f"{scratch}/copy.safetensors",
                name,
                arrays[name].ctypes.data - start + arrays[name].nbytes // 2,
            )
