"""Adapters and their merges, as PEFT makes them and as the formula gives them."""

import copy
import json

import numpy as np
import peft
import torch
from support import save

from rxhash import lora

TARGETS = ["q_proj", "v_proj", "down_proj"]
ADAPTER = "adapter_model.safetensors"
Q = "model.layers.0.self_attn.q_proj.weight"


def adapted(base, size=0.02, autocast=True, **settings):
    """A copy of the base with an adapter whose every trainable tensor has moved."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": TARGETS} | settings)
    torch.manual_seed(1)
    model = peft.get_peft_model(copy.deepcopy(base), config, autocast_adapter_dtype=autocast)
    for each in model.parameters():
        if each.requires_grad:
            each.data += size * torch.randn_like(each)
    return model


def merged(model, times=1, **options):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] *= times
    return model.merge_and_unload(**options)


def failing(result):
    return {each["name"]: each["detail"] for each in result.to_dict()["findings"] if not each["allowed"]}


def saved(folder, base, model):
    for name, each in (("base", base), ("adapter", model), ("merged", merged(model))):
        each.save_pretrained(folder / name)
    return folder / "base", folder / "adapter", folder / "merged"


def by_hand(folder, weight=(6, 8), module="q", scale=2, **config):
    random = np.random.default_rng(0)
    w, a, b = (random.standard_normal(s, np.float32) for s in (weight, (2, weight[1]), (weight[0], 2)))
    factors = {f"base_model.model.{module}.lora_{side}.weight": x for side, x in (("A", a), ("B", b))}
    save(folder / "adapter/adapter_model.safetensors", factors)
    (folder / "adapter/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4} | config))
    base = save(folder / "base.safetensors", {"q.weight": w, "norm": w[0]})
    result = save(folder / "merged.safetensors", {"q.weight": w + scale * (b @ a), "norm": w[0]})
    return base, folder / "adapter", result


def on_base(folder, **changes):
    """The report of `lora --base`, after those changes to the adapter's config."""
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return lora._inspect_on_base(folder / "adapter", folder / "base", None, None).to_dict()
