"""`rxhash.parity` and `rxhash parity`."""

import json
import math
from fractions import Fraction

import numpy as np
import pandas
import pytest
import safetensors.torch
import tinker
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EXPECTED, cli

from rxhash import FormatError, MismatchError
from rxhash._parity.files import compare_files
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
    for key in ("kl", "ratio", "shift", "worst_sequences"):  # These are tested in test_logprobs.py.
        del errors[key]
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
            "first_index": 617,
            "mean_signed": -0.0019,
            "masked": 0,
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
        ([None, -1.0, None], [None, -1.0, None], "None at index 2"),
        ([], [], "empty"),
        ([[1, 2], [3]], [[1], [2, 3]], "in row 0"),
        (np.ones((2, 3)), np.ones((3, 2)), "2 rows"),
        (np.ones((2, 3, 4)), np.ones((3, 2, 4)), r"\[2, 3, 4\].*\[3, 2, 4\]"),
        ([[[1], [2]], [[3]]], [[[1]], [[2], [3]]], "shapes differ"),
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


@pytest.mark.parametrize(
    ("reference", "actual"),
    [
        (np.array([2**53]), np.array([2**53 + 1])),
        (torch.tensor([-(2**63)]), torch.tensor([1 - 2**63])),
        (np.array([2**64 - 2], np.uint64), np.array([2**64 - 1], np.uint64)),
        ([[0.5], [1, 10**40]], [[0.5], [1, 10**40 + 1]]),
        ([2.0**53], [np.int64(2**53 + 1)]),
        (pandas.DataFrame({"id": [2**53], "p": [0.5]}), pandas.DataFrame({"id": [2**53 + 1], "p": [0.5]})),
    ],
    ids=range(6),
)
def test_integers_that_float64_would_merge(reference, actual):
    errors = parity_errors(reference, actual)
    assert (errors["bitwise_equal"], errors["max_abs"]) == (False, 1)
    with pytest.raises(MismatchError, match=r"\d{16} against -?\d{16}"):
        assert_parity(reference, actual)
    assert parity_errors(actual, actual)["bitwise_equal"]


def test_fractions_that_float64_would_merge():
    for near in (np.nextafter(np.longdouble(1), 2), 1 + Fraction(1, 10**400)):
        assert_parity([near], [near])
        with pytest.raises(MismatchError):
            assert_parity([1.0], [near])


def test_equal_values_in_another_form_pass_and_are_not_bitwise_equal():
    values = torch.arange(24.0).view(2, 3, 4)
    for other in (values.flatten(), values.view(6, 4), values.bfloat16(), values.long()):
        assert_parity(values, other)
        assert not parity_errors(values, other)["bitwise_equal"]
    assert parity_errors(values, values[None].numpy())["bitwise_equal"]


def test_the_worst_position_has_an_index_for_each_axis():
    reference, actual = np.zeros((2, 2, 3, 4))
    actual[1, 2, 3] = 1
    for each in (reference, reference.tolist(), reference.ravel(), reference.reshape(6, 4)):
        assert parity_errors(each, actual)["worst_position"] == [1, 2, 3]
    assert parity_errors(reference[1], actual[1])["worst_position"] == [2, 3]


@pytest.fixture
def compare(tmp_path):
    def run(reference, actual, *flags):
        (tmp_path / "a.json").write_text(json.dumps(reference))
        (tmp_path / "b.json").write_text(json.dumps(actual))
        return cli("parity", tmp_path / "a.json", tmp_path / "b.json", *flags)

    return run


def tensor_data(*values, **more):
    return {"data": values, "dtype": "float32", "shape": [len(values)], "sparse_col_indices": None} | more


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"logprobs": [1], "logits": [n]},
        lambda n: {"data": [1], "loss": n},
        lambda n: {"run": {"logprobs": [1], "deep": {"logits": [n]}}},
        lambda n: [{"logprobs": [1], "logits": [n]}, {"logprobs": [2, 3], "logits": [4]}],
        lambda n: {"loss_fn_outputs": [{"logprobs": tensor_data(1), "loss": tensor_data(n)}]},
        lambda n: {"loss_fn_outputs": [{"logprobs": tensor_data(1)}], "logits": [n]},
        lambda n: {"logprobs": tensor_data(1, shape=[1, 10], sparse_col_indices=[n])},
    ],
    ids=range(7),
)
def test_every_key_is_compared(compare, make):
    assert compare(make(1), make(1)).stdout.startswith("IDENTICAL")
    done = compare(make(1), make(9))
    assert (done.returncode, done.stdout.startswith("DIFFERENT: In '")) == (1, True)


@pytest.mark.parametrize(
    ("reference", "actual"),
    [
        ({"logprobs": [1], "logits": [1]}, {"logprobs": [1]}),
        ([{"logprobs": [1]}, {"logprobs": [1], "logits": [1]}],) * 2,
        ({"logprobs": [1], "a": 2}, {"logprobs": [], "a": [1, 2]}),
        ({"logprobs": [1], "tokens": ["a"]}, {"logprobs": [1], "tokens": ["b"]}),
    ],
    ids=range(4),
)
def test_keys_that_cannot_be_compared_demand_a_choice(compare, reference, actual):
    done = compare(reference, actual)
    assert (done.returncode, "--key" in done.stderr) == (2, True)


