"""Bounds on the KL and the mean error, which take the place of the bound on single values."""

import math

import numpy as np
import pytest
from support import cli

from rxhash import FormatError, MismatchError
from rxhash.parity import assert_parity, parity_errors

BOUNDS = [{"max_kl": 0.01}, {"max_mean": 0.05}]
REFERENCE = -np.random.default_rng(0).exponential(2, (4, 100))
NOISY = REFERENCE + np.random.default_rng(1).normal(0, 0.02, REFERENCE.shape)


@pytest.mark.parametrize("bound", BOUNDS)
def test_noise_passes_unless_single_values_are_bounded_too(bound):
    assert_parity(REFERENCE, NOISY, **bound)
    assert_parity(REFERENCE, NOISY, atol=0.2, **bound)
    with pytest.raises(MismatchError):
        assert_parity(REFERENCE, NOISY, atol=0.01, **bound)


def test_each_bound_is_on_its_own_figure():
    errors = parity_errors(REFERENCE, NOISY)
    figures = {"max_kl": errors["kl"]["k3"], "max_mean": errors["mean_abs"]}
    assert_parity(REFERENCE, NOISY, **figures)
    for name, figure in figures.items():
        with pytest.raises(MismatchError):
            assert_parity(REFERENCE, NOISY, atol=9, **figures | {name: figure * 0.99})


@pytest.mark.parametrize("bound", BOUNDS)
def test_what_an_average_could_hide_still_fails(bound):
    cases = [([-1.0, -1.0], [-0.5, -1.5]), ([math.nan], [math.nan]), ([7] * 999, [7] * 998 + [8])]
    for value in (math.nan, -math.inf):
        broken = NOISY.copy()
        broken[2, 5] = value
        cases.append((REFERENCE, broken))
    for reference, actual in cases:
        with pytest.raises(MismatchError):
            assert_parity(reference, actual, **bound)
    for reference, actual in (([], []), (REFERENCE, NOISY[:, 1:])):
        with pytest.raises(FormatError):
            assert_parity(reference, actual, **bound)


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("actual", [REFERENCE, NOISY])
def test_a_confident_model_does_not_hide_a_shift(bound, actual):
    shifted = np.roll(actual, 1, axis=1) / 100
    errors = parity_errors(REFERENCE / 100, shifted)
    assert errors["kl"]["k3"] < 0.01
    assert errors["mean_abs"] < 0.05
    with pytest.raises(MismatchError, match="offset of 1"):
        assert_parity(REFERENCE / 100, shifted, **bound)


def test_noise_on_flat_values_is_no_shift():
    rng = np.random.default_rng(2)
    for _ in range(100):
        reference, actual = -1 + rng.standard_cauchy((2, 20)) * 1e-6
        assert_parity(reference, actual, max_kl=1)


@pytest.mark.parametrize("bound", [-1, math.nan, math.inf])
def test_a_bound_that_bounds_nothing_is_refused(bound):
    with pytest.raises(FormatError):
        assert_parity([-1.0], [-1.0], max_kl=bound)


def test_the_command_takes_both_bounds(tmp_path):
    paths = tmp_path / "a.npy", tmp_path / "b.npy"
    np.save(paths[0], REFERENCE)
    np.save(paths[1], NOISY)
    assert cli("parity", *paths, "--max-kl", 0.01, "--max-mean", 0.05).returncode == 0
    assert cli("parity", *paths, "--max-kl", 1e-5).returncode == 1
    assert cli("parity", *paths, "--max-mean", 0.01).returncode == 1
