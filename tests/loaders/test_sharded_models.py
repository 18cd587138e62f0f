"""FSDP2 models on two real ranks, against their folders."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from architectures import tiny
from peft import LoraConfig, get_peft_model
from support import TESTS_ON_PATH
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch_support import torch_reference

from rxhash import MismatchError, diff, digest, distributed, verify
from rxhash._frameworks.torch.framework import ModuleSource
from rxhash._frameworks.torch.loaders.view import CheckpointView, Converter
from rxhash._hashing.digester import Digester
from rxhash._hashing.options import DigestOptions
from rxhash._ranks.collectives import Ranks
from rxhash._ranks.digest import digest_opened
from rxhash._sources import walk
from rxhash._tensor.source import Reading


def on_each_of_two_ranks(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    mesh, saved = init_device_mesh("cpu", (2,)), f"{folder}/model"
    for axis in (0, 1):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved).float()
        fully_shard(
            model, mesh=mesh, shard_placement_fn=lambda p, axis=axis: Shard(axis if p.ndim == 3 else 0)
        )
        assert distributed.digest(model, as_saved=True, cast="bf16") == digest(saved)
        assert verify(saved, against=model, cast="bf16").identical
        assert {each.kind for each in verify(model, against=saved, allow="widened").findings} == {"widened"}
        assert verify(model, against=digest(saved, cast="f32")).identical
        if rank == 1:
            model.model.layers[0].mlp.experts.down_proj.detach().to_local()[-1, -1, -1] += 1
        (finding,) = diff(model, saved, cast="bf16").findings
        assert finding.name == "model.layers.0.block_sparse_moe.experts.3.w2.weight"
    if rank == 1:
        model.model.rotary_emb.inv_freq.zero_()
    assert "buffer" in {each.kind for each in diff(model, saved, cast="bf16").findings}
    with pytest.raises(FileNotFoundError):  # One rank's error reaches all of them.
        verify(model, against=saved if rank else f"{folder}/absent")

    torch.manual_seed(0)
    adapted = get_peft_model(
        tiny("llama"), LoraConfig(target_modules=["q_proj"]), autocast_adapter_dtype=False
    )
    adapted.save_pretrained(adapter := f"{folder}/adapter", is_main_process=rank == 0)
    dist.barrier()
    fully_shard(adapted, mesh=mesh)
    assert verify(adapted, against=adapter).identical
    if rank == 1:
        adapted.base_model.disable_adapter_layers()
    with pytest.raises(MismatchError, match="is disabled"):
        verify(adapted, against=adapter)

    whole = torch.arange(4.0 * 6 * 8).view(4, 6, 8)
    converter = Converter({"w": distribute_tensor(whole, mesh, [Shard(1)])})

    def transposed_experts(tensors):
        return {str(number): each.T for number, each in enumerate(tensors["w"])}

    parts = converter.results(transposed_experts, ("w",))
    view = CheckpointView("", parts)
    source = ModuleSource(torch.nn.Module(), Reading(walk), view)
    manifest = digest_opened(Ranks(None), Digester(DigestOptions()), source, False).manifest
    assert manifest.digest == torch_reference("tree", transposed_experts({"w": whole}))
    dist.destroy_process_group()


def test_a_sharded_model_verifies_with_no_gather(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "model")
    env = os.environ | {"PYTHONPATH": TESTS_ON_PATH}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [each.wait(200) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()


if __name__ == "__main__":
    on_each_of_two_ranks(int(sys.argv[1]), sys.argv[2])
