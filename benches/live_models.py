"""Live torch models against the usual checker, and the cost of `watch`."""

import hashlib
import logging
import tempfile
import time
from pathlib import Path

import torch
from common import (
    MODELS,
    ROUNDS,
    THREADS,
    model_folder,
    report,
    report_cost,
    report_limit,
    run_measured,
    title,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import rxhash
from rxhash._bench import timing
from rxhash._bench.timing import Contender, Timing, race
from rxhash._watch.compare import compare as compare_logs


def usual_checker(model: torch.nn.Module) -> dict[str, str]:
    digests = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor = tensor.detach().cpu().contiguous()
        tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bfloat16 else tensor
        digests[name] = hashlib.sha256(tensor.numpy().tobytes()).hexdigest()
    return digests


def compare(model: torch.nn.Module, goals: tuple[float, float | None]) -> None:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    arrays = {name: tensor.detach().reshape(-1).view(torch.uint8).numpy() for name, tensor in tensors.items()}
    saved = model.state_dict()
    tree = {name: digest for name, digest in timing.expected(arrays, "tree").items() if name in saved}
    strict = {
        name: hashlib.sha256(f"{name}{t.dtype}{tuple(t.shape)}".encode() + arrays[name].tobytes()).hexdigest()
        for name, t in tensors.items()
    }
    contenders = {
        "usual": Contender(lambda: usual_checker(model), timing.equals(timing.expected(arrays, "flat"))),
        "digest(model)": timing.ours(model, tree, threads=THREADS),
        "checksum()": Contender(
            rxhash.StrictWeightChecker(model).checksum, lambda got: got["checksums"] == strict
        ),
    }
    times, nbytes = race(contenders, ROUNDS), sum(array.nbytes for array in arrays.values())
    for name, goal in zip(("digest(model)", "checksum()"), goals, strict=True):
        report(name, times[name], times["usual"], "the usual checker", goal, nbytes if nbytes > 1e8 else 0)


def transposed() -> None:
    code = "import torch; from rxhash import digest; x = torch.rand(16384, 16384).T; start(); print(digest(x).digest)"
    output, peak = run_measured(f"import torch; torch.manual_seed(0); {code}")
    torch.manual_seed(0)
    assert output == rxhash.digest(torch.rand(16384, 16384).T.contiguous()).digest
    report_limit("Extra memory, transposed 1 GiB", peak, 256, "MB")


def watching() -> None:
    model = AutoModelForCausalLM.from_pretrained(model_folder(MODELS[0]), dtype=torch.float32)
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randint(40_000, (1, 128))
    times = {mode: Timing([]) for mode in ("off", "on", "background")}
    for _ in range(3):
        for mode, timed in times.items():
            handle = (
                None if mode == "off" else rxhash.watch(model, optimizer, background=mode == "background")
            )
            for step in range(4):
                start = time.perf_counter()
                model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step:  # The first step has no earlier record to overlap with.
                    timed.seconds.append(time.perf_counter() - start)
            if handle:
                assert handle.latest == rxhash.digest(model)
                handle.close()
    for mode in ("on", "background"):
        report(f"Step, watch {mode}", times[mode], times["off"], "watch off", None)


def tracing(folder: Path) -> None:
    tokens = torch.randint(40_000, (1, 128))
    times, digests = {mode: Timing([]) for mode in ("off", "on", "traced")}, set()
    for turn in range(2):
        for mode, timed in times.items():
            model = AutoModelForCausalLM.from_pretrained(model_folder(MODELS[0]), dtype=torch.float32).train()
            optimizer, log = torch.optim.AdamW(model.parameters(), lr=1e-5), folder / f"{mode}-{turn}"
            handle = (
                None if mode == "off" else rxhash.watch(model, optimizer, log=log, trace=mode == "traced")
            )
            for step in range(4):
                start = time.perf_counter()
                model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step:  # The first step also allocates the optimizer's state.
                    timed.seconds.append(time.perf_counter() - start)
            digests.add(rxhash.digest(model).digest)
            if handle:
                digests.add(handle.latest.digest)
                handle.close()
    result = compare_logs(folder / "traced-0", folder / "traced-1")
    assert (len(digests), result.step, result.traced) == (1, None, 4)
    report_cost("AdamW step, traced", times["traced"], times["on"], "trace=False", 1.3)
    report_cost("AdamW step, traced", times["traced"], times["off"], "watch off", None)


if __name__ == "__main__":
    logging.getLogger("rxhash").setLevel(logging.ERROR)
    for name, loader in zip(MODELS, (AutoModelForCausalLM, AutoModelForSeq2SeqLM), strict=True):
        title(name)
        compare(loader.from_pretrained(model_folder(name)), (3.6, 3.2))
    title("20,000 small tensors: 10,000 of Linear(32, 32)")
    compare(torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(10_000))), (1.5, 1.5))
    title("Memory, and SmolLM2 in float32 trained on 128 tokens a step")
    transposed()
    watching()
    with tempfile.TemporaryDirectory() as logs:
        tracing(Path(logs))
