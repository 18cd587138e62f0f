"""The `rxhash sum` command, which prints or checks the SHA-256, or a look-up hash, of files."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import click

from .._base.parsing import MAX_TEXT
from .._base.text import counted, label_of, printable, without_secrets
from .._errors import FormatError
from .._hashing.whole_files import KINDS, format_line, parse_list, standard_input, sums_of
from .._hashing.workers import Workers
from .._io.inputs import Reader
from .._io.opening import read_bytes
from .flags import examples, json_flag, threads_flag
from .output import ERROR, MISMATCH, print_error, print_json, print_warning, progress_bar


def _hash(names: Sequence[str], kind: str, threads: int | None) -> Sequence[str | Exception]:
    with progress_bar() as progress:
        return list(sums_of(names, KINDS[kind], Workers(threads, progress)))


def _public(name: str) -> str:
    return name if os.path.lexists(name) else without_secrets(name)


def _check_read_once(names: Sequence[str]) -> None:
    # The second reading would find nothing left, and give the digest of an empty file.
    if names.count("-") > 1:
        raise FormatError("Standard input is named twice, and can be read only once. Save it to a file.")


def _write_list(names: Sequence[str], kind: str, threads: int | None, as_json: bool) -> int:
    _check_read_once(names)
    status = 0
    for name, digest in zip(map(_public, names), _hash(names, kind, threads), strict=True):
        if isinstance(digest, Exception):
            print_error(digest, file=name)
            status = ERROR
        elif as_json:
            print_json({"file": name, kind: digest})
        elif sys.stdout.isatty():
            print(printable(os.fsdecode(format_line(digest, name))))
        else:
            sys.stdout.buffer.write(format_line(digest, name) + b"\n")
    return status


def _check_lists(lists: Sequence[str], kind: str, threads: int | None, as_json: bool) -> int:
    entries = []
    for path in lists:
        label = "standard input" if path == "-" else label_of(path)
        entries += parse_list(
            Reader(standard_input(), label).read_small_file(MAX_TEXT) if path == "-" else read_bytes(path),
            label,
            KINDS[kind],
        )
    _check_read_once([*lists, *(name for _, name in entries)])
    unread = failed = 0
    for (expected, name), digest in zip(
        entries, _hash([name for _, name in entries], kind, threads), strict=True
    ):
        result: dict[str, object] = {"file": _public(name), "expected": expected, "ok": digest == expected}
        if isinstance(digest, Exception):
            print_error(digest, **result)
            verdict = "FAILED open or read"
            unread += 1
        elif digest == expected:
            verdict = "OK"
        else:
            verdict = "FAILED"
            failed += 1
        if not as_json:
            print(f"{printable(_public(name))}: {verdict}")
        elif not isinstance(digest, Exception):
            print_json(result | {kind: digest})
    if failed:
        print_warning(f"{counted(failed, 'file')} of {len(entries):,} did not match.")
    return ERROR if unread else MISMATCH if failed else 0


@click.command(
    "sum",
    epilog=examples(
        ("Write a list of digests.", "rxhash sum model/* > SHA256SUMS"),
        ("Check the files that the list names.", "rxhash sum --check SHA256SUMS"),
    ),
)
@click.argument("files", metavar="FILE...", nargs=-1)
@click.option(
    "-c",
    "--check",
    is_flag=True,
    help="Take each FILE as a list of digests, and check the files that it names.",
)
@click.option(
    "--kind",
    type=click.Choice(list(KINDS), case_sensitive=False),
    default="sha256",
    help="Which hash: gguf is that of llama-gguf-hash --sha256, and autov2 and autov3 are Civitai's. "
    "Default: sha256.",
)
@threads_flag
@json_flag
def command(files: tuple[str, ...], check: bool, kind: str, threads: int | None, as_json: bool) -> int:
    """Print or check the SHA-256 of files, as sha256sum does.

    With no FILE, or with -, it reads standard input. Check a list with the --kind that wrote it.

    With --check, exits with 1 if a file differs from its list, and with 2 if one can't be read.
    """
    return (_check_lists if check else _write_list)(files or ["-"], kind, threads, as_json)
