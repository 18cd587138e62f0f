"""What `values=True` measures, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch

from rxhash import diff, digest
from rxhash._diff import not_finite
from rxhash._hashing import statistics

FLOATS = [
    np.float64,
    np.float32,
    np.float16,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]
OTHERS = [
    np.bool_,
    np.complex64,
    np.complex128,
    *(np.dtype(f"{k}{n}").type for k in "iu" for n in (1, 2, 4, 8)),
]
MIXED = [
    (np.float32, ml_dtypes.bfloat16),
    (np.float16, np.float64),
    (np.int8, np.float32),
    (np.int64, np.uint8),
    (np.float32, np.complex64),
]
LAYOUTS = {
    "contiguous": lambda array: array,
    "strided": np.asfortranarray,
    # The core can't read big-endian numbers in place, so they reach it a piece at a time.
    "staged": lambda array: (
        array.astype(array.dtype.newbyteorder(">")) if array.dtype.kind in "fiuc" else array
    ),
}


def typed(values, dtype, rng):
    if dtype not in FLOATS and np.dtype(dtype).kind != "c":
        return (np.abs(values) if np.dtype(dtype).kind == "u" else values).round().astype(dtype)
    values = values * (1 + 0.5j) if np.dtype(dtype).kind == "c" else values.copy()
    for special in (np.nan, np.inf, -np.inf, -0.0, 0.0):
        values.flat[rng.integers(200, size=20)] = special
    return values.astype(dtype)


def reference(ours, theirs):
    old, new = (each.astype(complex if each.dtype.kind == "c" else float) for each in (ours, theirs))
    if ours.dtype == theirs.dtype:
        unequal = ours.view(f"V{ours.itemsize}") != theirs.view(f"V{ours.itemsize}")
    else:
        unequal = (old != new) & ~(np.isnan(old) & np.isnan(new))
    finite = np.isfinite(old) & np.isfinite(new)
    before, after = np.where(finite, old, 0), np.where(finite, new, 0)
    error = np.hypot((after - before).real, (after - before).imag)
    return {
        "fraction": unequal.sum() / unequal.size,
        "differing": unequal.sum(),
        "max_abs": error.max(),
        "index": list(np.unravel_index((error if error.any() else unequal).argmax(), error.shape)),
        "rel_l2": pytest.approx(np.linalg.norm(error) / np.linalg.norm(before), rel=1e-6),
        "norm": pytest.approx(np.linalg.norm(before), rel=1e-6),
        "error_norm": pytest.approx(np.linalg.norm(error), rel=1e-6),
        "new_nan": (np.isnan(new) & ~np.isnan(old)).sum(),
        "new_inf": (np.isinf(new) & (~np.isinf(old) | (np.sign(old.real) * np.sign(new.real) < 0))).sum(),
    }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("old", "new"), [(each, each) for each in FLOATS + OTHERS] + MIXED)
def test_statistics_agree_with_numpy(monkeypatch, old, new, layout):
    monkeypatch.setattr(statistics, "PIECE", 1 << 16)
    rng = np.random.default_rng(0)
    values = rng.normal(0, 8, (263, 257))
    moved = values + rng.normal(0, 4, values.shape) * (rng.random(values.shape) < 0.3)
    ours, theirs = typed(values, old, rng), typed(moved, new, rng)
    (finding,) = diff({"w": ours}, {"w": LAYOUTS[layout](theirs)}, values=True).findings
    assert finding.values == reference(ours, theirs)


@pytest.mark.parametrize("other", [-0.0, np.nan, np.inf])
def test_with_no_finite_error_the_index_is_the_first_that_differs(other):
    ours = np.eye(300, dtype=np.float32)
    theirs = ours.copy()
    theirs[[270, 290], 5] = other
    (finding,) = diff({"w": ours}, {"w": theirs}, values=True).findings
    assert finding.values == reference(ours, theirs)
    assert finding.values["index"] == [270, 5]


def test_buffers_are_measured_too():
    layers = [torch.nn.Identity(), torch.nn.Identity()]
    for layer, last in zip(layers, (4.0, 6.0), strict=True):
        layer.weight = torch.nn.Parameter(torch.ones(2))
        layer.register_buffer("cache", torch.tensor([3.0, last]), persistent=False)
    (finding,) = diff(*layers, values=True).findings
    assert (finding.kind, finding.values["max_abs"], finding.values["index"]) == ("buffer", 2, [1])


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_values_whose_squares_are_out_of_range(scale):
    old, new = (np.array(each) * scale for each in ([3.0, 4.0], [3.0, 5.0]))
    (finding,) = diff({"w": old}, {"w": new}, values=True).findings
    assert finding.values["rel_l2"] == pytest.approx(0.2)


def test_an_infinity_of_the_other_sign_is_new():
    (finding,) = diff({"w": np.array([np.inf, 2])}, {"w": np.array([-np.inf, 2])}, values=True).findings
    assert finding.values["new_inf"] == 1


def details(*sides, **options):
    return {finding.name: finding.detail for finding in diff(*sides, **options).findings}


def test_nan_and_infinity_are_named_without_being_asked_for():
    ours = {name: np.array([1.0, 2.0, 3.0]) for name in ("nan", "inf", "both", "moved", "cast")}
    ours |= {"mask": np.array([-np.inf, 0.0, 0.0]), "cast": np.array([1e9, 1.0], np.float32)}
    theirs = {
        "nan": np.array([1, np.nan, 3]),
        "inf": np.array([1, np.inf, 3]),
        "both": np.array([1, np.nan, -np.inf]),
        "moved": np.array([1, 2.5, 3]),
        "mask": np.array([-np.inf, 0, 1]),
        "cast": np.array([np.inf, 1], np.float16),
    }
    assert details(ours, theirs) == {
        "nan": "at [1], new NaN",
        "inf": "at [1], new infinity",
        "both": "in bytes 8 to 23, new NaN and infinity",
        "moved": "at [1]",
        "mask": "at [2]",
        "cast": "f32 to f16, new infinity",
    }
    assert details(digest(ours), theirs)["nan"] == "holds NaN"
    assert details(ours, digest(theirs))["nan"] == ""
    assert details(theirs, ours)["nan"] == "at [1]"


def test_a_nan_in_one_large_tensor_is_found_though_all_have_changed(monkeypatch):
    monkeypatch.setattr(not_finite, "LEAST", 0)
    ours = {f"w{n}": np.arange(100.0) + n for n in range(16)} | {"largest": np.arange(501.0)}
    theirs = {name: each**2 + 0.5 for name, each in ours.items()}
    theirs["largest"][500] = np.nan
    assert [name for name, detail in details(ours, theirs).items() if "NaN" in detail] == ["largest"]
