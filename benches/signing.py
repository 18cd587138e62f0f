"""Signing a model, against model-signing: in one process, and command against command."""

import subprocess
import sys
import tempfile
from pathlib import Path

import model_signing
from common import MODELS, ROUNDS, RXHASH, model_folder, report_cost, title
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import rxhash
from rxhash._bench.timing import Contender, race


def write_keys(private: Path, public: Path) -> None:
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    private.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))


def run(*line: object) -> None:
    subprocess.run(list(map(str, line)), check=True, capture_output=True)


def measure(folder: Path, scratch: Path) -> None:
    private, public, ours, theirs = (scratch / name for name in ("key.pem", "key.pub", "a.sig", "b.sig"))
    write_keys(private, public)
    hashing = model_signing.hashing.Config().set_allow_symlinks(True)  # The hub's cache is made of links.

    def they_sign() -> None:
        signer = model_signing.signing.Config().use_elliptic_key_signer(private_key=private)
        signer.set_hashing_config(hashing).sign(folder, theirs)

    def ours_is_right(_: object) -> bool:
        """model-signing vouches for the files' digests, and a plain digest for the tensors'."""
        verifier = model_signing.verifying.Config().use_elliptic_key_verifier(public_key=public)
        verifier.set_hashing_config(model_signing.hashing.Config().set_allow_symlinks(True)).verify(
            folder, ours
        )
        is_right = rxhash.verify(folder / "model.safetensors", against=ours, key=public).identical
        ours.unlink()
        return is_right

    def theirs_is_right(_: object) -> bool:
        is_right = rxhash.verify(folder, against=theirs, key=public).identical
        theirs.unlink()
        return is_right

    their_line = ("sign", "key", folder, "--allow_symlinks", "--private_key", private, "--signature", theirs)
    for name, we, they in (
        ("rxhash.sign", lambda: rxhash.sign(folder, key=private, out=ours), they_sign),
        (
            "rxhash sign",
            lambda: run(RXHASH, "sign", folder, "--key", private, "-o", ours),
            lambda: run(sys.executable, "-m", "model_signing", *their_line),
        ),
    ):
        times = race(
            {"ours": Contender(we, ours_is_right), "theirs": Contender(they, theirs_is_right)}, ROUNDS
        )
        report_cost(name, times["ours"], times["theirs"], "model-signing", 1.3)


if __name__ == "__main__":
    for model in MODELS:
        title(model)
        with tempfile.TemporaryDirectory() as scratch:
            measure(model_folder(model), Path(scratch))
