"""A real Megatron-Core GPT that trains and saves on gloo ranks. Call these in a rank of `stacks.on_ranks`."""

import functools
import queue
import warnings
import zlib

import torch

VOCABULARY = 256
LENGTH = 8


def _on_the_cpu(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return function(*arguments, **options)

    return call


@functools.cache
def megatron_on_cpu():
    """Megatron asks for CUDA by name, so this process is made to answer with its CPU."""
    warnings.filterwarnings("ignore", module="megatron")
    import megatron.core
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel.random import initialize_rng_tracker
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = (
        None  # Without Transformer Engine, the router reads a name that was never set.
    )
    filesystem_async._results_queue = queue.Queue()  # Otherwise a save starts a second interpreter for this.

    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    real_type = torch.Tensor.type

    def cuda_type(tensor, *arguments):
        return real_type(tensor, *arguments) if arguments else real_type(tensor).replace(".", ".cuda.")

    torch.Tensor.type = cuda_type
    torch.Tensor.cuda = lambda tensor, *arguments, **options: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.compiler.set_stance("force_eager")
    torch.set_num_threads(1)
    initialize_rng_tracker(inference_rng_tracker=True)  # This one keeps no state on a GPU.
    return megatron.core


def gpt(
    tp=1, pp=1, ep=1, virtual=None, experts=None, tied=False, bf16=False, vocabulary=VOCABULARY, **settings
):
    """This rank's stages, in a list. The whole weights are the same in every layout.

    Ranks that `tp` and `pp` leave over are data-parallel. `settings` go to the `TransformerConfig`.
    """
    parallel_state = megatron_on_cpu().parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, virtual, expert_model_parallel_size=ep)
    dtype = torch.bfloat16 if bf16 else torch.float32
    defaults = {
        "num_layers": 4,
        "hidden_size": 32,
        "ffn_hidden_size": 48,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_router_load_balancing_type": "none",
    }
    config = TransformerConfig(
        **defaults | settings,
        num_moe_experts=experts,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=virtual,
        expert_model_parallel_size=ep,
        bf16=bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
    )
    stages = []
    for number in range(virtual) if virtual else [None]:
        stage = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=experts, moe_grouped_gemm=config.moe_grouped_gemm),
            vocab_size=vocabulary,
            max_sequence_length=LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=number),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=number),
            share_embeddings_and_output_weights=tied,
            vp_stage=number,
        )
        for parameter in stage.parameters():
            megatron_on_cpu().tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(
                parameter
            )
        if config.perform_initialization:
            _fill(stage)
        stages.append(Float16Module(config, stage) if bf16 else stage)
    return stages


def _fill(stage):
    """Give each shard its part of a random tensor that depends only on the name."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    def part(shard):
        generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
        return 0.1 * torch.randn(shard.global_shape, generator=generator)[shard.global_slice()]

    for entry in stage.sharded_state_dict().values():
        if isinstance(entry, ShardedTensor):
            entry.data.data.copy_(part(entry))
        elif isinstance(entry, ShardedTensorFactory):
            built = entry.build()
            if isinstance(built, ShardedTensor):
                entry.data.data.copy_(entry.merge_fn(part(built)))
            else:
                entry.data.data.copy_(entry.merge_fn([part(each) for each in nested_values(built)]))


def for_training(stages, distributed_optimizer=False, overlap_param_gather=False):
    """The stages in Megatron's `DistributedDataParallel`, and its own Adam, which is a `ChainedOptimizer`.

    That holds `DistributedOptimizer`s if asked, else `Float16OptimizerWithFloat16Params` or `FP32Optimizer`.
    """
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    config = stages[0].config
    config.finalize_model_grads_func = finalize_model_grads
    shared = {
        "use_distributed_optimizer": distributed_optimizer,
        "overlap_param_gather": overlap_param_gather,
    }
    wrapping = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **shared)
    wrapped = [DistributedDataParallel(config, wrapping, stage) for stage in stages]
    settings = OptimizerConfig(lr=0.01, bf16=config.bf16, params_dtype=config.params_dtype, **shared)
    return wrapped, get_megatron_optimizer(settings, wrapped)


def train_step(stages, optimizer, microbatches=2):
    """Forward and backward by Megatron's own schedule, on other tokens for each replica, and then a step."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    tokens = torch.randint(VOCABULARY // 2, (1, LENGTH), generator=generator)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

    def forward(batches, stage):
        output = stage(tokens, torch.arange(LENGTH)[None], future, labels=tokens)
        return output, lambda losses: (losses.mean(), {})

    for stage in stages:
        stage.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None] * len(stages),
        model=stages,
        num_microbatches=microbatches,
        seq_length=LENGTH,
        micro_batch_size=1,
    )
    return optimizer.step()


def sharded_state(stages, optimizer=None, form="dp_reshardable"):
    """The dict that Megatron-LM gives to `dist_checkpointing.save`."""
    stages = megatron_on_cpu().utils.unwrap_model(stages)
    names = ["model"] if len(stages) == 1 else [f"model{number}" for number in range(len(stages))]
    state = {name: stage.sharded_state_dict() for name, stage in zip(names, stages, strict=True)}
    if optimizer is not None:
        metadata = {"distrib_optim_sharding_type": form}
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    return state


def save(folder, stages, optimizer=None, form="dp_reshardable"):
    folder.mkdir(parents=True, exist_ok=True)
    megatron_on_cpu().dist_checkpointing.save(
        sharded_state(stages, optimizer, form) | {"iteration": 1}, str(folder)
    )
    return folder
