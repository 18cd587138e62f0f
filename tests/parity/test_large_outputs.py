"""Large outputs are compared in chunks, with the results of one whole array and little memory."""

import tracemalloc

import numpy as np
import pytest

import rxhash
from rxhash import parity
from rxhash._parity import batches, statistics


def test_two_arrays_of_80_mb_need_little_more_memory() -> None:
    ours = np.random.default_rng(0).random(20_000_000, np.float32)
    theirs = ours * 2
    tracemalloc.start()
    try:
        errors = parity.parity_errors(ours, theirs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6
    assert (errors["max_abs"], errors["worst_index"]) == (ours.max(), ours.argmax())
    assert errors["mean_abs"] == pytest.approx(ours.mean(dtype=np.float64), rel=1e-9)


@pytest.mark.parametrize("dtype", ["f2", "f8", "i8"])
def test_chunks_change_no_result(monkeypatch: pytest.MonkeyPatch, dtype: str) -> None:
    rng = np.random.default_rng(1)
    ours, theirs = (rng.standard_normal((2, 20_000)) * 100).astype(dtype)
    if dtype == "i8":
        ours[15_000], theirs[15_000] = 2**60 + 1, 2**60 + 5000
    else:
        ours[1400:2200], ours[9000], theirs[9000], theirs[9001] = np.nan, np.inf, np.inf, -np.inf

    def results() -> tuple[dict[str, object], str]:
        rows = [np.split(each, [3, 3, 10, 6000, 6001, 13_000]) for each in (ours, theirs)]
        with pytest.raises(rxhash.MismatchError) as caught:
            parity.assert_parity(rows[0], theirs, atol=50)
        return parity.parity_errors(*rows), str(caught.value)

    whole, message = results()
    finite = np.isfinite(ours) & np.isfinite(theirs)
    wide = "i8" if dtype == "i8" else "f8"
    error = np.abs(ours[finite].astype(wide) - theirs[finite])
    assert list(whole["quantiles"].values()) == np.quantile(error, [0.5, 0.9, 0.99, 0.999]).tolist()
    assert whole["max_abs"] == error.max()
    monkeypatch.setattr(batches, "CHUNK", 700)
    monkeypatch.setattr(statistics, "FEW", 0)
    summed = ("mean_abs", "rms", "rel_l2", "cosine", "mean_signed", "kl")
    sums = {key: pytest.approx(whole[key], rel=1e-9) for key in summed}
    sums["worst_sequences"] = [pytest.approx(row, rel=1e-9) for row in whole["worst_sequences"]]
    assert results() == (whole | sums, message)


@pytest.mark.parametrize("as_row", [np.ndarray.tolist, np.ndarray.copy])
def test_many_short_rows_need_less_memory_than_they_take(monkeypatch: pytest.MonkeyPatch, as_row) -> None:
    monkeypatch.setattr(batches, "CHUNK", 1000)  # A chunk's own memory would hide that of the rows.
    rng = np.random.default_rng(2)
    parity.parity_errors([np.ones(1)], [np.zeros(1)])  # The first call imports modules.
    tracemalloc.start()
    try:
        ours, theirs = ([as_row(rng.random(1 + row % 3)) for row in range(10_000)] for _ in range(2))
        inputs = tracemalloc.get_traced_memory()[0]
        errors = parity.parity_errors(ours, theirs)
        extra = tracemalloc.get_traced_memory()[1] - inputs
    finally:
        tracemalloc.stop()
    assert extra < inputs
    error = np.abs(np.concatenate(ours) - np.concatenate(theirs))
    assert (errors["max_abs"], errors["worst_index"]) == (error.max(), error.argmax())