def test_what_is_passed_over_is_named(compare):
    def saved(n):
        datum = {"logprobs": tensor_data(0.5, -2), "loss": tensor_data(3)}
        return {"loss_fn_output_type": "ArrayRecord", "loss_fn_outputs": [datum], "metrics": {"clock": n}}

    assert compare(saved(1), saved(2)).stdout == (
        "IDENTICAL: 3 values, bit for bit.\nNot compared: 'loss_fn_output_type', 'metrics.clock'.\n"
    )
    result = json.loads(compare(saved(1), [0.5, -2], "--key", "logprobs", "--json").stdout)
    assert (result["passed"], result["unchecked"]) == (True, 3)
    assert "loss_fn_outputs.loss" in result["unchecked_names"]
    assert compare(saved(1), saved(2), "--key", "metrics").returncode == 1


def test_the_command_says_bit_for_bit_only_of_one_form(compare):
    assert compare([[1, 2], [3]], [1, 2, 3]).stdout == (
        "WITHIN TOLERANCE: 3 values, and the largest error is 0.\n"
        "The shapes differ: 2 ragged rows against [3]. The values were compared in order.\n"
    )
    assert "F32 against I64" in compare(tensor_data(1), tensor_data(1, dtype="int64")).stdout
    assert compare(*(tensor_data(*range(6), shape=shape) for shape in ([2, 3], [3, 2]))).returncode == 2


def test_a_list_beside_a_tensor(tmp_path):
    for name, logit in (("a.pt", 1), ("b.pt", 9)):
        torch.save({"logprobs": torch.ones(2), "logits": [logit]}, tmp_path / name)
    done = cli("parity", tmp_path / "a.pt", tmp_path / "b.pt")
    assert (done.returncode, "'logits'" in done.stderr, "--key" in done.stderr) == (2, True, True)
    done = cli("parity", tmp_path / "a.pt", tmp_path / "b.pt", "--key", "logprobs")
    assert (done.returncode, done.stdout.splitlines()[1]) == (0, "Not compared: 'logits'.")


@pytest.mark.parametrize(
    ("reference", "actual"),
    [
        ([50400, 23650], [50401, 23650]),
        ([[50400], [23650, 7]], [[50400], [23651, 7]]),
        ([50400, 23650], np.array([50401.0, 23650.0])),
        (np.array([50400], np.uint16), [50400.5]),
        (torch.tensor([True, False]), torch.tensor([True, True])),
        (tinker.TensorData(data=[50400], dtype="int64"), tinker.TensorData(data=[50401], dtype="int64")),
        ([np.array([-0.5]), np.array([50400])], [np.array([-0.5]), np.array([50401])]),
        ([(-0.5, 50400), (-1.5, 7)], [(-0.5, 50401), (-1.5, 7)]),
    ],
)
def test_no_tolerance_applies_to_integers(reference, actual):
    assert_parity(reference, reference, atol=2)
    for sides in ((reference, actual), (actual, reference)):
        with pytest.raises(MismatchError):
            assert_parity(*sides, atol=2, rtol=0.01)


def test_integers_stay_exact_under_a_mask():
    mask = [[0, 1, 1], [0, 0, 1]]
    assert_parity([[5, 6], [8]], [[1.0, 5.0, 6.0], [1.0, 1.0, 8.0]], mask=mask, atol=2)
    with pytest.raises(MismatchError):
        assert_parity([[5, 6], [8]], [[1.0, 5.0, 6.0], [1.0, 1.0, 9.0]], mask=mask, atol=2)


def test_floats_keep_their_tolerance_beside_integers():
    assert_parity([0, 0], [-1e-7, 0], atol=1e-6)
    assert_parity([256.0], [258.0], rtol=0.01)
    assert_parity([[-0.5], np.array([7])], [[-0.501], np.array([7])], atol=0.01)


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "passes"),
    [
        ("anything", [50400], [50401], False),
        ("token_ids", [50400.0], [50401.0], False),
        ("inputIDs", [50400.0], [50400.5], False),
        ("loss_mask", [1.0, 0.0], [1.0, 1.0], False),
        ("labels", [-100.0, 7.0], [-100.0, 8.0], False),
        ("target_tokens", {"data": [7.0], "dtype": "float32"}, {"data": [8.0], "dtype": "float32"}, False),
        ("labels", [0.25], [0.26], True),
        ("token_logprobs", [0.0], [-1.0], True),
    ],
)
@pytest.mark.parametrize("is_picked", [False, True])
def test_ids_in_a_file_are_known_by_type_or_name(tmp_path, name, ours, theirs, passes, is_picked):
    (tmp_path / "a.json").write_text(json.dumps({"logprobs": [-0.5], name: ours}))
    (tmp_path / "b.json").write_text(json.dumps({"logprobs": [-0.6], name: theirs}))
    key = name if is_picked else None
    result = compare_files(str(tmp_path / "a.json"), str(tmp_path / "b.json"), key, 2, 0)
    assert result.to_dict()["passed"] == passes


def test_a_file_may_give_ids_their_name(tmp_path):
    np.save(tmp_path / "a.npy", [50400.0])
    np.save(tmp_path / "token_ids.npy", [50401.0])
    assert compare_files(str(tmp_path / "a.npy"), str(tmp_path / "token_ids.npy"), None, 0, 0.01).failures
