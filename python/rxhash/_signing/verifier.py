"""Checks a signature, and then a source against what it signs: by its files, or else by its tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from .. import _native
from .._base.libraries import is_engine
from .._base.text import StrPath, first_line, is_url, listed, quoted
from .._base.writing import has_weights_suffix
from .._diff.comparison import Request
from .._diff.findings import Difference
from .._diff.sources import hear_sources
from .._diff.verdict import Evidence
from .._errors import FormatError, NeedsOptionError, RxhashError
from .._formats import torch_file
from .._formats.choice import from_index
from .._formats.gguf import with_other_parts
from .._formats.layouts import open_folder
from .._formats.table import format_of, is_archive, is_json
from .._formats.unpickling.allow_list import plain_state_dict
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.whole_files import hash_input
from .._io.folders import Folder, Location
from .._io.inputs import FileObject, Input
from .._io.opening import locate, open_input
from .._io.zips import members_of
from .._manifest import Manifest
from .._sources import walk
from .._tensor.source import Reading
from .bundle import PublicKey, signed_payload
from .folder import (
    FolderListing,
    files_of,
    hashing,
    is_gguf,
    is_own_link,
    list_folder,
    one_at_a_time,
    path_inside,
)
from .result import Checked, changed_file, evidence_of, hear_stored, is_weights, of_file
from .statement import Statement, from_payload

# Corrects the remedies of errors that were worded for a check without a signature.

_NO_OPTION = "That option can't be used with a signature, so restore the model as it was signed."


def _not_compared(error: RxhashError) -> str:
    text = f"The tensors could not be compared: {first_line(error)}."
    return f"{text} {_NO_OPTION}" if isinstance(error, NeedsOptionError) else text


@contextlib.contextmanager
def _remedies_for_signatures() -> Iterator[None]:
    try:
        yield
    except NeedsOptionError as error:
        raise FormatError(f"{error} {_NO_OPTION}") from None


# A pickle can have the signed tensors and also run anything when it is loaded, so few may stand in.


def _may_hold_code(opened: Input) -> bool:
    """Loaders go by the name and rxhash by the content, and either one makes it a pickle."""
    suffix = opened.name.lower().removesuffix(".tar").rpartition(".")[2]
    if suffix not in torch_file.FORMAT.suffixes and format_of(opened) is not torch_file.FORMAT:
        return False
    if not (isinstance(file := opened.file, _native.File) and opened.start().startswith(b"PK")):
        return True
    return not plain_state_dict(file, members_of(file, opened.label), opened.label)


def _code_findings(names: Iterable[str]) -> list[Difference]:
    detail = "this pickle is not signed, and can't be shown to hold no code. Save the weights as safetensors"
    return [Difference("unexpected", name, note=detail, is_file=True) for name in names]


# Checks a folder against a signature.
#
# Every file must be as signed, with one exception: other files of weights may take the place of the signed
# ones, if they hold the signed tensors. That excuses no other file.


def _is_index(path: str) -> bool:
    return path.lower().endswith(".json")


class _FolderCheck:
    def __init__(
        self, statement: Statement, folder: Folder, base: str, listing: FolderListing, digester: Digester
    ):
        self._statement, self._folder, self._base = statement, folder, base
        self._listing, self._digester = listing, digester
        self._present = frozenset(listing.files)

    def run(self) -> Checked:
        signed, oddities = self._statement.files, self._listing.oddities
        # Only names from the folder's own listing are opened, so no path in a bundle can lead elsewhere.
        shared = sorted(self._present & signed.keys())
        with hashing(self._folder, [self._base + path for path in shared], self._digester.workers) as wait:
            digests = wait()
        findings = [changed_file(path) for path in shared if digests[self._base + path] != signed[path]]
        findings += (
            of_file("changed" if path in signed else "unexpected", path, f"it is {what}")
            for path, what in oddities.items()
        )
        findings += (
            of_file("missing", path, "the file is signed, and is not there")
            for path in signed.keys() - self._present - oddities.keys()
        )
        findings += (
            of_file("unexpected", path, "the file is not signed") for path in self._present - signed.keys()
        )
        checked = Checked({*self._present, *oddities}, shared, findings, ignored=self._listing.ignored)
        if any(each.name in self._statement.weights or has_weights_suffix(each.name) for each in findings):
            if self._statement.manifest is None:
                checked.advice = ["This signature lists only files, so it can't tell which tensors differ."]
                if any(each.kind == "missing" and is_gguf(each.name) for each in findings):
                    checked.advice = ["To check one GGUF model of the signed folder, give its file."]
            else:
                self._compare_tensors(self._statement.manifest, checked)
        if findings and self._is_signed_subfolder():
            checked.advice = [
                "This looks like a subfolder of the signed folder. Give the signed folder itself."
            ]
        return checked

    def _is_signed_subfolder(self) -> bool:
        inside: dict[str, set[str]] = {}
        for parent, _, rest in (path.partition("/") for path in self._statement.files if "/" in path):
            inside.setdefault(parent, set()).add(rest)
        return self._present in inside.values() and not self._statement.weights <= self._present

    def _compare_tensors(self, signed: Manifest, checked: Checked) -> None:
        if self._listing.oddities:  # A reader must not follow a link that has been refused.
            return
        try:
            with open_folder(self._folder, self._base, Reading(walk)) as source:
                weights = files_of(source, self._folder, self._base)
                checked.tensors = hear_stored(signed, source, self._digester, in_folder=True)
        except RxhashError as error:  # The files have already failed, and this only leaves them unexplained.
            checked.advice = [_not_compared(error)]
            return
        if weights.isdisjoint(self._statement.weights) and weights <= self._statement.files.keys():
            # With the checkpoint gone, a signed variant was read, which never had the signed tensors.
            checked.tensors = None
            return
        if self._stand_in(weights):
            self._excuse(weights, checked)
        if checked.differences and checked.has_the_signed_tensors:
            checked.advice = [
                "The tensors are the signed ones. To check them alone, which vouches for no file, give "
                "the weights file or its index as the source."
            ]

    def _stand_in(self, weights: frozenset[str]) -> bool:
        """Whether these files have replaced signed weights. An index alone, gone or added, is no resharding."""
        gone, added = self._statement.weights - self._present, weights - self._statement.files.keys()
        is_replaced = not all(map(_is_index, gone)) and not all(map(_is_index, added))
        # An index may call any file a shard, such as one that a loader would also read as a template.
        are_weights = weights <= self._present and all(map(is_weights, added))
        return is_replaced and are_weights and self._statement.weights & self._present <= weights

    def _may_hold_code(self, path: str) -> bool:
        with self._folder.open(self._base + path) as opened:
            return _may_hold_code(opened)

    def _excuse(self, weights: frozenset[str], checked: Checked) -> None:
        statement = self._statement
        excused = {
            "missing": statement.weights,
            "unexpected": weights,
            "changed": set(filter(_is_index, weights & statement.weights)),
        }
        rewritten = {each.name for each in checked.differences if each.name in excused["changed"]}
        checked.excused = {each.name for each in checked.differences if each.name in excused[each.kind]}
        checked.compared = [path for path in checked.compared if path not in rewritten]
        checked.differences = [
            *(each for each in checked.differences if each.name not in excused[each.kind]),
            *_code_findings(filter(self._may_hold_code, sorted(weights - statement.files.keys()))),
        ]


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
        "tensors_only": request.tensors_only,
        "whole": options.whole,
        "lenient": options.lenient,
    }
    _refuse(given, "A signature vouches for a model just as it was signed, and no option narrows that check.")


def _parts_of(name: str, paths: Iterable[str]) -> list[str]:
    """The files among `paths` of the GGUF model that the file `name` is, or is a part of."""
    number = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)", re.I)
    return sorted(path for path in paths if number.sub("", path) == number.sub("", name))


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
            other_way = "have it signed with `rxhash sign`"
            if not self._statement.is_lone_file and any(map(is_gguf, self._statement.files)):
                other_way = "one of its GGUF files"
            raise FormatError(
                f"{self._label}: the signature is good, but it lists only files and no tensors. Give the {what} "
                f"that was signed, or {other_way}."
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
                from .._formats.archive import Unpacked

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
        return _FolderCheck(self._statement, folder, base, listing, self._digester).run()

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
                if _may_hold_code(shard) and not self._is_signed(shard):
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
                checked.advice = [_not_compared(error)]
        return checked

    def _one_gguf_model(self, opened: Input, location: Location | None) -> Checked:
        """Check one model of a folder that was signed by its files' bytes alone."""
        signed = self._statement.files
        name = os.path.basename(opened.name) or opened.label
        digests = [hash_input(opened, self._digester.workers)]
        # A file with a signed name must be that file, or one quantisation could pass for another.
        namesakes = [path for path in signed if path.rpartition("/")[2] == name]
        same = [path for path in namesakes or signed if signed[path] == digests[0]]
        if not same and namesakes:
            return Checked(compared=namesakes[:1], differences=[changed_file(namesakes[0])], excused=signed)
        if not same:
            unsigned = of_file("unexpected", name, "no signed file has its SHA-256")
            return Checked([name], differences=[unsigned], excused=signed)
        if location:  # llama.cpp also loads the other parts of a split model.
            others = with_other_parts(location.folder, location.path, Reading(walk))[1:]
            with hashing(location.folder, others, self._digester.workers) as wait:
                digests += wait().values()
        parts = _parts_of(same[0], signed)
        if len(parts) != len(digests):
            raise FormatError(
                f"{opened.label}: it has the bytes of the signed {quoted(same[0])}, but that model's files are "
                f"{listed(parts)}. Keep them together under those names, and give the path of the first."
            )
        changed = [
            changed_file(path) for path, own in zip(parts, digests, strict=True) if signed[path] != own
        ]
        return Checked(compared=parts, differences=changed, excused=signed)

    def _file(self, source: object, opened: Input, location: Location | None) -> Checked:
        statement = self._statement
        name = os.path.basename(opened.name)
        if statement.manifest is None and not statement.is_lone_file and opened.start().startswith(b"GGUF"):
            return self._one_gguf_model(opened, location)
        is_index, is_pickle = is_json(opened), _may_hold_code(opened)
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
        checked = Checked(differences=_code_findings(pickles), excused=statement.files, tensors=tensors)
        if location and not checked.has_the_signed_tensors:
            checked.advice = list(self._part_of_the_folder(location))
        return checked


def hear_signed(bundle: object, source: object, request: Request) -> Evidence:
    assert request.key is not None, "the table of comparisons has looked at it"
    public_key = request.team.together(functools.partial(PublicKey, request.key))
    payload, label = request.team.together(lambda: signed_payload(bundle, public_key))
    assert isinstance(bundle, str | os.PathLike), "anything else has been refused as unsigned"
    statement = from_payload(payload, label)
    _refuse_narrowing(request)
    check = _Check(statement, bundle, label, request.options)
    with _remedies_for_signatures():
        if _is_stored(source):
            checked = check.stored(source)
        else:
            tensors = hear_sources(check.manifest(), source, request._replace(is_signed=True))
            checked = Checked(excused=statement.files, tensors=tensors)
    return evidence_of(statement, public_key.fingerprint, checked)
