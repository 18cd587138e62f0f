"""with_slime.py FOLDER CHECKOUT PORT: slime's own colocated sync, from tensors in Megatron's layout to an SGLang."""

import sys
from types import SimpleNamespace
from unittest import mock

import sglang_without_kernels
from common import MODEL, Handle, bare, follow_the_manual, get, join_ranks, try_syncs, without_the_tensor

sglang_without_kernels.prepare(1)
follow_the_manual("slime")
sys.path.append(sys.argv[2])

import ray
import torch
import transformers
from megatron.core import mpu
from megatron.core.transformer import TransformerConfig
from slime.backends.megatron_utils.update_weight import hf_weight_iterator_direct
from slime.backends.megatron_utils.update_weight.update_weight_from_tensor import UpdateWeightFromTensor
from slime.backends.sglang_utils.sglang_engine import SGLangEngine
from slime.utils import accelerator, distributed_utils

ray.get = get
# slime knows no CPU. Its tensors go by shared memory here, and not by CUDA's handles.
accelerator._backend = lambda: mock.MagicMock(**{"current_device.return_value": "cpu"})
hf_weight_iterator_direct.monkey_patch_torch_reductions = lambda: None
torch.multiprocessing.set_sharing_strategy("file_system")

join_ranks()
distributed_utils.init_gloo_group()
mpu.initialize_model_parallel()

sizes = transformers.AutoConfig.from_pretrained(MODEL)
width = sizes.hidden_size
shapes = {
    "embedding.word_embeddings.weight": (256, width),  # Megatron pads the vocabulary.
    "output_layer.weight": (256, width),
    "decoder.final_layernorm.weight": (width,),
}
for layer in range(sizes.num_hidden_layers):
    heads = sizes.num_attention_heads + 2 * sizes.num_key_value_heads
    own = {
        "self_attention.linear_qkv.weight": (heads * sizes.head_dim, width),
        "self_attention.linear_qkv.layer_norm_weight": (width,),
        "self_attention.linear_proj.weight": (width, width),
        "mlp.linear_fc1.weight": (2 * sizes.intermediate_size, width),
        "mlp.linear_fc1.layer_norm_weight": (width,),
        "mlp.linear_fc2.weight": (width, sizes.intermediate_size),
    }
    shapes |= {f"decoder.layers.{layer}.{name}": shape for name, shape in own.items()}
weights = {f"module.module.{name}": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
config = TransformerConfig(
    num_layers=sizes.num_hidden_layers, hidden_size=width, num_attention_heads=sizes.num_attention_heads
)
model = SimpleNamespace(config=config, named_parameters=weights.items, named_buffers=list)
args = SimpleNamespace(
    megatron_to_hf_mode="raw",
    update_weight_buffer_size=200_000,
    vocab_size=sizes.vocab_size,
    hidden_size=width,
    kv_channels=sizes.head_dim,
    num_attention_heads=sizes.num_attention_heads,
    num_query_groups=sizes.num_key_value_heads,
    num_experts=None,
    q_lora_rank=None,
    actor_num_nodes=1,
    actor_num_gpus_per_node=1,
    rollout_num_gpus_per_engine=1,
)
engine = bare(SGLangEngine, node_rank=0, server_host="127.0.0.1", server_port=int(sys.argv[3]))
updater = UpdateWeightFromTensor(args, [model], lambda: weights, model_name="llama", quantization_config=None)
updater.connect_rollout_engines([Handle(engine)], None)


def lose_a_tensor():
    send = updater._send_hf_params
    updater._send_hf_params = lambda bucket: send(list(without_the_tensor(bucket)))


try_syncs(list(weights.values()), updater.update_weights, lose_a_tensor)
