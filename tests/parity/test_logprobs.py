"""Masks, bias, KL estimates and shifts, against plain float64 NumPy."""

import json
import math
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cli

from rxhash import FormatError, MismatchError
from rxhash._parity import batches, statistics
from rxhash.parity import assert_parity, parity_errors

NAN, INF = math.nan, math.inf


def rollouts(rows=9, width=70):
    """A sampler's logprobs, a trainer's, and a mask of each row's reply."""
    rng = np.random.default_rng(0)
    sampler = -1 - rng.exponential(size=(rows, width))
    trainer = sampler + rng.normal(0, 0.02, sampler.shape) * rng.permutation(rows)[:, None]
    mask = (np.arange(width) >= 5) & (np.arange(width) < rng.integers(20, width, (rows, 1)))
    mask[2] = False
    return sampler, trainer, mask


def failure(*sides, **options):
    with pytest.raises(MismatchError) as caught:
        assert_parity(*sides, **options)
    return str(caught.value)


def without_padding(values, mask):
    return [row[kept] for row, kept in zip(values, mask, strict=True)]


@pytest.mark.parametrize("chunk", [13, 70, 1 << 17])
@pytest.mark.parametrize("layout", ["padded", "ragged", "flat"])
def test_against_numpy(monkeypatch, chunk, layout):
    monkeypatch.setattr(batches, "CHUNK", chunk)
    monkeypatch.setattr(statistics, "FEW", chunk)
    sampler, trainer, mask = rollouts()
    signed = (trainer - sampler)[mask]
    rows = [
        {
            "row": n,
            "count": len(d),
            "mean_abs": abs(d).mean(),
            "mean_signed": d.mean(),
            "max_abs": abs(d).max(),
        }
        for n, d in enumerate(without_padding(trainer - sampler, mask))
        if d.any()
    ]
    worst = np.where(mask, abs(trainer - sampler), 0).argmax()
    first = (mask & (trainer != sampler)).argmax()
    sampler[~mask], trainer[~mask] = NAN, -INF
    given = {"padded": sampler, "ragged": without_padding(sampler, mask), "flat": sampler[mask]}[layout]
    errors = parity_errors(given, trainer, mask=mask)
    assert (errors["count"], errors["masked"], errors["nonfinite"]) == (mask.sum(), (~mask).sum(), [])
    assert (errors["worst_position"], errors["first_index"]) == (list(divmod(worst, 70)), first)
    assert (errors["mean_signed"], errors["mean_abs"]) == pytest.approx((signed.mean(), abs(signed).mean()))
    assert errors["kl"] == pytest.approx(
        {"k1": -signed.mean(), "k2": (signed**2).mean() / 2, "k3": (np.exp(signed) - signed - 1).mean()},
        1e-11,
    )
    assert list(errors["ratio"].values()) == pytest.approx(
        np.quantile(np.exp(signed), [0, 0.01, 0.5, 0.99, 1]), 1e-14
    )
    rows.sort(key=lambda row: -row["mean_abs"])
    assert errors["worst_sequences"] == [pytest.approx(row, 1e-11) for row in rows[:5]]
    assert errors["shift"] is None


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32])
def test_dummy_values_at_masked_positions(dtype):
    sampler, _, kept = rollouts()
    trainer, mask = np.where(kept, sampler, 1.0), torch.tensor(kept).to(dtype)
    trainer[2, :3] = NAN, INF, -INF
    for each in (mask, mask.tolist(), list(mask)):
        assert_parity(sampler, trainer, mask=each)
        assert parity_errors(sampler, trainer, mask=each)["bitwise_equal"]
    trainer[4, 7] = NAN
    assert "1 of" in (message := failure(sampler, trainer, mask=mask))
    assert "[4, 7]" in message
    assert parity_errors(sampler, trainer, mask=mask)["nonfinite"] == [4 * 70 + 7]


def test_a_ragged_mask_hides_none_and_large_integers():
    mask = [[False, True], [0, 0, np.True_]]
    assert parity_errors([[None, -1], [None, 2**60 + 1, -2]], [[0, -1], [0, 0, -2]], mask=mask)[
        "bitwise_equal"
    ]
    assert parity_errors([[-1], [2**60 + 1]], [[0, -1], [0, 0, 2**60]], mask=mask)["mean_signed"] == -0.5
    for reference in ([[None, -1], [0, 0, None]], [[-1], [None]]):
        with pytest.raises(FormatError, match="None at index 4"):
            parity_errors(reference, [[0, -1], [0, 0, -2]], mask=mask)


