"""The Sigstore bundle, whose DSSE envelope carries a payload and its signature.

`signed_payload` is the only way to a payload, and it gives none whose signature it has not checked.
"""

from __future__ import annotations

import base64
import json
import os

from .._base.parsing import MAX_TEXT, encoding_of, parse_json
from .._base.text import label_of
from .._errors import FormatError, MismatchError
from .._io.opening import locate, open_input
from .._manifest.stored import is_bundle
from .keys import PrivateKey, PublicKey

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


def _read(place: object) -> tuple[object, str]:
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
    bundle, label = _read(place)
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
