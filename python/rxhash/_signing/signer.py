"""`rxhash.sign`."""

from __future__ import annotations

import os
import posixpath
import re

from .._base.parsing import Globs, glob, strings
from .._base.side_file import role_of, settings_among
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
from .result import is_weights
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


def _matches(pattern: str, files: list[str], root: str) -> list[str]:
    """The files that one glob of `ignore` stands for. model-signing knows only plain paths."""
    path = posixpath.normpath(pattern)
    is_match = glob(path)
    found = [file for file in files if is_match(file) or file.startswith(f"{path}/")]
    if found:
        return found
    # A file may be added after signing. A name with no suffix might become a folder that a loader reads.
    is_plain = path.isprintable() and not re.search(r"[*?[\\]|^/|^\.\./", path)
    if is_plain and posixpath.splitext(path)[1] and not os.path.isdir(os.path.join(root, path)):
        return [path]
    raise FormatError(
        f"ignore= (--ignore): no file in {label_of(root)} matches {quoted(pattern)}. Give its path from that "
        "folder. For a file that is added later, give its exact name with its suffix, such as README.md."
    )


def _left_out(patterns: list[str], files: list[str], root: str) -> set[str]:
    paths = set()
    for pattern in patterns:
        paths.update(_matches(pattern, files, root))
    # On some file systems, a loader finds a file whatever the case of its name.
    settings = set(settings_among({path.lower() for path in (*files, *paths)} | paths))
    for path in sorted(paths):
        is_setting = role_of(path.lower()) or path in settings or path.lower() in settings
        if is_setting or is_weights(path) or has_weights_suffix(path):
            raise FormatError(
                f"ignore= (--ignore): {quoted(path)} can change what the model computes, so a signature must "
                "cover it. Ignore only documentation and the like, or move the file out of the folder."
            )
    return paths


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


def sign_with_progress(
    source: StrPath, key: StrPath, out: StrPath, ignore: Globs, progress: Progress | None
) -> Manifest:
    path = _local_path(source)
    private_key = PrivateKey(key)
    patterns = strings(ignore, "ignore")
    _check_out(out, path, key)
    ignored: set[str] = set()
    files = None
    has_links = os.path.islink(path)
    if os.path.isdir(path):
        # If `out` is a link, the file that it leads to is written.
        own = (path_inside(path, each) for each in (out, os.path.realpath(out)))
        ignored = {*GIT_PATHS, DOWNLOAD_RECORDS, *filter(None, own)}
        with LocalFolder(path) as folder:
            listing = list_folder(folder, "", ignored)
        _check_listing(listing, path, key)
        ignored |= _left_out(patterns, listing.files, path)
        files = [file for file in listing.files if file not in ignored]
        has_links = has_links or bool(listing.links)
    elif patterns:
        raise FormatError(
            f"{label_of(path)}: ignore= (--ignore) is for a folder, and this is one file. Leave it out."
        )
    digests = _read(path, files, progress)
    statement = Statement(
        name=os.path.basename(os.path.abspath(path)),
        files=digests.files,
        is_lone_file=files is None,
        ignored=frozenset(ignored),
        allows_links=has_links,
        manifest=digests.manifest if digests.has_tensors else None,
        weights=digests.weights,
    )
    bundle = bundle_text(to_payload(statement), private_key)
    with atomic_file(out, kind=ResultKind.SIGNATURE) as file:
        file.write(bundle.encode())
    return digests.manifest


def sign(source: StrPath, *, key: StrPath, out: StrPath, ignore: Globs = ()) -> Manifest:
    """Sign a model's files and its tensors, as an OpenSSF Model Signing bundle. Return the signed manifest.

    A folder of several GGUF models is signed by its files alone. The manifest then lists the GGUF files.

    Args:
        source: A folder or a file on this machine.
        key: The file of a private key on P-256, P-384 or P-521. If it is encrypted, its password is taken
            from `RXHASH_KEY_PASSWORD`, or else asked for on a terminal.
        out: Where the signature goes. That may be inside the folder.
        ignore: Globs for files of the folder that may change, such as a README. Weights and settings are refused.
    """
    return sign_with_progress(source, key, out, ignore, None)
