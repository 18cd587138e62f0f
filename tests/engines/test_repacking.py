"""Seals in a real vLLM, with its own repacking functions. The cases are in repacked_vllm.py."""

from pathlib import Path

import pytest
import small_models
from real_engines import python_of
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.engines
CASES = ["experts", "experts_from_dummy_weights", "fp8", "quantized_at_load", "unsealed"]
CASES += ["every_linear_layer", "latent_attention", "unsealed_latent_attention"]


def save_models(folder):
    for seed in 0, 1:
        for name in "llama", "qwen3_moe", "deepseek_v3":
            small_models.saved(name, folder / name / str(seed), seed)
        path = small_models.saved_in_fp8("block", folder / "fp8" / str(seed)) / "model.safetensors"
        if seed:
            save_file(
                {name: (each.float() * 0.7).to(each.dtype) for name, each in load_file(path).items()}, path
            )


def test_reworked_and_derived_weights(tmp_path):
    save_models(tmp_path)
    script = Path(__file__).with_name("repacked_vllm.py")
    assert python_of("vllm", script, tmp_path, *CASES).wait(580) == 0
