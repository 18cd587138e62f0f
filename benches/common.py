"""What the benchmark scripts share: the models, and one way to print a result."""

import json
import os
import struct
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

from rxhash._bench.timing import Timing, expected, machine

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-large-cnn")
THREADS = 2
ROUNDS = 9
RXHASH = str(Path(sys.executable).with_name("rxhash"))


def model_folder(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def tiny_tensors(count: int) -> Any:
    """A module for each tensor of 64 bytes, in layers of 20, as in an unfused MoE."""
    import torch

    def layer() -> torch.nn.Module:
        linears = (torch.nn.Linear(8, 4, bias=False, dtype=torch.bfloat16) for _ in range(20))
        return torch.nn.Sequential(OrderedDict((f"experts_{n}_proj", each) for n, each in enumerate(linears)))

    torch.manual_seed(0)
    return torch.nn.Sequential(
        OrderedDict(layers=torch.nn.Sequential(*(layer() for _ in range(count // 20))))
    )


def reference(tensors: dict[str, Any]) -> dict[str, str]:
    """The `tree` digests of torch tensors, by `hashlib`."""
    import torch

    return expected(
        {name: each.detach().cpu().view(torch.uint8).numpy() for name, each in tensors.items()}, "tree"
    )


def title(text: str) -> None:
    print(f"\n## {text}\n{machine()}", flush=True)


def report(
    work: str, ours: Timing, peer: Timing, peer_name: str, goal: float | None, nbytes: int = 0
) -> None:
    def figure(timing: Timing) -> str:
        rate = f"{nbytes / timing.median / 1e9:.2f} GB/s" if nbytes else f"{timing.median * 1000:.0f} ms"
        return f"{rate} ±{timing.spread:.0%}"

    ratio = peer.median / ours.median
    verdict = "" if goal is None else f", goal {goal}: {'met' if ratio >= goal else 'MISSED'}"
    print(f"{work:<34} {figure(ours):>16} = {ratio:5.2f} x {peer_name} ({figure(peer)}){verdict}", flush=True)


def report_cost(work: str, ours: Timing, base: Timing, base_name: str, goal: float | None) -> None:
    """For a target that is a most: how many times as long as the base the work takes."""
    ratio = ours.median / base.median
    verdict = "" if goal is None else f", goal {goal}: {'met' if ratio <= goal else 'MISSED'}"
    figure = f"{ours.median * 1000:.4g} ms ±{ours.spread:.0%}"
    print(
        f"{work:<34} {figure:>16} = {ratio:5.2f} x the time of {base_name} ({base.median * 1000:.4g} ms){verdict}",
        flush=True,
    )


def report_limit(work: str, value: float, limit: float, unit: str) -> None:
    print(
        f"{work:<34} {value:8.0f} {unit}, limit {limit}: {'met' if value < limit else 'MISSED'}", flush=True
    )


def write_header(path: Path, sizes: dict[str, int]) -> int:
    """Start a safetensors file of byte tensors, and return the length of the data that must follow."""
    header, end = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return end


def run_measured(code: str) -> tuple[str, float]:
    """Run Python code in a new process. Return its output, and its peak memory in MB since `start()`."""
    probe = """
def memory(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) * 1024e-6
def start():
    global base
    open("/proc/self/clear_refs", "w").write("5")
    base = memory("VmRSS")
base = 0
__import__("atexit").register(lambda: print(memory("VmHWM") - base))
"""
    done = subprocess.run([sys.executable, "-c", probe + code], capture_output=True, text=True, check=True)
    output, _, peak = done.stdout.strip().rpartition("\n")
    return output, float(peak)
