"""Each tool accepts the other's signatures. model-signing runs only with keys, which needs no network."""

import os

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from signing_support import ARRAYS, Keys, Signed, model_folder, their_sign, they_accept, verdict, write_gguf
from support import FROZEN, VECTORS, Pipe, kinds, save_sharded

import rxhash

OMS = VECTORS / "oms"


@pytest.mark.parametrize("curve", [ec.SECP256R1, ec.SECP384R1, ec.SECP521R1])
def test_a_folder_with_its_signature_inside(tmp_path, curve):
    folder, keys = model_folder(tmp_path / "model"), Keys(tmp_path, curve)
    (folder / ".gitattributes").write_text("*")
    sig = folder / "model.sig"
    their_sign(folder, keys, sig)
    result = rxhash.verify(folder, against=sig, key=keys.public)
    assert (result.unchecked, result.to_dict()["signature"]["files_compared"]) == ([".gitattributes"], 4)
    assert rxhash.sign(folder, key=keys.private, out=sig) == rxhash.digest(folder)
    assert rxhash.verify(folder, against=sig, key=keys.public).identical
    assert they_accept(folder, keys, sig)


def test_a_lone_gguf_file(tmp_path):
    signed = Signed(tmp_path, write_gguf(tmp_path / "model.gguf"))
    assert they_accept(signed.source, signed.keys, signed.sig)
    their_sign(signed.source, signed.keys, signed.sig)
    assert signed.verify().identical
    assert signed.verify(Pipe(signed.source.read_bytes())).identical
    assert signed.failure(write_gguf(tmp_path / "other.gguf", template="x")).names == ["model.gguf"]


def test_shards_in_a_hugging_face_snapshot(tmp_path):
    signed = Signed(tmp_path, save_sharded(tmp_path / "plain", ARRAYS))
    snapshot, blobs = tmp_path / "models--a--b/snapshots/abc", tmp_path / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(list(signed.source.iterdir())):
        file.rename(blobs / str(number))
        os.symlink(f"../../blobs/{number}", snapshot / file.name)
    assert signed.verify(snapshot).identical
    rxhash.sign(snapshot, key=signed.keys.private, out=signed.sig)
    assert they_accept(snapshot, signed.keys, signed.sig, "--allow_symlinks")
    their_sign(snapshot, signed.keys, signed.sig, "--allow_symlinks")
    assert signed.verify(snapshot).identical
    with pytest.raises(rxhash.FormatError, match="Sign its snapshot"):
        rxhash.sign(blobs.parent, key=signed.keys.private, out=signed.sig)


def test_ignored_paths_are_named_and_nothing_else_is_ignored(tmp_path):
    signed = Signed(tmp_path)
    their_sign(signed.source, signed.keys, signed.sig, "--ignore-paths", signed.source / "sub")
    (signed.source / "sub/new.txt").write_text("new")
    assert signed.verify().unchecked == ["sub"]
    (signed.source / "sub.py").write_text("new")
    assert kinds(signed.failure().diff) == {"sub.py": "unexpected"}


def test_a_download_has_records_of_its_own_and_a_changed_config_fails_there_too(tmp_path):
    signed = Signed(tmp_path)
    (signed.source / ".cache/huggingface").mkdir(parents=True)
    (signed.source / ".cache/huggingface/.gitignore").write_text("*")
    assert signed.verify().unchecked == [".cache/huggingface"]
    assert they_accept(signed.source, signed.keys, signed.sig)
    (signed.source / "config.json").write_text("{}")
    assert not they_accept(signed.source, signed.keys, signed.sig)


@pytest.mark.parametrize(
    ("method", "algorithm"), [("shard", "sha256"), ("file", "blake2"), ("file", "blake3")]
)
def test_other_serialisations_are_refused_by_name(tmp_path, method, algorithm):
    import model_signing

    signed = Signed(tmp_path)
    hashing = getattr(model_signing.hashing.Config(), f"use_{method}_serialization")(
        hashing_algorithm=algorithm
    )
    signer = model_signing.signing.Config().use_elliptic_key_signer(private_key=signed.keys.private)
    signer.set_hashing_config(hashing).sign(signed.source, signed.sig)
    with pytest.raises(rxhash.FormatError, match=f"lists '{method}s' by '{algorithm}"):
        signed.verify()


@pytest.mark.parametrize(
    ("sig", "key"),
    [
        (OMS / "model.sig", OMS / "key.pub"),
        (OMS / "annotated.sig", OMS / "key.pub"),
        (FROZEN / "signature-1.sig", FROZEN / "signature-1.pub"),
    ],
)
def test_saved_signatures(sig, key):
    assert "5 files compared" in verdict(rxhash.verify(OMS / "model", against=sig, key=key))
    file = OMS / "model/model.safetensors"
    if sig.name == "model.sig":
        with pytest.raises(rxhash.FormatError, match="only files and no tensors"):
            rxhash.verify(file, against=sig, key=key)
    else:
        assert "config.json and 4 other files were not checked" in verdict(
            rxhash.verify(file, against=sig, key=key)
        )
