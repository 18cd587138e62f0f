"""Runs in vLLM's environment: `repacked_vllm.py FOLDER CASE...`. Each case has a real engine, in a process of its own.

On a CPU, vLLM picks kernels that need no repacking. Each case makes it run those of an H100, which are plain torch.
"""

import os
import sys
import traceback
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import vllm_without_kernels as stand_ins

stand_ins.prepare()

import torch  # noqa: E402
import vllm  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402
from faults import flip_bit  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.model_loader.utils import process_weights_after_loading  # noqa: E402

import rxhash  # noqa: E402


def interleave_experts():
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    convert = method.convert_to_unquantized_kernel_format
    backend = method.UnquantizedMoeBackend.FLASHINFER_CUTEDSL
    method.convert_to_unquantized_kernel_format = lambda _, **tensors: convert(backend, **tensors)


def requantize_blocks():
    from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    def process(_, layer):
        requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale_inv.data)

    Fp8LinearMethod.process_weights_after_loading = process


def load(worker, folder):
    with torch.no_grad():
        worker.get_model().load_weights(list(load_file(f"{folder}/model.safetensors").items()))


def process(worker):
    with torch.no_grad(), set_current_vllm_config(worker.vllm_config):
        process_weights_after_loading(worker.get_model(), worker.model_config, torch.device("cpu"))


def reload_layerwise(worker, folder):
    worker.reload_weights(weights_iterator=iter(load_file(f"{folder}/model.safetensors").items()))


def flip(worker, name):
    if worker.rank == worker.parallel_config.world_size - 1:
        flip_bit(worker.get_model(), name, 5)


class Engine:
    def __init__(self, folder, **options):
        self.llm = vllm.LLM(str(folder), **stand_ins.SMALL | options)

    def do(self, step, *arguments):
        self.llm.collective_rpc(step, args=arguments)

    def found(self, folder):
        """The same is found against the weights and against their manifest."""
        results = [rxhash.diff(each, self.llm) for each in (folder, rxhash.digest(folder))]
        print(results[0], results[1], sep="\n", flush=True)
        first, second = ({(each.kind, each.name) for each in result.findings} for result in results)
        assert first == second
        return first

    def kinds(self, folder):
        return {kind for kind, _ in self.found(folder)}


def six_states(models, parameter, is_idempotent, **options):
    first, second = models / "0", models / "1"
    engine = Engine(first, **options)
    if options.get("load_format") != "dummy":
        assert not engine.found(first)
        assert rxhash.digest(engine.llm) == rxhash.digest(first)
    engine.do(load, second)
    assert engine.kinds(second) == {"changed"}
    engine.do(process)
    assert not engine.found(second)
    assert engine.found(first) == {("changed", name) for name in rxhash.digest(first).tensors}
    engine.do(process)
    assert is_idempotent or engine.kinds(second) == {"changed"}
    engine.do(reload_layerwise, first)
    assert not engine.found(first)
    engine.do(flip, parameter)
    assert engine.kinds(first) == {"changed"}


LATENT = [f"model.layers.{number}.self_attn.kv_b_proj.weight" for number in (0, 1)]
EXPERTS = "model.layers.0.mlp.experts.routed_experts.w13_weight"


def experts(folder):
    interleave_experts()
    six_states(folder / "qwen3_moe", EXPERTS, False, tensor_parallel_size=2)


def experts_from_dummy_weights(folder):
    interleave_experts()
    six_states(folder / "qwen3_moe", EXPERTS, False, load_format="dummy")


def fp8(folder):
    requantize_blocks()
    six_states(folder / "fp8", "model.layers.1.mlp.down_proj.weight", True, tensor_parallel_size=2)


def quantized_at_load(folder):
    """vLLM's own flow for `quantization="fp8"`, with plain torch in the place of its kernel."""
    from vllm import _custom_ops

    def quantize(weight, scale=None, **_):
        scale = weight.abs().max().float().reshape(1) / 448
        return (weight / scale).to(torch.float8_e4m3fn), scale

    _custom_ops.scaled_fp8_quant = quantize
    first, second = folder / "llama/0", folder / "llama/1"
    engine = Engine(first, quantization="fp8")
    assert not engine.found(first)
    engine.do(reload_layerwise, second)
    assert not engine.found(second)
    assert engine.kinds(first) == {"changed"}


def install_without_naming():
    os.environ["VLLM_PLUGINS"] = "stand_ins"
    vllm.plugins.load_general_plugins()
    del os.environ["VLLM_PLUGINS"]
    from rxhash._engines import vllm_plugin

    vllm_plugin.register()


def keep_apart(worker):
    """A quantised or repacked source makes MLA's projections copies. In bf16 they may be views."""
    for name, parameter in worker.get_model().named_parameters():
        if name.endswith(("W_UK_T", "W_UV")):
            parameter.data = parameter.data.clone()


def unsealed(folder):
    install_without_naming()
    interleave_experts()
    engine = Engine(model := folder / "qwen3_moe/0")
    for _ in "as it started", "loaded and never processed":
        found = engine.found(model)
        assert {kind for kind, _ in found} == {"unchecked"}
        assert all(".experts." in name for _, name in found)
        engine.do(load, model)


def unsealed_latent_attention(folder):
    install_without_naming()
    engine = Engine(first := folder / "deepseek_v3/0")
    engine.do(keep_apart)
    assert engine.found(first) == {("unchecked", name) for name in LATENT}


def every_linear_layer(folder):
    """DeepSeek's modules have several parents, and MLA derives its projections from a layer that is reworked."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def repack(_, layer):
        layer.weight.data = layer.weight.data.flip(0)

    UnquantizedLinearMethod.process_weights_after_loading = repack
    down = "model.layers.0.mlp.down_proj.weight"
    six_states(folder / "deepseek_v3", down, False, tensor_parallel_size=2)


def latent_attention(folder):
    first, second = folder / "deepseek_v3/0", folder / "deepseek_v3/1"
    engine = Engine(first)
    assert not engine.found(first)

    engine.do(keep_apart)
    assert not engine.found(first)
    engine.do(load, second)
    assert engine.found(second) == {("changed", name) for name in LATENT}
    engine.do(process)
    assert not engine.found(second)

    def lose_the_rotary_cache(worker):
        next(each for name, each in worker.get_model().named_buffers() if "cos_sin" in name).zero_()

    engine.do(lose_the_rotary_cache)
    ((kind, name),) = engine.found(second)
    assert (kind, name.rpartition(".")[2]) == ("changed", "cos_sin_cache")


if __name__ == "__main__":
    failed = []
    for case in sys.argv[2:]:
        if not (child := os.fork()):
            try:
                globals()[case](Path(sys.argv[1]))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        failed += [case] if os.waitpid(child, 0)[1] else []
    sys.exit(f"These failed: {failed}" if failed else 0)
