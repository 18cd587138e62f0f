"""with_openrlhf.py FOLDER: OpenRLHF's own sync from the ranks of a ZeRO-3 model. A pipe takes the place of NCCL."""

import os
from types import SimpleNamespace
from unittest import mock

import vllm_without_kernels
from common import (
    DROPPED,
    FOLDER,
    MODEL,
    RANK,
    Handle,
    bare,
    follow_the_manual,
    get,
    join_ranks,
    try_syncs,
    without_flash_attention,
)

vllm_without_kernels.prepare()
follow_the_manual("OpenRLHF")
without_flash_attention()
os.environ["RAY_ADDRESS"] = "unused"  # Otherwise the actor asks the cluster for it.

import ray
import stacks
import torch
import transformers
from openrlhf.trainer.ray.vllm_engine import RolloutRayActor
from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

PIPE = FOLDER / "pipe"
ray.get = get
torch.cuda.current_stream = torch.cuda.synchronize = lambda *_: None


def bytes_of(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


def receive(tensor, **_):
    bytes_of(tensor)[:] = memoryview(PIPE.read_bytes())


class WorkerOnCpu(WorkerWrap):
    _model_update_with_ray = False
    _model_update_group = SimpleNamespace(broadcast=receive)

    def update_weight(self, *arguments):
        empty = torch.empty
        with mock.patch("torch.empty", lambda shape, dtype, device: empty(shape, dtype=dtype)):
            super().update_weight(*arguments)

    def lose_a_tensor(self):
        model = self.model_runner.model
        load = model.load_weights
        model.load_weights = lambda weights: load([each for each in weights if each[0] != DROPPED])


engines = []
if RANK == 0:
    os.mkfifo(PIPE)
    actor = bare(RolloutRayActor.__ray_actor_class__)
    engines.append(Handle(actor))
    options = {"worker_extension_cls": "__main__.WorkerOnCpu", "num_gpus": 0, "full_determinism": False}
    engines[0].run(actor.__init__, model=MODEL, **options, **vllm_without_kernels.SMALL).result()

join_ranks()
deepspeed = stacks.deepspeed_on_cpu()
from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
config = stacks.zero_config(3) | {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
sharded, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
settings = SimpleNamespace(vllm=SimpleNamespace(), ds=SimpleNamespace(zero_stage=3, tensor_parallel_size=1))
trainer = bare(
    ActorPPOTrainer,
    strategy=SimpleNamespace(args=settings),
    actor=SimpleNamespace(model=sharded),
    vllm_engines=engines,
    use_cuda_ipc=False,
    _model_update_group=SimpleNamespace(broadcast=lambda tensor, **_: PIPE.write_bytes(bytes_of(tensor))),
)


def sync():
    try:
        trainer.broadcast_to_vllm()
    except AssertionError:
        torch.distributed.barrier()  # The other ranks wait there, until Ray ends the job.
        raise


def lose_a_tensor():
    get([each.run(actor.llm.collective_rpc, "lose_a_tensor") for each in engines])


try_syncs([each.ds_tensor for each in model.parameters()], sync, lose_a_tensor)
if RANK == 0:
    actor.llm.shutdown()
