"""A copy that is incomplete, mixed up or lost its links gets its real cause, and a remedy that works."""

import gzip
import shutil
import zipfile

import pytest
import torch
from support import VECTORS, cli

from rxhash import FormatError, digest

TARGET = b"../../blobs/" + b"a" * 64


@pytest.mark.parametrize("whole", [False, True])
def test_a_link_that_leads_nowhere(tmp_path, whole):
    (link := tmp_path / "model.safetensors").symlink_to(TARGET.decode())
    for path in (tmp_path, link):
        done = cli("hash", path, *["--whole"] * whole)
        assert done.returncode == 2
        assert "it is a link to '../../blobs/" in done.stderr


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model.gguf"])
@pytest.mark.parametrize("content", [TARGET, b"XSym\n0076\n" + b"0" * 32 + b"\n" + TARGET, b"!<symlink>x\0"])
def test_a_link_that_became_a_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FormatError, match="symbolic link that a copy turned into a plain file"):
        digest(tmp_path / name)


def test_only_subfolders_that_may_hold_weights_are_suggested(tmp_path):
    snapshot = tmp_path / "snapshots" / ("c" * 40)
    (snapshot / "1_Pooling").mkdir(parents=True)
    (snapshot / "1_Pooling/config.json").write_text("{}")
    with pytest.raises(FormatError, match="left out its links"):
        digest(tmp_path)
    shutil.copytree(VECTORS / "kohya", snapshot / "lora")
    with pytest.raises(FormatError, match=r"such as one of 'lora'\.$"):
        digest(snapshot)


def test_an_unzipped_torch_file_can_be_zipped_again(tmp_path):
    torch.save({"w": torch.ones(3)}, saved := tmp_path / "saved.pt")
    zipfile.main(["-e", str(saved), str(tmp_path)])
    with pytest.raises(FormatError, match=r"unzipped.*zipfile -c"):
        digest(tmp_path / "saved")
    zipfile.main(["-c", str(tmp_path / "model.pt"), str(tmp_path / "saved")])
    assert digest(tmp_path / "model.pt") == digest(saved)


def test_a_pipe_is_advised_only_for_what_it_can_carry(tmp_path):
    (path := tmp_path / "model.pt.gz").write_bytes(gzip.compress(b"PK\3\4" + bytes(range(256)) * 9))
    with pytest.raises(FormatError, match=r"Decompress it first\. Safetensors can also be piped"):
        digest(path)


def test_the_folder_of_a_second_deepspeed_machine(tmp_path):
    shutil.copy(next((VECTORS / "deepspeed/zero2").glob("*/*rank_1_*")), tmp_path)
    assert "one rank's optimizer state" in cli("hash", tmp_path).stderr


def test_nobody_is_told_to_remove_the_optimizer(tmp_path):
    step = shutil.copytree(VECTORS / "deepspeed/zero2/global_step1", tmp_path / "step")
    shutil.copy(step / "mp_rank_00_model_states.pt", step / "mp_rank_00_model_states (1).pt")
    with pytest.raises(FormatError, match="or move the others to another folder"):
        digest(step)


def test_metadata_of_another_save(tmp_path):
    folder = shutil.copytree(VECTORS / "megatron/mcore-0.16.1", tmp_path / "mixed")
    shutil.copy(VECTORS / "megatron/mcore-0.12.1/.metadata", folder)
    with pytest.raises(FormatError, match="from different saves"):
        digest(folder)


def test_a_data_file_that_is_safetensors_inside():
    with pytest.raises(FormatError, match="Give its folder"):
        digest(VECTORS / "dcp/safetensors/__0_0.distcp")
