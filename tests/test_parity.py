"""`rxhash.parity` and `rxhash parity`."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import tinker
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EXPECTED, cli

from rxhash import FormatError, MismatchError
from rxhash.parity import assert_parity, importance_sampling, output_fingerprint, parity_errors

NAN, INF = math.nan, math.inf


def test_one_logprob_in_a_thousand_is_off():
    reference = -np.random.default_rng(0).random(1000) - 0.5
    actual = reference.copy()
    actual[617] -= 1.9
    errors = parity_errors(reference, actual)
    assert errors.pop("quantiles") == pytest.approx({"p50": 0, "p90": 0, "p99": 0, "p99.9": 0.0019})
    assert (errors.pop("worst_position"), errors.pop("nonfinite"), errors.pop("bitwise_equal")) == (
        [0, 617],
        [],
        False,
    )
    norm = np.linalg.norm
    assert errors == pytest.approx(
        {
            "count": 1000,
            "max_abs": 1.9,
            "mean_abs": 0.0019,
            "rms": 1.9 / 1000**0.5,
            "max_rel": 1.9 / -reference[617],
            "rel_l2": 1.9 / norm(reference),
            "cosine": reference @ actual / norm(reference) / norm(actual),
            "worst_index": 617,
        }
    )
    with pytest.raises(MismatchError, match="index 617"):
        assert_parity(reference, actual, atol=1.8)
    assert_parity(reference, actual, atol=1.0, rtol=2.0)


def test_every_kind_of_input():
    rows = [[0.5, -2.0], [3.0]]
    mixed = [
        tinker.TensorData(rows[0], "float32"),
        torch.tensor(rows[1], dtype=torch.bfloat16, requires_grad=True),
    ]
    for actual in (
        mixed,
        np.array([0.5, -2, 3], ">f4"),
        ((0.5, -2), np.array([3])),
        list(torch.tensor([0.5, -2, 3])),
    ):
        assert parity_errors(rows, actual)["bitwise_equal"]
    assert parity_errors(rows, [[0.5, -2.0], [4.0]])["worst_position"] == [1, 0]
    assert not parity_errors([0.0], [-0.0])["bitwise_equal"]


@given(st.lists(st.tuples(st.floats(), st.floats()), min_size=1, max_size=5))
def test_the_result_is_always_strict_json(pairs):
    errors = parity_errors(*zip(*pairs, strict=True))
    assert json.loads(json.dumps(errors, allow_nan=False)) == errors


def test_nan_and_infinity():
    assert parity_errors([NAN, INF, INF, 1, NAN], [NAN, INF, -INF, NAN, 1])["nonfinite"] == [2, 3, 4]
    assert_parity([-INF, 1], [-INF, 1])
    for pair in ((NAN, NAN), (1, NAN), (INF, 1), (INF, -INF)):
        with pytest.raises(MismatchError):
            assert_parity([1, pair[0]], [1, pair[1]], atol=1e300, rtol=1)
    with pytest.raises(FormatError, match="tolerances"):
        assert_parity([1], [2], atol=NAN)


@pytest.mark.parametrize(
    ("reference", "actual", "says"),
    [
        ([None, -1.0, -2.0], [-1.0, -2.0], "3 values.*2.*offset of one"),
        ([None, -1.0], [None, -1.0], "None at index 0"),
        ([], [], "empty"),
        ([[1, 2], [3]], [[1], [2, 3]], "in row 0"),
        (np.ones((2, 3)), np.ones((3, 2)), "2 rows"),
        (["1"], [1], "Give numbers"),
        (np.ones(1, complex), [1], "real numbers"),
    ],
)
def test_what_cannot_be_compared(reference, actual, says):
    with pytest.raises(FormatError, match=says):
        parity_errors(reference, actual)


def test_the_fingerprint():
    vector = EXPECTED["output_fingerprint"]
    for values in (vector["values"], [vector["values"][:2], np.array(vector["values"][2:])]):
        assert output_fingerprint(values) == vector["digest"]


def test_importance_sampling_against_autograd():
    torch.manual_seed(0)
    new, old, advantages = torch.randn(3, 12, dtype=torch.float64)
    expected = -(torch.exp(new.requires_grad_() - old) * advantages).sum()
    expected.backward()
    loss, gradient = importance_sampling(new, old, advantages)
    assert (loss, gradient) == (
        pytest.approx(expected.item(), rel=1e-13),
        pytest.approx(new.grad.numpy(), rel=1e-13),
    )
    _, ragged = importance_sampling(*(each.split([5, 7]) for each in (new, old, advantages)))
    assert [row.tolist() for row in ragged] == [gradient[:5].tolist(), gradient[5:].tolist()]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text('{"loss_fn_outputs": [{"logprobs": {"data": [0.5, -2]}}]}')
    (tmp_path / "list.txt").write_text("[0.5, -2]", "utf-16")
    np.save("b.npy", np.array([0.5, -2.25]))
    tensors = {"logprobs": torch.tensor([0.5, -2]).bfloat16(), "other": torch.ones(1)}
    safetensors.torch.save_file(tensors, "c.safetensors")
    assert cli("parity", "a.json", "list.txt").stdout.startswith("IDENTICAL")
    assert cli("parity", "list.txt", "c.safetensors", "--key", "logprobs").returncode == 0
    assert "--key" in cli("parity", "a.json", "c.safetensors").stderr
    done = cli("parity", "a.json", "b.npy", "--json")
    assert (done.returncode, json.loads(done.stdout)["max_abs"]) == (1, 0.25)
    assert cli("parity", "a.json", "b.npy", "--atol", 0.25).returncode == 0
