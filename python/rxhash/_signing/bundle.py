"""Elliptic curve keys, and the Sigstore bundle that carries a payload with its signature.

`signed_payload` is the only way to a payload, and it gives none whose signature it has not checked.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
from typing import TYPE_CHECKING

from .._base.parsing import MAX_TEXT, check_size, decode, encoding_of, parse_json
from .._base.text import StrPath, is_url, label_of
from .._errors import FormatError, MismatchError, WrongTypeError, require
from .._io.local import open_local
from .._io.opening import locate, open_input
from .._manifest.stored import is_bundle

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric import ec


# Reads elliptic curve keys. All the cryptography is that of the `cryptography` package.

PASSWORD = "RXHASH_KEY_PASSWORD"
MAX_KEY = 1 << 20
#: How a key in the binary DER format starts.
_DER = b"\x30"
_MAKE_PRIVATE = "openssl ecparam -name prime256v1 -genkey -noout -out private.pem"
_MAKE_PUBLIC = "openssl pkey -in private.pem -pubout -out public.pem"


def _read_key(path: StrPath) -> tuple[bytes, str]:
    """The key's bytes, and the label of its file."""
    require("cryptography", "sign", "A signature")
    # A message must never repeat a key that was given in place of its path.
    if not isinstance(path, str | os.PathLike) or "-----" in os.fsdecode(path) or "\n" in os.fsdecode(path):
        raise WrongTypeError("key must be the path of a key's file, and not the key itself.")
    if not os.fsdecode(path) or is_url(path):
        raise FormatError("key must be the path of a key's file on this machine.")
    label = label_of(path)
    with open_local(path) as file:
        data = file.read(MAX_KEY + 1)
    check_size(len(data), label, MAX_KEY)
    if data.startswith(_DER):
        return data, label
    return "".join(f"{line.strip()}\n" for line in decode(data, label).strip().splitlines()).encode(), label


def _password(label: str) -> bytes:
    password = os.environ.get(PASSWORD)
    if not password and sys.stdin is not None and sys.stdin.isatty():
        import getpass

        try:
            password = getpass.getpass(f"Password for {label}: ")
        except EOFError:
            password = None
    if not password:
        raise FormatError(f"{label}: the key is encrypted. Put its password in {PASSWORD}.")
    return os.fsencode(password)


def _wrong_kind(label: str) -> FormatError:
    return FormatError(
        f"{label}: model signatures need an elliptic curve key on P-256, P-384 or P-521, and this is of "
        f"another kind. To make one: {_MAKE_PRIVATE}"
    )


def _algorithm(key: ec.EllipticCurvePublicKey, label: str) -> ec.ECDSA:
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec

    by_curve = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}
    if key.curve.name not in by_curve:
        raise _wrong_kind(label)
    return ec.ECDSA(by_curve[key.curve.name])


def _fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """What a bundle calls the key's hint: the SHA-256 of the public key as PEM."""
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return hashlib.sha256(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


class PublicKey:
    def __init__(self, path: StrPath) -> None:
        data, self.label = _read_key(path)
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        if b"PRIVATE KEY-----" in data:
            raise FormatError(f"{self.label}: this is a private key. Give the public one: {_MAKE_PUBLIC}")
        if b"BEGIN CERTIFICATE" in data:
            raise FormatError(
                f"{self.label}: this is a certificate, and rxhash checks no chain of trust. If you trust it, "
                "give its key: openssl x509 -in CERTIFICATE -pubkey -noout"
            )
        key: object
        try:
            if data.startswith(_DER):
                key = serialization.load_der_public_key(data)
            elif data.startswith((b"ecdsa-", b"ssh-")):
                key = serialization.load_ssh_public_key(data)
            else:
                key = serialization.load_pem_public_key(data)
        except UnsupportedAlgorithm:
            raise _wrong_kind(self.label) from None
        except ValueError:
            raise FormatError(
                f"{self.label}: this is not a public key in PEM, DER or OpenSSH format. Get it from the signer again."
            ) from None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise _wrong_kind(self.label)
        self._key, self._algorithm = key, _algorithm(key, self.label)
        self.fingerprint = _fingerprint(key)

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        from cryptography.exceptions import InvalidSignature

        try:
            self._key.verify(signature, message, self._algorithm)
        except InvalidSignature:
            return False
        return True


def _load_private(data: bytes, password: bytes | None) -> object:
    from cryptography.hazmat.primitives import serialization

    if data.startswith(_DER):
        return serialization.load_der_private_key(data, password)
    if b"BEGIN OPENSSH" in data:
        return serialization.load_ssh_private_key(data, password)
    return serialization.load_pem_private_key(data, password)


class PrivateKey:
    def __init__(self, path: StrPath) -> None:
        data, label = _read_key(path)
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric import ec

        if b"PRIVATE KEY-----" not in data and (b"PUBLIC KEY-----" in data or data.startswith(b"ecdsa-")):
            raise FormatError(f"{label}: this is a public key. Signing needs the private one.")
        password = None
        try:
            try:
                key = _load_private(data, None)
            except TypeError:  # This is how the library says that the key is encrypted.
                key = _load_private(data, password := _password(label))
        except FormatError:
            raise
        except UnsupportedAlgorithm:
            if b"BEGIN OPENSSH" in data:
                raise FormatError(
                    f"{label}: this OpenSSH key can't be opened here. Convert a copy: ssh-keygen -p -m PKCS8 -f COPY"
                ) from None
            raise _wrong_kind(label) from None
        except ValueError:
            if password:
                raise FormatError(f"{label}: the password is wrong. Check it, and {PASSWORD}.") from None
            raise FormatError(
                f"{label}: this is not a private key in PEM, DER or OpenSSH format. To make one: {_MAKE_PRIVATE}"
            ) from None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise _wrong_kind(label)
        self._key, self._algorithm = key, _algorithm(key.public_key(), label)
        self.fingerprint = _fingerprint(key.public_key())

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message, self._algorithm)


