"""The weight checker on weights that are mapped from a file."""

import sys
from pathlib import Path

import numpy as np
import pytest

import rxhash


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's memory maps.")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r+", "r", "c"])
def test_scrambling_never_writes_to_a_mapped_file(tmp_path: Path, mode: str) -> None:
    torch = pytest.importorskip("torch")
    np.save(tmp_path / "w.npy", np.ones((4, 4), "f4"))
    model = torch.nn.Linear(4, 4).share_memory()
    model.weight = torch.nn.Parameter(torch.from_numpy(np.load(tmp_path / "w.npy", mmap_mode=mode)))
    checker = rxhash.StrictWeightChecker(model, scramble=True)
    checker.run("snapshot")
    if mode != "c":
        with pytest.raises(rxhash.FormatError, match="'weight' is mapped from the file"):
            checker.run("reset_tensors")
    else:
        checker.run("reset_tensors")
    assert checker.run("compare")["matched"] == (mode != "c")
    assert (np.load(tmp_path / "w.npy") == 1).all()
