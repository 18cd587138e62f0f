"""Checks a folder against a signature.

Every file must be as signed, with one exception: other files of weights may take the place of the signed
ones, if they hold the signed tensors. That excuses no other file. Only a folder with nothing but such
weights, and so with no config or code to have been tampered with, may lack the other signed files.
"""

from __future__ import annotations

from .._base.writing import has_weights_suffix
from .._errors import RxhashError
from .._formats.layouts import open_folder
from .._hashing.digester import Digester
from .._io.folders import Folder
from .._manifest import Manifest
from .._sources import walk
from .._tensor.source import Reading
from .advice import not_compared
from .file_digests import hashing
from .listing import FolderListing
from .one_read import files_of
from .pickles import code_findings, may_hold_code
from .result import Checked, changed_file, hear_stored, is_weights, of_file
from .statement import Statement


def _is_index(path: str) -> bool:
    return path.lower().endswith(".json")


class FolderCheck:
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
            checked.advice = [not_compared(error)]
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
            return may_hold_code(opened)

    def _excuse(self, weights: frozenset[str], checked: Checked) -> None:
        statement = self._statement
        excused = {
            "missing": statement.files.keys() if weights == self._present else statement.weights,
            "unexpected": weights,
            "changed": set(filter(_is_index, weights & statement.weights)),
        }
        rewritten = {each.name for each in checked.differences if each.name in excused["changed"]}
        checked.excused = {each.name for each in checked.differences if each.name in excused[each.kind]}
        checked.compared = [path for path in checked.compared if path not in rewritten]
        checked.differences = [
            *(each for each in checked.differences if each.name not in excused[each.kind]),
            *code_findings(filter(self._may_hold_code, sorted(weights - statement.files.keys()))),
        ]
