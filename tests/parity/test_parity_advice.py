"""A failure's figures and remedies fit what is wrong."""

import numpy as np
import pytest

import rxhash
from rxhash import parity
from rxhash._parity.files import compare_files

LOGPROBS = -np.random.default_rng(0).exponential(size=(3, 12))


def failure(reference, actual, **options):
    with pytest.raises((rxhash.MismatchError, rxhash.FormatError)) as caught:
        parity.assert_parity(reference, actual, **options)
    return str(caught.value)


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_figures_say_what_they_leave_out(value):
    actual = LOGPROBS + 1e-6
    assert "leave out" not in failure(LOGPROBS, actual)
    actual[1, :2] = value
    assert "leave out 2 positions with NaN or infinity" in failure(LOGPROBS, actual, atol=1)


def test_equal_infinities_are_no_evidence_of_a_bias():
    padding = [-np.inf] * 100
    assert "bias" not in failure([-1.0, -2.0, *padding], [-1.5, -1.9, *padding])


def test_an_extra_id_may_be_a_bos():
    text = failure([5, 900, 17, 33], [1, 5, 900, 17, 33])
    assert "BOS" in text
    assert "Drop" not in text


def test_a_shift_of_targets_is_blamed_only_if_every_row_has_it():
    assert "Drop the extra value" in failure(LOGPROBS, LOGPROBS[:, 1:])
    assert "Drop" not in failure(LOGPROBS, [LOGPROBS[0], LOGPROBS[1, :-1], LOGPROBS[2]])
    assert "where they are split" in failure([[5, 6, 7], [8, 9]], [[5, 6], [7, 8, 9]])


def test_the_axis_that_a_gather_leaves_is_not_a_sequence():
    for actual in (np.roll(LOGPROBS, 1, 1), LOGPROBS * 1.1):
        plain, gathered = (parity.parity_errors(LOGPROBS[at], actual[at]) for at in (..., (..., None)))
        assert (gathered["shift"], gathered["worst_sequences"]) == (plain["shift"], plain["worst_sequences"])


def test_a_mask_that_does_not_fit_says_how():
    mask = np.ones((3, 12), bool)
    assert "drop the first entry" in failure(LOGPROBS[:, 1:], LOGPROBS[:, 1:], mask=mask)
    assert "labels != -100" in failure(LOGPROBS, LOGPROBS, mask=np.full((3, 12), -100))
    text = failure([[5, 6], [8]], [[0, 5, 6], [0, 8, 9]], mask=[[0, 1, 1], [0, 1, 1]])
    assert "Row 1 has 1 where the mask keeps 2 of 3." in text


def test_a_file_with_only_the_mask_is_named_so(tmp_path):
    np.savez(path := str(tmp_path / "only.npz"), kept=np.ones(3))
    with pytest.raises(rxhash.FormatError, match="holds only the mask 'kept'"):
        compare_files(path, path, None, 0, 0, "kept")


@pytest.mark.parametrize("name", ["logprobs.csv", "logprobs.txt", "logprobs"])
def test_numbers_in_plain_text_are_not_taken_for_weights(tmp_path, name):
    path = tmp_path / name
    path.write_text("-0.5\n-1.25\n")
    with pytest.raises(rxhash.FormatError, match="as a JSON list"):
        compare_files(str(path), str(path), None, 0, 0)


def test_a_mask_of_booleans_is_compared_exactly(tmp_path):
    for name, last in (("a", "false"), ("b", "true")):
        (tmp_path / name).write_text(f'{{"logprobs": [-0.5, -1], "kept": [true, {last}]}}')
    assert compare_files(str(tmp_path / "a"), str(tmp_path / "a"), None, 0, 0).is_identical
    assert compare_files(str(tmp_path / "a"), str(tmp_path / "b"), None, 2, 0).failures


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[-1:], "only at the last token"),
        (np.s_[:2], "only at the first 2 tokens"),
        (np.s_[9:], "start at token 9"),
    ],
)
def test_errors_that_keep_to_one_place_in_their_sequences(where, words):
    draw = np.random.default_rng(0)
    sampler = [-draw.exponential(1, length) for length in range(20, 40)]
    trainer = [row + draw.normal(0, 1e-3, len(row)) for row in sampler]
    for row in trainer:
        row[where] -= draw.uniform(3, 4, len(row[where]))
    for bound in {"atol": 0.1}, {"max_mean": 0.01}:
        assert words in failure(sampler, trainer, **bound)