@pytest.mark.parametrize(
    ("mask", "says"),
    [
        (np.ones((3, 2)), r"mask has \[3, 2\].*\[2, 3\]"),
        (np.ones(6), "shapes differ"),
        (np.ones(3), "shapes differ"),
        (np.ones((2, 1)), "shapes differ"),
        ([[1, 1], [1, 1, 1, 1]], "shapes differ"),
        (np.zeros((2, 3)), "check of nothing"),
        ([], "check of nothing"),
        ([[1, 1, 1], [1, 0.5, 1]], "0.5 at index 4"),
        ([[0, 0, -INF], [0, 0, 0]], "-inf at index 2"),
        ([[1, None, 1], [1, 1, 1]], "None at index 1"),
        (True, "mask holds True"),
    ],
    ids=range(11),
)
def test_a_bad_mask(mask, says):
    for check in (parity_errors, assert_parity):
        with pytest.raises(FormatError, match=says):
            check(np.ones((2, 3)), np.ones((2, 3)), mask=mask)


def test_a_side_without_padding_must_have_the_rows_that_the_mask_keeps():
    with pytest.raises(FormatError, match=r"reference has 2 ragged rows.*keeps 3"):
        assert_parity([[1], [1, 1]], np.ones((2, 3)), mask=[[1, 1, 0], [1, 0, 0]])


def test_another_temperature_is_a_bias_and_the_kl_has_its_direction():
    torch.manual_seed(0)
    logits = torch.randn(50, dtype=torch.float64) * 2
    cold, warm = (logits / 0.5).log_softmax(0), logits.log_softmax(0)
    drawn = torch.multinomial(cold.exp(), 400_000, replacement=True).view(400, -1)
    forward, backward = (float((p.exp() * (p - q)).sum()) for p, q in ((cold, warm), (warm, cold)))
    errors = parity_errors(cold[drawn], warm[drawn])
    assert errors["kl"]["k1"] == -errors["mean_signed"] == pytest.approx(forward, 0.02)
    assert errors["kl"]["k3"] == pytest.approx(forward, 0.1) != backward
    assert "a bias: actual is lower" in (message := failure(cold[drawn], warm[drawn], atol=0.01))
    assert "KL(reference || actual)" in message
    assert "bias" not in failure(*rollouts()[:2])
    assert "KL" not in failure([1.5, -2], [2.5, -2])


def test_extreme_ratios():
    errors = parity_errors([-1e308, 0, 0], [1e308, -1e308, 800])
    assert json.loads(json.dumps(errors, allow_nan=False)) == errors
    assert errors["kl"]["k2"] == errors["kl"]["k3"] == errors["ratio"]["max"] == sys.float_info.max
    assert parity_errors([0], [1e-20])["kl"]["k3"] == pytest.approx(5e-41, rel=1e-12, abs=0)
    assert parity_errors([NAN], [NAN])["kl"] is None


@given(st.integers(-8, 8).filter(bool), st.integers(0, 8), st.integers(8, 61), st.sampled_from([17, 1 << 17]))
def test_a_shift_is_proved_on_every_value(offset, row, at, chunk):
    sampler = rollouts()[0]
    moved = np.roll(sampler, offset, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "CHUNK", chunk)
        assert parity_errors(sampler, moved)["shift"] == offset
        moved[row, at] = np.nextafter(moved[row, at], 0)
        assert parity_errors(sampler, moved)["shift"] is None


def test_a_shift_under_a_mask_and_a_tolerance():
    sampler, trainer, mask = rollouts()
    moved = np.where(mask, np.roll(sampler + (trainer - sampler) / 1000, -1, 1), NAN)
    assert "at an offset of -1: actual[i - 1]" in failure(sampler, moved, mask=mask, atol=0.01)
    assert "offset" not in failure(sampler, moved, mask=mask, atol=1e-6)


