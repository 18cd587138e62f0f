"""Reads init records: those of `create_init`, and the older kind that people's own scripts wrote."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._base.parsing import JsonMapping, check_version, hex_digest, is_count
from .._base.text import StrPath, label_of
from .._errors import FormatError
from .._io.opening import read_json
from ..parity import output_fingerprint
from ._batch import FixedBatch

FORMAT = "rxhash-tinker-init"
VERSION = 1


class Expectation(NamedTuple):
    """What a restored checkpoint must reproduce."""

    label: str
    checkpoint_uri: str
    fingerprint: str
    #: All logprobs, or for an older record the first few.
    logprobs: list[list[float]] | list[float]
    #: None for an older record, which has only `legacy_sha256`.
    batch: FixedBatch | None
    #: The adapter's report in the record, which is empty if the server could not export.
    adapter: JsonMapping
    legacy_sha256: str | None = None
    adapter_sha256: str | None = None
    #: The adapter's `settings_of`. It is None for a record that has only the digest of the config's file.
    settings: JsonMapping | None = None


def damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the file is damaged: {cause}. Restore it, or write it again.")


def is_list_of(value: object, test: Callable[[object], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(test, value))


def is_number(value: object) -> bool:
    return (type(value) is int or type(value) is float) and abs(value) < 1e300


def is_token(value: object) -> bool:
    return is_count(value) and value < 1 << 31


def _is_row(row: object) -> bool:
    tests = {"tokens": is_token, "targets": is_token, "weights": is_number}
    return isinstance(row, dict) and all(is_list_of(row.get(key), test) for key, test in tests.items())


def _uri(record: JsonMapping, key: str, label: str) -> str:
    if not str(record.get(key)).startswith("tinker://"):
        raise damaged(label, f"{key} is not a tinker:// path")
    return str(record[key])


def read_record(source: JsonMapping | StrPath) -> Expectation:
    label = "The record" if isinstance(source, Mapping) else label_of(source)
    record = source if isinstance(source, Mapping) else read_json(source)

    def digest(key: str, holder: object = record) -> str:
        return hex_digest(holder.get(key) if isinstance(holder, Mapping) else None, f"{label}: {key}")

    if isinstance(record, Mapping) and record.get("format") == FORMAT:
        check_version(dict(record), VERSION, label)
        rows, logprobs = record.get("batch"), record.get("logprobs")
        if not is_list_of(rows, _is_row) or (batch := FixedBatch(record["batch"])).sha256 != digest(
            "batch_sha256"
        ):
            raise damaged(label, "its batch does not have the digest batch_sha256")
        if not is_list_of(logprobs, lambda row: is_list_of(row, is_number)) or output_fingerprint(
            logprobs
        ) != digest("fingerprint"):
            raise damaged(label, "its logprobs do not have its fingerprint")
        adapter = None if record.get("adapter") is None else digest("adapter_sha256", record["adapter"])
        uri = _uri(record, "checkpoint_uri", label)
        settings = record.get("adapter_settings")
        if settings is not None and not isinstance(settings, Mapping):
            raise damaged(label, "adapter_settings is not an object")
        return Expectation(
            label,
            uri,
            digest("fingerprint"),
            record["logprobs"],
            batch,
            record.get("adapter") or {},
            adapter_sha256=adapter,
            settings=settings,
        )
    if not isinstance(record, Mapping) or "init_checkpoint_uri" not in record:
        raise FormatError(f"{label}: this is not an init record. Write one with `rxhash tinker init`.")
    if not is_list_of(record.get("creator_logprobs_first8"), is_number):
        raise damaged(label, "creator_logprobs_first8 is not a list of numbers")
    uri, first = _uri(record, "init_checkpoint_uri", label), record["creator_logprobs_first8"]
    return Expectation(
        label, uri, digest("creator_output_sha256"), first, None, {}, digest("fixed_batch_sha256")
    )
