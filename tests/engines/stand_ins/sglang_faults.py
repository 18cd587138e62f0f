"""What the tests do to a rank of SGLang. The weight checker's action "fault NAME ARGUMENT..." calls one of these."""

import torch
from faults import flip_bit
from safetensors.torch import load_file


def repack(original, method, layer):
    """An invented layout for the MLP's last projection, of the same shape: each row moves down by one."""
    original(method, layer)
    if layer.weight.shape[0] == 128 and getattr(layer, "input_size", 0) == 256:
        layer.weight.data.copy_(layer.weight.data.roll(1, 0))


def flip(runner, rank, name):
    if torch.distributed.get_rank() == int(rank):
        flip_bit(runner.model, name)


def load(runner, folder):
    """A bare load, after which nothing is processed."""
    runner.model.load_weights(load_file(f"{folder}/model.safetensors").items())


def process(runner):
    for layer in runner.model.modules():
        if method := getattr(layer, "quant_method", None):
            method.process_weights_after_loading(layer)


def damage(runner, name):
    """Change one element of a tensor that is no parameter."""
    path, _, attribute = name.rpartition(".")
    tensor = getattr(runner.model.get_submodule(path), attribute)
    tensor.data[(0,) * tensor.ndim] += 1


def load_but_keep(runner, folder, name):
    """A load that leaves a derived tensor as it was."""
    path, _, attribute = name.rpartition(".")
    layer = runner.model.get_submodule(path)
    before = getattr(layer, attribute).clone()
    load(runner, folder)
    getattr(layer, attribute).copy_(before)


def write(runner, folder, name):
    """Write one parameter as a transfer into its memory would, so that nothing is derived from it."""
    parameter = runner.model.get_parameter(name)
    parameter.weight_loader(parameter, load_file(f"{folder}/model.safetensors")[name])


def activate(runner):
    """What a request does first: it copies its adapter into a slot."""
    runner.lora_manager.fetch_new_loras(set(runner.lora_manager.loras))


def damage_slot(runner, rank):
    if torch.distributed.get_rank() == int(rank):
        runner.lora_manager.memory_pool.B_buffer["down_proj"][1][:, 0, 0] += 1


def state(runner, host, key="", workers="1"):
    """Change what the rank's settings say. The server goes on listening on 127.0.0.1 alone."""
    from rxhash._engines.sglang import _serving_settings

    settings = _serving_settings(runner)
    stated = {"host": host, "admin_api_key": key or None, "tokenizer_worker_num": int(workers)}
    for name, value in stated.items():
        if hasattr(settings, "_set"):
            settings._set(name, value)
        else:
            setattr(settings, name, value)


def around_check(original, runner, action, *arguments, **options):
    first, *rest = action.split()
    if first != "fault":
        return original(runner, action, *arguments, **options)
    with torch.no_grad():
        return globals()[rest[0]](runner, *rest[1:])
