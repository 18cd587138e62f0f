"""Each cause is named for what torch really computes, and one more changed element removes it."""

import itertools
import math

import pytest
import torch
from safetensors.torch import save_file
from support import SCHEMES, extra_memory

import rxhash

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
pad = torch.nn.functional.pad


def random(*shape, dtype=F32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def finding(ours, theirs, **options):
    sides = ({"w": each} if isinstance(each, torch.Tensor) else each for each in (ours, theirs))
    *casts, found = rxhash.diff(*sides, **options).findings
    assert [each.kind for each in casts] in ([], ["rounded"], ["widened"])
    assert found.cause or not casts
    return found


def nudged(tensor, at, step=1):
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy.view(-1).view(getattr(torch, f"int{8 * copy.element_size()}"))[at] += step
    return copy


def drop_low_bits(tensor):
    return (tensor.view(torch.int32) & -65536).view(F32)


def rope(w):
    return w.unflatten(1, (-1, 8, 2)).transpose(2, 3).flatten(1)


def kv_heads(w):
    return w.unflatten(0, (2, -1)).repeat_interleave(4, 0).flatten(0, 1)


MOVES = [
    ("sliced", (64, 32), lambda w: w[:32], "shard 0 of 2 on axis 0"),
    ("sliced", (64, 32), lambda w: w[:, 24:], "shard 3 of 4 on axis 1"),
    ("sliced", (4, 9, 5), lambda w: w[:, 2:7], "slice 2:7 on axis 1"),
    ("sliced", (8, 8), lambda w: w[4:, :4], "shard 1 of 2 on axis 0 and shard 0 of 2 on axis 1"),
    ("padded", (96, 8), lambda w: pad(w, (0, 0, 0, 32)), "32 added at the end of axis 0, all zeros"),
    ("padded", (6, 8), lambda w: pad(w, (3, 0), value=1), "3 added at the start of axis 1, all one value"),
    ("padded", (6, 8), lambda w: w[[0, 1, 2, 3, 4, 5, 5, 5]], "copies of the last"),
    ("repeated", (4, 8, 6), lambda w: w[[0, 1, 0, 1]], "axis 0 holds slices 0, 1, 0, 1"),
    ("repeated", (4, 8, 6), lambda w: w[[0, 1, 1, 3]], "axis 0 holds slices 0, 1, 1, 3"),
    ("repeated", (4, 8, 6), lambda w: w[[2, 3, 2, 3]], "axis 0 holds blocks of 2: 1, 1"),
    ("repeated", (6, 32), lambda w: w[:, :16].repeat(1, 2), "axis 1 holds blocks of 16: 0, 0"),
    ("repeated", (32, 6), lambda w: kv_heads(w[:8]), "axis 0 holds blocks of 4: 0, 0, 0, 0, 1, 1, 1, 1"),
    ("repeated", (16, 6), kv_heads, "4 copies of each block of 8 on axis 0"),
    ("repeated", (5, 6), lambda w: w.repeat(1, 3), "3 copies on axis 1"),
    ("permuted", (6, 64), rope, "from interleaved to halves in groups of 16 on axis 1"),
    ("permuted", (3, 4, 5), lambda w: w[:, [0, 2, 1, 3]], "2 of 4 slices moved on axis 1"),
    ("permuted", (3, 4, 6), lambda w: w.flip(2), "6 of 6 slices moved on axis 2"),
    ("reinterpreted", (6, 10), lambda w: w.T.reshape(6, 10), "column-major bytes read as row-major"),
    ("reinterpreted", (6, 10), lambda w: w.view(10, 6).T, "row-major bytes read as column-major"),
]
SUMS = [
    ("scaled", (64, 32), lambda w: w * 0.5, "times 0.5"),
    ("scaled", (40,), lambda w: w * -0.3, "times -0.3"),
    ("scaled", (64, 32), lambda w: w / 3, "divided by 3"),
    ("scaled", (64, 32), lambda w: w * 128**-0.5, "sqrt(128)"),
    ("scaled", (64, 32), lambda w: w / math.sqrt(96), "sqrt(96)"),
    ("scaled", (99, 99), lambda w: w * 0.7310585786, ""),
    ("scaled", (99, 99), lambda w: w * torch.tensor(2304**0.51, dtype=w.dtype), ""),
    ("offset", (400,), lambda w: w + 1, "plus 1"),
    ("offset", (99, 99), lambda w: w - 0.125, "minus 0.125"),
    ("offset", (99, 99), lambda w: w + 0.7310585786, ""),
]


def check(cause, ours, theirs, detail):
    found = finding(ours, theirs)
    assert (found.kind, found.cause) == ("changed", cause)
    assert detail in found.detail
    count = theirs.numel()
    places = torch.randperm(count, generator=torch.Generator().manual_seed(count))[:6].tolist()
    for at in range(count) if count <= 40 else [0, count - 1, *places]:
        assert finding(ours, nudged(theirs, at, 1 if at % 2 else -1)).cause is None, at


@pytest.mark.parametrize(("old", "new"), [(F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (BF16, F32)])
@pytest.mark.parametrize(("cause", "shape", "change", "detail"), MOVES + SUMS)
def test_a_cause_holds_until_one_more_element_changes(cause, shape, change, detail, old, new):
    ours = random(*shape, dtype=old)
    # After a narrowing, a constant with no short name often has a simpler rival, and is then not given.
    if detail or (old, new) != (F32, BF16):
        check(cause, ours, change(ours).to(new), detail)
    if old != new:
        check(cause, ours, change(ours.to(new)), detail)


@pytest.mark.parametrize(("cause", "shape", "change", "detail"), SUMS)
def test_arithmetic_in_doubles(cause, shape, change, detail):
    ours = random(*shape, dtype=F64) / 7
    check(cause, ours, change(ours), detail)


@pytest.mark.parametrize("seed", range(12))
def test_no_other_constant_absorbs_a_changed_element(seed):
    ours = random(24, dtype=BF16, seed=seed)
    for theirs in (ours * (0.3 + seed / 7), ours + (0.3 + seed / 7), ours):
        if theirs is ours or finding(ours, theirs).cause:
            for at in range(48):
                assert finding(ours, nudged(theirs, at // 2, at % 2 * 2 - 1)).cause is None


def test_other_dtypes_and_dropped_bits():
    ours = random(64, 32)
    check("reinterpreted", ours.half(), ours.half().view(BF16), "f16 to bf16, the same bytes")
    check("reinterpreted", ours, ours.view(torch.int8), "the same bytes")
    check("truncated", ours, drop_low_bits(ours).bfloat16(), "f32 to bf16, rounded toward zero")
    check("truncated", ours, drop_low_bits(ours), "rounded toward zero through bf16")


def test_chance_explains_nothing():
    w, ones = random(8, 8), torch.ones(8, 8)
    for ours, theirs in [
        (w[0, :1], w[0, :1] * 2),
        (w[0], w[0, :1]),
        (ones, ones * 2),
        (ones, ones[:4]),
        (ones, ones.repeat(2, 1)),
        (w, w * math.nan),
        (w, w * math.inf),
        (w, w * 0),
        (w, w + 1e30),
        (w.half(), w.half() * 60000),
        (w * 1e6, (w * 1e6)[:4].half()),
        (w, pad(w, (0, 2), value=math.nan)),
        (w * 0 + 0, torch.zeros(8, 8, dtype=torch.int32)),
    ]:
        assert finding(ours, theirs).cause is None


def test_a_padding_of_new_values_must_be_finite():
    w = random(128, 8)
    found = finding(w[:96], w)
    assert (found.cause, found.detail[-14:]) == ("padded", "all new values")
    w[-1, -1] = math.nan
    found = finding(w[:96], w)
    assert found.cause is None
    assert found.detail.endswith(
        "equal but for 32 added at the end of axis 0, which is an uneven padding, new NaN"
    )


def test_zeros_and_nan_that_were_there_hide_no_scale():
    w = random(64, 32, dtype=BF16)
    w[0], w[5, 5], w[6, 6] = 0, math.nan, math.inf
    assert finding(w, w * 0.3).detail == "times 0.3"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_a_manifest_can_prove(scheme):
    w, both = random(16, 6), ("expected", "actual")
    for cause, theirs, sides in [
        ("sliced", w[:, 3:], ["actual"]),
        ("padded", pad(w, (0, 2)), both),
        ("repeated", kv_heads(w), both),
        ("truncated", drop_low_bits(w).bfloat16(), ["actual"]),
        ("reinterpreted", w.view(torch.int32), both if scheme != "strict" else []),
    ]:
        for side in sides:
            for actual, result in ((theirs, cause), (nudged(theirs, -1), None), (nudged(theirs, 0), None)):
                pair = {"expected": {"w": w}, "actual": {"w": actual}}
                pair[side] = rxhash.digest(pair[side], scheme=scheme)
                assert finding(*pair.values()).cause == result, (cause, side)


def test_files_larger_than_a_piece(tmp_path):
    w = random(2, 1024, 1100)
    changes = {
        "sliced": w[:, 100:900],
        "padded": pad(w, (0, 0, 0, 9)),
        "repeated": w.repeat(1, 2, 1),
        "permuted": w.flip(1),
        "scaled": w * 0.3,
        "truncated": drop_low_bits(w),
    }
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({"w": w}, paths[0])
    for cause, theirs in changes.items():
        for actual, result in ((theirs.contiguous(), cause), (nudged(theirs, -2), None)):
            save_file({"w": actual}, paths[1])
            assert finding(*paths).cause == result


def test_memory_is_bounded():
    setup = (
        "import numpy as np, rxhash\n"
        "w = np.random.default_rng(0).standard_normal((4096, 8192), np.float32)\n"
        "ours, theirs = {'a': w, 'b': w[1:]}, {'a': w * 3, 'b': w[1:, ::-1].copy()}"
    )
    work = "assert [f.cause for f in rxhash.diff(ours, theirs).findings] == ['scaled', 'permuted']"
    assert extra_memory(setup, work) < 64


def test_allow_takes_only_the_cause_that_was_proved():
    w = random(8, 8)
    rxhash.verify({"w": w[:4]}, against={"w": w}, allow="sliced")
    for theirs in (nudged(w[:4], 3), w * 2):
        with pytest.raises(rxhash.MismatchError):
            rxhash.verify({"w": theirs}, against={"w": w}, allow="sliced")


def test_odd_dtypes_and_shapes_get_a_finding_and_no_error():
    dtypes = [
        F64,
        F32,
        F16,
        BF16,
        torch.float8_e4m3fn,
        torch.int64,
        torch.uint8,
        torch.bool,
        torch.complex128,
    ]
    changes = [
        lambda w: w[1:],
        lambda w: w.flip(-1),
        lambda w: w * 3,
        lambda w: w - 2,
        lambda w: pad(w, (0, 4), value=1),
        lambda w: torch.cat([w, w], -1),
        lambda w: w[:1].expand_as(w),
    ]
    cases = itertools.product([(1,), (6,), (1, 5), (5, 1), (4, 6), (2, 1, 3), (2, 4, 4)], dtypes, changes)
    ours, theirs = {}, {}
    for number, (shape, dtype, change) in enumerate(cases):
        w = random(*shape, seed=number) * 4
        for new in {dtype, dtypes[number % len(dtypes)]}:
            ours[f"{number}.{new}"], theirs[f"{number}.{new}"] = (
                w.to(dtype, copy=True),
                change(w).to(new).contiguous().clone(),
            )
    old, new = rxhash.digest(ours), rxhash.digest(theirs)
    differing = {name for name in ours if old.tensors[name] != new.tensors[name]}
    for sides in ((ours, theirs), (old, theirs), (ours, new), (old, new)):
        assert {found.name for found in rxhash.diff(*sides).findings} == differing


def test_a_scale_under_which_many_values_vanish_is_no_cause():
    w = random(64, 32, dtype=F16)
    assert finding(w, w * 2.0**-23).cause is None
    assert finding(w, w * 2.0**-12).cause == "scaled"
    assert finding(w.relu(), w.relu() * 3).cause == "scaled"


@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16])
def test_a_padding_may_hold_zeros_of_both_signs(dtype):
    w = random(9, 7, dtype=dtype)
    padded = torch.cat([w, w[:3] * 0])
    assert finding(w, padded).detail.endswith("all zeros")
    assert finding(w, nudged(padded, -1)).cause is None
