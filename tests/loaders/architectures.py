"""Builds a tiny model of any architecture that transformers has, and checks it against its own folder.

`make sweep` runs this file, which tries every causal language model.
"""

import argparse
import contextlib
import copy
import dataclasses
import gc
import resource
import sys
import tempfile
import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rxhash

MAX_PARAMETERS = 30_000_000
#: Each size, with the names that the configs have for it.
SIZES = {
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_shared_experts mamba_n_groups n_groups",
    2: "num_experts_per_tok moe_topk moe_top_k top_k_experts num_key_value_heads moe_k",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts zero_expert_num linear_num_key_heads "
    "linear_num_value_heads index_n_heads",
    8: "qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim",
    16: "head_dim q_lora_rank kv_lora_rank o_lora_rank moe_intermediate_size shared_expert_intermediate_size "
    "expert_ffn_hidden_size linear_key_head_dim linear_value_head_dim index_head_dim kv_channels "
    "hidden_size_per_layer_input global_head_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp shared_intermediate_size dim_ff",
    64: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size",
    320: "unpadded_vocab_size encoder_hash_byte_group_vocab vocab_size vocab_size_per_layer_input",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
#: What some configs need besides, because their defaults build no model.
SPECIAL = {
    "DbrxAttentionConfig": {"rope_theta": 1e4},
    "Gemma3nConfig": {"vision_config": None, "audio_config": None},
    "Kolibri1_1Config": {"index_num_heads": 1},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "MoshiDepthConfig": {"input_size": 64},  # The loader sets it to the outer model's width.
    "ReformerConfig": {"is_decoder": True, "axial_pos_embds_dim": (32, 32)},
}


def shrunk(kind, sizes):
    """Arguments that make a config of this class small, and the configs inside it too."""
    default = kind()
    fields = {field.name for field in dataclasses.fields(kind)}
    arguments = {name: size for name, size in sizes.items() if name in fields}
    for name in fields:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = type(value)(**shrunk(type(value), sizes))
        elif name == "pad_token_id" and value and "vocab_size" in sizes:
            arguments[name] = 0
    return arguments | SPECIAL.get(kind.__name__, {})


def recipes():
    """Configs have rules about their sizes, so later recipes leave more of them alone."""
    small = {name: size for size, names in SIZES.items() for name in names.split()}
    shallow = dict.fromkeys(DEPTHS.split(), 4)
    no_head_size = {name: size for name, size in small.items() if name != "head_dim"}
    equal_heads = no_head_size | {"num_key_value_heads": 4}
    mamba = equal_heads | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_num_heads": 4, "head_dim": 32}
    narrow = {name: size for name, size in small.items() if size >= 48}
    for sizes in (small, equal_heads, mamba, narrow):
        yield from (sizes | shallow, sizes)


def tiny(model_type, auto=transformers.AutoModelForCausalLM):
    """A model with random bf16 weights, or None if no recipe gives one that transformers saves and loads."""
    kind = transformers.CONFIG_MAPPING[model_type]
    for sizes in recipes():
        with contextlib.suppress(Exception):
            config = kind(**shrunk(kind, sizes))
            with torch.device("meta"):
                if auto.from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
                    continue
            return randomised(auto.from_config(config).to(torch.bfloat16))
    return None


def randomised(model):
    """Norms start as ones and biases as zeros, which would hide a tensor that is taken for another."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(generator=generator)
        if name.endswith("balancing_biases"):
            tensor[-1] = -1  # Zaya's loader sets it so, whatever the checkpoint says.
    return model


@contextlib.contextmanager
def flipped(tensor):
    """Flips the lowest bit of the last element for a while."""
    last = tensor.detach()[(-1,) * tensor.ndim].reshape(1).view(torch.uint8)
    last[0] ^= 1
    yield
    last[0] ^= 1


def check(model, folder, flips=6):
    """The model passes with no options, and not with a flipped bit, also in each tensor of its experts."""
    rxhash.verify(model, against=folder)
    never_saved = model._keys_to_ignore_on_save or ()
    live = {
        name: each for name, each in model.state_dict().items() if each.numel() and name not in never_saved
    }
    experts = [name for name in live if "experts" in name][:3]
    for name in [*list(live)[:: max(len(live) // flips, 1)], *experts]:
        with flipped(live[name]), pytest.raises(rxhash.MismatchError):
            rxhash.verify(model, against=folder)


def check_buffers(model, folder):
    """A computed buffer is noticed if it is wrong. Returns the names of those that stay outside."""
    outside = rxhash.verify(model, against=folder).unchecked
    buffers = dict(model.named_non_persistent_buffers())
    compared = [name for name, each in buffers.items() if name not in outside and each.numel()]
    for name in compared[:1] + compared[1:][-1:]:
        before = buffers[name].clone()
        buffers[name].copy_(before == 0)
        assert ("buffer", name) in [(each.kind, each.name) for each in rxhash.diff(folder, model).findings]
        buffers[name].copy_(before)
    return [name for name in buffers if name in outside]


def sweep_one(model_type):
    """What became of one architecture: "passed", or the reason why not."""
    if (fresh := tiny(model_type)) is None:
        return "not built"
    with tempfile.TemporaryDirectory() as folder:
        try:
            fresh.save_pretrained(folder)
            loaded, report = type(fresh).from_pretrained(folder, output_loading_info=True)
        except Exception as error:
            return f"not built: transformers can't save and load it ({str(error)[:100]!r})"
        try:
            assert rxhash.digest(fresh, as_saved=True) == rxhash.digest(folder), "as_saved is not the folder"
            check(loaded, folder)
            rxhash.verify(fresh, against=folder)
            if outside := check_buffers(loaded, folder):
                print(f"{model_type}: these buffers can't be computed again: {outside[:4]}", flush=True)
        except (Exception, pytest.fail.Exception) as error:
            return f"FAILED: {type(error).__name__}: {error}\nThe loader's own report: {report}"[:1200]
    return "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    # A config may make a huge buffer that its count of parameters does not show.
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    outcomes = []
    for model_type in parser.parse_args().model_types:
        outcomes.append(outcome := sweep_one(model_type))
        if outcome != "passed":
            print(f"{model_type}: {outcome}", flush=True)
        gc.collect()
    built = [each for each in outcomes if not each.startswith("not built")]
    print(
        f"{built.count('passed')} of {len(built)} passed; {len(outcomes) - len(built)} more could not be built."
    )
    return built.count("passed") != len(built)


if __name__ == "__main__":
    sys.exit(main())
