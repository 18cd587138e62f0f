"""Keys, a small model's folder, and model-signing's own command, for the tests of signatures."""

import base64
import json

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from support import finish_gguf, python, save, weights

import rxhash

ARRAYS = weights("a", "b", "c", "d")


class Keys:
    def __init__(self, folder, curve=ec.SECP256R1, name="key"):
        self.key = ec.generate_private_key(curve())
        self.private, self.public = folder / f"{name}.pem", folder / f"{name}.pub"
        self.private.write_bytes(self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        self.public.write_bytes(
            self.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        )


def model_folder(folder):
    save(folder / "model.safetensors", ARRAYS)
    (folder / "config.json").write_text('{"rope_theta": 10000}')
    (folder / "sub").mkdir()
    (folder / "sub" / "a.txt").write_text("a")
    (folder / "sub-b.txt").write_text("")  # It sorts before sub/a.txt as text, and after it as a path.
    return folder


class Signed:
    """A source with its keys and its signature."""

    def __init__(self, scratch, source=None):
        self.source, self.keys = source or model_folder(scratch / "model"), Keys(scratch)
        self.sig = scratch / "model.sig"
        self.manifest = rxhash.sign(self.source, key=self.keys.private, out=self.sig)

    def verify(self, source=None, **options):
        source = self.source if source is None else source
        return rxhash.verify(source, against=self.sig, key=self.keys.public, **options)

    def failure(self, source=None):
        with pytest.raises(rxhash.MismatchError) as caught:
            self.verify(source)
        return caught.value

    def statement(self):
        return json.loads(base64.b64decode(json.loads(self.sig.read_text())["dsseEnvelope"]["payload"]))

    def restate(self, statement, signs=True):
        """Put another statement in the bundle, with a good signature or with the old one."""
        bundle, payload = json.loads(self.sig.read_text()), json.dumps(statement).encode()
        bundle["dsseEnvelope"]["payload"] = base64.b64encode(payload).decode()
        if signs:
            message = b"DSSEv1 28 application/vnd.in-toto+json %d %s" % (len(payload), payload)
            signature = self.keys.key.sign(message, ec.ECDSA(hashes.SHA256()))
            bundle["dsseEnvelope"]["signatures"] = [{"sig": base64.b64encode(signature).decode()}]
        self.sig.write_text(json.dumps(bundle))


def their_sign(source, keys, sig, *more):
    done = python(
        "-m", "model_signing", "sign", "key", source, "--private_key", keys.private, "--signature", sig, *more
    )
    assert done.returncode == 0, done.stderr


def they_accept(source, keys, sig, *more):
    done = python(
        "-m", "model_signing", "verify", "key", source, "--public_key", keys.public, "--signature", sig, *more
    )
    assert "Verification" in done.stdout + done.stderr, done.stderr
    return done.returncode == 0


def write_gguf(path, arrays=ARRAYS, template="{{ text }}", **options):
    import gguf

    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_chat_template(template)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    finish_gguf(writer)
    return path


def verdict(result):
    return str(result).splitlines()[0]
