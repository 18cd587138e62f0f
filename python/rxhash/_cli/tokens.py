"""The `rxhash tokens` command, which digests token ids and pins windows of them."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Any, TypedDict, Unpack

import click

from .. import tokens
from .._base.text import counted, label_of, printable, quoted
from .._base.writing import ResultKind, check_folder
from .._errors import FormatError
from .._hashing.workers import Workers
from .._tokens.manifest import to_text
from .._tokens.text import open_corpus
from .._tokens.windows import check_destination, evenly, read_starts, write_windows
from .flags import Command, check_output, examples, json_flag
from .output import print_json, progress_bar

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", "\\\\": "\\"}


class _SourceOptions(TypedDict):
    """The flags that say how to read SOURCE."""

    dtype: str | None
    key: str | None
    tokenizer: str | None
    separator: str | None
    field: str | None


def _unescaped(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    return value and re.sub(r"\\[ntr\\]", lambda match: _ESCAPES[match[0]], value)


def source_flags(command: Command) -> Command:
    for flag in (
        json_flag,
        click.option(
            "--field",
            metavar="NAME",
            help="With --tokenizer: the JSONL key or Parquet column of the text. Default: text.",
        ),
        click.option(
            "--separator",
            callback=_unescaped,
            help="With --tokenizer: what joins the rows of text. Default: \\n\\n.",
        ),
        click.option(
            "--tokenizer",
            metavar="PATH",
            help="Read SOURCE as text, with this tokenizer: a file, a folder or a model's name on the hub.",
        ),
        click.option(
            "--key", metavar="NAME", help="Which tensor or column holds the ids, if there are several."
        ),
        click.option("--dtype", help="How a raw file stores its ids, such as uint16."),
        click.argument("source"),
    ):
        command = flag(command)
    return command


def manifest_flags(command: Command) -> Command:
    path = click.option(
        "--manifest",
        required=True,
        metavar="FILE",
        help="The manifest of the windows, as `rxhash tokens pin` writes it.",
    )
    digest = click.option(
        "--manifest-sha256", metavar="HEX", help="First check that the manifest's file has this SHA-256."
    )
    return path(digest(command))


@click.group(
    "tokens",
    epilog=examples(
        (
            "Pin 16 evenly spread windows of 128 tokens.",
            "rxhash tokens pin tokens.npy --length 128 --count 16 -o windows.json",
        ),
        (
            "Check that a corpus still gives the pinned windows.",
            "rxhash tokens verify tokens.npy --manifest windows.json",
        ),
    ),
)
def command() -> None:
    """Check that token ids, or windows of them, stay the same.

    A window is a run of tokens of a fixed length, such as one sample for calibration. To pin
    windows is to save their positions and digests in a JSON file, called a manifest.

    Each command reads a corpus, SOURCE. That is a .npy, .pt, safetensors, Parquet, Arrow or raw
    file of ids, or a saved dataset's folder. With --tokenizer, it is a text, JSONL or Parquet file.
    """


@command.command(
    epilog=examples(
        ("Digest a raw file of 16-bit ids.", "rxhash tokens digest train.bin --dtype uint16"),
        (
            "Tokenize a text, and digest its ids.",
            "rxhash tokens digest corpus.txt --tokenizer model/tokenizer.json",
        ),
    ),
)
@source_flags
def digest(source: str, as_json: bool, **reading: Unpack[_SourceOptions]) -> None:
    """Print one digest for all the token ids of a corpus.

    SOURCE is a file of ids or a saved dataset's folder, or text with --tokenizer. The digest is the
    SHA-256 of the ids as int64, so it does not depend on how they are stored.
    """
    with open_corpus(source, **reading) as ids, progress_bar() as progress:
        sha256 = ids.digest(Workers(None, progress))
    if as_json:
        print_json({"sha256": sha256, "tokens": ids.count, **ids.provenance})
    else:
        print(f"{sha256}  {label_of(source)}")


def _split_and_path(file: str, default: str = "") -> tuple[str, str]:
    split, equals, path = file.partition("=")
    return (split, path) if equals and not os.path.exists(file) else (default, file)


def _splits(files: tuple[str, ...], default: str) -> dict[str, Any]:
    splits: dict[str, Any] = {}
    for file in files:
        split, path = _split_and_path(file, default)
        starts = read_starts(path)
        for name, each in (starts if isinstance(starts, dict) else {split: starts}).items():
            if splits.setdefault(name, each) is not each:
                raise FormatError(
                    f"The split {quoted(name)} is given twice. Name each file, as --starts NAME=FILE."
                )
    return splits


@command.command(
    epilog=examples(
        (
            "Pin 16 evenly spread windows of 128 tokens.",
            "rxhash tokens pin tokens.npy --length 128 --count 16 -o windows.json",
        ),
        (
            "Pin two splits, at the positions that two files list.",
            "rxhash tokens pin tokens.npy --length 128 -o windows.json\n"
            "--starts training=train.txt --starts heldout=heldout.txt",
        ),
    ),
)
@click.option("--length", type=click.IntRange(min=1), required=True, help="Tokens in each window.")
@click.option(
    "--starts",
    multiple=True,
    metavar="[SPLIT=]FILE",
    help="A text, JSON or .npy file of the positions at which windows start. Repeat it for each split.",
)
@click.option(
    "--count",
    type=click.IntRange(min=1),
    metavar="N",
    help="Instead of --starts, spread N windows evenly over the corpus.",
)
@click.option(
    "--split",
    default="training",
    show_default=True,
    help="The split for windows that --starts gives no split name, or that --count picks.",
)
@click.option("-o", "--out", required=True, metavar="MANIFEST", help="Save the manifest to this file.")
@source_flags
def pin(
    source: str,
    length: int,
    starts: tuple[str, ...],
    count: int | None,
    split: str,
    out: str,
    as_json: bool,
    **reading: Unpack[_SourceOptions],
) -> None:
    """Save the digests of a corpus and of chosen windows.

    SOURCE is a file of ids or a saved dataset's folder, or text with --tokenizer. A window is
    --length tokens in a row, and a split is a named set of windows, such as training or heldout.
    """
    if bool(starts) == bool(count):
        raise click.UsageError(
            "Choose the windows in exactly one way: --starts FILE lists where they start, and "
            "--count N spreads N of them evenly."
        )
    check_output(out, ResultKind.WINDOWS)
    check_folder(out)
    listed = _splits(starts, split)
    with open_corpus(source, **reading) as ids:
        manifest = tokens.pin(ids, {split: evenly(count, length, ids.count)} if count else listed, length)
    manifest.save(out)
    # The file is not read back, since it may be a pipe or a terminal.
    overlap, file_digest = manifest.overlap, hashlib.sha256(to_text(manifest).encode()).hexdigest()
    if as_json:
        splits = {
            name: {"windows": len(each.starts), "sha256": each.sha256}
            for name, each in manifest.splits.items()
        }
        return print_json({"manifest_sha256": file_digest, "splits": splits, "overlap": overlap})
    for name, each in manifest.splits.items():
        size = f"{counted(len(each.starts), 'window')} of {length:,}"
        print(
            f"{each.sha256}  {printable(name)}: {size}, overlap {counted(overlap['within'][name], 'token')}"
        )
    for pair in overlap["between"]:
        print(f"{' and '.join(map(printable, pair['splits']))} overlap by {counted(pair['tokens'], 'token')}")
    return print(f"{file_digest}  {printable(out)}")


@command.command(
    epilog=examples(
        (
            "Check that a corpus still gives the pinned windows.",
            "rxhash tokens verify tokens.npy --manifest windows.json",
        ),
    ),
)
@manifest_flags
@click.option("--split", help="Check only this split. Default: all.")
@source_flags
def verify(
    source: str,
    manifest: str,
    manifest_sha256: str | None,
    split: str | None,
    as_json: bool,
    **reading: Unpack[_SourceOptions],
) -> None:
    """Check that a corpus and its windows are as pinned.

    SOURCE is a file of ids or a saved dataset's folder, or text with --tokenizer. Exits with 1 if
    the corpus or a window differs from the manifest.
    """
    pinned = tokens.WindowManifest.load(manifest, sha256=manifest_sha256)
    tokens.verify(source, pinned, split=split, **reading)
    counts = {name: len(each.starts) for name, each in pinned.splits.items() if split in (None, name)}
    if as_json:
        return print_json({"passed": True, "corpus_checked": bool(pinned.corpus_sha256), "windows": counts})
    windows = ", ".join(f"{counted(count, 'window')} of {printable(name)}" for name, count in counts.items())
    if pinned.corpus_sha256:
        return print(f"IDENTICAL: the corpus, {windows}.")
    return print(
        f"IDENTICAL: {windows}.\nNot compared: the tokens outside them. The manifest has no digest of the corpus."
    )


@command.command(
    epilog=examples(
        (
            "Write the pinned windows to a new file.",
            "rxhash tokens rebuild tokens.npy --manifest windows.json -o windows.npy",
        ),
    ),
)
@manifest_flags
@click.option("--split", default="training", show_default=True, help="The split whose windows to write.")
@click.option("-o", "--out", required=True, metavar="FILE", help="A new .pt, .npy or .safetensors file.")
@source_flags
def rebuild(
    source: str,
    manifest: str,
    manifest_sha256: str | None,
    split: str,
    out: str,
    as_json: bool,
    **reading: Unpack[_SourceOptions],
) -> None:
    """Check the pinned windows, and write them to a file.

    SOURCE is a file of ids or a saved dataset's folder, or text with --tokenizer. The new file holds
    one int64 array of shape [windows, length]. Nothing is written if the check fails.

    Exits with 1, and writes nothing, if the corpus or a window is not as pinned.
    """
    check_destination(out)
    pinned = tokens.WindowManifest.load(manifest, sha256=manifest_sha256)
    windows = tokens.rebuild(source, pinned, split=split, **reading)
    chosen = pinned.splits[split]
    file_digest = write_windows(windows, out, chosen.sha256)
    result = {
        "windows": len(windows),
        "tokens": windows.size,
        "content_sha256": chosen.sha256,
        "file_sha256": file_digest,
    }
    if chosen.file_sha256:
        result |= {
            "historical_file_sha256": chosen.file_sha256,
            "identical_file": chosen.file_sha256 == file_digest,
        }
    if as_json:
        return print_json(result)
    print(f"Wrote {counted(len(windows), 'window')} of {pinned.length:,} tokens to {printable(out)}.")
    history = (
        " (the historical file)" if chosen.file_sha256 == file_digest else " (equal content in another file)"
    )
    return print(f"content  {chosen.sha256}\nfile     {file_digest}{history if chosen.file_sha256 else ''}")
