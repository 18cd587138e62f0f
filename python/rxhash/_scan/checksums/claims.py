"""The files that a source stands for, the hashes that other tools record for them, and the check of those."""

from __future__ import annotations

import contextlib
import functools
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ... import _native
from ..._base.parsing import JsonMapping, hex_digest
from ..._base.text import first_line, listed, quoted, shown
from ..._base.writing import has_weights_suffix
from ..._errors import FormatError, ParseError, RxhashError
from ..._formats.choice import has_own_weights, snapshot
from ..._formats.gguf import with_other_parts
from ..._hashing.whole_files import WHOLE_FILE, HashRecipe, hash_files
from ..._hashing.workers import Workers
from ..._io.folders import LocalFolder, PathKind
from ..._io.inputs import STEP, open_seekable
from ..._sources import walk
from ..._tensor.source import Reading
from .outcome import Checksum, Status, unreadable

# The files on disk that a source stands for. No other file is ever checked, whatever a checksum names.


class Files(NamedTuple):
    root: str
    #: Their paths from the root. Each is a regular file, a link to one, or a link that leads nowhere.
    names: list[str]
    is_folder: bool
    #: The subfolders that were not entered.
    skipped: list[str]
    #: In a repository of the Hugging Face cache, the path of the revision that is scanned.
    snapshot: str = ""

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def present(self) -> Iterator[str]:
        return (name for name in self.names if os.path.isfile(self.path(name)))


def _in_folder(root: str) -> Files:
    files = Files(root, [], True, [])
    folder = LocalFolder(root)
    entered = set()
    links = []
    for parent, names, folders, error in folder.walk(""):
        entered.add(os.path.realpath(files.path(parent)))
        try:
            kinds = {name: folder.kind_of(parent + name) for name in names + folders}
        except OSError as unlisted:
            error = unlisted
        if error:
            files.skipped.append(parent)
            folders.clear()
            continue
        files.names.extend(parent + name for name in names if kinds[name] is not PathKind.SPECIAL)
        visible = [name for name in folders if not name.startswith(".")]
        links += [f"{parent}{name}/" for name in visible if kinds[name] is PathKind.LINK_TO_FOLDER]
        folders[:] = [name for name in visible if kinds[name] is PathKind.PLAIN]
    files.skipped.extend(link for link in links if os.path.realpath(files.path(link)) not in entered)
    return _as_repository(files) if os.path.isdir(files.path("snapshots")) else files


def _as_repository(files: Files) -> Files:
    """A blob that a snapshot links to is checked under the link's name, which people know, and not twice."""
    folder = LocalFolder(files.root)
    try:
        own = folder.listing("")[0]
        revision = "" if has_own_weights(folder, "", own) else snapshot(folder, "")
    except (RxhashError, OSError):
        revision = ""
    linked = {os.path.realpath(files.path(name)) for name in files.names if name.startswith("snapshots/")}
    names = [
        name
        for name in files.names
        if not (name.startswith("blobs/") and os.path.realpath(files.path(name)) in linked)
    ]
    return files._replace(names=names, snapshot=revision)


def _companions(root: str, name: str) -> list[str]:
    """The other files that an index, or the first part of a GGUF model, stands for."""
    folder = LocalFolder(root)
    with contextlib.suppress(RxhashError, OSError):
        if not re.search(r"\.index(\.[\w-]+)?\.json$", name):
            return with_other_parts(folder, name, Reading(walk, lenient=True))
        index = folder.json(name)
        if isinstance(index, dict) and isinstance(shards := index.get("weight_map"), dict):
            return sorted(set(map(str, shards.values())).intersection(_in_folder(root).names))
    return []


def files_at(path: str) -> Files | None:
    """None for what is neither a folder nor a file, such as a pipe."""
    root, name = os.path.split(path)
    if os.path.isdir(path):
        return _in_folder(path)
    if not os.path.isfile(path) and (os.path.exists(path) or not os.path.islink(path)):
        return None
    if name == ".metadata":
        return _in_folder(root)
    return Files(root, list(dict.fromkeys([name, *_companions(root, name)])), False, [])


# Checks recorded hashes against files. A range that several of them cover is hashed once.


class Claim(NamedTuple):
    """A hash that something records for a file."""

    file: str
    kind: str
    digest: str
    #: The cause and the remedy, for when the file has another hash.
    complaint: str
    #: The ways in which the hash may have been made. Each is tried only if those before it gave another.
    recipes: tuple[HashRecipe, ...] = (WHOLE_FILE,)
    status_if_wrong: Status = "failed"


