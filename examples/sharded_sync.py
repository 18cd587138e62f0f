"""Check a 3-rank float32 FSDP2 trainer against a 2-rank bf16 engine with fused projections.

Neither side gathers its weights. Each saves a manifest, and the manifests are compared.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rxhash

CONFIG = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPES = {
    "self_attn": {"q_proj": (64, 64), "k_proj": (64, 16), "v_proj": (64, 16), "o_proj": (64, 64)},
    "mlp": {"gate_proj": (64, 176), "up_proj": (64, 176), "down_proj": (176, 64)},
}
#: The axis on which the engine divides each tensor, by its name after the split. Norms are replicated.
SHARDS = {"*.[qkv]_proj.*": 0, "*.gate_proj.*": 0, "*.up_proj.*": 0, "*.o_proj.*": 1, "*.down_proj.*": 1}


def build_layer() -> torch.nn.Module:
    torch.manual_seed(0)
    layer = torch.nn.Module()
    layer.norm = torch.nn.RMSNorm(64)
    for block, shapes in SHAPES.items():
        layer.add_module(
            block,
            torch.nn.ModuleDict(
                {name: torch.nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
            ),
        )
    return layer


def trainer(rank: int, size: int, folder: Path) -> None:
    model = fully_shard(build_layer(), mesh=init_device_mesh("cpu", (size,)))
    manifest = rxhash.distributed.digest(model, cast="bf16")
    if rank == 0:
        manifest.save(folder / "trainer.json")


def engine(rank: int, size: int, folder: Path) -> None:
    synced = {name: tensor.bfloat16() for name, tensor in build_layer().state_dict().items()}

    def shard(name: str, axis: int = 0) -> torch.Tensor:
        return synced[f"{name}.weight"].chunk(size, axis)[rank]

    for name, halves in (("engine", ("gate", "up")), ("faulty", ("up", "gate"))):
        weights = {
            "norm.weight": synced["norm.weight"],
            "self_attn.qkv_proj.weight": torch.cat([shard(f"self_attn.{each}_proj") for each in "qkv"]),
            "self_attn.o_proj.weight": shard("self_attn.o_proj", 1),
            "mlp.gate_up_proj.weight": torch.cat([shard(f"mlp.{each}_proj") for each in halves]),
            "mlp.down_proj.weight": shard("mlp.down_proj", 1),
        }
        manifest = rxhash.distributed.digest(
            weights, split=rxhash.layouts.fused_projections(CONFIG), shards=SHARDS
        )
        if rank == 0:
            manifest.save(folder / f"{name}.json")


def run_rank(rank: int, role: str, size: int, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / role).as_uri(), rank=rank, world_size=size)
    {"trainer": trainer, "engine": engine}[role](rank, size, folder)
    # gloo's threads free a collective's tensors after it returns, and abort a Python that is exiting by then.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for role, size in (("trainer", 3), ("engine", 2)):
            torch.multiprocessing.spawn(run_rank, (role, size, folder), size)
        print(rxhash.verify(folder / "engine.json", against=folder / "trainer.json"))
        print("\nAn engine that loaded gate and up the wrong way round:")
        print(rxhash.diff(folder / "trainer.json", folder / "faulty.json"))
