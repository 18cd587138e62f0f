"""The signed tensors pass in any layout, and a new layout excuses nothing else."""

import io
import json
import shutil

import numpy as np
import pytest
from signing_support import ARRAYS, Signed, verdict, write_gguf
from support import Pipe, kinds, save, save_sharded, tar_of

import rxhash

INDEX = "model.safetensors.index.json"
TENSORS_ONLY = "tensors only: the signed config.json and 3 other files were not checked"


@pytest.fixture
def signed(tmp_path):
    return Signed(tmp_path)


def reshard(folder, arrays=ARRAYS, count=2):
    for file in folder.glob("model*"):
        file.unlink()
    return save_sharded(folder, arrays, count)


def test_the_tensors_alone_pass_and_the_verdict_says_so(signed, tmp_path):
    shards, content = (
        save_sharded(tmp_path / "shards", ARRAYS),
        (signed.source / "model.safetensors").read_bytes(),
    )
    np.savez(tmp_path / "w.npz", **ARRAYS)
    sources = ARRAYS, shards / INDEX, tmp_path / "w.npz", Pipe(content), io.BytesIO(content)
    for source in (*sources, write_gguf(tmp_path / "w.gguf"), iter(ARRAYS.items())):
        result = signed.verify(source)
        assert verdict(result).endswith(TENSORS_ONLY)
        assert "config.json" in result.unchecked
        assert "config.json" in result.to_dict()["signature"]["files_unchecked"]
    wrong = ARRAYS | {"c": -ARRAYS["c"]}
    for source in (wrong, reshard(shards, wrong) / INDEX):
        assert signed.failure(source).names == ["c"]
    assert signed.failure({"a": ARRAYS["a"]}).names == ["b", "c", "d"]


def test_a_resharded_folder_needs_the_other_signed_files(signed, tmp_path):
    failure = signed.failure(save_sharded(tmp_path / "shards", ARRAYS))
    assert failure.names == ["config.json", "sub-b.txt", "sub/a.txt"]


def test_resharded_beside_the_signed_files(signed):
    reshard(signed.source)
    assert "(3 files and 4 tensors compared" in verdict(signed.verify())
    assert "only their tensors were checked" in verdict(signed.verify())
    rxhash.sign(signed.source, key=signed.keys.private, out=signed.sig)
    assert signed.verify(reshard(signed.source, count=3)).identical


@pytest.mark.parametrize("how", ["reshard", "rename"])
@pytest.mark.parametrize(
    ("name", "kind"), [("config.json", "changed"), ("modeling.py", "unexpected"), ("config.json", "missing")]
)
def test_a_new_layout_hides_no_tampering(signed, how, name, kind):
    if how == "reshard":
        reshard(signed.source)
    else:
        (signed.source / "model.safetensors").rename(signed.source / "weights.safetensors")
    if kind == "missing":
        (signed.source / name).unlink()
    else:
        (signed.source / name).write_text("{}")
    assert kinds(signed.failure().diff) == {name: kind}


def test_weights_alone_means_alone(signed, tmp_path):
    shards = save_sharded(tmp_path / "shards", ARRAYS)
    (shards / "modeling.py").write_text("")
    assert kinds(signed.failure(shards).diff)["modeling.py"] == "unexpected"
    shutil.rmtree(signed.source)
    save(signed.source / "model.safetensors", ARRAYS)
    assert set(kinds(signed.failure().diff).values()) == {"missing"}


def test_an_archive_adds_nothing_to_a_signed_file(tmp_path):
    signed = Signed(tmp_path, save(tmp_path / "model.safetensors", ARRAYS))
    files = {"model.safetensors": signed.source.read_bytes()}
    assert signed.verify(Pipe(tar_of(files))).identical
    assert signed.failure(Pipe(tar_of(files | {"modeling.py": b""}))).names == ["modeling.py"]


def test_an_index_excuses_only_weights(signed):
    (signed.source / "model.safetensors").rename(signed.source / "chat_template.jinja")
    (signed.source / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(ARRAYS, "chat_template.jinja")})
    )
    assert "chat_template.jinja" in signed.failure().names


def test_an_index_alone_is_no_new_layout(tmp_path):
    signed = Signed(tmp_path, save_sharded(tmp_path / "model", ARRAYS))
    (signed.source / INDEX).unlink()
    assert signed.failure().names == [INDEX]


def test_a_copy_that_the_index_overrules_fails(signed):
    reshard(signed.source)
    first = {name: ARRAYS[name] for name in "ac"} | {"b": -ARRAYS["b"]}
    save(signed.source / "model-00001-of-00002.safetensors", first)
    with pytest.warns(UserWarning, match="is ignored"):
        assert signed.failure().names == ["model-00001-of-00002.safetensors/b"]


@pytest.mark.parametrize("is_lone", [True, False])
def test_gguf_metadata_is_signed_too(tmp_path, is_lone):
    file = write_gguf(tmp_path / "model/model.gguf")
    signed = Signed(tmp_path, file if is_lone else file.parent)
    assert signed.verify().identical
    write_gguf(file, template="other")
    assert "model.gguf" in signed.failure().names
    renamed = file.rename(file.with_name("renamed.gguf"))
    for source in (renamed, file.parent, Pipe(renamed.read_bytes())):
        assert signed.failure(source).names == ["__metadata__/tokenizer.chat_template"]
    write_gguf(tmp_path / "split/model.gguf", split_max_tensors=2)
    assert signed.verify(tmp_path / "split").identical
    with pytest.raises(rxhash.FormatError, match="Sign the model's folder"):
        rxhash.sign(tmp_path / "split/model-00001-of-00002.gguf", key=signed.keys.private, out=signed.sig)
    assert rxhash.sign(tmp_path / "split", key=signed.keys.private, out=signed.sig) == signed.manifest
    assert signed.verify(tmp_path / "split").identical


def test_only_a_plain_pickle_stands_in(signed, tmp_path):
    import argparse

    import torch

    state, file = (
        {name: torch.from_numpy(each) for name, each in ARRAYS.items()},
        signed.source / "pytorch_model.bin",
    )
    torch.save(state, file)
    assert signed.failure().names == ["pytorch_model.bin"]
    (signed.source / "model.safetensors").unlink()
    assert signed.verify().identical
    assert signed.verify(file).identical
    torch.save(state | {"more": argparse.Namespace()}, file)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys([*ARRAYS, "more"], "model/pytorch_model.bin")}))
    for source in (signed.source, file, index):
        assert "can't be shown to hold no code" in str(signed.failure(source))
    torch.save(state, file, _use_new_zipfile_serialization=False)
    rxhash.sign(signed.source, key=signed.keys.private, out=signed.sig)
    assert all(signed.verify(source).identical for source in (signed.source, file, ARRAYS))


def test_a_loaded_model(tmp_path):
    from torch_support import small_llama

    model = small_llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "model")
    signed = Signed(tmp_path, tmp_path / "model")
    loaded = type(model).from_pretrained(signed.source)
    assert "the signed config.json and 2 other files were not checked" in verdict(signed.verify(loaded))
    loaded.model.norm.weight.data[0] += 1
    assert signed.failure(loaded).names == ["model.norm.weight"]


def test_renaming_is_for_tensors_alone(signed):
    rename = {r"^module\.": ""}
    assert signed.verify({f"module.{name}": each for name, each in ARRAYS.items()}, rename=rename).identical
    with pytest.raises(rxhash.FormatError, match="file by file"):
        signed.verify(rename=rename)
