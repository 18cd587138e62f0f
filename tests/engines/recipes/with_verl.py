"""with_verl.py FOLDER: verl's own sync from a float32 FSDP2 model, over shared memory, to a vLLM on dummy weights."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import vllm_without_kernels
from common import MODEL, Handle, bare, follow_the_manual, join_ranks, try_syncs, without_the_tensor

vllm_without_kernels.prepare()
follow_the_manual("verl")
os.environ["VERL_RAY_JOB_ID"] = job = f"rxhash{os.getpid()}"

import torch
import transformers
import vllm
from torch.distributed.fsdp import fully_shard
from verl.plugin.platform import get_platform
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from verl.workers.rollout.vllm_rollout.vllm_rollout import ServerAdapter

# verl knows no CPU, so its calls to the device do nothing.
platform = type(get_platform())
platform.device_module = mock.MagicMock(
    mem_get_info=lambda *_: (0, 0), memory_allocated=lambda *_: 0, memory_reserved=lambda *_: 0
)
platform.current_device = lambda _: "cpu"
platform.is_ipc_supported = lambda _: False

server = bare(vLLMHttpServer, node_rank=0)
handle = Handle(server)
arguments = vllm.AsyncEngineArgs(
    MODEL,
    load_format="dummy",
    worker_extension_cls="verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension",
    **vllm_without_kernels.SMALL,
)
server.engine = handle.run(vllm.AsyncLLMEngine.from_engine_args, arguments).result()
rollout = bare(
    ServerAdapter,
    config=SimpleNamespace(checkpoint_engine=SimpleNamespace(update_weights_bucket_megabytes=1)),
    server_handle=handle,
    zmq_handle=f"ipc:///tmp/rl-colocate-zmq-{job}-replica-0-rank-0.sock",
    use_shm=True,
    replica_rank=0,
    rollout_rank=0,
    _has_server=True,
)

join_ranks()
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
trainer = bare(
    FSDPEngine,
    module=model,
    model_config=SimpleNamespace(lora={}, hf_config=model.config),
    _uses_fsdp2_cpu_offload_policy=False,
    _is_offload_param=False,
    _qat_enabled=False,
)


def sync():
    pairs, peft_config = trainer.get_per_tensor_param(base_sync_done=True)
    asyncio.run(rollout.update_weights(pairs, peft_config=peft_config, base_sync_done=True))


def lose_a_tensor():
    send = BucketedWeightSender.async_send_weights
    BucketedWeightSender.async_send_weights = lambda sender, pairs: send(sender, without_the_tensor(pairs))


try_syncs(list(model.parameters()), sync, lose_a_tensor)
server.engine.shutdown()