def check_claims(claims: Sequence[Claim], files: Files, workers: Workers) -> Iterator[Checksum]:
    paths = {claim.file: os.path.realpath(files.path(claim.file)) for claim in claims}
    first_tries = list(dict.fromkeys((paths[claim.file], claim.recipes[0]) for claim in claims))
    known = dict(zip(first_tries, hash_files(first_tries, workers), strict=True))

    def judge(claim: Claim) -> Checksum:
        for recipe in claim.recipes:
            job = paths[claim.file], recipe
            if job not in known:
                known[job] = next(hash_files([job], workers))
            outcome = known[job]
            if isinstance(outcome, Exception):
                return unreadable(claim.file, claim.kind, outcome)
            if outcome == claim.digest:
                return Checksum(claim.file, claim.kind, "ok")
        return Checksum(claim.file, claim.kind, claim.status_if_wrong, claim.complaint)

    return map(judge, claims)


# The hashes that the Hugging Face client records when it downloads, in its cache or in a `--local-dir`.

HUB_KIND = "hub"
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_MAX_LINKS = 40
_HUB_REMEDY = "Download it again with `hf download --force-download`"
_HUB_DIFFERS = f"its hash is not the one that the hub gave, so it was damaged or edited. {_HUB_REMEDY}"
_REWRITTEN = f"it has been changed since it was downloaded, perhaps by you. {_HUB_REMEDY} to get the original"


def _claim(name: str, digest: str) -> Claim:
    # Sixty-four digits are an LFS file's plain SHA-256, or git's own hash in a SHA-256 repository.
    recipes = (
        (HashRecipe(as_git="sha1"),) if len(digest) == 40 else (HashRecipe(), HashRecipe(as_git="sha256"))
    )
    return Claim(name, HUB_KIND, digest, _HUB_DIFFERS, recipes)


def _hops(path: str) -> Iterator[Path]:
    """A file's own place, and then that of each link's target."""
    for _ in range(_MAX_LINKS):
        parent, name = os.path.split(path)
        yield (place := Path(os.path.realpath(parent), name))
        if not os.path.islink(place):
            return
        path = os.path.join(place.parent, os.readlink(place))


def _is_blob(place: Path) -> bool:
    # A blob may link on to a store that all repositories share, whose names are no SHA-256.
    return place.parent.name == "blobs" and os.path.isdir(place.parent.parent / "snapshots")


def _snapshot_of(place: Path) -> Path | None:
    fitting = (each for each in place.parents if each.parent.name == "snapshots")
    return next((each for each in fitting if _HASH.fullmatch(each.name)), None)


def _read_tree(snapshot: Path) -> JsonMapping:
    """The hub's listing of the commit. The client itself ignores one that it can't read."""
    try:
        tree = LocalFolder(str(snapshot.parent.parent)).json(f"trees/{snapshot.name}.json")
    except (RxhashError, OSError):
        return {}
    is_known = isinstance(tree, dict) and tree.get("format_version") == 1
    return tree["files"] if is_known and isinstance(tree.get("files"), dict) else {}


def _in_cache(name: str, path: str, tree_of: Callable[[Path], JsonMapping]) -> Claim | Checksum | None:
    recorded, is_cached = list[str](), False
    for place in _hops(path):
        if snapshot := _snapshot_of(place):
            is_cached, entry = True, tree_of(snapshot).get(place.relative_to(snapshot).as_posix())
            if isinstance(entry, dict):
                # An LFS file's `blob_id` is the hash of its pointer.
                is_pointer = any(entry.get(key) for key in ("lfs_sha256", "lfs_size", "xet_hash"))
                recorded.append(str(entry.get("lfs_sha256" if is_pointer else "blob_id")))
        elif _is_blob(place):
            is_cached = True
            recorded.append(place.name)
            break
    if not is_cached:
        return None
    if not os.path.exists(path):
        return Checksum(name, HUB_KIND, "failed", f"the blob that it links to is gone. {_HUB_REMEDY}")
    if digest := next(filter(_HASH.fullmatch, recorded), None):
        return _claim(name, digest)
    return Checksum(name, HUB_KIND, "unchecked", "the cache records no hash for it")


def _in_local_dir(name: str, path: str) -> Claim | Checksum | None:
    place = next(_hops(path))
    for root in place.parents:
        record = f".cache/huggingface/download/{place.relative_to(root).as_posix()}.metadata"
        if not os.path.isfile(root / record):
            continue
        try:
            _, digest, time = (LocalFolder(str(root)).read_if_small(record, 4096) or b"").decode().split()
            # By this same test, the client decides whether its record still stands for the file.
            is_current = os.stat(path).st_mtime - 1 <= float(time)
        except (ValueError, OSError):
            digest, is_current = "", False
        if not _HASH.fullmatch(digest):
            return Checksum(name, HUB_KIND, "unchecked", "the record of its download holds no hash")
        claim = _claim(name, digest)
        return claim if is_current else claim._replace(complaint=_REWRITTEN, status_if_wrong="stale")
    return None


