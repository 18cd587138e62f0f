"""Independent ways to read torch tensors, and small real models."""

import pickle
import types

import torch
from support import aggregate, tensor_digest

NAMES = {
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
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


class Unknown:
    """The reference's stand-in for every other class."""

    arguments = ()

    def __init__(self, *arguments):
        self.arguments = arguments


class OnlyWhatWasSaved(pickle.Unpickler):
    def find_class(self, module, name):
        if (module, name) in (("torch._utils", "_rebuild_tensor_v2"), ("collections", "OrderedDict")):
            return super().find_class(module, name)
        return getattr(torch, name) if module == "torch" and name.endswith("Storage") else Unknown


def arrays_in_torch_file(path):
    """The tensors that torch finds in the file, by their names."""
    module = types.ModuleType("only_what_was_saved")
    module.Unpickler = OnlyWhatWasSaved
    module.load = lambda file, **options: OnlyWhatWasSaved(file, **options).load()
    arrays = {}

    def add(name, value):
        if isinstance(value, Unknown):
            add(f"{name}.__args__", value.arguments)
            value = {key: each for key, each in vars(value).items() if key != "arguments"}
        if isinstance(value, torch.TypedStorage):
            value = torch.empty(0, dtype=value.dtype).set_(value)
        if isinstance(value, torch.Tensor):
            arrays[name.removeprefix(".")] = value.detach().numpy()
        elif isinstance(value, dict | list | tuple):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{name}.{key}", each)

    add("", torch.load(path, "cpu", pickle_module=module, weights_only=False))
    return arrays
