"""Turns what a check against a signature has found into evidence for the verdict.

Pickles of release 0.1 name this module for `SignedDiff`, which is a plain `Diff` today.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from .._base.side_file import SideFile
from .._base.text import counted, listed, shortened
from .._diff.comparison import Request
from .._diff.findings import Difference, Unchecked, Weight
from .._diff.result import Diff
from .._diff.sources import hear_sources
from .._diff.summary import Advice, Context, SignatureFacts
from .._diff.verdict import Allow, Evidence, Ledger, Outcome, Sort, conclude
from .._errors import FormatError
from .._formats.choice import is_weights_name
from .._formats.gguf import METADATA
from .._hashing.digester import Digester
from .._manifest import Manifest, Recorded
from .._tensor.source import Source
from .folder import is_gguf
from .statement import Statement, in_signed_order, root_digest

SignedDiff = Diff


@dataclasses.dataclass
class Checked:
    """What a check has found so far. A file that none of these lists has is unproved."""

    #: The files of the source, if it is a folder.
    present: Collection[str] = ()
    #: The signed files whose bytes were compared.
    compared: Collection[str] = ()
    differences: Sequence[Difference] = ()
    #: The files of either side for which the tensors stand in.
    excused: Collection[str] = ()
    tensors: Evidence | None = None
    #: The paths that are there, and that the signer left out.
    ignored: Sequence[str] = ()
    advice: Sequence[str] = ()

    @property
    def has_the_signed_tensors(self) -> bool:
        return self.tensors is not None and conclude(self.tensors, Allow()).passes


def of_file(kind: str, name: str, note: str) -> Difference:
    return Difference(kind, name, note=note, is_file=True)


def changed_file(name: str) -> Difference:
    return of_file("changed", name, "the file's SHA-256 is not the signed one")


def is_weights(path: str) -> bool:
    return is_weights_name(path.rpartition("/")[2]) or is_gguf(path)


def _is_of_the_weights(name: str, file: SideFile) -> bool:
    return name.startswith(METADATA) or bool(file.note)


def _strictly(outcome: Outcome, in_folder: bool) -> Outcome:
    """A file's metadata can configure the model, as GGUF's does, so a difference there fails too.

    In a folder, the files stand in for the signed ones, so nothing that they hold may stay unchecked.
    """
    differences = list(outcome.differences)
    outside = []
    for entry in outcome.outside:
        if in_folder or entry.file or entry.weight is Weight.SUSPECT:
            differences.append(Difference("extra", entry.name, note=entry.detail or "it is not as signed"))
        else:
            outside.append(entry)
    return outcome._replace(differences=differences, outside=outside)


def hear_stored(signed: Manifest, source: Source, digester: Digester, in_folder: bool) -> Evidence:
    """Compare stored weights with the signed manifest, where their files are not the signed ones."""
    if isinstance(source, Recorded):
        raise FormatError("The source is a manifest, which anyone can write. Give the weights themselves.")
    actual = digester.read(source).manifest
    digester.transforms.check_matched()
    evidence = hear_sources(signed, actual, Request(tensors_only=True, is_signed=True))
    (ledger,) = evidence.ledgers
    files = [*signed._files.items(), *actual._files.items()]
    of_the_weights = {name for name, file in files if _is_of_the_weights(name, file)}
    outcomes = []
    for outcome in ledger.outcomes:
        if outcome.sort is not Sort.FILE or of_the_weights.issuperset([*outcome.ours, *outcome.theirs]):
            outcomes.append(_strictly(outcome, in_folder))
            continue
        # A folder's other files are checked by their SHA-256. An archive may bring some that nobody signed.
        unsigned = () if in_folder else outcome.theirs
        differences = [of_file("unexpected", name, "the file is not signed") for name in unsigned]
        outcomes.append(Outcome(Sort.FILE, outcome.ours, outcome.theirs, differences))
    return evidence._replace(ledgers=[ledger._replace(outcomes=outcomes)])


def _scope(statement: Statement, checked: Checked, names: Sequence[str]) -> str:
    """`names` are the signed files that were not checked."""
    if not names:
        return ""
    if checked.tensors is None:
        return f"of the signed files, only {listed(checked.compared, 2)}" if checked.compared else ""
    if checked.compared and statement.weights.issuperset(names):
        return "the weights are in other files than the signed ones, so only their tensors were checked"
    first = min(names, key=lambda name: (name != "config.json", name in statement.weights, name))
    others = f" and {counted(len(names) - 1, 'other file')} were" if len(names) > 1 else " was"
    scope = f"tensors only: the signed {shortened(first, 60)}{others} not checked"
    # The manifest is of one checkpoint, and a folder may have had more, such as a head in a subfolder.
    more = [name for name in names if is_weights(name) and name not in statement.weights]
    if more:
        scope += f", nor any tensors in {listed(more, 2)}"
    return scope


def evidence_of(statement: Statement, key: str, checked: Checked) -> Evidence:
    signed = set(statement.files)
    present = set(checked.present)
    judged = {*checked.compared, *(each.name for each in checked.differences)}
    skipped = sorted(signed.intersection(checked.excused) - judged)
    outside = [Unchecked(name, Weight.OTHER) for name in skipped]
    outside += (
        Unchecked(name, Weight.SUSPECT, "the signature leaves it out") for name in sorted(checked.ignored)
    )
    settled = judged.union(checked.excused)
    count = len(checked.compared)
    outcome = Outcome(
        Sort.FILE, signed & settled, present & settled, checked.differences, outside, count, count > 0
    )
    files = Ledger({Sort.FILE: (signed, present)}, [outcome])
    if checked.tensors is None:
        covered = {name: statement.files[name] for name in signed.difference(skipped)}
        digest = f"sha256:{root_digest(in_signed_order(covered).values())}"
        actual = "other files" if checked.differences else digest
        ledgers = [files]
        context = Context(digest, actual, {"expected": {}, "actual": {}})
    else:
        ledgers = [*checked.tensors.ledgers, files]
        context = checked.tensors.context
    facts = SignatureFacts(key, count, tuple(skipped), _scope(statement, checked, skipped))
    # The usual advice and remarks are about options that a signature refuses.
    notes = (*checked.advice, *context.notes)
    return Evidence(
        ledgers,
        context._replace(
            advice=Advice.NONE, remarks=(), notes=notes, signature=facts, compared_settings=None
        ),
    )
