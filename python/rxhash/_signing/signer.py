"""`rxhash.sign`."""

from __future__ import annotations

import os

from .._base.text import StrPath, is_url, label_of, quoted
from .._base.writing import (
    ResultKind,
    atomic_file,
    check_folder,
    check_replaceable,
    has_weights_suffix,
    names_of,
)
from .._errors import FormatError, NeedsOptionError, UnreadFormatError, WrongTypeError
from .._hashing.workers import Progress
from .._io.folders import LocalFolder
from .._io.opening import locate
from .._manifest import Manifest
from .bundle import PrivateKey, bundle_text
from .folder import Digests, FolderListing, list_folder, path_inside, read_once
from .statement import GIT_PATHS, Statement, to_payload

#: `hf download --local-dir` keeps its own records here, which differ from one download to the next.
DOWNLOAD_RECORDS = ".cache/huggingface"


def _local_path(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise WrongTypeError(
            "A signature lists files. Save the model, and give the path of its folder or file."
        )
    path = os.fsdecode(source)
    if is_url(path) or locate(path) is None:
        raise FormatError(
            f"{label_of(path)}: only a folder or a file on this machine is signed. Save it first."
        )
    os.stat(path)
    return path


def _check_out(out: StrPath, source: str, key: StrPath) -> None:
    if not isinstance(out, str | os.PathLike) or os.fsdecode(out) in ("", "-") or is_url(out):
        raise FormatError("out= (--output) must be the path of a file on this machine, such as model.sig.")
    check_folder(out)
    check_replaceable(out, ResultKind.SIGNATURE, [source, key])
    if any(map(has_weights_suffix, names_of(out))):
        raise FormatError(
            f"{label_of(out)}: a signature under this name would be taken for weights. End it with .sig."
        )


def _check_listing(listing: FolderListing, root: str, key: StrPath) -> None:
    for path, what in sorted(listing.oddities.items()):
        raise FormatError(
            f"{label_of(root)}: {quoted(path)} is {what}, which can't be signed. Remove it, or put a copy of "
            "what it stands for in its place."
        )
    for path in listing.files:
        if os.path.samefile(os.path.join(root, path), key):
            raise FormatError(
                f"{label_of(root)}: the private key is in the folder, as {quoted(path)}, and would have to be "
                "published with it. Move the key out."
            )
        if any("\ud800" <= char <= "\udfff" for char in path) or ".." in path.split("\\"):
            raise FormatError(f"{label_of(root)}: a signature can't hold the name {quoted(path)}. Rename it.")


def _read(path: str, files: list[str] | None, progress: Progress | None) -> Digests:
    try:
        return read_once(path, files, progress)
    except UnreadFormatError as error:
        raise FormatError(
            f"{error} A signature by rxhash lists tensors, so it can't sign this. The model-signing package "
            "signs any files, and rxhash verifies its signatures."
        ) from None
    except NeedsOptionError as error:
        raise FormatError(
            f"{error} That option is not for signing, though: give a file or a folder that holds exactly one "
            "complete model."
        ) from None


def sign_with_progress(source: StrPath, key: StrPath, out: StrPath, progress: Progress | None) -> Manifest:
    path, private_key = _local_path(source), PrivateKey(key)
    _check_out(out, path, key)
    ignored, files, has_links = set[str](), None, os.path.islink(path)
    if os.path.isdir(path):
        # If `out` is a link, the file that it leads to is written.
        own = (path_inside(path, each) for each in (out, os.path.realpath(out)))
        ignored = {*GIT_PATHS, DOWNLOAD_RECORDS, *filter(None, own)}
        with LocalFolder(path) as folder:
            listing = list_folder(folder, "", ignored)
        _check_listing(listing, path, key)
        files, has_links = listing.files, has_links or bool(listing.links)
    digests = _read(path, files, progress)
    statement = Statement(
        name=os.path.basename(os.path.abspath(path)),
        files=digests.files,
        is_lone_file=files is None,
        ignored=frozenset(ignored),
        allows_links=has_links,
        manifest=digests.manifest,
        weights=digests.weights,
    )
    bundle = bundle_text(to_payload(statement, digests.manifest), private_key)
    with atomic_file(out, kind=ResultKind.SIGNATURE) as file:
        file.write(bundle.encode())
    return digests.manifest


def sign(source: StrPath, *, key: StrPath, out: StrPath) -> Manifest:
    """Sign a model's files and its tensors, as an OpenSSF Model Signing bundle. Return the signed manifest.

    Args:
        source: A folder or a file on this machine.
        key: The file of a private key on P-256, P-384 or P-521. If it is encrypted, its password is taken
            from `RXHASH_KEY_PASSWORD`, or else asked for on a terminal.
        out: Where the signature goes. That may be inside the folder.
    """
    return sign_with_progress(source, key, out, None)
