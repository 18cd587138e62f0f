"""Helpers that the tests share. The reference digests come from the docs, not from rxhash."""

import io
import json
import os
import re
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
VECTORS = ROOT / "tests" / "vectors"
FROZEN = ROOT / "tests" / "frozen"
PUBLIC_DATA = ROOT.parent / "shared" / "data"
#: A PYTHONPATH for the processes that run a test's file without pytest.
TESTS_ON_PATH = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
EXPECTED = json.loads((VECTORS / "expected.json").read_text())
SCHEMES = ("tree", "flat", "strict")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


reference = {}
exec(code_blocks("docs/reference/digests.md")[0], reference)
tensor_digest, aggregate = reference["tensor_digest"], reference["aggregate"]


def reference_digest(scheme, arrays):
    tensors = {}
    for name, array in arrays.items():
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        tensors[name] = dtype, array.shape, tensor_digest(scheme, data, name, array.dtype.name, array.shape)
    return aggregate(scheme, tensors)


def weights(*names, seed=0, shape=(4, 6)):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name in names or ("a", "b", "c")}


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, stop, dtype="U8", shape=None):
    return {
        "dtype": dtype,
        "shape": [stop - start] if shape is None else shape,
        "data_offsets": [start, stop],
    }


def sparse_file(path, size):
    """A safetensors file with one tensor of zeros, which takes no space on disk."""
    path.write_bytes(raw_file({"w": entry(0, size)}))
    os.truncate(path, path.stat().st_size + size)
    return path


def save(path, arrays, **options):
    from safetensors.numpy import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(arrays, path, **options)
    return path


def finish_gguf(writer):
    """Writes all that was added to a `gguf.GGUFWriter`, and closes it."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_sharded(folder, arrays, count=2, stem="model", index="model.safetensors.index.json"):
    weight_map = {}
    for number in range(count):
        file = f"{stem}-{number + 1:05}-of-{count:05}.safetensors"
        names = list(arrays)[number::count]
        save(folder / file, {name: arrays[name] for name in names})
        weight_map |= dict.fromkeys(names, file)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def python(*arguments, env=None, text=True, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=text, env=os.environ | (env or {}), **options)


def cli(*arguments, **options):
    return python("-m", "rxhash", *arguments, **options)


def extra_memory(setup, work):
    """The peak memory in MB that `work` adds in a new process. Linux only."""
    code = f"""
def memory(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) / 1000
{setup}
open("/proc/self/clear_refs", "w").write("5")
before = memory("VmRSS")
{work}
print(memory("VmHWM") - before)
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


def kinds(result):
    return {finding.name: finding.kind for finding in result.findings}


def tar_of(files, mode="w", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class Pipe:
    """A stream that can't seek, and gives few bytes at a time."""

    def __init__(self, content, most=70_001):
        self.file, self.most = io.BytesIO(content), most

    def read(self, size):
        return self.file.read(min(size, self.most))
