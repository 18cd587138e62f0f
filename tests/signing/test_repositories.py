"""Repositories as they are published: several GGUF models in a folder, and a README that changes."""

import shutil

import pytest
from signing_support import ARRAYS, Signed, they_accept, write_gguf
from support import Pipe, python, save

import rxhash

OTHER = {name: array.astype("float16") for name, array in ARRAYS.items()}


@pytest.fixture
def signed(tmp_path):
    return Signed(tmp_path)


@pytest.fixture
def quantisations(tmp_path):
    folder = tmp_path / "repo"
    write_gguf(folder / "m-F32.gguf")
    write_gguf(folder / "m-F16.gguf", OTHER)
    write_gguf(folder / "split/m.gguf", split_max_tensors=2)
    (folder / "README.md").write_text("A model.")
    return Signed(tmp_path, folder)


def test_several_gguf_models_are_signed_by_their_bytes(quantisations):
    signed = quantisations
    folder = signed.source
    contents = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.gguf")}
    assert signed.manifest == rxhash.digest(contents, scheme="flat")
    assert signed.verify().to_dict()["signature"]["files_compared"] == 5
    assert they_accept(folder, signed.keys, signed.sig)
    write_gguf(folder / "m-F16.gguf", OTHER, template="other")
    (folder / "m-F32.gguf").unlink()
    assert signed.failure().names == ["m-F32.gguf", "m-F16.gguf"]
    with pytest.raises(rxhash.FormatError, match="one of its GGUF files"):
        signed.verify(ARRAYS)


def test_one_gguf_file_of_the_folder(quantisations, tmp_path):
    signed = quantisations
    file = signed.source / "m-F16.gguf"
    for source in file, shutil.copy(file, tmp_path / "renamed.gguf"), Pipe(file.read_bytes()):
        facts = signed.verify(source).to_dict()["signature"]
        assert facts["files_compared"] == 1
        assert "m-F32.gguf" in facts["files_unchecked"]
        assert "m-F16.gguf" not in facts["files_unchecked"]
    assert signed.failure(shutil.copy(file, tmp_path / "m-F32.gguf")).names == ["m-F32.gguf"]
    assert signed.failure(write_gguf(tmp_path / "new.gguf", template="other")).names == ["new.gguf"]


def test_the_first_part_of_a_split_model_stands_for_all(quantisations):
    signed = quantisations
    first, second = sorted((signed.source / "split").iterdir())
    assert signed.verify(first).to_dict()["signature"]["files_compared"] == 2
    for source in second, Pipe(first.read_bytes()):
        with pytest.raises(rxhash.FormatError, match="Keep them together"):
            signed.verify(source)
    second.write_bytes(second.read_bytes()[:-1] + b"!")
    assert signed.failure(first).names == [f"split/{second.name}"]


@pytest.mark.parametrize("damage", ["cut", "pointer", "part"])
def test_a_damaged_gguf_model_is_not_signed(quantisations, damage):
    folder = quantisations.source
    file = folder / "m-F32.gguf"
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    elif damage == "pointer":
        file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n")
    else:
        (folder / "split/m-00002-of-00002.gguf").unlink()
    with pytest.raises(rxhash.FormatError, match=r"m-.*gguf"):
        rxhash.sign(folder, key=quantisations.keys.private, out=quantisations.sig)


def test_ignored_files_may_change_come_and_go(signed):
    folder = signed.source
    (folder / "sub/plot.png").write_text("a")
    flags = ["--key", signed.keys.private, "-o", signed.sig, "--ignore", "README.md", "--ignore", "sub/*"]
    assert python("-m", "rxhash", "sign", folder, *flags).returncode == 0
    (folder / "README.md").write_text("It came later.")
    (folder / "sub/plot.png").write_text("b")
    (folder / "sub/a.txt").unlink()
    assert sorted(signed.verify().unchecked) == ["README.md", "sub/plot.png"]
    assert they_accept(folder, signed.keys, signed.sig)
    (folder / "sub/modeling.py").touch()
    assert signed.failure().names == ["sub/modeling.py"]


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "*",
            "*.json",
            "model.safetensors",
            "extra",
            "tokenizer.json",
            "Chat_Template.JINJA",
            "modeling.py",
        ),
        *("pytorch_model.bin", "params.yaml", "additional_chat_templates", "*.md", "../README.md", ".", ""),
    ],
)
def test_what_can_change_the_model_or_matches_nothing_is_not_ignored(signed, pattern):
    save(signed.source / "extra/head.safetensors", ARRAYS)
    before = signed.sig.read_bytes()
    with pytest.raises(rxhash.FormatError, match="--ignore"):
        rxhash.sign(signed.source, key=signed.keys.private, out=signed.sig, ignore=pattern)
    assert signed.sig.read_bytes() == before


def test_a_lone_file_has_nothing_to_ignore(signed):
    with pytest.raises(rxhash.FormatError, match="--ignore"):
        rxhash.sign(
            signed.source / "model.safetensors", key=signed.keys.private, out=signed.sig, ignore="a.md"
        )