def find_hub_claims(files: Files) -> Iterator[Claim | Checksum]:
    tree_of = functools.cache(_read_tree)
    for name in files.names:
        if found := _in_cache(name, files.path(name), tree_of) or _in_local_dir(name, files.path(name)):
            yield found


# Files that are named by their SHA-256, as those in Ollama's store are.

NAME_KIND = "name"
_NAMED_BY_HASH = re.compile("sha256[-:]([0-9a-f]{64})")
_NAME_DIFFERS = (
    "its SHA-256 is not the one in its name, so it was damaged or edited. Delete it, and download it again"
)


def find_name_claims(files: Files) -> Iterator[Claim]:
    for name in files.present():
        for place in _hops(files.path(name)):
            if found := _NAMED_BY_HASH.fullmatch(place.name.lower()):
                yield Claim(name, NAME_KIND, found[1], _NAME_DIFFERS)
                break


# The `integrity.json` in which Megatron lists the SHA-256 of a checkpoint's files.

MEGATRON_KIND = "integrity.json"
_MEGATRON_REMEDY = "Copy it again, or use another checkpoint"
_MEGATRON_DIFFERS = (
    f"its SHA-256 is not the one in {MEGATRON_KIND}, so one of the two changed after the save. "
    f"{_MEGATRON_REMEDY}"
)


def _listed_in(files: Files, record: str) -> list[Claim | Checksum]:
    data, base = LocalFolder(files.root).json(record), record.removesuffix(MEGATRON_KIND)
    if not isinstance(data, dict) or not isinstance(data.get("files"), dict) or not data["files"]:
        raise ParseError("it lists no files")
    if (algorithm := data.get("algorithm")) != "sha256":
        return [
            Checksum(
                record, MEGATRON_KIND, "unchecked", f"its algorithm is {shown(algorithm)}, and not sha256"
            )
        ]
    present, found = set(files.present()), list[Claim | Checksum]()
    for name, digest in data["files"].items():
        path = posixpath.normpath(name)
        if posixpath.isabs(path) or path.partition("/")[0] == "..":
            raise ParseError(f"it names {quoted(name)}, which is outside its folder")
        if base + path in present:
            found.append(
                Claim(
                    base + path,
                    MEGATRON_KIND,
                    hex_digest(digest, f"the hash of {quoted(name)}"),
                    _MEGATRON_DIFFERS,
                )
            )
        else:
            found.append(
                Checksum(
                    base + path,
                    MEGATRON_KIND,
                    "failed",
                    f"{MEGATRON_KIND} lists it, but it is missing. {_MEGATRON_REMEDY}",
                )
            )
    return found


def find_megatron_claims(files: Files) -> Iterator[Claim | Checksum]:
    # Other programs have files of this name too.
    checkpoints = {os.path.dirname(name) for name in files.names if name.endswith((".distcp", ".metadata"))}
    for name in files.names:
        if os.path.basename(name) == MEGATRON_KIND and os.path.dirname(name) in checkpoints:
            try:
                yield from _listed_in(files, name)
            except OSError as error:
                yield unreadable(name, MEGATRON_KIND, error)
            except FormatError as error:
                cause = error.cause if isinstance(error, ParseError) else first_line(error)
                yield Checksum(
                    name, MEGATRON_KIND, "failed", f"{cause}, so it proves nothing. {_MEGATRON_REMEDY}"
                )


# The hashes of their own tensor data that kohya's trainers and ModelSpec put in a safetensors header.

KOHYA, MODELSPEC, _LEGACY = "sshs_model_hash", "modelspec.hash_sha256", "sshs_legacy_hash"
EMBEDDED_KINDS = (KOHYA, MODELSPEC)
_EMBEDDED_DIFFERS = (
    "its tensor data does not have the {} in its header. Either it is damaged, or a tool converted or merged it "
    "and kept the old metadata. Compare `rxhash sum` of it with its publisher's SHA-256"
)


def _header_of(path: str) -> _native.Header | None:
    """The file's length is not looked at, so that one which is cut short fails its hash."""
    try:
        file = _native.File(path)
        length = _native.Header.json_length(file.read(0, min(file.size, _native.PROBE)), path)
        return _native.Header.parse(file.read(8, min(length, file.size - 8)), length, True, path)
    except (OSError, FormatError):
        return None


