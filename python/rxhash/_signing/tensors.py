"""Compares stored weights with the signed manifest, where their files are not the signed ones."""

from __future__ import annotations

import dataclasses

from .._base.extras import SideFile
from .._diff.compare import by_kind
from .._diff.findings import Finding, Unchecked, Weight
from .._diff.sources import compare_sources
from .._diff.summary import Summary
from .._errors import FormatError
from .._formats.gguf_parts import METADATA
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._manifest import Manifest, Recorded, with_files
from .._tensor.source import Source


def _is_of_the_weights(name: str, file: SideFile) -> bool:
    return name.startswith(METADATA) or bool(file.note)


def _of_the_weights(manifest: Manifest) -> Manifest:
    """Without the folder's other files, which their SHA-256 speaks for."""
    return with_files(manifest, _is_of_the_weights)


def compare_stored(signed: Manifest, source: Source, digester: Digester, in_folder: bool) -> Summary:
    """A file's metadata can configure the model, as GGUF's does, so a difference there fails too.

    In a folder, the files stand in for the signed ones, so nothing that they hold may stay unchecked.
    """
    if isinstance(source, Recorded):
        raise FormatError("The source is a manifest, which anyone can write. Give the weights themselves.")
    actual = digester.read(source).manifest
    digester.transforms.check_matched()
    summary = compare_sources(_of_the_weights(signed), _of_the_weights(actual), DigestOptions())._summary

    def fails(entry: Unchecked) -> bool:
        is_doubt = in_folder or bool(entry.file) or entry.weight is Weight.SUSPECT
        return is_doubt and entry.name not in signed.tensors

    failing = [
        Finding("extra", entry.name, detail=entry.detail or "it is not as signed")
        for entry in filter(fails, summary.unchecked_entries)
    ]
    if not in_folder:  # An archive that stands for a signed file may bring other files with it.
        others = (name for name, file in source.side_files.items() if not _is_of_the_weights(name, file))
        failing += (Finding("unexpected", name, detail="the file is not signed") for name in others)
    rest = tuple(entry for entry in summary.unchecked_entries if not fails(entry))
    return dataclasses.replace(summary, findings=by_kind(summary.findings + failing), unchecked_entries=rest)
