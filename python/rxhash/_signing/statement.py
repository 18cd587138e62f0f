"""The in-toto statement that is signed: each file's SHA-256, and the tensors' manifest as an annotation."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .. import _manifest
from .._base.parsing import hex_digest, parse_json
from .._base.text import quoted, shown
from .._errors import FormatError
from .._formats.choice import is_weights_name
from .._manifest import Manifest

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://model_signing/signature/v1.0"
#: The annotations of the subject.
MANIFEST, WEIGHTS = "rxhash", "rxhash.weights"
#: The name of the one resource where a lone file was signed.
ITSELF = "."
#: model-signing leaves these out unless it is told otherwise.
GIT_PATHS = (".git", ".gitattributes", ".github", ".gitignore")


class Statement(NamedTuple):
    #: The name of the folder or of the lone file.
    name: str
    #: The SHA-256 of each file, by its path in the folder. A lone file is listed under `name`.
    files: Mapping[str, str]
    is_lone_file: bool
    #: The files and folders that the signer left out.
    ignored: frozenset[str]
    allows_links: bool
    #: It is None in model-signing's own signatures, and for a folder of several GGUF models.
    manifest: Manifest | None
    #: The files that the manifest's tensors came from, and their indexes.
    weights: frozenset[str]


def root_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(map(bytes.fromhex, digests))).hexdigest()


def in_signed_order(files: Mapping[str, str]) -> dict[str, str]:
    return {name: files[name] for name in sorted(files, key=lambda name: name.split("/"))}


def to_payload(statement: Statement) -> bytes:
    files = in_signed_order(statement.files)
    serialization = {
        "method": "files",
        "hash_type": "sha256",
        "allow_symlinks": statement.allows_links,
        "ignore_paths": sorted(statement.ignored),
    }
    resources = [
        {"name": ITSELF if statement.is_lone_file else name, "algorithm": "sha256", "digest": digest}
        for name, digest in files.items()
    ]
    subject: dict[str, object] = {"name": statement.name, "digest": {"sha256": root_digest(files.values())}}
    if statement.manifest is not None:
        manifest = _manifest.to_json(statement.manifest)
        subject["annotations"] = {MANIFEST: manifest, WEIGHTS: sorted(statement.weights)}
    content = {
        "_type": STATEMENT_TYPE,
        "subject": [subject],
        "predicateType": PREDICATE_TYPE,
        "predicate": {"serialization": serialization, "resources": resources},
    }
    return json.dumps(content, separators=(",", ":")).encode()


def _invalid(label: str, cause: str) -> FormatError:
    return FormatError(
        f"{label}: the signature is good, but {cause}. Ask the signer to sign the model again."
    )


def _path(name: str, label: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or ".." in name.split("\\") or "\0" in name:
        raise _invalid(label, f"its path {quoted(name)} leaves the folder or is not plain")
    return name


def _check_serialization(serialization: Mapping[str, object], label: str) -> None:
    method, hash_type = serialization["method"], serialization["hash_type"]
    if (method, hash_type) != ("files", "sha256"):
        raise FormatError(
            f"{label}: the signature is good, but it lists {shown(method)} by {shown(hash_type)}, and rxhash "
            "checks only whole files by SHA-256. Check it with model-signing's Python API."
        )


def _files(resources: list[Any], label: str) -> dict[str, str]:
    files = {
        each["name"]: hex_digest(each["digest"], f"{label}: the digest of {shown(each['name'])}")
        for each in resources
    }
    if not files:
        raise _invalid(label, "it lists no files, and a check of nothing never passes")
    if len(files) != len(resources) or any(each["algorithm"] != "sha256" for each in resources):
        raise _invalid(label, "it lists a file twice, or by another hash than it states")
    return files


def _ignored(serialization: Mapping[str, Any], files: Iterable[str], label: str) -> frozenset[str]:
    if "ignore_paths" not in serialization:
        # Before model-signing recorded what it left out, it left out git's files by default.
        return frozenset(() if any(name.partition("/")[0] in GIT_PATHS for name in files) else GIT_PATHS)
    if not isinstance(paths := serialization["ignore_paths"], list):
        raise _invalid(label, "its ignored paths are not a list")
    # model-signing may record paths outside the folder. They match no file in it, and none is ever opened.
    return frozenset(os.fspath(each).rstrip("/") for each in paths)


def _read(content: Any, label: str) -> Statement:
    if (content["_type"], content["predicateType"]) != (STATEMENT_TYPE, PREDICATE_TYPE):
        raise _invalid(
            label, f"it states {shown(content['predicateType'])}, and no version 1.0 model signature"
        )
    (subject,), serialization = content["subject"], content["predicate"]["serialization"]
    _check_serialization(serialization, label)
    files = _files(content["predicate"]["resources"], label)
    if root_digest(files.values()) != subject["digest"]["sha256"]:
        raise _invalid(label, "its overall digest is not that of the files that it lists")
    name = str(subject["name"])
    if is_lone_file := list(files) == [ITSELF]:
        files = {name: files[ITSELF]}
    files = {_path(path, label): digest for path, digest in files.items()}
    annotations, manifest = subject.get("annotations") or {}, None
    if MANIFEST in annotations:
        manifest = _manifest.from_json(annotations[MANIFEST], label)
    weights = annotations.get(WEIGHTS, [path for path in files if "/" not in path and is_weights_name(path)])
    return Statement(
        name,
        files,
        is_lone_file,
        _ignored(serialization, files, label),
        serialization.get("allow_symlinks") is True,
        manifest,
        frozenset(files.keys() & weights),
    )


def from_payload(payload: bytes, label: str) -> Statement:
    """`payload` has had its signature checked."""
    content = parse_json(payload, f"{label}, in its signed statement")
    try:
        return _read(content, label)
    except FormatError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError):
        raise _invalid(label, "what it signs is not laid out as a model's signature") from None
