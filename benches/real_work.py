"""The paths that real work takes, each against the digest of the same model's bf16 tensors in memory."""

import functools
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from common import MODELS, ROUNDS, RXHASH, THREADS, model_folder, report, report_cost, run_measured, title

import rxhash
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race
from rxhash._frameworks.walk import flatten
from rxhash._hashing.statistics import survey
from rxhash._hashing.workers import Workers

PATH = model_folder(MODELS[0]) / "model.safetensors"
WEIGHTS = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(PATH).items()}


def tree_of(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    return timing.expected(
        {name: t.contiguous().view(torch.uint8).numpy() for name, t in tensors.items()}, "tree"
    )


TREE = tree_of(WEIGHTS)
ours = functools.partial(timing.ours, threads=THREADS)


def against_the_base(rows: dict[str, tuple[Contender, float | None]]) -> None:
    times = race({"base": ours(WEIGHTS, TREE)} | {name: row[0] for name, row in rows.items()}, ROUNDS)
    for name, (_, goal) in rows.items():
        report_cost(name, times[name], times["base"], "the base", goal)


def in_memory(folder: Path) -> None:
    def tapped() -> rxhash.Manifest:
        for _ in (passing := rxhash.tap(WEIGHTS.items(), threads=THREADS)):
            pass
        return passing.manifest

    wide = {name: tensor.float() for name, tensor in WEIGHTS.items()}
    turned = {name: tensor.t() for name, tensor in WEIGHTS.items()}
    by_column = {name: tensor.t().contiguous().t() for name, tensor in WEIGHTS.items()}
    safetensors.torch.save_file(wide, folder / "wide.safetensors")
    sent = Contender(lambda: rxhash.digest(iter(WEIGHTS.items()), threads=THREADS), timing.lists(TREE))
    against_the_base(
        {
            "float32 as bf16, torch": (ours(wide, TREE, cast="bf16"), 1.5),
            "float32 as bf16, NumPy": (ours({k: t.numpy() for k, t in wide.items()}, TREE, cast="bf16"), 1.5),
            "float32 as bf16, a file": (ours(folder / "wide.safetensors", TREE, cast="bf16"), 2.2),
            "Transposed views": (ours(turned, tree_of(turned)), 2.5),
            "Column-major copies": (ours(by_column, TREE), 2.5),
            "An iterable of pairs": (sent, 1.5),
            "tap": (Contender(tapped, timing.lists(TREE)), 1.5),
        }
    )


def files(folder: Path) -> None:
    torch.save(WEIGHTS, folder / "model.pt")
    dcp.save(WEIGHTS, checkpoint_id=folder / "dcp", no_dist=True)
    against_the_base(
        {
            "A safetensors file": (ours(PATH, TREE), None),
            "A torch.save file": (ours(folder / "model.pt", TREE), 1.7),
            "A distributed checkpoint": (ours(folder / "dcp", TREE), 2.2),
        }
    )

    def command(line: str) -> Contender:
        run = functools.partial(subprocess.check_output, line, shell=True, text=True)
        return Contender(run, lambda out: all(digest in out for digest in TREE.values()))

    line = f"{RXHASH} hash --tensors --threads {THREADS}"
    times = race({"pipe": command(f"cat {PATH} | {line} -"), "file": command(f"{line} {PATH}")}, ROUNDS)
    report_cost("rxhash hash - from a pipe", times["pipe"], times["file"], "the file", 1.5)


def values(folder: Path) -> None:
    torch.manual_seed(0)
    tuned = {name: (t.float() + 0.02 * torch.randn(t.shape)).bfloat16() for name, t in WEIGHTS.items()}
    exact = {
        name: (int((t != tuned[name]).sum()), float((t.double() - tuned[name].double()).abs().max()))
        for name, t in WEIGHTS.items()
    }

    def are_changed(result: rxhash.Diff) -> bool:
        return {f.name: f.kind for f in result.findings} == dict.fromkeys(WEIGHTS, "changed")

    def are_measured(result: rxhash.Diff) -> bool:
        return {f.name: (f.values["differing"], f.values["max_abs"]) for f in result.findings} == exact

    flawed = WEIGHTS | {"nan": torch.full((3,), torch.nan)}
    counts = [(int(t.isnan().sum()), int((t == 0).sum())) for t in flawed.values()]
    counting = Contender(
        lambda: survey(flatten(flawed, "").tensors, Workers(THREADS)),
        lambda found: [(each.nan, each.zeros) for each in found] == counts,
    )
    twin = min((name for name, t in WEIGHTS.items() if t.ndim == 2), key=lambda name: WEIGHTS[name].numel())
    planted = flawed | {"twin": WEIGHTS[twin].clone()}
    zeros = {name: int((t == 0).sum()) for name, t in planted.items()}

    def are_found(result: rxhash.Scan) -> bool:
        copies = [(note["name"], note["other"]) for note in result.to_dict()["notes"]]
        counted = {name: each.zeros for name, each in result.tensors.items()}
        return ([each.name for each in result.problems], copies, counted) == (
            ["nan"],
            [("twin", twin)],
            zeros,
        )

    scan = functools.partial(rxhash.scan, threads=THREADS)
    diff = functools.partial(rxhash.diff, WEIGHTS, tuned, threads=THREADS)
    against_the_base(
        {
            "diff, all tensors differ": (Contender(diff, are_changed), 3),
            "The same with values=True": (Contender(functools.partial(diff, values=True), are_measured), 5),
            "Counting NaNs": (counting, 1),
            "scan": (Contender(lambda: scan(planted), are_found), 1),
            "scan of an iterable": (Contender(lambda: scan(iter(planted.items())), are_found), None),
        }
    )
    rng = np.random.default_rng(0)
    tiny = [{f"w{n}": rng.standard_normal(4, np.float32) for n in range(5000)} for _ in range(2)]
    each = Contender(lambda: rxhash.diff(*tiny), lambda result: len(result.findings) == 5000)
    print(
        f"diff, each tensor of 16 bytes      {race({'': each}, 5)[''].median / 5000 * 1e6:8.0f} us, goal 75"
    )


def small(folder: Path) -> None:
    data = np.random.default_rng(0).bytes(20_000 * 4096)
    buffers = [data[at : at + 4096] for at in range(0, len(data), 4096)]
    loop = lambda: [hashlib.sha256(each).hexdigest() for each in buffers]  # noqa: E731
    is_right = timing.equals(loop())
    many = Contender(lambda: rxhash.sha256_many(buffers), is_right)
    times = race({"loop": Contender(loop, is_right), "many": many}, ROUNDS)
    report("sha256_many, 20,000 of 4 KiB", times["many"], times["loop"], "a hashlib loop", 3)
    array = np.frombuffer(buffers[0], np.float32).copy()
    tensor, tree = torch.from_numpy(array), timing.expected({"": array}, "tree")

    def repeated(call, is_right) -> Contender:
        def run():
            for _ in range(1999):
                call()
            return call()

        return Contender(run, is_right)

    for kind, value, plain in (
        ("array", array, lambda: hashlib.sha256(array).hexdigest()),
        ("tensor", tensor, lambda: hashlib.sha256(tensor.numpy()).hexdigest()),
    ):
        contenders = {
            "hashlib": repeated(plain, timing.equals(hashlib.sha256(buffers[0]).hexdigest())),
            "digest": repeated(functools.partial(rxhash.digest, value), timing.lists(tree)),
            "tensor_digest": repeated(
                functools.partial(rxhash.tensor_digest, value), timing.equals(tree[""])
            ),
        }
        times = race(contenders, ROUNDS)
        for name, goal in (("digest", 6), ("tensor_digest", 1.5)):
            report_cost(f"{name}, 2,000 of a 4 KiB {kind}", times[name], times["hashlib"], "hashlib", goal)

    def from_file(new) -> str:
        with open(PATH, "rb") as file:
            return hashlib.file_digest(file, new).hexdigest()

    whole = {"": np.fromfile(PATH, np.uint8)}
    contenders = {
        new: Contender(functools.partial(from_file, new), timing.equals(timing.expected(whole, scheme)[""]))
        for new, scheme in ((rxhash.Hasher, "tree"), ("sha256", "flat"))
    }
    times = race(contenders, ROUNDS)
    report("Hasher in file_digest", times[rxhash.Hasher], times["sha256"], "sha256", None, whole[""].nbytes)


def parity(folder: Path) -> None:
    setup = (
        "import numpy as np; from rxhash import parity; a = np.random.default_rng(0).random(20_000_000, 'f4')"
    )
    output, peak = run_measured(
        f"{setup}; b = a * 2; start(); print(parity.parity_errors(a, b)['max_abs'] == a.max())"
    )
    assert output == "True"
    print(f"Extra memory, parity of 2 x 80 MB  {peak:8.0f} MB, goal 160")


if __name__ == "__main__":
    title(f"{MODELS[0]}. The base is the digest of its bf16 tensors in memory")
    with tempfile.TemporaryDirectory() as scratch:
        for part in (in_memory, files, values, small, parity):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(scratch))
