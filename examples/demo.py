"""Digest a real model, train on two sharded ranks, catch a broken resume, and fail a release."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import rxhash

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def command(*arguments: str, status: int) -> None:
    print(f"\n$ rxhash {shlex.join(arguments)}", flush=True)
    if subprocess.call([sys.executable, "-m", "rxhash", *arguments]) != status:
        sys.exit(f"That should have exited with {status}.")


def fetch(folder: str) -> None:
    try:
        cached = snapshot_download(MODEL, allow_patterns=["model.safetensors", "config.json"])
    except OSError:
        print(f"1. {MODEL} can't be downloaded, so a random model stands in for it.")
        transformers.BertModel(transformers.BertConfig(num_hidden_layers=1)).save_pretrained(folder)
        return
    print(f"1. The digest of {MODEL}")
    Path(folder).mkdir()
    for name in "model.safetensors", "config.json":
        shutil.copyfile(Path(cached, name), Path(folder, name))


def show_speed(folder: str) -> None:
    tensors = {name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()}

    def speed(work: Callable[[], object]) -> str:
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        return f"{sum(each.nbytes for each in tensors.values()) / min(seconds) / 1e9:.1f} GB/s"

    def by_hashlib() -> dict[str, str]:
        return {name: hashlib.sha256(each.numpy()).hexdigest() for name, each in tensors.items()}

    plain = rxhash.digest(tensors, scheme="flat").tensors
    assert {name: each.digest for name, each in plain.items()} == by_hashlib()
    assert rxhash.digest(tensors) == rxhash.digest(folder)
    print(f"\n{rxhash.digest(tensors)}, in memory and on disk")
    print(f"rxhash: {speed(lambda: rxhash.digest(tensors))}. A loop over hashlib: {speed(by_hashlib)}.")


def train(log: str, start: int = 0, restores_optimizer: bool = True) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 2))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    if start:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(
            {"model": weights} | ({"optimizer": moments} if restores_optimizer else {}),
            checkpoint_id="step-2",
        )
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    with rxhash.watch(model, optimizer, log=log, start=start, trace=True):
        for step in range(start + 1, 5):
            model(torch.full((4, 64), step + dist.get_rank() / 2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                weights, moments = get_state_dict(model, optimizer)
                dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="step-2")


def on_rank(rank: int) -> None:
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", Path("ranks").absolute().as_uri(), rank=rank, world_size=2)
    train("run.jsonl")
    train("resumed.jsonl", start=2)
    train("careless.jsonl", start=2, restores_optimizer=False)
    dist.destroy_process_group()


def main() -> None:
    fetch("tested")
    show_speed("tested")
    print("\n2. A run on two FSDP2 ranks, its checkpoint, and a resume from that", flush=True)
    torch.multiprocessing.spawn(on_rank, nprocs=2)
    command("verify", "step-2", "--against", "run.jsonl", status=0)
    command("log", "run.jsonl", "resumed.jsonl", status=0)
    print("\n3. A resume that forgets the optimizer")
    command("log", "run.jsonl", "careless.jsonl", status=1)
    print("\n4. A release with the right weights and a wrong setting")
    config = Path(shutil.copytree("tested", "release"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    command("verify", "release", "--against", "tested", status=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
