"""Checks engines that the caller's own process holds: CASE FOLDER RANK RANKS. FOLDER has the models 0 and 1."""

import asyncio
import os
import sys
from pathlib import Path

import faults
import pytest
import torch.distributed as dist
import vllm_without_kernels as stand_ins
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import rxhash

O_PROJ = "model.layers.1.self_attn.o_proj.weight"


def started(folder, **options):
    import vllm

    return vllm.LLM(str(folder), **stand_ins.SMALL, **options)


async def in_a_loop(folder):
    import vllm

    engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(str(folder), **stand_ins.SMALL))
    await asyncio.to_thread(rxhash.verify, engine, against=folder)
    with pytest.raises(rxhash.RxhashError, match="to_thread"):
        rxhash.verify(engine, against=folder)
    engine.shutdown()


def objects(folder, *_):
    stand_ins.prepare()
    asyncio.run(in_a_loop(folder / "0"))
    for has_own_process in "10":
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = has_own_process
        llm = started(folder / "0")
        rxhash.verify(llm, against=folder / "0")
        assert len(rxhash.diff(folder / "1", llm).findings) == 45


def unnamed(folder, *_):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    stand_ins.prepare()
    del os.environ["VLLM_PLUGINS"]
    llm = started(folder / "0", distributed_executor_backend="uni")
    assert [name for name in sys.modules if name.startswith("rxhash._engines.")] == [
        "rxhash._engines.vllm_plugin"
    ]
    rxhash.verify(llm, against=folder / "0")


def launched(folder, rank, ranks):
    """Each pair of ranks is an engine, with weights of its own."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    stand_ins.prepare()
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=ranks)
    engine, place = divmod(rank, 2)
    own = folder / str(engine)
    llm = started(own, tensor_parallel_size=2, distributed_executor_backend="external_launcher")
    rxhash.verify(llm, against=own)
    assert len(rxhash.diff(folder / str(1 - engine), llm).findings) == 45
    if engine == 1:
        return  # The first engine must not need it.
    rxhash.verify(llm, against=rxhash.digest(own))
    assert rxhash.digest(llm).tensors == rxhash.digest(own).tensors

    # One rank has no reference, then another one, and then sleeps.
    with pytest.raises(FileNotFoundError if place else rxhash.RxhashError, match="absent"):
        rxhash.verify(llm, against=folder / "absent" if place else own)
    weights = load_file(own / "model.safetensors")
    with pytest.raises(rxhash.RxhashError, match="same call"):
        rxhash.verify(llm, against={O_PROJ: weights[O_PROJ]} if place else weights)
    sleeping = llm.llm_engine.model_executor.sleeping_tags
    sleeping.update(["weights"] if place else [])
    with pytest.raises(rxhash.RxhashError, match="asleep"):
        rxhash.verify(llm, against=rxhash.digest(own))
    sleeping.clear()

    if place == 1:
        llm.apply_model(lambda model: faults.flip_bit(model, O_PROJ))
    references = [own]
    if ranks == 2:  # A trainer that is sharded over the same processes.
        mesh = init_device_mesh("cpu", (2,))
        references.append(
            {name: distribute_tensor(weights[name], mesh, [Shard(0)]) for name in sorted(weights)}
        )
    for reference in references:
        (finding,) = rxhash.diff(reference, llm).findings
        assert (finding.name, finding.detail) == (O_PROJ, "on rank 1")


if __name__ == "__main__":
    case, folder, rank, ranks = sys.argv[1:]
    globals()[case](Path(folder), int(rank), int(ranks))
