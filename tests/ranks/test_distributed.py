"""Real processes on gloo."""

import json
import os
import pickle
import random
import subprocess
import sys
import time

import pytest
import rank_checks
import torch
import torch.distributed.checkpoint as dcp
import torchrun
from support import ROOT, cli, python, save_sharded, sparse_file, weights

from rxhash import FormatError, Manifest, digest, distributed


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    arrays = (
        weights("big", shape=(3001, 1009))
        | weights(*"abcdefg", shape=(211, 307))
        | weights("none", shape=(0,))
    )
    return save_sharded(tmp_path_factory.mktemp("ranks") / "stored", arrays)


@pytest.fixture(scope="module", params=[2, 3, 4])
def outcomes(request, stored):
    size, folder = request.param, stored.parent / str(request.param)
    folder.mkdir()
    processes = [
        subprocess.Popen([sys.executable, rank_checks.__file__, str(rank), str(size), folder])
        for rank in range(size)
    ]
    try:
        for process in processes:
            process.wait(400)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("name", [function.__name__ for function in rank_checks.SCENARIOS])
def test_on_every_rank(outcomes, name):
    results = [own.get(name, "not reached") for own in outcomes]
    assert set(results) == {"passed"}, "\n".join(results)


def test_torchrun(stored, tmp_path):
    done = python(
        torchrun.__file__, "-m", "rxhash", "hash", "--distributed", stored, "-o", tmp_path / "m.json"
    )
    assert done.stdout == f"{digest(stored)}  {stored}\n", done.stderr
    assert Manifest.load(tmp_path / "m.json").tensors == digest(stored).tensors


def test_a_rank_that_is_killed_gives_an_error(tmp_path):
    path = sparse_file(tmp_path / "m.safetensors", 1 << 32)
    store = torchrun.loopback_store()
    env = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [sys.executable, "-m", "rxhash", "hash", "--distributed", path]
    first, second = (
        subprocess.Popen(
            command, env=env | {"RANK": rank}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    )
    with first, second:
        try:
            with open(f"/proc/{second.pid}/io") as counters:
                while int(counters.read().split()[1]) < 300e6:  # Until it is well into its share.
                    counters.seek(0)
                    time.sleep(0.005)
            second.kill()
            output, errors = first.communicate(timeout=120)
        finally:
            first.kill()
            second.kill()
    assert (first.returncode, output, "stopped answering" in errors) == (2, "", True)


def test_without_a_group(stored):
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.digest(stored)
    assert "torchrun" in cli("hash", "--distributed", stored).stderr


def test_the_example():
    done = python(ROOT / "examples" / "sharded_sync.py")
    assert done.returncode == 0, done.stderr
    assert "IDENTICAL" in done.stdout
    assert "2 swapped" in done.stdout


@pytest.fixture
def checkpoint(tmp_path):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"w": torch.arange(12.0).view(3, 4), "step": 3}, checkpoint_id=tmp_path)
    return tmp_path


def test_checkpoint_metadata_never_runs_code(checkpoint):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(checkpoint / "ran"),)

    (checkpoint / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(FormatError, match=r"mkdir.*allow-list"):
        digest(checkpoint)
    assert not (checkpoint / "ran").exists()


def test_a_damaged_checkpoint_gives_its_digest_or_a_clear_error(checkpoint):
    content, rng, refused = (checkpoint / ".metadata").read_bytes(), random.Random(0), 0
    expected = digest(torch.arange(12.0).view(3, 4)).tensors[""].digest
    for _ in range(600):
        at = rng.randrange(len(content))
        (checkpoint / ".metadata").write_bytes(content[:at] + rng.randbytes(1) + content[at + 1 :])
        try:
            assert [tensor.digest for tensor in digest(checkpoint).tensors.values()] == [expected]
        except FormatError:
            refused += 1
    assert refused > 300
    (checkpoint / ".metadata").write_bytes(content)
    os.truncate(checkpoint / "__0_0.distcp", 100)
    with pytest.raises(FormatError, match="truncated"):
        digest(checkpoint)
    (checkpoint / ".metadata").unlink()
    with pytest.raises(FormatError, match=r"lacks '\.metadata'"):
        digest(checkpoint)
