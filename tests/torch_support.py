"""Independent ways to read torch tensors, and small real models."""

import torch
from support import aggregate, tensor_digest

NAMES = {
    "bfloat16": "BF16",
    "float32": "F32",
    "float16": "F16",
    "int64": "I64",
    "complex64": "C64",
    "uint8": "U8",
}


def raw_bytes(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""


def torch_reference(scheme, tensors):
    rows = {}
    for name, t in tensors.items():
        digest = tensor_digest(scheme, raw_bytes(t), name, str(t.dtype), t.shape)
        rows[name] = NAMES[str(t.dtype).removeprefix("torch.")], t.shape, digest
    return aggregate(scheme, rows)


def small_net(seed=0):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    net[1].register_buffer("cache", torch.rand(3), persistent=False)
    return net


def small_llama(seed=0, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": 101, "num_hidden_layers": 2} | sizes | settings))
