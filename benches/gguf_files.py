"""A GGUF file against a safetensors file of the same tensors, and against llama.cpp's own hasher."""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from common import MODELS, ROUNDS, RXHASH, THREADS, model_folder, report, report_cost, title

from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def write_gguf(folder: Path, arrays: dict[str, np.ndarray], path: Path) -> None:
    """The vocabulary goes in too, because it is most of a real file's header."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(list(tokenizer["vocab"]))
    writer.add_token_types([1] * len(tokenizer["vocab"]))
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["merges"]]
    )
    for name, array in arrays.items():
        writer.add_tensor(name, array.view(np.int8))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def command(digests: dict[str, str], *line: object) -> Contender:
    return Contender(
        lambda: subprocess.check_output(list(map(str, line)), text=True),
        lambda output: all(digest in output for digest in digests.values()),
    )


def measure(folder: Path, scratch: Path) -> None:
    original, path = scratch / "model.safetensors", scratch / "model.gguf"
    # Both files are written anew to one disk, so that the page cache holds them alike.
    original.write_bytes((folder / "model.safetensors").read_bytes())
    arrays = timing.mapped(str(original))
    write_gguf(folder, arrays, path)
    digests = {scheme: timing.expected(arrays, scheme) for scheme in ("tree", "flat")}
    for scheme, expected in digests.items():
        contenders = {
            each: timing.ours(each, expected, threads=THREADS, scheme=scheme) for each in (original, path)
        }
        times = race(contenders, ROUNDS)
        report_cost(f"GGUF, {scheme}", times[path], times[original], "safetensors", 1.2)
    contenders = {
        scheme: command(expected, RXHASH, "hash", "--tensors", "--threads", THREADS, "--scheme", scheme, path)
        for scheme, expected in digests.items()
    }
    times = race(contenders | {"theirs": command(digests["flat"], "llama-gguf-hash", "--sha256", path)}, 3)
    for scheme in digests:
        report(f"rxhash hash, {scheme}", times[scheme], times["theirs"], "llama-gguf-hash", 5)


if __name__ == "__main__":
    for model in MODELS:
        title(model)
        with tempfile.TemporaryDirectory() as scratch:
            measure(model_folder(model), Path(scratch))
