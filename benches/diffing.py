"""A diff of two large checkpoints that differ in one tensor, and a check of a whole folder."""

import shutil
import tempfile
from pathlib import Path

from common import MODELS, ROUNDS, THREADS, model_folder, report, report_cost, title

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


if __name__ == "__main__":
    title(f"{MODELS[0]}, a copy with its config and tokenizer")
    with tempfile.TemporaryDirectory() as scratch:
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
