"""Windows that have moved by a few tokens."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli

from rxhash import MismatchError, tokens

IDS = np.random.default_rng(0).integers(50_000, size=1000)
STARTS = {"training": [300, 20, 500], "heldout": [700]}


def failure(ids, manifest):
    with pytest.raises(MismatchError) as caught:
        tokens.verify(ids, manifest)
    return str(caught.value)


def test_a_doubled_first_token(tmp_path):
    tokens.pin(IDS, [0, 400, 872], 128).save(tmp_path / "m.json")
    np.save(tmp_path / "ids.npy", np.r_[IDS[0], IDS])
    done = cli("tokens", "verify", tmp_path / "ids.npy", "--manifest", tmp_path / "m.json")
    assert (done.returncode, "Every window matches at an offset of 1." in done.stdout + done.stderr) == (
        1,
        True,
    )


@given(
    st.integers(-8, 8).filter(bool), st.sampled_from([300, 20, 500, 700]), st.integers(0, 63), st.booleans()
)
def test_an_offset_is_proved_on_every_window(offset, start, at, has_each_digest):
    manifest, moved = tokens.pin(IDS, STARTS, 64), np.roll(IDS, offset)
    if not has_each_digest:
        splits = {name: dataclasses.replace(each, windows=None) for name, each in manifest.splits.items()}
        manifest = dataclasses.replace(manifest, splits=splits)
    assert f"Every window matches at an offset of {offset}." in failure(moved, manifest)
    moved[start + offset + at] += 1
    assert "offset" not in failure(moved, manifest)


def test_a_window_that_moves_out_of_the_corpus_is_not_vouched_for():
    assert "offset of -1, except 1 of 3" in failure(IDS[1:], tokens.pin(IDS, [0, 400, 936], 64))
    assert "offset" not in failure(IDS[1:], tokens.pin(IDS, [0], 64))


@pytest.mark.parametrize("period", [1, 2, 5, 8])
@pytest.mark.parametrize("changed", [1, 8])
def test_no_offset_by_chance_on_repeating_data(period, changed):
    ids = np.arange(200) % period
    manifest = tokens.pin(ids, [0], 64)
    ids[:changed] = 99
    assert "offset" not in failure(ids, manifest)