def _claims(name: str, header: _native.Header) -> Iterator[Claim | Checksum]:
    metadata = header.metadata()
    body = HashRecipe(((header.data_start, header.data_start + header.data_len),))
    for kind in filter(metadata.get, EMBEDDED_KINDS):
        digest = metadata[kind].strip().lower().removeprefix("0x")
        if not re.fullmatch("[0-9a-f]{64}", digest) or not digest.strip("0"):
            yield Checksum(name, kind, "unchecked", "what its header gives is no SHA-256")
            continue
        recipes = [body]
        if kind == MODELSPEC:  # A writer that hashes before it saves may take the tensors by name.
            recipes.append(HashRecipe(tuple((at, at + size) for *_, size, at in sorted(header.entries()))))
        yield Claim(name, kind, digest, _EMBEDDED_DIFFERS.format(kind), tuple(recipes))
    if metadata.get(_LEGACY) and not metadata.get(KOHYA):
        yield Checksum(name, _LEGACY, "unchecked", "it is the hash of a file with other metadata")


def find_embedded_claims(files: Files) -> Iterator[Claim | Checksum]:
    for name in files.present():
        may_be_one = not files.is_folder or name.lower().endswith((".safetensors", ".sft"))
        if may_be_one and (header := _header_of(files.path(name))):
            yield from _claims(name, header)


# The CRC of each member of a zip archive, which torch and NumPy write. torch does not check it on loading.

ZIP_KIND = "zip CRC"
_ZIP_REMEDY = "Download or copy it again, or use another checkpoint"
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError)
_MAX_THREADS = 8
#: No intact file of such a name is empty or starts with zeros, whereas a .bin may.
_ZIP_NAME = r"(?i)(^|/)[^./][^/]*\.(pt|pth|npz)$"


class _Start:
    """The first bytes of a file, as a file of their own."""

    def __init__(self, file: _native.File, size: int) -> None:
        self.size, self.read, self.check_unchanged = size, file.read, file.check_unchanged


def _is_intact(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    if member.header_offset < 0:
        return False
    try:
        with archive.open(member) as data:
            while data.read(STEP):  # `zipfile` compares the CRC when it comes to the end.
                pass
    except _DAMAGE:
        return False
    return True


def _check_file(name: str, file: _native.File, pool: Executor, workers: Workers) -> Checksum:
    # A distributed checkpoint's file is many archives in a row, and each can be found from its end.
    is_chain, end, without = name.endswith(".distcp"), file.size, 0
    while end > 0:
        try:
            archive = zipfile.ZipFile(open_seekable(_Start(file, end)))
        except _DAMAGE:
            if is_chain:
                return Checksum(name, ZIP_KIND, "unchecked", "not all of it can be read as zip archives")
            cause = "its zip directory can't be read, so it is cut short or damaged"
            return Checksum(name, ZIP_KIND, "failed", f"{cause}. {_ZIP_REMEDY}")
        members, damaged = [each for each in archive.infolist() if each.CRC], []
        without += sum(1 for each in archive.infolist() if each.file_size and not each.CRC)
        workers.expect(sum(each.compress_size for each in members))
        results = (map if is_chain else pool.map)(functools.partial(_is_intact, archive), members)
        for member, is_intact in zip(members, results, strict=True):
            damaged += [] if is_intact else [member.filename]
            workers.advance(member.compress_size)
        file.check_unchanged()
        if damaged:
            cause = f"the zip CRC of {listed(damaged, 3)} fails, so the file changed after it was saved"
            return Checksum(name, ZIP_KIND, "failed", f"{cause}. {_ZIP_REMEDY}")
        end = min(end - 1, *(each.header_offset for each in archive.infolist()), end) if is_chain else 0
    if without:
        return Checksum(name, ZIP_KIND, "unchecked", "it was saved without CRCs, or without some")
    return Checksum(name, ZIP_KIND, "ok")


def check_zips(files: Files, workers: Workers) -> Iterator[Checksum]:
    pool = ThreadPoolExecutor(min(workers.threads, _MAX_THREADS))
    try:
        for name in files.present():
            if files.is_folder and not has_weights_suffix(name):
                continue
            try:
                file = _native.File(files.path(name))
                if (start := file.read(0, min(file.size, 64))).startswith(b"PK\3\4"):
                    yield _check_file(name, file, pool, workers)
                elif files.is_folder and not any(start) and re.search(_ZIP_NAME, name):
                    cause = "it starts with zeros" if start else "it is empty"
                    yield Checksum(
                        name,
                        ZIP_KIND,
                        "failed",
                        f"{cause}, as when a save or a copy is cut off. {_ZIP_REMEDY}",
                    )
            except (OSError, FormatError) as error:
                yield unreadable(name, ZIP_KIND, error)
            except (NotImplementedError, RuntimeError) as error:  # It is encrypted, or packed in a rare way.
                yield Checksum(name, ZIP_KIND, "unchecked", first_line(error))
    finally:
        pool.shutdown(cancel_futures=True)
