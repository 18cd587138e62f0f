"""Tiny checkpoints of real architectures, in sizes that the engines can split between two ranks."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

# The vocabulary is no multiple of 64, so the engines pad it.
TEXT = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = TEXT | {"num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 2048,
    "mscale_all_dim": 1.0,
}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**GROUPED),
    "qwen2, tied, with one KV head": lambda: tf.Qwen2Config(
        **TEXT, num_key_value_heads=1, tie_word_embeddings=True
    ),
    "qwen3": lambda: tf.Qwen3Config(**GROUPED, head_dim=32),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(**GROUPED, **EXPERTS, num_experts=4),
    "mixtral": lambda: tf.MixtralConfig(**GROUPED, num_local_experts=4),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=200, n_embd=128, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2
    ),
    "gpt_neox": lambda: tf.GPTNeoXConfig(**TEXT),
    "phi3": lambda: tf.Phi3Config(**GROUPED),
    "gemma2": lambda: tf.Gemma2Config(**GROUPED, head_dim=32),
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **TEXT,
        **LATENT,
        **EXPERTS,
        num_key_value_heads=4,
        n_routed_experts=4,
        n_group=1,
        topk_method="noaux_tc",
        moe_layer_freq=1,
        scoring_func="sigmoid",
        rope_parameters=YARN,
        topk_group=1,
        first_k_dense_replace=1,
    ),
    "qwen3_next": lambda: tf.Qwen3NextConfig(
        **GROUPED | {"num_hidden_layers": 4},
        **EXPERTS,
        head_dim=32,
        num_experts=4,
        shared_expert_intermediate_size=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    ),
}


def build(name, seed=0, dtype=torch.bfloat16, **changes):
    """Every tensor is random, so that none can stand in for another."""
    config = CONFIGS[name]() if isinstance(name, str) else name
    config.update(changes)
    model, generator = tf.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.normal_(generator=generator)
    return model.to(dtype)


def adapted(model, **settings):
    from peft import LoraConfig, get_peft_model

    policy = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 7} | settings))
    generator = torch.Generator().manual_seed(5)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3, generator=generator)
    return policy


def saved(name, folder, seed=0, **changes):
    build(name, seed, **changes).save_pretrained(folder)
    return folder


def saved_in_fp8(form, folder):
    """A Llama with a scale for each block of 128 by 128, or for each row, in the layouts that vLLM reads."""
    saved("llama", folder, hidden_size=512, head_dim=128, intermediate_size=512)
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        key, shape = (
            ("_scale_inv", (rows // 128, columns // 128)) if form == "block" else ("_scale", (rows, 1))
        )
        weights[name], weights[name + key] = (
            weights[name].to(torch.float8_e4m3fn),
            torch.rand(shape, generator=generator),
        )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    numbers = {"num_bits": 8, "type": "float", "symmetric": True}
    by_row = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": "channel", "dynamic": False},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    quantization = (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        if form == "block"
        else {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "ignore": ["lm_head"],
            "config_groups": {"all": by_row},
        }
    )
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    return folder
