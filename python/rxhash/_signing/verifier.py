"""Checks a signature, and then a source against what it signs: by its files, or else by its tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import cast

from .._base.libraries import is_engine
from .._base.text import StrPath, is_url, listed, quoted
from .._diff.comparison import Request
from .._diff.sources import hear_sources
from .._diff.verdict import Evidence
from .._errors import FormatError, RxhashError
from .._formats.choice import from_index
from .._formats.table import is_archive, is_json
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.whole_files import hash_input
from .._io.files import FileObject
from .._io.folders import Folder, Location
from .._io.inputs import Input
from .._io.opening import locate, open_input
from .._manifest import Manifest
from .advice import not_compared, remedies_for_signatures
from .bundle import signed_payload
from .file_digests import one_at_a_time
from .folder_check import FolderCheck
from .keys import PublicKey
from .listing import FolderListing, is_own_link, list_folder, path_inside
from .pickles import code_findings, may_hold_code
from .result import Checked, changed_file, evidence_of, hear_stored
from .statement import Statement, from_payload


def _refuse(given: Mapping[str, object], reason: str) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise FormatError(f"{reason} Leave out these options: {listed(names, 9)}.")


def _refuse_narrowing(request: Request) -> None:
    options = request.options
    given = {
        "include": options.rules.include,
        "exclude": options.rules.exclude,
        "cast": options.rules.cast,
        "variant": options.variant is not None,
        "allow": request.allow.rules,
        "adapter": request.adapter is not None,
        "whole": options.whole,
        "lenient": options.lenient,
    }
    _refuse(given, "A signature vouches for a model just as it was signed, and no option narrows that check.")


def _is_stored(source: object) -> bool:
    is_stream = not is_module(source) and (hasattr(source, "read") or hasattr(source, "readinto"))
    return (isinstance(source, str | os.PathLike) or is_stream) and not is_engine(source)


class _Check:
    def __init__(self, statement: Statement, bundle: StrPath, label: str, options: DigestOptions) -> None:
        self._statement, self._bundle, self._label, self._options = statement, bundle, label, options
        scheme = statement.manifest.scheme if statement.manifest else options.scheme
        self._digester = Digester(options._replace(scheme=scheme, progress=one_at_a_time(options.progress)))

    def manifest(self) -> Manifest:
        if self._statement.manifest is None:
            what = "file" if self._statement.is_lone_file else "folder"
            raise FormatError(
                f"{self._label}: the signature is good, but it lists only files and no tensors. Give the {what} "
                "that was signed, or have it signed with `rxhash sign`."
            )
        return self._statement.manifest

    def stored(self, source: object) -> Checked:
        with contextlib.ExitStack() as resources:
            if location := locate(source):
                folder = resources.enter_context(location.folder)
                if location.is_folder:
                    root = None if is_url(source) else os.fsdecode(cast(StrPath, source))
                    return self._folder(folder, location.path, root)
            opened = resources.enter_context(open_input(source))
            if is_archive(opened) and not self._statement.is_lone_file:
                from .._formats.unpacked import Unpacked

                unpacked = resources.enter_context(Unpacked(opened))
                return self._folder(unpacked, unpacked.only_subfolder(), None)
            return self._file(source, opened, location)

    def _local_listing(self, folder: Folder, root: str, ignored: set[str]) -> FolderListing:
        own = path_inside(root, self._bundle)
        listing = list_folder(folder, "", ignored | ({own} - self._statement.files.keys() if own else set()))
        if own in listing.ignored:
            listing.ignored.remove(own)
        if not self._statement.allows_links:
            for path in (each for each in listing.links if not is_own_link(root, each)):
                listing.files.remove(path)
                listing.oddities[path] = "a link that leaves the folder, and the signer allowed no links"
        return listing

    def _folder(self, folder: Folder, base: str, root: str | None) -> Checked:
        """`root` is the folder's path, if it is on this machine."""
        changes = {"rename": self._options.rules.rename, "split": self._options.rules.split}
        _refuse(changes, "A folder is checked against a signature file by file.")
        # A file that is signed is checked, even if it is also said to be ignored.
        parts = [path.split("/") for path in self._statement.files]
        signed = {"/".join(each[:count]) for each in parts for count in range(1, len(each) + 1)}
        ignored = set(self._statement.ignored - signed)
        listing = (
            list_folder(folder, base, ignored) if root is None else self._local_listing(folder, root, ignored)
        )
        return FolderCheck(self._statement, folder, base, listing, self._digester).run()

    def _tensors(self, source: object, opened: Input) -> Evidence:
        manifest = self.manifest()
        if isinstance(opened.file, FileObject):
            opened.file.rewind()
        with self._digester.open(opened.reader if opened.file is None else source) as weights:
            return hear_stored(manifest, weights, self._digester, in_folder=False)

    def _is_signed(self, opened: Input) -> bool:
        return hash_input(opened, self._digester.workers) in self._statement.files.values()

    def _unsigned_pickles(self, location: Location) -> Iterator[str]:
        """Those among the shards of an index."""
        folder = location.folder
        for path in from_index(folder, location.path, folder.json(location.path)).files:
            with folder.open(path) as shard:
                if may_hold_code(shard) and not self._is_signed(shard):
                    yield path

    def _part_of_the_folder(self, location: Location) -> Iterator[str]:
        """Advice for a signed file that is not the signed checkpoint, such as a variant or a component."""
        statement, name = self._statement, os.path.basename(location.path)
        alike = [
            path for path in statement.files if os.path.basename(path) == name and {path} != statement.weights
        ]
        if not alike:
            return
        with location.folder.open(location.path) as opened:
            digest = hash_input(opened, self._digester.workers)
        if same := [path for path in alike if statement.files[path] == digest]:
            yield (
                f"This file has the bytes of the signed {quoted(same[0])}, but it is not the whole checkpoint "
                "whose tensors were signed. Give the signed folder."
            )

    def _changed(self, source: object, opened: Input) -> Checked:
        name = self._statement.name
        checked = Checked(compared=[name], differences=[changed_file(name)])
        if self._statement.manifest is not None:
            try:
                checked.tensors = self._tensors(source, opened)
            except RxhashError as error:
                checked.advice = [not_compared(error)]
        return checked

    def _file(self, source: object, opened: Input, location: Location | None) -> Checked:
        statement, name = self._statement, os.path.basename(opened.name)
        is_index, is_pickle = is_json(opened), may_hold_code(opened)
        # A stream can be read only once, which is for its tensors unless the signature has none.
        if statement.is_lone_file and (opened.file is not None or statement.manifest is None):
            if self._is_signed(opened):
                return Checked(compared=[statement.name])
            if name == statement.name or statement.manifest is None:
                return self._changed(source, opened)
        elif is_pickle and opened.file is not None and statement.manifest is not None:
            is_pickle = not self._is_signed(opened)
        tensors, pickles = self._tensors(source, opened), [name or opened.label] * is_pickle
        if is_index and location:
            pickles += self._unsigned_pickles(location)
        checked = Checked(differences=code_findings(pickles), excused=statement.files, tensors=tensors)
        if location and not checked.has_the_signed_tensors:
            checked.advice = list(self._part_of_the_folder(location))
        return checked


def hear_signed(bundle: object, source: object, request: Request) -> Evidence:
    assert request.key is not None, "the table of comparisons has looked at it"
    public_key = PublicKey(request.key)
    payload, label = signed_payload(bundle, public_key)
    assert isinstance(bundle, str | os.PathLike), "anything else has been refused as unsigned"
    statement = from_payload(payload, label)
    _refuse_narrowing(request)
    check = _Check(statement, bundle, label, request.options)
    with remedies_for_signatures():
        if _is_stored(source):
            checked = check.stored(source)
        else:
            tensors = hear_sources(check.manifest(), source, request._replace(is_signed=True))
            checked = Checked(excused=statement.files, tensors=tensors)
    return evidence_of(statement, public_key.fingerprint, checked)
