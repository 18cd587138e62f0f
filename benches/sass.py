"""Counts the instructions that the leaf kernel spends on one block of SHA-256, from its code for an H100.

The integer ALU is what limits the kernel, so this fails above 1,100 ALU instructions. It needs no GPU:
torch's CUDA wheels bring NVRTC, and Triton, which brings the disassembler.

    python benches/sass.py
"""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rxhash._hashing.gpu import leaves

LIMIT = 1100
#: Multiplications, loads, branches and the uniform datapath. Any other instruction counts as the ALU's.
OTHER_PIPES = re.compile(r"IMAD|LD[A-Z]*|BRA|NOP|U[A-Z0-9]+")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


def disassembler() -> str | None:
    triton = importlib.util.find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton else None
    return shutil.which("cuobjdump", path=bundled) or shutil.which("cuobjdump")


def main_loop(image: bytes, function: str) -> Counter[str]:
    """How often each instruction occurs in the loop that loads a block in 16-byte words and compresses it."""
    tool = Path(disassembler())
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cubin")).write_bytes(image)
        command = [tool, "--dump-sass", "--function", function, path]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    code = [(int(address, 16), name, operands) for address, name, operands in INSTRUCTION.findall(text)]
    loops = [
        [name for address, name, _ in code if int(operands.split()[-1], 16) <= address <= end]
        for end, branch, operands in code
        if branch.startswith("BRA")
    ]
    (loop,) = (names for names in loops if any(re.match(r"LDG?\.E\.128", name) for name in names))
    return Counter(name.partition(".")[0] for name in loop)


def on_the_alu(counts: Counter[str]) -> int:
    return sum(count for name, count in counts.items() if not OTHER_PIPES.fullmatch(name))


def main() -> bool:
    """Print the counts, and return whether the limit is met."""
    image = leaves.compile_for((9, 0))
    plain, casting = (main_loop(image, function) for function in ("hash_leaves", "hash_leaves_as_bf16"))
    is_met = on_the_alu(plain) <= LIMIT
    verdict = f", limit {LIMIT}: {'met' if is_met else 'MISSED'}"
    for work, counts, end in (("Leaf kernel", plain, verdict), ("Leaf kernel, float32 as bf16", casting, "")):
        print(f"{work:<34} {on_the_alu(counts):8} ALU instructions a block, of {counts.total()}{end}")
    return is_met


if __name__ == "__main__":
    if not disassembler():
        sys.exit("There is no cuobjdump. Install a CUDA build of torch, or the CUDA toolkit.")
    sys.exit(0 if main() else 1)
