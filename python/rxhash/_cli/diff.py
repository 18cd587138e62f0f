"""`rxhash diff`"""

from __future__ import annotations

import sys
from typing import Any

import click

from .._diff.api import diff
from .._diff.findings import passes
from .._diff.report import render
from .._diff.result import Diff
from .flags import allow_flag, digest_flags, values_flag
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
@digest_flags
def command(expected: str, actual: str, allow: list[str], as_json: bool, **options: Any) -> int:
    """Say what differs between two sources or manifests."""
    with progress_bar() as progress:
        result = diff(expected, actual, allow=allow, progress=progress, **options)
    return print_diff(result, as_json)
