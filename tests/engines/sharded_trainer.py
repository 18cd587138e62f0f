"""One of two ranks of an FSDP2 trainer in float32, which checks a server: RANK FOLDER ADDRESS."""

import sys
from unittest import mock

import torch
import torch.distributed as dist
from small_models import build
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import rxhash

rank, folder, address = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
trainer = fully_shard(build("qwen3_moe", dtype=torch.float32), mesh=init_device_mesh("cpu", (2,)))
with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("a gather")):
    rxhash.verify(address, against=trainer, cast="bf16")
    if rank == 1:
        trainer.model.layers[0].self_attn.o_proj.weight.detach().to_local()[3, 5] += 1
    (finding,) = rxhash.diff(trainer, address, cast="bf16").findings
assert (finding.name, finding.detail) == ("model.layers.0.self_attn.o_proj.weight", "on rank 0")
dist.destroy_process_group()
