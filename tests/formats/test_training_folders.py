"""Checkpoints in the layouts of DeepSpeed, Megatron, NeMo and torch.distributed.checkpoint."""

import argparse
import io
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import VECTORS, save, tar_of, weights

from rxhash import FormatError, diff, digest, verify

DEEPSPEED, MEGATRON, DCP = VECTORS / "deepspeed", VECTORS / "megatron", VECTORS / "dcp"
MODEL_STATES = "global_step1/mp_rank_00_model_states.pt"
STATE = {name: torch.from_numpy(array) for name, array in weights().items()}


@pytest.fixture
def copy(tmp_path):
    return lambda source, to="copy": shutil.copytree(source, tmp_path / to)


def flip(path, value):
    """Change one bit of the tensor that has these bytes."""
    data = bytearray(path.read_bytes())
    data[data.index(value.numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("stage", ["zero1", "zero2"])
def test_a_zero_folder_is_its_model(stage):
    model = DEEPSPEED / f"{stage}.safetensors"
    assert digest(DEEPSPEED / stage) == digest(DEEPSPEED / stage / "global_step1") == digest(model)
    unchecked = verify(DEEPSPEED / stage, against=model).unchecked
    assert {MODEL_STATES, "global_step1/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"} <= set(unchecked)


def test_latest_picks_the_step_and_what_lies_beside_the_model_is_reported(copy):
    folder = copy(DEEPSPEED / "zero2")
    for tag, step, scale in (("old", 1, 2.0), ("new", 2, 1.0)):
        shutil.copytree(folder / "global_step1", folder / tag)
        model = {name: each * scale for name, each in STATE.items()}
        content = {"module": model, "global_steps": step, "ema": torch.ones(1)}
        torch.save(content, folder / tag / "mp_rank_00_model_states.pt")
    (folder / "latest").write_text("new\r\n")
    assert "new/mp_rank_00_model_states.pt/ema" in verify(folder, against=STATE).unchecked
    result = diff(folder / "old", folder / "new")
    assert len(result.findings) == 3
    assert "global_steps" in str(result)
    for name in ("gone", "../copy/new", ""):
        (folder / "latest").write_text(name)
        with pytest.raises(FormatError, match=r"latest.*no folder beside it.*'new'"):
            digest(folder)


def test_a_folder_with_weights_of_its_own_keeps_them(copy):
    save((folder := copy(DEEPSPEED / "zero3")) / "model.safetensors", weights())
    assert digest(folder) == digest(STATE)


def test_a_lone_file_of_model_states_keeps_its_digest(tmp_path):
    file = shutil.copy(DEEPSPEED / "zero2" / MODEL_STATES, tmp_path)
    assert digest(tmp_path) == digest(file)
    assert "module.embed.weight" in digest(file).tensors


@pytest.mark.parametrize(
    ("name", "lost", "says"),
    [
        ("zero3", "*rank_1_*", "lacks .zero_pp_rank_1_mp_rank_00_model_states.pt.*Copy"),
        ("zero3", "*rank_1_*optim_states.pt", "lacks .zero_pp_rank_1_mp_rank_00_optim_states.pt.*Copy"),
        ("moe", None, "split.*expert_0"),
        ("moe", "layer_*", "split.*experts"),
        ("pipe", None, "split.*layer_00"),
        ("pipe", "*_0[01]-model* *rank_01*", "split"),
        ("zero2", "*model_states.pt", "lacks mp_rank_00_model_states.pt"),
        ("zero2-no-frozen", None, "exclude_frozen_parameters.*lenient"),
    ],
)
def test_a_part_of_a_deepspeed_model_is_refused(tmp_path, name, lost, says):
    shutil.copytree(DEEPSPEED / name, tmp_path / "m", ignore=shutil.ignore_patterns(*(lost or "").split()))
    with pytest.raises(FormatError, match=says):
        digest(tmp_path / "m")


def test_zero_3_is_joined_as_deepspeed_joins_it():
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    joined = get_fp32_state_dict_from_zero_checkpoint(DEEPSPEED / "zero3")
    result = verify(DEEPSPEED / "zero3", against=joined, cast="bf16")
    assert result.identical
    assert digest(DEEPSPEED / "zero3").aliases == {"head.weight": "embed.weight"}


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("zero_pp_rank_1_mp_rank_00_model", lambda saved: saved.update(global_steps=2)),
        ("zero_pp_rank_0_mp_rank_00_model", lambda saved: saved["frozen_param_shapes"].popitem()),
        ("zero_pp_rank_0_mp_rank_00_model", lambda saved: saved.update(frozen_param_shapes=None)),
        ("zero_pp_rank_0_mp_rank_00_model", lambda saved: saved.update(dp_world_size=1)),
        ("zero_pp_rank_0_mp_rank_00_model", lambda saved: saved.update(mp_world_size=2)),
        (
            "bf16_zero_pp_rank_1_mp_rank_00_optim",
            lambda saved: saved["optimizer_state_dict"]["fp32_flat_groups"].append(torch.ones(2)),
        ),
        (
            "bf16_zero_pp_rank_1_mp_rank_00_optim",
            lambda saved: saved["optimizer_state_dict"].update(fp32_flat_groups=[torch.ones(2)]),
        ),
    ],
)
def test_zero_3_files_that_do_not_add_up_are_refused(copy, file, change):
    folder = copy(DEEPSPEED / "zero3")
    path = folder / f"global_step1/{file}_states.pt"
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)
    with pytest.raises(FormatError, match="global_step1"):
        digest(folder)


