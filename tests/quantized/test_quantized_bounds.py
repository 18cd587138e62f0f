"""Healthy and broken quantisations, made with torch's own casts."""

import pytest
import torch
from quantized_support import assert_fails, assert_proved, assert_real_error, passes, weight

import rxhash

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
TENSOR, CHANNEL, BLOCK = (1024, 1024), (1, 1024), (128, 128)
W = weight(320, 384)
PLAIN = {"l.weight": W}
SCALE = "l.weight_scale"


def spread(scale, block, shape):
    return scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def quantize(w, block=CHANNEL, dtype=E4M3, key=SCALE, factor=1.0):
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    bands = w.float().abs().split(block[0])
    scale = torch.tensor([[part.max() for part in band.split(block[1], 1)] for band in bands]) / top * factor
    codes = (w.float() / spread(scale, block, w.shape)).clamp(-top, top)
    return {"l.weight": (codes.round() if dtype == torch.int8 else codes).to(dtype), key: scale}


@pytest.mark.parametrize("dtype", [E4M3, FNUZ, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("block", [TENSOR, CHANNEL, BLOCK])
@pytest.mark.parametrize("key", [SCALE, "l.weight_scale_inv"])
def test_a_healthy_weight_passes_with_its_real_error(dtype, block, key):
    made = quantize(W, block, dtype, key)
    assert_proved(PLAIN, made)
    assert_real_error(PLAIN, made, "l.weight", made["l.weight"].double() * spread(made[key], block, W.shape))
    assert {(each.kind, each.name) for each in rxhash.diff(PLAIN, made).findings} == {
        ("changed", "l.weight"),
        ("unexpected", key),
    }


def test_two_quantisations_of_one_weight_agree_and_those_of_two_weights_do_not():
    block = quantize(W, BLOCK, key="l.weight_scale_inv")
    for other in (quantize(W), quantize(W, TENSOR, FNUZ), quantize(W, dtype=torch.int8)):
        assert_proved(block, other)
    assert_fails(block, quantize(weight(320, 384, seed=1)), "it is another weight")


def test_amds_form_needs_its_scale_doubled():
    made = quantize(W)
    codes = made["l.weight"].view(torch.uint8).clone()
    codes[codes == 128] = 0
    amd = made | {"l.weight": codes.view(FNUZ)}
    assert_fails(made, amd, "0.5 times")
    assert_proved(made, amd | {SCALE: made[SCALE] * 2})
    assert_proved(PLAIN, amd | {SCALE: made[SCALE] * 2})


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
@pytest.mark.parametrize("block", [TENSOR, CHANNEL, BLOCK])
def test_a_wrong_scale_is_named(dtype, block):
    made = quantize(W, block, dtype)
    assert_fails(PLAIN, made | {SCALE: made[SCALE] / 2}, "the scale is 0.5 times")
    assert_fails(made, made | {SCALE: made[SCALE] / 2}, "the scale is 0.5 times")
    assert_fails(PLAIN, made | {SCALE: 1 / made[SCALE]}, "reciprocal")
    assert_fails(
        PLAIN, made | {SCALE: quantize(weight(320, 384, seed=1) * 1.3, block, dtype)[SCALE]}, "stale"
    )
    for bad in (0.0, -1.0, float("nan"), float("inf")):
        assert_fails(PLAIN, made | {SCALE: made[SCALE] * bad})


@pytest.mark.parametrize("block", [CHANNEL, BLOCK])
def test_misplaced_scales_are_named(block):
    square = weight(384, 384)
    made, plain = quantize(square, block), {"l.weight": square}
    assert_fails(plain, made | {SCALE: made[SCALE].T.contiguous()}, "transposed")
    assert_fails(plain, made | {SCALE: made[SCALE].roll(1, 0)}, "stale or misplaced")


def test_a_scale_that_changed_beside_the_same_codes_fails_however_little():
    made = quantize(W)
    assert_fails(made, made | {SCALE: made[SCALE] * 1.0001}, "the scale changed but the codes did not")


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
@pytest.mark.parametrize("seed", range(5))
def test_one_wrong_code_fails(dtype, seed):
    made, generator = quantize(W, BLOCK, dtype), torch.Generator().manual_seed(seed)
    row, column = (int(torch.randint(size, (), generator=generator)) for size in W.shape)
    for step, reference in ((2, PLAIN), (1, made)):
        codes = made["l.weight"].view(torch.uint8).clone()
        codes[row, column] ^= step
        words = f"1 of 122,880 elements is beyond the format's error, first at [{row}, {column}]"
        assert_fails(reference, made | {"l.weight": codes.view(dtype)}, words)


def test_a_nan_fails_and_is_counted():
    made = quantize(W)
    made["l.weight"].view(torch.uint8)[3, 4] = 127
    assert_fails(PLAIN, made, "first at [3, 4]")
    assert [
        each.values["new_nan"] for each in rxhash.diff(PLAIN, made, values=True).findings if each.values
    ] == [1]


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
@pytest.mark.parametrize("block", [TENSOR, CHANNEL, BLOCK])
def test_a_huge_scale_and_clipping_are_no_rounding(dtype, block):
    huge, healthy = quantize(W, block, dtype, factor=1e9), quantize(W, block, dtype)
    assert not huge["l.weight"].float().any()
    assert_fails(PLAIN, huge, "far too large")
    assert_fails(healthy, huge, "far too large")
    assert_fails(PLAIN, quantize(W, block, dtype, factor=0.5), "clipped")
    healthy[SCALE][-1] = huge[SCALE][-1]
    healthy["l.weight"].view(torch.uint8)[(len(huge[SCALE]) - 1) * block[0] :] = 0
    assert_fails(PLAIN, healthy, "far too large")


def test_a_dead_row_may_have_a_floor_under_its_scale():
    plain, made = W.clone(), quantize(W)
    plain[5], plain[6] = 0, 1e-12
    made["l.weight"].view(torch.uint8)[5:7] = 0
    assert_proved({"l.weight": plain}, made)


def with_rounded_scales(w, dtype, rounds_first, group=384, scale_dtype=torch.float16, has_zero_point=False):
    """The codes are chosen under the scales as they are stored, or as they were before that."""
    blocks = w.float().unflatten(1, (-1, group))
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    least = blocks.amin(2, keepdim=True)
    exact = blocks.abs().amax(2, keepdim=True) / top
    if has_zero_point:
        exact = (blocks.amax(2, keepdim=True) - least) / 255
    stored = exact.to(scale_dtype)
    scale = stored.float() if rounds_first else exact
    made = {SCALE: stored[..., 0]}
    codes = (blocks / scale).nan_to_num().clamp(-top, top)
    if has_zero_point:
        zero = (-128 - least / scale).round().clamp(-128, 127)
        codes = (blocks / scale + zero).clamp(-128, 127)
        made["l.weight_zero_point"] = zero[..., 0].to(torch.int8)
    codes = codes.round() if dtype == torch.int8 else codes
    return made | {"l.weight": codes.flatten(1).to(dtype)}


#: In f16, the scales of these rows go from a few of the smallest steps up to normal numbers.
FADING = (weight(320, 384, dtype=torch.float32) * torch.logspace(-2.7, 0, 320)[:, None]).half()


@pytest.mark.parametrize("rounds_first", [True, False])
@pytest.mark.parametrize("group", [384, 32])
@pytest.mark.parametrize(
    ("dtype", "has_zero_point"), [(E4M3, False), (torch.int8, False), (torch.int8, True)]
)
def test_a_subnormal_scale_may_have_been_rounded(dtype, has_zero_point, group, rounds_first):
    made = with_rounded_scales(FADING, dtype, rounds_first, group, has_zero_point=has_zero_point)
    assert made[SCALE].min() < 2.0**-20
    assert_proved({"l.weight": FADING}, made)
    assert_proved(with_rounded_scales(FADING, torch.int8, False, group=64), made)
    made[SCALE].view(torch.int16)[100] -= 2
    assert_fails({"l.weight": FADING}, made)


@pytest.mark.parametrize("rounds_first", [True, False])
def test_a_subnormal_scale_excuses_no_more_than_its_rounding(rounds_first):
    step = 2.0**-24
    plain = torch.linspace(-1, 1, 384)[None] * 127 * 10.4 * step
    made = with_rounded_scales(plain, torch.int8, rounds_first)
    assert made[SCALE] == 10 * step
    assert_proved({"l.weight": plain}, made)
    # Some scale that rounds to the stored one gives this code, but not the scale of the other codes.
    codes = made["l.weight"].clone()
    codes[0, 340] += 2
    assert_fails({"l.weight": plain}, made | {"l.weight": codes})
    plain[0, -1] = 128 * 10.5 * step
    assert_fails({"l.weight": plain}, made, "clipped")


def test_a_scale_may_round_to_zero_only_under_elements_that_do_not_matter():
    plain = W.half()
    plain[5] *= 1e-5
    made = with_rounded_scales(plain, torch.int8, False)
    assert made[SCALE][5] == 0
    assert_proved({"l.weight": plain}, made)
    assert_fails({"l.weight": plain[5:6]}, with_rounded_scales(plain[5:6], torch.int8, False))
    plain[5, 0] = 5e-6
    assert_fails({"l.weight": plain}, made)


def test_an_fp8_scale_may_have_been_rounded_down():
    plain = W * 100
    made = with_rounded_scales(plain, torch.int8, True, scale_dtype=E4M3)
    assert_proved({"l.weight": plain}, made)
    plain[0, plain[0].abs().argmax()] *= 1.2
    assert_fails({"l.weight": plain}, made, "clipped")


def test_stacked_experts_have_scales_of_their_own():
    experts = torch.stack([weight(256, 256, seed=seed) * (seed + 1) for seed in range(3)])
    made = [quantize(each, BLOCK) for each in experts]
    codes, scales = (torch.stack([each[key] for each in made]) for key in ("l.weight", SCALE))
    plain = {"w13_weight": experts}
    assert_proved(plain, {"w13_weight": codes, "w13_weight_scale_inv": scales})
    assert_fails(plain, {"w13_weight": codes, "w13_weight_scale_inv": scales.flip(0)}, "misplaced")


def test_nothing_else_is_allowed_with_it():
    bias = weight(320)
    plain, made = PLAIN | {"l.bias": bias}, quantize(W) | {"l.bias": bias}
    assert_proved(plain, made)
    assert_fails(plain, made | {"l.bias": bias + 1})
    assert_fails(plain, quantize(W))
    assert_fails(plain, made | {"m.weight_scale": made[SCALE].clone()})
    assert_fails(plain, made | {"l.weight_scale_inv": made[SCALE] * 2}, "two scales")
    assert_fails(plain, made | {"l.input_scale": torch.ones(1)}, "weights can't prove it")
    assert_proved(
        plain, made | {"l.input_scale": torch.ones(1)}, "unexpected:*.input_scale", "missing:*.input_scale"
    )
    assert_fails(made, {"l.weight": made["l.weight"], "l.bias": bias}, "no scale for its codes")
    assert_fails({"l.weight": W[:160]}, quantize(W), "shape went from [160, 384] to [320, 384]")


def test_a_wrapper_around_the_names_is_followed():
    norms = {f"norm{number}.weight": weight(8, seed=number) for number in range(3)}
    wrapped = {f"module.{name}": value for name, value in (quantize(W) | norms).items()}
    assert_proved(PLAIN | norms, wrapped, "renamed")


def test_a_scale_that_is_a_little_off_is_shown_with_enough_digits():
    plain = W.float()
    scale = plain.abs().max() / 127
    made = {"l.weight": (plain / scale).round().to(torch.int8), SCALE: scale * 1.001}
    assert_fails({"l.weight": plain}, made, "is 1.001 times")


def test_digests_alone_prove_nothing():
    assert_fails(rxhash.digest(PLAIN), quantize(W), "digests alone")


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("GPTQ", {"l.qweight": (torch.int32, 48, 320), "l.scales": (torch.float16, 3, 320)}),
        ("bitsandbytes", {"l.weight": (torch.uint8, 61440, 1), "l.weight.quant_map": (torch.float32, 16)}),
        ("bitsandbytes", {"l.weight": (torch.int8, 320, 384), "l.SCB": (torch.float32, 384)}),
        ("don't fit", {"l.weight": (torch.int8, 320, 384), SCALE: (torch.float32, 7)}),
    ],
)
def test_an_unknown_format_is_named_and_gets_no_numbers(words, parts):
    made = {name: torch.ones(shape, dtype=dtype) for name, (dtype, *shape) in parts.items()}
    assert_fails(PLAIN, made, words)
    assert not any(each.values for each in rxhash.diff(PLAIN, made, values=True).findings)
    assert not passes(PLAIN, made)
