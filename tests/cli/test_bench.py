"""`rxhash bench`. Nothing here judges a time."""

import json

import pytest
import torch
from support import ROOT, VECTORS, cli, python

from rxhash import MismatchError, _native
from rxhash._bench import gpu
from rxhash._bench.timing import Contender, race


def test_every_section_and_the_chart():
    output = cli("bench", "--json", "--seconds=0", "--threads=3").stdout
    names = {
        section["title"]: [row["name"] for row in section["rows"]]
        for section in json.loads(output)["sections"]
    }
    assert {
        "rxhash tree",
        "rxhash flat",
        "rxhash strict",
        "BLAKE3, pool",
        "hashlib pool",
        "usual checker",
    } <= set(names["In memory"])
    assert names["tree, by kernel"][:-1] == _native.kernels()
    assert names["tree, by thread count"][:-1] == ["threads=1", "threads=2", "threads=3"]
    assert python(ROOT / "benches" / "chart.py", input=output).stdout.count("<rect") == 1 + len(
        names["In memory"]
    )


def test_a_table_for_a_source():
    done = cli("bench", VECTORS / "mixed.safetensors", "--seconds=0")
    assert (done.returncode, "From a warm file" in done.stdout, "━" in done.stdout) == (0, True, True)


def test_a_wrong_digest_ends_the_race():
    with pytest.raises(MismatchError, match="cheat"):
        race({"cheat": Contender(lambda: "0" * 64, lambda digest: digest == "1" * 64)}, 1)


def test_the_gpu_contenders_agree_on_the_cpu():
    with pytest.warns(UserWarning, match="NVIDIA"):
        contenders, nbytes = gpu.contenders(1, torch.device("cpu"))
    assert (list(race(contenders, 1)), nbytes) == ([gpu.USUAL, gpu.PULLED], 4096 * 4096 * 2)
