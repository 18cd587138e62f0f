"""What the tests of quantised weights share."""

import pytest
import torch

import rxhash


def weight(*shape, seed=0, dtype=torch.bfloat16):
    """Rows of unequal size, as a trained weight has."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 0.01 + 0.05 * torch.rand(*shape[:-1], 1, generator=generator)
    return (torch.randn(*shape, generator=generator) * sizes).to(dtype)


def passes(expected, actual, *more):
    return rxhash.diff(expected, actual, allow=["quantized", *more]).to_dict()["passed"]


def assert_proved(expected, actual, *more):
    for first, second in ((expected, actual), (actual, expected)):
        result = rxhash.diff(first, second, allow=["quantized", *more])
        assert result.to_dict()["passed"], [each for each in result.findings if each.cause != "quantized"]
        assert any(each.cause == "quantized" for each in result.findings)
        assert not rxhash.diff(first, second).to_dict()["passed"]


def assert_fails(expected, actual, words=""):
    """It fails in both directions, and the first says why."""
    details = " | ".join(each.detail for each in rxhash.diff(expected, actual).findings)
    assert words in details
    assert not passes(expected, actual)
    assert not passes(actual, expected)


def assert_real_error(plain, quantized, name, decoded):
    """The statistics are those of the values that the writer's own decoder gives."""
    (found,) = [each.values for each in rxhash.diff(plain, quantized, values=True).findings if each.values]
    error = (plain[name].double() - decoded.double()).abs()
    assert found["rel_l2"] == pytest.approx(float(error.norm() / plain[name].double().norm()), rel=1e-3)
    assert found["max_abs"] == pytest.approx(float(error.max()), rel=1e-3)
    assert float(error[tuple(found["index"])]) == pytest.approx(found["max_abs"], rel=1e-3)
