"""The `rxhash scan` command, which says what is wrong with a model that has nothing to compare with."""

from __future__ import annotations

import click

from .._scan.api import scan
from .flags import json_flag, threads_flag
from .output import MISMATCH, print_json, progress_bar


@click.command("scan")
@click.argument("source")
@click.option("--include", multiple=True, metavar="GLOB", help="Only these tensors.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Not these tensors.")
@click.option("--variant", metavar="NAME", help="Which files of a folder to read, such as fp16.")
@click.option("--lenient", is_flag=True, help="Read a faulty file whose tensors are intact.")
@threads_flag
@json_flag
def command(
    source: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    variant: str | None,
    lenient: bool,
    threads: int | None,
    as_json: bool,
) -> int:
    """Look for NaN, infinity, matrices of zeros, copied tensors and failed checksums.

    Exits with 1 only for what can't be healthy. The rest are notes.
    """
    with progress_bar() as progress:
        result = scan(
            source,
            include=include or None,
            exclude=exclude or None,
            variant=variant,
            lenient=lenient,
            threads=threads,
            progress=progress,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
    return 0 if result.healthy else MISMATCH
