"""The `rxhash hash` command, which prints the digest of each source."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable
from typing import Unpack

import click

from .._base.text import label_of, printable
from .._base.writing import ResultKind, check_folder
from .._digest import digest
from .._errors import RxhashError
from .._manifest import Manifest, is_whole, refuse_credentials, to_json
from .flags import DigestFlags, check_output, digest_flags, examples
from .output import ERROR, print_error, print_json, progress_bar


def _print(manifest: Manifest, source: str, tensors: bool) -> None:
    if tensors:
        refuse_credentials(manifest)
    print(f"{manifest}  {label_of(source)}", flush=True)
    if tensors:
        for tensor in manifest.tensors.values():
            print(
                f"  {tensor.digest}  {printable(tensor.name)}  {printable(tensor.dtype)} {list(tensor.shape)}"
            )
        for name, value in manifest.extras.items() if is_whole(manifest) else ():
            print(f"  {value}  {printable(name)}  VALUE []")


@click.command(
    "hash",
    epilog=examples(
        ("Print a digest for each of two models.", "rxhash hash model model.safetensors"),
        ("Save a manifest, to check a copy against later.", "rxhash hash model -o model.json"),
    ),
)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--tensors", is_flag=True, help="Also list each tensor's digest.")
@click.option(
    "-o",
    "--output",
    metavar="MANIFEST",
    help="Save a manifest: a JSON file of each tensor's digest, for verify and diff.",
)
@click.option("--distributed", is_flag=True, help="Under torchrun, share the reading among the ranks.")
@digest_flags
def command(
    sources: tuple[str, ...],
    tensors: bool,
    output: str | None,
    distributed: bool,
    as_json: bool,
    **options: Unpack[DigestFlags],
) -> int:
    """Print one digest for all the tensors of a model.

    SOURCE is a weights file, an index of shards, a folder, an archive, a URL, hf://ORG/MODEL, or -
    for standard input. The digest covers the tensors' names, dtypes, shapes and bytes, however
    they are divided among files. For the SHA-256 of a file itself, use `rxhash sum`.
    """
    if distributed and options["whole"]:
        raise click.UsageError(
            "--whole can't be combined with --distributed, which reads only the weights. "
            "Drop --distributed, and run it in one process."
        )
    if output is not None:
        if len(sources) > 1:
            raise click.UsageError(
                f"-o saves the manifest of one model, and {len(sources)} sources were given. "
                "For the shards of one model, give their folder. Otherwise run it once for each."
            )
        check_output(output, ResultKind.MANIFEST, sources[0])
        if not distributed:  # Only rank 0 writes, and the other ranks' machines may lack the folder.
            check_folder(output)
    given = {name: value for name, value in options.items() if not (distributed and name == "whole")}
    with contextlib.ExitStack() as stack:
        run: Callable[..., Manifest] = digest
        prints, status = True, 0
        if distributed:
            # These need torch, which is optional and slow to import.
            from .._ranks.collectives import launched_group
            from ..distributed import digest as run

            # A rank that waits for the others runs no handler, and torchrun must still be able to end it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            prints = stack.enter_context(launched_group()) == 0
        for source in sources:
            try:
                with progress_bar() as progress:
                    manifest = run(source, progress=progress if prints else None, **given)
            except (RxhashError, OSError) as error:
                print_error(error)
                status = ERROR
                continue
            if prints and output is not None:
                manifest.save(output)
            if prints and as_json:
                print_json(to_json(manifest))
            elif prints:
                _print(manifest, source, tensors)
    return status