def test_accelerates_sharded_folder_is_its_model(tmp_path):
    def save_sharded(name, state):
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)

    save_sharded("pytorch_model_fsdp_0", {"model": STATE})
    save_sharded("optimizer_0", {"optimizer": {"step": torch.ones(1)}})
    torch.save({"epoch": 1}, tmp_path / "sampler.bin")
    assert digest(tmp_path) == digest(STATE)
    assert digest(tmp_path / "pytorch_model_fsdp_0") == digest({"model": STATE})
    save_sharded("pytorch_model_fsdp_1", {"model": STATE})
    with pytest.raises(FormatError, match="more than one model"):
        digest(tmp_path)


def test_the_advice_for_a_part_works(copy):
    with pytest.warns(UserWarning, match="only part"):
        assert "frozen.weight" not in digest(DEEPSPEED / "zero2-no-frozen", lenient=True).tensors
    for name in ("moe", "pipe"):
        verify(copy(DEEPSPEED / name, name), against=DEEPSPEED / name, whole=True)


@pytest.mark.parametrize("version", ["0.12.1", "0.16.1", "0.19.2"])
@pytest.mark.parametrize(("text", "name"), [("10\n", "iter_0000010"), ("release", "release")])
def test_a_megatron_run_is_its_latest_iteration(copy, version, text, name):
    root = copy(MEGATRON / f"mcore-{version}", f"run/{name}").parent
    copy(DCP / "by-rank", "run/iter_0000020")
    (root / "latest_checkpointed_iteration.txt").write_text(text)
    unchecked = verify(root, against=MEGATRON / "whole.safetensors").unchecked
    assert {f"{name}/common.pt", "common_state/shard_0_1"} & set(unchecked)
    assert "iter_0000020/__0_0.distcp" in unchecked


def test_a_flattened_optimizer_tensor_has_its_own_shape_and_order():
    expected = {"optimizer.state.exp_avg.w": np.arange(24, dtype=np.float32).reshape(4, 6)}
    assert digest(MEGATRON / "mcore-0.12.1-flat") == digest(expected)


