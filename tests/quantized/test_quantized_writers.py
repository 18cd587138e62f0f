"""Weights that compressed-tensors, torchao and transformers' gpt-oss code really wrote or read."""

import pytest
import torch
import transformers
from quantized_support import assert_fails, assert_proved, assert_real_error, weight
from safetensors.torch import load_file, save_file

import rxhash

ACTIVATIONS = [f"{kind}:*.input_*" for kind in ("missing", "unexpected")]
SCHEMES = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W3A16"]
SCHEMES += ["NVFP4A16", "NVFP4", "MXFP4A16", "MXFP8A16"]


def linear(dtype=torch.bfloat16):
    model = torch.nn.Sequential(torch.nn.Linear(384, 256, dtype=dtype))
    model[0].weight.data, model[0].bias.data = weight(256, 384, dtype=dtype), weight(256, dtype=dtype)
    return model


def compress(model, scheme, folder=None, ignore=()):
    """Quantises in place, with the scales that the library computes from each block's extremes."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    apply_quantization_config(
        model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=list(ignore))
    )
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        w, args, overall = module.weight.data, module.quantization_scheme.weights, None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = overall = generate_gparam(w.min(), w.max())
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = w.reshape(rows, len(w) // rows, columns, -1)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
        module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero.reshape(module.weight_scale.shape))
        for name, parameter in module.named_parameters():
            if name.startswith("input_") and name.endswith("scale"):
                parameter.data.fill_(1)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    if folder:
        model.save_pretrained(folder)
        compressor.update_config(folder)
    return model


def doubled(scale):
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return (scale.view(torch.uint8) + 1).view(scale.dtype)
    return (scale.float() * 2).clamp(max=448).to(scale.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_files(scheme, dtype, tmp_path):
    plain, path = linear(dtype).state_dict(), tmp_path / "model.safetensors"
    save_file(compress(linear(dtype), scheme).state_dict(), path)
    assert_proved(plain, path, *ACTIVATIONS)
    made = {name: value for name, value in load_file(path).items() if ".input_" not in name}
    assert_fails(plain, made | {"0.weight_scale": doubled(made["0.weight_scale"])})
    plain["0.weight"][200, 300] += plain["0.weight"].abs().max()
    assert_fails(plain, made, "first at [200, 300]")


def test_any_two_schemes_of_one_weight_agree():
    made = [
        compress(linear(), each).state_dict() for each in ("FP8_BLOCK", "W4A16_ASYM", "NVFP4A16", "MXFP4A16")
    ]
    for number, first in enumerate(made):
        for second in made[:number]:
            assert_proved(first, second)


def test_nvfp4_with_rows_that_are_all_but_zero():
    models = linear(), linear()
    for model in models:
        model[0].weight.data[:64] *= torch.logspace(-8, -2, 64)[:, None]
    assert_proved(models[0].state_dict(), compress(models[1], "NVFP4A16").state_dict())


def torchao_weight(kind):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    model = linear()
    w, is_swizzled = model[0].weight.data, kind.endswith("swizzled")
    if kind.startswith("nvfp4"):
        overall = per_tensor_amax_to_scale(w.abs().max())
        return NVFP4Tensor.to_nvfp4(w, per_tensor_scale=overall, is_swizzled_scales=is_swizzled)
    if kind.startswith("mx"):
        element = torch.float4_e2m1fn_x2 if "fp4" in kind else torch.float8_e4m3fn
        return MXTensor.to_mx(w, element, 32, is_swizzled_scales=is_swizzled)
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
        "fp8": ao.Float8WeightOnlyConfig(),
    }
    ao.quantize_(model, configs[kind])
    return model[0].weight


TORCHAO = ["int8", "int4", "fp8", "mxfp4", "mxfp8 swizzled", "nvfp4", "nvfp4 swizzled"]


@pytest.mark.parametrize("kind", TORCHAO)
def test_live_torchao_subclasses(kind):
    plain, made = linear().state_dict(), torchao_weight(kind)
    assert_proved(plain, plain | {"0.weight": made})
    made.scale = doubled(made.scale)
    assert_fails(plain, plain | {"0.weight": made})


@pytest.mark.parametrize("kind", [each for each in TORCHAO if each != "int4"])
def test_torchao_files(kind, tmp_path):
    plain, made, path = linear().state_dict(), torchao_weight(kind), tmp_path / "model.safetensors"
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    tensors, metadata = flatten_tensor_state_dict(plain | {"0.weight": made})
    save_file(tensors, path, metadata)
    assert_proved(plain, path)
    if kind.startswith(("mx", "nv")):
        assert_real_error(plain, path, "0.weight", made.dequantize(torch.float32))


@pytest.mark.parametrize("columns", [64, 96])
def test_gpt_oss_experts_are_transposed(columns):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    w = weight(3, 64, columns)
    made = mx.MXTensor.to_mx(w, torch.float4_e2m1fn_x2, 32)
    blocks, scales = made.qdata.reshape(3, 64, -1, 16), made.scale.view(torch.uint8).reshape(3, 64, -1)
    plain, stored = (
        {"e.down_proj": w.mT.contiguous()},
        {"e.down_proj_blocks": blocks, "e.down_proj_scales": scales},
    )
    bias = {"e.down_proj_bias": weight(3, 64)}
    plain, stored = plain | bias, stored | bias
    assert_proved(plain, stored)
    assert_real_error(plain, stored, "e.down_proj", convert_moe_packed_tensors(blocks, scales))
    assert_fails(plain, stored | {"e.down_proj_scales": scales - 1}, "0.5 times")
    assert_fails(bias | {"e.down_proj": w}, stored)
    assert_proved(
        bias | {"mlp2_weight": w}, bias | {"mlp2_weight.blocks": blocks, "mlp2_weight.scales": scales}
    )


def test_zero_points_that_were_computed_in_bf16_raise_no_false_alarm():
    """Only a few groups in a million have roundings that all go one way, so this weight has skewed ones."""
    models = [torch.nn.Sequential(torch.nn.Linear(128, 16384, dtype=torch.bfloat16)) for _ in range(2)]
    for model in models:
        model[0].weight.data, model[0].bias.data = weight(16384, 128) - 0.04, weight(16384)
    assert_proved(models[0].state_dict(), compress(models[1], "W4A16_ASYM").state_dict())


@pytest.mark.parametrize("other_values", [{}, {"step": 3}])
@pytest.mark.parametrize("kind", TORCHAO)
def test_the_settings_of_a_torchao_format_are_neither_unchecked_nor_findings(kind, other_values):
    plain = linear().state_dict() | other_values
    made = plain | {"0.weight": torchao_weight(kind)}
    assert_proved(plain, made)
    assert rxhash.diff(plain, made).to_dict()["unchecked_names"] == []


def test_two_torchao_formats_agree():
    assert_proved({"w": torchao_weight("fp8")}, {"w": torchao_weight("int8")})


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        ("int8", "block_size", [256, 1]),
        ("int4", "block_size", [32, 1]),
        ("mxfp4", "block_size", 16),
        ("mxfp8 swizzled", "elem_dtype", torch.float8_e5m2),
        ("nvfp4 swizzled", "is_swizzled_scales", False),
    ],
)
def test_a_setting_that_makes_torchao_decode_other_values_fails(kind, setting, value):
    plain, made = linear().state_dict(), torchao_weight(kind)
    setattr(made, setting, value)
    assert_fails(plain, plain | {"0.weight": made}, f"whose {setting} doesn't fit")
    assert_fails({"w": torchao_weight(kind)}, {"w": made})


def test_torchao_settings_that_matter_are_still_reported():
    ao = pytest.importorskip("torchao.quantization")
    model = linear()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    names = rxhash.diff(linear(), model).to_dict()["unchecked_names"]
    assert names
    assert all(".act_quant_kwargs." in name for name in names)
    wider = torchao_weight("int4")
    wider.target_dtype = torch.int8
    assert_fails({"w": torchao_weight("int4")}, {"w": wider}, "torch.int8")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_compressed_tensors_folder_is_held_to_its_config(base, scheme, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    compress(model, scheme, tmp_path, ignore=["lm_head", "re:.*o_proj$"])
    assert rxhash.scan(tmp_path).problems == []
    assert rxhash.diff(base, tmp_path, allow=["quantized", *ACTIVATIONS]).passed
    text = (tmp_path / "config.json").read_text()
    for old, new in (
        ("o_proj", "v_proj"),
        ("o_proj", "other"),
        ("lm_head", "other"),
        ('"num_bits": ', '"num_bits": 1'),
    ):
        (tmp_path / "config.json").write_text(text.replace(old, new))
        assert {each.kind for each in rxhash.scan(tmp_path).problems} == {"setting"}


def test_a_torchao_folder_is_held_to_its_config(base, tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    config = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig(version=2))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
    model.save_pretrained(tmp_path)
    assert rxhash.scan(tmp_path).problems == []
    assert rxhash.diff(base, tmp_path, allow="quantized").passed
    (tmp_path / "config.json").write_text((base / "config.json").read_text())
    assert not rxhash.scan(tmp_path).healthy
    assert not rxhash.diff(base, tmp_path, allow="quantized").passed
