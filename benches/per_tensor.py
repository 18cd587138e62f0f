"""The fixed cost of a tensor, which is nearly all of the time once a GPU or many ranks do the hashing."""

import itertools
import json
import tempfile
from pathlib import Path

import torch
import transformers
from common import ROUNDS, THREADS, reference, report_cost, tiny_tensors, title

import rxhash
from rxhash import _native
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def listing(model: torch.nn.Module) -> Contender:
    return Contender(model.state_dict, bool)


def modules() -> None:
    model = tiny_tensors(2000)
    state = model.state_dict()
    kept = {name: each.half() for name, each in state.items() if ".7." not in name}
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=80, num_attention_heads=2
    )
    llama = transformers.LlamaForCausalLM(config)
    cases = [
        ("digest of 2,000 tiny tensors", model, {}, state, 0.7),
        ("with cast= and exclude=", model, {"cast": "f16", "exclude": "*.7.*"}, kept, 1),
        ("digest of a 723-tensor Llama", llama, {}, llama.state_dict(), 1),
    ]
    for work, module, options, expected, goal in cases:
        ours = Contender(lambda m=module, o=options: rxhash.digest(m, **o), timing.lists(reference(expected)))
        times = race({"ours": ours, "base": listing(module)}, 5 * ROUNDS)
        report_cost(work, times["ours"], times["base"], "state_dict()", goal)


def watching(folder: Path) -> None:
    """The optimizer has no gradients, and holds one parameter, so that its own step takes no time."""
    model = tiny_tensors(2000)
    for work, options, goal in ("A watch step", {}, 1.1), ("with log=", {"log": folder / "log"}, None):
        model.requires_grad_(False)
        optimizer = torch.optim.SGD([next(model.parameters()).requires_grad_()])

        def move() -> None:
            torch._foreach_neg_([each.data for each in model.parameters()])

        with rxhash.watch(model, optimizer, **options) as watch:
            torch._foreach_mul_([each.data for each in model.parameters()], 2)
            step = Contender(
                lambda optimizer=optimizer, watch=watch: (optimizer.step(), watch.latest)[1],
                lambda manifest: timing.lists(reference(model.state_dict()))(manifest),
                move,
            )
            times = race({"ours": step, "base": listing(model)}, 2 * ROUNDS)
        report_cost(f"{work}, in which all moved", times["ours"], times["base"], "state_dict()", goal)


def stream(label: str, sizes: list[int], count: int) -> None:
    """The tensors are views of 768 MB, so they come from DRAM."""
    memory = torch.empty(768 << 17, dtype=torch.int64).random_().view(torch.uint8)
    tensors = {}
    at = 0
    for number, size in zip(range(count), itertools.cycle(sizes)):
        tensors[f"model.layers.{number // 768}.mlp.experts.{number % 768}.weight"] = memory[at : at + size]
        at += -(-size // 64) * 64
    spans = [(each.data_ptr(), each.nbytes) for each in tensors.values()]

    def tapped() -> rxhash.Manifest:
        sent = rxhash.tap(tensors.items(), threads=THREADS)
        for _ in sent:
            pass
        return sent.manifest

    core = Contender(lambda: _native.leaves(spans, (THREADS, None)), bool)
    times = race({"ours": Contender(tapped, timing.lists(reference(tensors))), "core": core}, ROUNDS)
    report_cost(f"tap of {label}", times["ours"], times["core"], "the core alone", 1.4)


def manifests(folder: Path) -> None:
    tensors = {
        f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.weight": torch.randn(2, 4) for n in range(100_000)
    }
    manifest = rxhash.digest(tensors)
    assert timing.lists(reference(tensors))(manifest)
    changed = list(tensors)[777]
    tensors[changed] += 1
    paths = folder / "first.json", folder / "second.json"
    manifest.save(paths[0])
    rxhash.digest(tensors).save(paths[1])
    text = paths[0].read_text()
    data = json.loads(text)
    del tensors
    loaded: list[rxhash.Manifest] = []

    def load_both() -> None:
        loaded[:] = map(rxhash.Manifest.load, paths)

    contenders = {
        "json.dumps": Contender(lambda: json.dumps(data), bool),
        "json.loads": Contender(lambda: json.loads(text), bool),
        "save": Contender(
            lambda: manifest.save(paths[0]), lambda _: json.loads(paths[0].read_text()) == data
        ),
        "load": Contender(lambda: rxhash.Manifest.load(paths[0]), timing.equals(manifest)),
        "diff": Contender(
            lambda: rxhash.diff(*loaded),
            lambda found: [each.name for each in found.findings] == [changed],
            load_both,
        ),
    }
    times = race(contenders, 5)
    for work, base in ("save", "json.dumps"), ("load", "json.loads"), ("diff", "json.loads"):
        report_cost(f"{work} of 100,000 tensors", times[work], times[base], base, 1)


if __name__ == "__main__":
    title("Many tensors")
    with tempfile.TemporaryDirectory() as scratch:
        modules()
        watching(Path(scratch))
        manifests(Path(scratch))
    stream("128 KiB experts", [128 << 10], 6000)
    stream("384 KiB ones with scales", [384 << 10, 96], 4000)
    stream("3 MiB ones with scales", [3 << 20, 768], 500)