# The Sigstore bundle, whose DSSE envelope carries a payload and its signature.

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
#: Each signature costs a pass over the payload.
MAX_SIGNATURES = 16


def _message(payload: bytes) -> bytes:
    """The bytes that DSSE signs. They bind the payload to its type."""
    return f"DSSEv1 {len(PAYLOAD_TYPE)} {PAYLOAD_TYPE} {len(payload)} ".encode() + payload


def bundle_text(payload: bytes, key: PrivateKey) -> str:
    bundle = {
        "mediaType": MEDIA_TYPE,
        "verificationMaterial": {"publicKey": {"hint": key.fingerprint}, "tlogEntries": []},
        "dsseEnvelope": {
            "payload": base64.b64encode(payload).decode(),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{"sig": base64.b64encode(key.sign(_message(payload))).decode()}],
        },
    }
    text = json.dumps(bundle) + "\n"
    if len(text) > MAX_TEXT:
        raise FormatError(
            f"The signature would be over the limit of {MAX_TEXT >> 20} MiB. Sign the model in parts."
        )
    return text


def _unsigned(label: str) -> FormatError:
    return FormatError(
        f"A key was given, but {label} is not a signature, so the key would prove nothing. Give the file that "
        "`rxhash sign` or `model_signing sign key` wrote."
    )


def _read_bundle(place: object) -> tuple[object, str]:
    if not isinstance(place, str | os.PathLike) or os.fsdecode(place).startswith(
        ("tree:", "flat:", "strict:")
    ):
        raise _unsigned("what is expected")
    label = label_of(place)
    if location := locate(place):
        with location.folder:
            if location.is_folder:
                raise _unsigned(label)
    with open_input(place) as opened:
        start = opened.start()
        text = start.decode(encoding_of(start), "ignore")
        if "\0" in text or not text.lstrip().startswith(("{", "version https://git-lfs")):
            raise _unsigned(label)
        return parse_json(opened.read_whole(is_json=True), label), label


def _decoded(text: str) -> bytes:
    """DSSE allows both alphabets of base64."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)


def _why_not(material: object, key: PublicKey) -> str:
    """The material is not signed, so it only chooses the words for a failure."""
    material = material if isinstance(material, dict) else {}
    named = material.get("publicKey")
    if isinstance(named, dict) and named.get("hint") == key.fingerprint:
        return "It names this key, so it was altered after it was signed."
    if "certificate" in material or "x509CertificateChain" in material:
        return "It names a certificate, which `model_signing verify` can check."
    return "It was made with another key, or altered."


def signed_payload(place: object, key: PublicKey) -> tuple[bytes, str]:
    """The payload of the bundle at `place`, and the bundle's label."""
    bundle, label = _read_bundle(place)
    if not is_bundle(bundle):
        raise _unsigned(label)
    try:
        envelope = bundle["dsseEnvelope"]
        types = bundle["mediaType"], envelope["payloadType"]
        payload = _decoded(envelope["payload"])
        signatures = [_decoded(each["sig"]) for each in envelope["signatures"][:MAX_SIGNATURES]]
    except (KeyError, TypeError, AttributeError, ValueError):
        raise FormatError(
            f"{label}: this bundle has no valid envelope, so it is damaged or is not a model's signature. "
            "Get it from the signer again."
        ) from None
    if types != (MEDIA_TYPE, PAYLOAD_TYPE):
        raise FormatError(
            f"{label}: rxhash reads only version 0.3 bundles of an in-toto statement. Sign the model again."
        )
    message = _message(payload)
    if not any(key.has_signed(message, each) for each in signatures):
        raise MismatchError(
            f"BAD SIGNATURE: {label} is not signed by the key in {key.label}. "
            f"{_why_not(bundle.get('verificationMaterial'), key)} Nothing was compared."
        )
    return payload, label
