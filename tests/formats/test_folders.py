"""Which checkpoint a folder holds."""

import json
import os
import shutil

import pytest
from support import python, save, save_sharded, weights

from rxhash import FormatError, diff, digest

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


def list_modules(folder, **kinds):
    entries = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(entries))


def under(part, arrays):
    return {f"{part}/{name}": array for name, array in arrays.items()}


@pytest.fixture
def sentence_folder(tmp_path):
    folder = tmp_path / "model"
    save(folder / "model.safetensors", A)
    save(folder / "2_Dense" / "model.safetensors", B)
    save(folder / "9_Unlisted" / "model.safetensors", B)
    list_modules(folder, Transformer="", Dense="2_Dense", Normalize="3_Normalize")
    return folder


def test_the_modules_of_sentence_transformers_are_part_of_the_model(sentence_folder):
    torch = pytest.importorskip("torch")
    before = digest(sentence_folder)
    assert before == digest(A | under("2_Dense", B))
    (sentence_folder / "2_Dense/model.safetensors").unlink()
    other = {name: torch.tensor(array) for name, array in A.items()}
    torch.save(other, sentence_folder / "2_Dense/pytorch_model.bin")
    assert digest(sentence_folder) == digest(A | under("2_Dense", A))
    assert not diff(before, sentence_folder).passed


def test_modules_in_an_archive_are_refused(sentence_folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "tar", sentence_folder)
    with pytest.raises(FormatError, match=r"2_Dense.*Unpack"):
        digest(archive)


def test_a_dense_layer_alone_is_no_model(sentence_folder):
    (sentence_folder / "model.safetensors").unlink()
    with pytest.raises(FormatError, match="no weights file"):
        digest(sentence_folder)
    save(sentence_folder / "0_Transformer/model.safetensors", A)
    list_modules(sentence_folder, Transformer="0_Transformer", Dense="./2_Dense/")
    assert digest(sentence_folder) == digest(under("0_Transformer", A) | under("2_Dense", B))


@pytest.mark.parametrize("text", ['[{"path": "2_De', "7", '[{"path": 2}]', '[{"path": "../model"}]'])
def test_a_damaged_list_of_modules_skips_no_weights(sentence_folder, text):
    (sentence_folder / "modules.json").write_text(text)
    with pytest.raises(FormatError, match="module"):
        digest(sentence_folder)
    for file in sentence_folder.glob("*/model.safetensors"):
        file.unlink()
    assert digest(sentence_folder) == digest(A)


def test_a_router_that_sentence_transformers_saved(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.base.modules import Dense, Router

    router = Router.for_query_document([Dense(4, 2, bias=False)], [Dense(4, 2, bias=False)])
    model = library.SentenceTransformer(modules=[router, Dense(2, 2, bias=False)], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    parts = ["1_Dense", "document_0_Dense", "query_0_Dense"]
    assert sorted(digest(tmp_path).tensors) == [f"{part}/linear.weight" for part in parts]
