"""Every file of a folder is compared, refused or named."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save as to_bytes
from support import VECTORS, Pipe, cli, kinds, save, save_sharded, tar_of, weights
from torch_support import small_llama

from rxhash import FormatError, Manifest, MismatchError, diff, digest, verify

A, B = weights(), weights(seed=1)


def folder_of(path, files):
    for name, content in files.items():
        (file := path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            file.write_text(content)
        elif name.endswith(".json"):
            file.write_text(json.dumps(content))
        elif name.endswith(".safetensors"):
            save(file, content)
        elif name.endswith(".npy"):
            np.save(file, content["a"])
        elif name.endswith(".npz"):
            np.savez(file, **content)
        else:
            torch.save({key: torch.tensor(each) for key, each in content.items()}, file)
    return path


@pytest.mark.parametrize(
    "files",
    [
        {"adapter_model.safetensors": A, "pytorch_model.bin": B},
        {"stats.npy": A, "model.gguf": "GGUF"},
        {"model.npy": A, "model.gguf": "GGUF"},
        {"stats.npy": A, "model.fp16.safetensors": B},
        {"stats.npy": A, "final/model.safetensors": B},
        {"optimizer.safetensors": A, "llama-q4.gguf": "GGUF"},
        {"value_head.safetensors": A, "policy.pt": B},
        {"norms.npz": A, "flax_model.msgpack": "x"},
        {"extra.safetensors": A, "__0_0.distcp": "x", ".metadata": "x"},
    ],
    ids=" ".join,
)
def test_a_side_file_never_stands_in_for_the_weights(tmp_path, files):
    with pytest.raises(FormatError, match="compete"):
        digest(folder_of(tmp_path, files))


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": A, "pytorch_model.bin": B, "tf_model.h5": "x", "onnx/model.onnx": "x"},
        {"model.safetensors": A, "stats.npy": B, "rust_model.ot": "x", "q8.gguf": "x"},
        {"v1-5.safetensors": A, "v1-5.ckpt": B},
        {"adapter_model.safetensors": A, "optimizer.pt": B, "checkpoint-5/adapter_model.safetensors": B},
    ],
    ids=" ".join,
)
def test_twins_and_training_state_pass_and_are_named(tmp_path, files):
    assert sorted(verify(folder_of(tmp_path, files), against=A).unchecked) == sorted(list(files)[1:])


def test_the_config_may_name_the_weights(tmp_path):
    files = {"model.safetensors": A, "model.v2.safetensors": B}
    config = {"transformers_weights": "model.v2.safetensors"}
    assert digest(folder_of(tmp_path, files | {"config.json": config})) == digest(B)
    packed = {name: to_bytes(each) for name, each in files.items()} | {
        "config.json": json.dumps(config).encode()
    }
    assert digest(Pipe(tar_of(packed))) == digest(B)
    for name, says in (("gone.safetensors", "missing"), ("../model.safetensors", "leaves the folder")):
        with pytest.raises(FormatError, match=says):
            digest(folder_of(tmp_path, {"config.json": {"transformers_weights": name}}))


def test_transformers_loads_the_file_that_we_digest(tmp_path):
    small_llama(1).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "model.v2.safetensors")
    (old := small_llama()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    folder_of(tmp_path, {"config.json": config | {"transformers_weights": "model.v2.safetensors"}})
    assert digest(tmp_path) == digest(type(old).from_pretrained(tmp_path)) != digest(old)


@pytest.mark.parametrize("version", ["0.16.1", "0.19.2"])
def test_a_megatron_folder_is_its_distributed_checkpoint(version):
    folder = VECTORS / "megatron" / f"mcore-{version}"
    result = verify(folder, against=VECTORS / "megatron" / "whole.safetensors")
    assert ("common.pt" in result.unchecked) == (folder / "common.pt").exists()
    assert digest(folder / ".metadata") == digest(folder)


def test_a_megatron_folder_that_lost_its_data(tmp_path):
    shutil.copytree(
        VECTORS / "megatron" / "mcore-0.16.1", tmp_path / "m", ignore=shutil.ignore_patterns("*.distcp")
    )
    with pytest.raises(FormatError, match="lacks"):
        digest(tmp_path / "m")


def test_what_can_change_a_model_is_named_first(tmp_path):
    common = {
        "model.safetensors": A,
        "README.md": "x",
        "scheduler.pt": A,
        "generation_config.json": {"top_k": 5},
    }
    sides = [
        folder_of(
            tmp_path / name, common | {"optimizer.pt": state, "config.json": {"rope": {"rope_theta": theta}}}
        )
        for name, state, theta in (("a", A, 5e5), ("b", B, 1e4))
    ]
    digest(sides[0]).save(tmp_path / "a.json")
    for expected in (sides[0], digest(sides[0]), tmp_path / "a.json"):
        result = verify(sides[1], against=expected, tensors_only=True)
        assert result.unchecked == [
            "config.json/rope.rope_theta",
            "optimizer.pt",
            "scheduler.pt",
            "README.md",
        ]
        assert (result.to_dict()["unchecked"], result.to_dict()["unchecked_names"]) == (4, result.unchecked)
    done = cli("diff", *sides, "--tensors-only")
    assert (done.returncode, done.stdout.splitlines()[1:]) == (
        0,
        [
            "  unchecked   config.json differs in rope.rope_theta (500000 against 10000)",
            "  unchecked   optimizer.pt, scheduler.pt, README.md",
        ],
    )
    assert "config.json" in verify(sides[1], against=str(digest(A))).unchecked


def test_a_crowded_folder_still_gives_a_short_report(tmp_path):
    files = {f"logs/run {n}x.txt": "x" for n in range(300)} | {f"rng_state_{n}.pth": "x" for n in range(64)}
    result = verify(folder_of(tmp_path, files | {"model.safetensors": A, "odd\x1b[2J": "x"}), against=A)
    assert len(result.unchecked) == 365
    assert str(result).splitlines()[1:] == [
        "  unchecked   rng_state_{0..63}.pth (64), odd\\x1b[2J, logs/ (300 files)"
    ]


def test_secrets_in_a_config_are_not_printed(tmp_path):
    sides = [
        folder_of(
            tmp_path / n,
            {
                "model.safetensors": A,
                "run.json": {
                    "hub_token": f"SECRET{n}",
                    "url": f"https://u:SECRET{n}@h/",
                    "x": [{"api_key": f"SECRET{n}"}],
                },
            },
        )
        for n in "12"
    ]
    result = diff(*sides)
    assert result.unchecked == ["run.json"]
    assert "SECRET" not in str(result)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"lora_alpha": 0}, "lora_alpha"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern.q_proj"),
        ({"lora_alpha": 8.0, "use_rslora": False, "rank_pattern": {}, "target_modules": ["v", "q"]}, None),
    ],
)
def test_the_scale_of_an_adapter(tmp_path, change, name):
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["q", "v"]}
    first, second = (
        folder_of(tmp_path / side, {"adapter_model.safetensors": A, "adapter_config.json": each})
        for side, each in (("a", config), ("b", config | change))
    )
    digest(first).save(tmp_path / "a.json")
    archive = tar_of({file.name: file.read_bytes() for file in first.iterdir()})
    for expected in (first, tmp_path / "a.json", Pipe(archive)):
        result = diff(expected, second)
        assert kinds(result) == ({f"adapter_config.json/{name}": "extra"} if name else {})
        assert "--allow" not in str(result)


def test_the_keys_of_a_safetensors_header(tmp_path):
    def file(name, alpha, step):
        metadata = {
            "lora_adapter_metadata": json.dumps({"unet.lora_alpha": alpha}),
            "step": step,
            "format": name,
        }
        return save(tmp_path / f"{name}.safetensors", A, metadata=metadata)

    assert verify(file("a", 8, "1"), against=file("b", 8, "2")).unchecked == ["__metadata__/step"]
    digest(first := file("a", 8, "1")).save(tmp_path / "a.json")
    for expected in (
        first,
        tmp_path / "a.json",
        Pipe(first.read_bytes()),
        Pipe(tar_of({first.name: first.read_bytes()})),
    ):
        assert list(kinds(diff(expected, file("b", 0, "1"))).values()) == ["extra"]


def test_zero_3_placeholders(tmp_path):
    empty = {"a.weight": torch.empty(0), "b.weight": torch.empty(0)}
    torch.save({"module": empty | {"freq": torch.ones(2)}}, states := tmp_path / "mp_rank_00_model_states.pt")
    stored = save(tmp_path / "model.safetensors", {name: each.numpy() for name, each in empty.items()})
    for check in (
        lambda: digest(states),
        lambda: diff(stored, stored),
        lambda: diff(empty, empty),
        lambda: verify(empty, against=str(digest(empty))),
    ):
        with pytest.raises(FormatError, match=r"ZeRO-3.*the folder"):
            check()
    assert kinds(diff(empty | A, empty | A)) == dict.fromkeys(empty, "unchecked")
    with pytest.raises(MismatchError, match="ZeRO-3"):
        verify(empty | A, against=str(digest(empty | A)))
    verify(empty | A, against=empty | A, allow=[f"unchecked:{name}" for name in empty])
    with pytest.raises(MismatchError, match="No value was compared"):
        verify(empty | {"x": A["a"]}, against=empty | {"y": B["a"]}, allow=["missing", "unexpected"])


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.gguf", "model.tar"])
def test_a_manifest_cannot_pose_as_weights(tmp_path, store, name):
    digest(A).save(tmp_path / "m.json")
    path = (tmp_path / "m.json").rename(tmp_path / name)
    for source in (path, store.put(name, path.read_bytes())):
        with pytest.raises(FormatError, match="is a manifest"):
            verify(source, against=A)
    assert verify(A, against=path).identical


def test_a_set_counted_from_zero_may_be_short(tmp_path):
    for number, name in enumerate(A):
        save(tmp_path / f"model-{number:05}-of-00002.safetensors", {name: A[name]})
    assert verify(tmp_path, against=A).unchecked == []
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.warns(UserWarning, match="may be short"):
        report = str(diff(tmp_path, tmp_path))
    assert "model-00002-of-00002.safetensors: a set of shards that is counted from 0 may be short" in report


def test_a_manifest_keeps_the_files_and_does_not_list_itself(tmp_path):
    save_sharded(tmp_path, A)
    folder_of(tmp_path, {"config.json": {"a": 1}, "notes.txt": "x", "broken.json": "{"})
    digest(tmp_path).save(tmp_path / "manifest.json")
    text = (tmp_path / "manifest.json").read_text()
    digest(tmp_path).save(tmp_path / "manifest.json")
    Manifest.load(tmp_path / "manifest.json").save(tmp_path / "manifest.json")
    assert (tmp_path / "manifest.json").read_text() == text
    (tmp_path / "notes.txt").unlink()
    assert verify(tmp_path, against=tmp_path / "manifest.json").unchecked == ["notes.txt"]
