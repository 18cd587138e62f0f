"""Which checkpoint a folder holds."""

import json
import os

import pytest
from support import python, save, save_sharded, weights

from rxhash import FormatError, digest

A, B = weights(), weights(seed=1)
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def edit_index(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = {name: file for name, file in (index["weight_map"] | changes).items() if file}
    (folder / INDEX).write_text(json.dumps(index))


def test_sharding_plays_no_part(tmp_path):
    save(tmp_path / "one" / "any.name-1.0.safetensors", A)
    save_sharded(tmp_path / "two", A)
    save_sharded(tmp_path / "three", A, 3, index=None)
    for path in ("one", "two", f"two/{INDEX}", "three"):
        assert digest(tmp_path / path) == digest(A)


def test_what_a_loader_ignores_is_ignored(tmp_path):
    save_sharded(tmp_path, A)
    save(tmp_path / "consolidated.safetensors", B)
    save(tmp_path / "checkpoint-5" / "model.safetensors", B)
    for name in ("pytorch_model.bin", "training_args.bin", "._model.safetensors", "config.json"):
        (tmp_path / name).write_text("junk")
    assert digest(tmp_path) == digest(A)


def test_variants(tmp_path):
    save_sharded(tmp_path, B, stem="model.fp16", index="model.safetensors.index.fp16.json")
    assert digest(tmp_path) == digest(B)
    save(tmp_path / "model.safetensors", A)
    assert (digest(tmp_path), digest(tmp_path, variant="fp16")) == (digest(A), digest(B))
    with pytest.raises(FormatError, match=r"no variant 'bf16'.*'fp16'"):
        digest(tmp_path, variant="bf16")


@pytest.mark.parametrize("rival", ["model.safetensors", "other.safetensors"])
def test_competing_checkpoints_are_both_named(tmp_path, rival):
    save(tmp_path / rival, A)
    save_sharded(tmp_path, B)
    with pytest.raises(FormatError, match=f"'{INDEX}', '{rival}'.*path of the file"):
        digest(tmp_path)


def test_shards_of_an_earlier_save_are_ignored_with_a_warning(tmp_path):
    save_sharded(tmp_path, B, 3)
    save_sharded(tmp_path, A, 2)
    with pytest.warns(UserWarning, match="00003"):
        assert digest(tmp_path) == digest(A)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"a": "gone.safetensors"}, "'gone.safetensors', which is missing"),
        ({"z": FIRST}, "'z'.*lacks it"),
        ({"a": SECOND}, "'a'.*lacks it"),
        ({"a": None}, "omits tensor 'a'"),
        ({"a": f"../{FIRST}"}, "leaves the folder"),
        ({"a": "/etc/hostname"}, "leaves the folder"),
        ({"a": f"..\\{FIRST}"}, "leaves the folder"),
        ({"a": 5}, "weight_map"),
    ],
)
def test_a_faulty_index(tmp_path, changes, says):
    edit_index(save_sharded(tmp_path, A), **changes)
    with pytest.raises(FormatError, match=says):
        digest(tmp_path)


def test_one_name_in_two_shards(tmp_path):
    save_sharded(tmp_path, A)
    save(tmp_path / SECOND, {"a": B["a"], "b": A["b"]})
    with pytest.warns(UserWarning, match=f"'a'.*{SECOND}"):
        assert digest(tmp_path) == digest(A)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FormatError, match="'a' is also in"):
        digest(tmp_path)


def test_an_incomplete_set_and_an_empty_folder(tmp_path):
    with pytest.raises(FormatError, match="no weights file"):
        digest(tmp_path)
    (save_sharded(tmp_path, A, index=None) / SECOND).unlink()
    with pytest.raises(FormatError, match="shard 2 of 2 is missing"):
        digest(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        digest(tmp_path / "nowhere")


def test_a_pipeline(tmp_path):
    parts = {
        "unet": ["diffusers", "UNet"],
        "vae": ["diffusers", "VAE"],
        "scheduler": ["diffusers", "DDIMScheduler"],
    }
    (tmp_path / "model_index.json").write_text(
        json.dumps(parts | {"checker": [None, None], "_class_name": "P"})
    )
    save(tmp_path / "unet" / "diffusion_pytorch_model.safetensors", A)
    save(tmp_path / "unet" / "diffusion_pytorch_model.fp16.safetensors", B)
    save(tmp_path / "unlisted" / "model.safetensors", B)
    save(tmp_path / "all-in-one.safetensors", B)
    with pytest.raises(FormatError, match="'vae' has no weights"):
        digest(tmp_path)
    save_sharded(tmp_path / "vae", A, stem="diffusion_pytorch_model", index=None)
    for variant, unet in ((None, A), ("fp16", B)):
        expected = {f"unet/{name}": unet[name] for name in A} | {f"vae/{name}": A[name] for name in A}
        assert digest(tmp_path, variant=variant) == digest(expected)


def test_the_hugging_face_cache(tmp_path):
    for revision, arrays in (("old", B), ("new", A)):
        (tmp_path / "snapshots" / revision).mkdir(parents=True)
        (tmp_path / "snapshots" / revision / "model.safetensors").symlink_to(
            save(tmp_path / "blobs" / revision, arrays)
        )
    with pytest.raises(FormatError, match="2 revisions"):
        digest(tmp_path)
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("new")
    assert digest(tmp_path) == digest(tmp_path / "blobs" / "new") == digest(A)


def test_a_pipe_in_a_folder_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(FormatError, match="not a regular file"):
        digest(tmp_path)


def test_more_shards_than_descriptors(tmp_path):
    arrays = weights(*map(str, range(300)))
    save_sharded(tmp_path, arrays, 300)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    done = python("-c", f"{limit}; import rxhash; print(rxhash.digest({str(tmp_path)!r}))")
    assert done.stdout.strip() == str(digest(arrays)), done.stderr


def test_weights_that_sentence_transformers_keeps_apart_are_pointed_out(tmp_path):
    save(tmp_path / "model.safetensors", A)
    save(tmp_path / "2_Dense" / "model.safetensors", B)
    (tmp_path / "modules.json").write_text("[]")
    with pytest.warns(UserWarning, match="'2_Dense' are not in this digest"):
        assert digest(tmp_path) == digest(A)
