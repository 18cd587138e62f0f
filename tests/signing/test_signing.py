"""Keys as people save them, where the signature may go, and the one read."""

import hashlib
import os
import pty
import sys

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from signing_support import ARRAYS, Keys, Signed, write_gguf
from support import python, save, save_sharded

import rxhash

PARAMETERS = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n"


@pytest.fixture
def signed(tmp_path):
    return Signed(tmp_path)


def sign(signed, **changes):
    return rxhash.sign(signed.source, **{"key": signed.keys.private, "out": signed.sig} | changes)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + "".join(f"  {line} \n" for line in text.splitlines())).encode(),
    ],
)
def test_files_that_an_editor_saved(signed, resave):
    for file in (signed.keys.private, signed.keys.public):
        file.write_bytes(resave(file.read_text()))
    sign(signed)
    signed.sig.write_bytes(resave(signed.sig.read_text()))
    assert signed.verify().identical


@pytest.mark.parametrize(
    ("start", "private", "public"),
    [
        (
            PARAMETERS,
            (Encoding.PEM, PrivateFormat.TraditionalOpenSSL),
            (Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
        ),
        ("", (Encoding.DER, PrivateFormat.PKCS8), (Encoding.DER, PublicFormat.SubjectPublicKeyInfo)),
        ("", (Encoding.PEM, PrivateFormat.OpenSSH), (Encoding.OpenSSH, PublicFormat.OpenSSH)),
    ],
)
def test_formats_of_keys(signed, start, private, public):
    keys = signed.keys
    keys.private.write_bytes(start.encode() + keys.key.private_bytes(*private, NoEncryption()))
    keys.public.write_bytes(keys.key.public_key().public_bytes(*public))
    sign(signed)
    assert signed.verify().identical


def encrypt(keys, layout=PrivateFormat.PKCS8):
    keys.private.write_bytes(keys.key.private_bytes(Encoding.PEM, layout, BestAvailableEncryption(b"sesame")))


@pytest.mark.parametrize("layout", [PrivateFormat.PKCS8, PrivateFormat.TraditionalOpenSSL])
def test_an_encrypted_key(signed, monkeypatch, layout):
    encrypt(signed.keys, layout)
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.delenv("RXHASH_KEY_PASSWORD", raising=False)
    with pytest.raises(rxhash.FormatError, match="Put its password in RXHASH_KEY_PASSWORD"):
        sign(signed)
    monkeypatch.setenv("RXHASH_KEY_PASSWORD", "barley")
    with pytest.raises(rxhash.FormatError, match="the password is wrong") as caught:
        sign(signed)
    assert "barley" not in str(caught.value)
    monkeypatch.setenv("RXHASH_KEY_PASSWORD", "sesame")
    sign(signed)
    assert signed.verify().identical


def test_a_terminal_is_asked_for_the_password_and_does_not_show_it(signed):
    import subprocess

    encrypt(signed.keys)
    signed.sig.unlink()
    ours, theirs = pty.openpty()
    line = [
        sys.executable,
        "-m",
        "rxhash",
        "sign",
        signed.source,
        "--key",
        signed.keys.private,
        "-o",
        signed.sig,
    ]
    with subprocess.Popen(
        line, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    ) as process:
        assert b"Password for" in os.read(ours, 1000)
        os.write(ours, b"sesame\n")
        assert process.wait() == 0
    assert b"sesame" not in os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert signed.verify().identical


def test_keys_that_wont_do(signed, tmp_path):
    other = ed25519.Ed25519PrivateKey.generate().private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
    )
    (tmp_path / "ed.pem").write_bytes(other)
    text = signed.keys.private.read_text()
    for key, words in (
        (tmp_path / "ed.pem", "P-256, P-384 or P-521"),
        (Keys(tmp_path, ec.SECP256K1, "k1").private, "P-256, P-384 or P-521"),
        (signed.keys.public, "this is a public key"),
        (signed.source / "config.json", "not a private key"),
        (text, "not the key itself"),
        (text.encode(), "not the key itself"),
    ):
        with pytest.raises(rxhash.FormatError, match=words) as caught:
            sign(signed, key=key)
        assert text.splitlines()[1] not in str(caught.value)
    with pytest.raises(rxhash.FormatError, match="this is a private key"):
        rxhash.verify(signed.source, against=signed.sig, key=signed.keys.private)
    with pytest.raises(rxhash.FormatError, match="Move the key out"):
        sign(signed, key=signed.keys.private.rename(signed.source / "sub/key.pem"))


