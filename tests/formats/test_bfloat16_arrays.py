"""bfloat16 from JAX and MLX, for which NumPy has no dtype."""

import numpy as np
import pytest
import torch
from support import SCHEMES, VECTORS

from rxhash import FormatError, digest

W = torch.arange(6).reshape(2, 3).bfloat16() / 4


def test_files_that_mlx_wrote():
    folder = VECTORS / "mlx"
    expected = digest({"w": W, "t": W.T, "f": W.half()})
    assert digest(folder / "weights.npz") == digest(folder / "weights.safetensors") == expected
    assert digest(folder / "w.npy") == digest(W)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_files_of_the_dtype_that_jax_uses(tmp_path, scheme, write):
    array = W.float().numpy().astype(pytest.importorskip("ml_dtypes").bfloat16)
    write(tmp_path / "m.npz", w=array, t=array.T)
    assert digest(tmp_path / "m.npz", scheme=scheme) == digest({"w": array, "t": array.T}, scheme=scheme)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_no_guess_is_made_for_one_byte(tmp_path, name):
    np.save(tmp_path / "m.npy", np.zeros(2, getattr(pytest.importorskip("ml_dtypes"), name)))
    with pytest.raises(FormatError, match="don't say which"):
        digest(tmp_path / "m.npy")


def test_a_record_of_two_bytes_is_no_bfloat16(tmp_path):
    np.save(tmp_path / "m.npy", np.zeros(2, "u1,u1"))
    with pytest.raises(FormatError, match="not a tensor type"):
        digest(tmp_path / "m.npy")


def test_live_mlx_arrays():
    mx = pytest.importorskip("mlx.core")
    w = mx.arange(6).reshape(2, 3).astype(mx.bfloat16) / 4
    live = {"w": w, "t": w.T, "step": w[:, ::2], "one": w[0, 1], "none": w[:0], "f": w.astype(mx.float16)}
    assert digest(live) == digest(
        {"w": W, "t": W.T, "step": W[:, ::2], "one": W[0, 1], "none": W[:0], "f": W.half()}
    )
    assert digest(w) == digest(W)
    assert digest(iter([("w", w)])) == digest({"w": W})
