"""Digest a small model, flip one bit in a copy, and have rxhash name the tensor."""

import json
import os
import random
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def fetch(path: Path) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(MODEL, "model.safetensors"), path)
        print(f"The model is {MODEL}.")
    except Exception as error:
        print(f"{MODEL} can't be downloaded ({type(error).__name__}), so the model is generated.")
        size, count = 512 * 512 * 2, 24
        header = {
            f"layers.{n}.weight": {
                "dtype": "BF16",
                "shape": [512, 512],
                "data_offsets": [n * size, (n + 1) * size],
            }
            for n in range(count)
        }
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + random.Random(0).randbytes(count * size))


def rxhash(*arguments: str, folder: Path, status: int) -> None:
    print(f"\n$ rxhash {shlex.join(arguments)}", flush=True)
    if subprocess.call([sys.executable, "-m", "rxhash", *arguments], cwd=folder) != status:
        sys.exit(f"That should have exited with {status}.")


def main(folder: Path) -> None:
    fetch(folder / "model.safetensors")
    rxhash("--version", folder=folder, status=0)
    rxhash("hash", "model.safetensors", "-o", "model.json", folder=folder, status=0)
    rxhash("verify", "model.safetensors", "--against", "model.json", folder=folder, status=0)
    data = bytearray((folder / "model.safetensors").read_bytes())
    position = len(data) * 3 // 4
    data[position] ^= 1
    (folder / "copy.safetensors").write_bytes(data)
    print(f"\nIn a copy, one bit of byte {position:,} is now flipped.")
    rxhash("verify", "copy.safetensors", "--against", "model.json", folder=folder, status=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
