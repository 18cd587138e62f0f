"""Which part of a tensor differs, what is there now, and whether its values have only moved."""

import pickle

import numpy as np
import pytest
from support import extra_memory, save

from rxhash import diff


def noise(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def finding(old, new, name="w"):
    (found,) = diff({name: old}, {name: new}).findings
    return found


@pytest.mark.parametrize("seed", range(120))
def test_a_damaged_block_is_given_back(seed, tmp_path):
    draw = np.random.default_rng(seed)
    rank = draw.integers(1, 5)
    shape = draw.integers(1, (400_000, 900, 70, 24)[rank - 1], rank)
    old = draw.integers(1, 100, shape).astype(draw.choice(["u1", "f2", "f4", "i8", "c16"]))
    box = [
        [0, length] if draw.random() < 0.4 else sorted(draw.choice(length + 1, 2, replace=False).tolist())
        for length in shape.tolist()
    ]
    block = tuple(slice(*ends) for ends in box)
    new = old.copy()
    new[block] += draw.integers(1, 100, new[block].shape).astype(old.dtype)
    expected = {"w": old}
    if seed % 3 == 0 and old.dtype != "c16":
        save(expected := tmp_path / "old.safetensors", {"w": old})
    (found,) = diff(
        expected, {"w": np.asfortranarray(new) if seed % 4 == 0 else new}, threads=1 + seed % 3
    ).findings
    assert found.where["box"] == box
    assert found.where["differing"] == new[block].size or new[block].shape == new.shape
    assert pickle.loads(pickle.dumps(found)).where == found.where


OLD = noise(512, 96)
OTHER = noise(512, 96, seed=1)


def damaged(index, values=None, flat=False):
    new = OLD.copy()
    (new.ravel() if flat else new)[index] = (
        (OTHER.ravel() if flat else OTHER)[index] if values is None else values
    )
    return new


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (OTHER, "everywhere"),
        (damaged((3, 4)), "at [3, 4]"),
        (damaged(np.s_[1000:9000], 0, flat=True), "in bytes 4,000 to 35,999, now zeros"),
        (damaged(np.s_[192:256]), "in rows 192 to 255 (shard 3 of 8)"),
        (damaged([7, 8, 400]), "in rows 7 to 8, 400"),
        (damaged(np.s_[:, 95]), "in column 95"),
        (damaged(np.s_[:, 48:], 0), "in columns 48 to 95 (shard 1 of 2), now zeros"),
        (damaged(np.s_[5:50, 9:20]), "in the block [5:50, 9:20]"),
        (damaged(([1, 300], [90, 2])), "in 2 elements within [1:301, 2:91]"),
        (
            damaged(np.s_[64:128], OLD[256:320]),
            "in rows 64 to 127 (shard 1 of 8), now a copy of the part at [256, 0]",
        ),
        (damaged(np.s_[:, 70:80], OLD[:, 3:13]), "in columns 70 to 79, now a copy of the part at [0, 3]"),
        (damaged(np.s_[3:], OLD.ravel()[:-3], flat=True), "now the expected values shifted 3 elements later"),
        (damaged(np.s_[500:900], OLD.ravel()[501:901], flat=True), "shifted 1 element earlier"),
        (damaged(np.s_[7:9]).astype("f2"), "f32 to f16, in rows 7 to 8"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_in_words(new, words):
    assert finding(OLD, new).detail.endswith(words)


def test_a_sparse_update_of_one_shard():
    new = np.where((noise(512, 96, seed=2) > 1.5) & (np.arange(512) // 64 == 5)[:, None], OTHER, OLD)
    assert finding(OLD, new).where["part"] == "rows"
    assert finding(OLD, new).where["map"] == ["." * 16] * 5 + ["#" * 16] + ["." * 16] * 2


def test_experts():
    new = (old := noise(16, 8, 32)).copy()
    new[[2, 9]] += 1
    assert finding(old, new, "mlp.experts.up_proj").detail == "in experts 2, 9"


def test_sequences_of_unequal_length_part_somewhere():
    ids = np.arange(200) * 7
    assert finding(ids, np.delete(ids, 90)).detail == "[200] to [199], from index 90 on"


@pytest.mark.parametrize(
    ("name", "new", "words"),
    [
        ("gate_up", np.roll(OLD, 256, 0), "512 of 512 rows moved: exchanged halves"),
        ("gate_up", np.roll(OLD, 48, 1), "exchanged halves on axis 1"),
        ("gate_up", np.concatenate([OLD[::2], OLD[1::2]]), "from interleaved to halves"),
        (
            "q_proj",
            OLD.reshape(8, 2, 32, 96).swapaxes(1, 2).reshape(512, 96),
            "rope order, from halves to pairs",
        ),
        (
            "v_proj",
            OLD.reshape(8, 2, 32, 96).swapaxes(1, 2).reshape(512, 96),
            "to interleaved in groups of 64",
        ),
    ],
)
def test_simple_orders_are_named(name, new, words):
    assert words in finding(OLD, new, name).detail


def test_an_unknown_order_is_said_and_has_no_cause_to_allow():
    tiles = OLD.reshape(32, 16, 6, 16).swapaxes(1, 2).copy()
    for new in tiles.reshape(512, 96), tiles.reshape(32, -1):
        result = diff({"w": OLD}, {"w": new}, allow=["permuted", "reordered", "reshaped", "reinterpreted"])
        assert not result.passed
        assert "the same values in an unknown order" in str(result)
    tiles[0, 0, 0, 0] += 1
    assert "same values" not in finding(OLD, tiles.reshape(512, 96)).detail


def test_packed_codes():
    codes = np.random.default_rng(0).integers(16, size=(64, 64, 2), dtype="u1")
    old = codes[..., 0] | codes[..., 1] << 4
    assert "nibbles of each byte are exchanged" in finding(old, old << 4 | old >> 4).detail
    halves = codes.reshape(64, 2, 64)
    assert "same 4-bit codes" in finding(old, halves[:, 0] | halves[:, 1] << 4).detail


def test_memory_is_bounded():
    setup = "import numpy as np, rxhash; a = np.ones({}, 'u1'); b = a.copy(); b.ravel()[5::7000] = 2"
    for shape in (1 << 29,), (2, 1 << 28), (1 << 15, 1 << 14):
        assert extra_memory(setup.format(shape), "assert rxhash.diff(a, b).findings[0].where") < 64
