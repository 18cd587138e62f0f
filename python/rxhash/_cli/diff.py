"""The `rxhash diff` command, which says what differs between two sources."""

from __future__ import annotations

import sys
from typing import Unpack

import click

from .._compare import diff
from .._diff.result import Diff, passes, render
from .flags import DigestFlags, adapter_flag, allow_flag, digest_flags, values_flag
from .output import MISMATCH, print_json, progress_bar


def print_diff(result: Diff, as_json: bool) -> int:
    if as_json:
        print_json(result.to_dict())
    else:
        print(render(result, with_map=sys.stdout.isatty()))
    return 0 if passes(result) else MISMATCH


@click.command("diff")
@click.argument("expected")
@click.argument("actual")
@values_flag
@allow_flag
@adapter_flag
@digest_flags
def command(
    expected: str,
    actual: str,
    values: bool,
    allow: list[str],
    adapter: str | None,
    as_json: bool,
    **options: Unpack[DigestFlags],
) -> int:
    """Say what differs between two sources or manifests."""
    with progress_bar() as progress:
        result = diff(
            expected, actual, values=values, allow=allow, adapter=adapter, progress=progress, **options
        )
    return print_diff(result, as_json)