def test_the_signature_replaces_nothing_precious(signed):
    for out in (signed.keys.private, signed.keys.public, *signed.source.glob("*.*s*")):
        before = out.read_bytes()
        with pytest.raises(rxhash.FormatError, match="would replace"):
            sign(signed, out=out)
        assert out.read_bytes() == before
    with pytest.raises(rxhash.FormatError, match="taken for weights"):
        sign(signed, out=signed.source / "new.safetensors")


def test_a_failure_leaves_the_old_signature(signed):
    before = signed.sig.read_bytes()
    os.truncate(signed.source / "model.safetensors", 400)
    with pytest.raises(rxhash.FormatError, match=r"model\.safetensors"):
        sign(signed)
    assert signed.sig.read_bytes() == before


def test_only_stored_weights_are_signed(signed, tmp_path):
    signed.manifest.save(tmp_path / "manifest")
    (tmp_path / "empty").mkdir()
    for source in (ARRAYS, "-", "memory://model", tmp_path / "empty"):
        with pytest.raises(rxhash.FormatError):
            rxhash.sign(source, key=signed.keys.private, out=signed.sig)
    with pytest.warns(UserWarning, match="a manifest"), pytest.raises(rxhash.FormatError, match="a manifest"):
        rxhash.sign(tmp_path / "manifest", key=signed.keys.private, out=signed.sig)


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="it needs Linux's count of the bytes read")
@pytest.mark.parametrize("layout", ["file", "shards", "gguf"])
def test_each_file_is_read_once(signed, tmp_path, layout):
    rng, folder = np.random.default_rng(0), tmp_path / "large"
    arrays = {name: rng.standard_normal(700_001 + n, np.float32) for n, name in enumerate("abcde")}
    if layout == "gguf":
        write_gguf(folder / "model.gguf", arrays)
    else:
        save_sharded(folder, arrays, 3) if layout == "shards" else save(folder / "model.safetensors", arrays)
    (folder / "config.json").write_text('{"a": 1}' + " " * 200_000)
    (folder / "tokenizer.json").write_text(" " * 2_000_000)
    signed.source = folder
    sign(signed)  # Modules are imported on first use, which also reads.
    before, manifest = bytes_read(), sign(signed)
    assert 0 <= bytes_read() - before - sum(file.stat().st_size for file in folder.iterdir()) < 50_000
    assert manifest == rxhash.digest(arrays)
    assert {each["name"]: each["digest"] for each in signed.statement()["predicate"]["resources"]} == {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()
    }


def test_a_large_manifest_fits(tmp_path):
    arrays = {f"model.layers.{n}.mlp.experts.weight": np.full(1, n, np.int32) for n in range(10_000)}
    signed = Signed(tmp_path, save(tmp_path / "model.safetensors", arrays))
    assert signed.verify(arrays).to_dict()["compared"] == 10_000
    assert sign(signed) == signed.manifest


def test_the_extra_is_named_and_loaded_only_when_needed(signed):
    code = f"""
import sys, rxhash
rxhash.verify({str(signed.source)!r}, against={str(signed.source)!r})
assert not any("cryptography" in name or "_signing" in name for name in sys.modules)
sys.modules["cryptography"] = None
rxhash.sign({str(signed.source)!r}, key={str(signed.keys.private)!r}, out={str(signed.sig)!r})
"""
    assert 'pip install "rxhash[sign]"' in python("-c", code).stderr