def save_rank(folder, **sizes):
    folder.mkdir(parents=True)
    args = argparse.Namespace(**{"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1} | sizes)
    rng = [{"np_rng_state": np.random.RandomState(0).get_state(), "torch_rng_state": torch.get_rng_state()}]
    torch.save(
        {"args": args, "iteration": 5, "model": STATE, "rng_state": rng}, folder / "model_optim_rng.pt"
    )


def test_megatrons_file_for_each_rank(tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    save_rank(tmp_path / "iter_0000005/mp_rank_00")
    assert "iter_0000005/mp_rank_00/model_optim_rng.pt/rng_state" in verify(tmp_path, against=STATE).unchecked
    assert digest(tmp_path / "iter_0000005") == digest(STATE)
    save_rank(tmp_path / "iter_0000005/mp_rank_01")
    with pytest.raises(FormatError, match=r"split.*mp_rank_01.*torch_dist"):
        digest(tmp_path)
    save_rank(tmp_path / "half/mp_rank_00", tensor_model_parallel_size=2)
    with pytest.raises(FormatError, match="tensor_model_parallel_size is above 1"):
        digest(tmp_path / "half")


def test_megatrons_settings_never_stand_in_for_its_weights(tmp_path):
    torch.save({"rng": torch.ones(2)}, tmp_path / "common.pt")
    (tmp_path / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(FormatError, match="zarr"):
        digest(tmp_path)


def saved(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def nemo_of(files, mode="w"):
    """NeMo packs its folder under the name "."."""
    return tar_of(
        {f"./{name}": data for name, data in ({"model_config.yaml": b"a: 1"} | files).items()}, mode
    )


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_nemo_file(tmp_path, store, mode):
    content = nemo_of({"model_weights.ckpt": saved(STATE), "ab12_tokenizer.model": b"x"}, mode)
    (path := tmp_path / "asr.nemo").write_bytes(content)
    assert verify(path, against=STATE).unchecked == ["ab12_tokenizer.model", "model_config.yaml"]
    assert "asr.nemo/model_config.yaml" in verify(tmp_path, against=STATE).unchecked
    assert digest(store.put("asr.nemo", content)) == digest(STATE)
    assert [each.name for each in diff(path, STATE | {"a": -STATE["a"]}).findings] == ["a"]
    path.write_bytes(content[:300] if mode == "w:gz" else content[:2000])
    with pytest.raises(FormatError, match=r"asr\.nemo"):
        digest(path)
    (tmp_path / "other.nemo").write_bytes(content)
    with pytest.raises(FormatError, match="more than one"):
        digest(tmp_path)


def test_nemo_with_a_distributed_checkpoint_or_with_ranks(tmp_path, copy):
    source, expected = MEGATRON / "mcore-0.12.1", digest(MEGATRON / "whole.safetensors")
    files = {f"model_weights/{each.name}": each.read_bytes() for each in source.iterdir()}
    (path := tmp_path / "gpt.nemo").write_bytes(nemo_of(files))
    assert digest(path) == expected
    (copy(source, "two/weights").parent / "context").mkdir()
    assert digest(tmp_path / "two") == expected
    path.write_bytes(nemo_of({f"mp_rank_0{rank}/model_weights.ckpt": saved(STATE) for rank in (0, 1)}))
    with pytest.raises(FormatError, match=r"split.*mp_rank_01"):
        digest(path)


@pytest.mark.parametrize("name", ["by-rank", "safetensors"])
def test_other_kinds_of_distributed_checkpoint(copy, name):
    folder = copy(DCP / name)
    assert digest(folder) == digest(DCP / "whole.safetensors")
    assert list(digest(folder).extras) == ["step"]
    assert digest(folder, whole=True) == digest(DCP / "safetensors", whole=True)
    (folder / "__1_0.distcp").write_bytes((DCP / name / "__1_0.distcp").read_bytes()[:-3])
    with pytest.raises(FormatError, match="truncated"):
        digest(folder)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_ranks_copy_of_a_replica_is_read(copy, rank):
    flip((folder := copy(DCP / "by-rank")) / f"__{rank}_0.distcp", torch.arange(3.0))
    with pytest.raises(FormatError, match="different values for 'scale'"):
        digest(folder)


@pytest.mark.parametrize(
    ("lost", "says"),
    [("__1.metadata", "lacks '__1.metadata'"), ("__0*", "lacks '__0.metadata'"), ("__1*", "don't add up")],
)
def test_a_lost_rank_is_noticed(tmp_path, lost, says):
    shutil.copytree(DCP / "by-rank", tmp_path / "m", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(FormatError, match=says):
        digest(tmp_path / "m")


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("hf-sharded", "slices.*Consolidate"),
        ("fsdp2", "split.*FSDP"),
        ("fsdp2/model_world_size_2_rank_1.pt", "one rank's shard"),
        ("by-rank/__0_0.distcp", "Give its folder"),
    ],
)
def test_slices_are_told_what_they_are(path, says):
    with pytest.raises(FormatError, match=says) as caught:
        digest(DCP / path)
    assert "again" not in str(caught.value)


def test_a_packed_training_folder_is_told_to_be_unpacked():
    with pytest.raises(FormatError, match="Unpack it"):
        digest(io.BytesIO(tar_of({"latest": b"global_step1", MODEL_STATES: saved(STATE)})))