@pytest.mark.parametrize(
    ("reference", "actual"),
    [
        ([0] * 30, [9] + [0] * 29),
        ([0] * 30, [9] * 8 + [0] * 22),
        ([0] * 22 + [9] * 8, [0] * 30),
        ([0] * 10 + [5] + [0] * 10, [0] * 11 + [5] + [0] * 9),
        ([1, 2] * 15, [2, 1] * 15),
        ([1, 2, 3], [3, 7, 8]),
        ([2**60 + n * 2**10 for n in range(20)], [2**60 + (n - 1) * 2**10 + 1 for n in range(20)]),
    ],
    ids=range(7),
)
def test_no_shift_by_chance(reference, actual):
    assert parity_errors(reference, actual)["shift"] is None


def test_the_first_id_that_differs():
    ids = np.random.default_rng(0).integers(50_000, size=200).tolist()
    merged = [*ids[:57], 7, *ids[59:]]
    for sides, says in (
        ((ids, merged), f"differs is 57: {ids[57]} against 7. The two end with the same 141 values. Compare"),
        (([[1], ids], [[1], merged]), "in row 1.*differs is 57"),
        ((ids, ids[:150]), "differs is 150, where actual ends"),
        ((ids, [ids[0], *ids]), "differs is 1: .*All of reference matches at an offset of 1"),
        (([0] * 20, [5] + [0] * 20), "differs is 0: 0 against 5. The two end"),
        (([2**60, 1, 2], [2**60 + 1, 1]), "differs is 0"),
    ):
        with pytest.raises(FormatError, match=says):
            assert_parity(*sides)
    assert parity_errors(ids, [*merged, 0])["first_index"] == 57
    assert f"first that differs is at index 57: {ids[57]} against 7." in failure(ids, [*merged, 0])


@pytest.mark.parametrize("layout", ["padded", "ragged", "one side ragged"])
def test_memory_stays_within_the_inputs(layout):
    ours = -np.random.default_rng(0).random((5000, 800), np.float32)
    theirs, mask = ours * 2, np.broadcast_to(np.arange(800) < 700, ours.shape).copy()
    sides = {
        "padded": (ours, theirs, mask),
        "ragged": (list(ours), list(theirs), list(mask)),
        "one side ragged": (without_padding(ours, mask), theirs, mask),
    }[layout]
    tracemalloc.start()
    try:
        assert "bias" in failure(*sides[:2], mask=sides[2])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < ours.nbytes + theirs.nbytes + mask.nbytes


def test_the_command_takes_a_mask_from_a_file_or_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask, values = [[True, True, False], [True, False, False]], torch.tensor([[-1.0, -2, 0], [-3, 0, 0]])
    np.save("mask.npy", mask)
    np.save("plain.npy", values.numpy())
    (tmp_path / "ragged.json").write_text("[[-1, -2], [-3]]")
    rows = [{"logprobs": row, "mask": kept} for row, kept in zip(values.tolist(), mask, strict=True)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    dummies = values.masked_fill(values == 0, NAN)
    safetensors.torch.save_file({"logprobs": dummies, "mask": torch.tensor(mask)}, "b.safetensors")
    torch.save({"logprobs": values, "mask": torch.ones(2, 3)}, "other.pt")
    same = "IDENTICAL: 3 values, bit for bit.\nThe mask leaves out 3 positions.\n"
    assert cli("parity", "ragged.json", "plain.npy", "--mask", "mask.npy").stdout == same
    assert cli("parity", "rows.json", "b.safetensors", "--mask", "mask").stdout == same
    done = cli("parity", "rows.json", "other.pt", "--mask", "mask")
    assert (done.returncode, "masks differ at 3 of 6 positions, first at [0, 2]" in done.stdout) == (1, True)
    for name, says in (("nope", "neither a file nor a name"), ("other.pt", "not one mask")):
        done = cli("parity", "rows.json", "b.safetensors", "--mask", name)
        assert (done.returncode, says in done.stderr) == (2, True)
    np.savez("x.npz", old=values, new=values)
    np.savez("y.npz", old=dummies, new=dummies - 0.5)
    result = json.loads(cli("parity", "x.npz", "y.npz", "--mask", "mask.npy", "--json").stdout)
    assert [result[key] for key in ("passed", "count", "masked", "mean_signed")] == [False, 6, 6, -0.25]
