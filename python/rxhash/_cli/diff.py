"""The `rxhash diff` command, which says what differs between two sources."""

from __future__ import annotations

import sys
from typing import Unpack

import click

from .._base.text import label_of
from .._base.writing import write_text
from .._compare import diff
from .._diff.report.layer_map import SHADES
from .._diff.result import Diff, passes, render, render_page
from .flags import DigestFlags, adapter_flag, allow_flag, check_page, digest_flags, html_flag, values_flag
from .output import MISMATCH, can_print, print_json, progress_bar


def print_diff(result: Diff, as_json: bool, html: str | None, expected: str, actual: str) -> int:
    """Print the result, write its page if `html` names a file, and return the exit status."""
    if as_json:
        print_json(result.to_dict())
    else:
        text = render(result, with_map=sys.stdout.isatty())
        print(text if can_print(SHADES) else text.translate(str.maketrans(SHADES, "1234")))
    if html:
        write_text(html, render_page(result, (label_of(expected), label_of(actual))))
    return 0 if passes(result) else MISMATCH


@click.command("diff")
@click.argument("expected")
@click.argument("actual")
@values_flag
@allow_flag
@adapter_flag
@html_flag
@digest_flags
def command(
    expected: str,
    actual: str,
    values: bool,
    allow: list[str],
    adapter: str | None,
    html: str | None,
    as_json: bool,
    **options: Unpack[DigestFlags],
) -> int:
    """Say what differs between two sources or manifests."""
    check_page(html, expected, actual, adapter)
    with progress_bar() as progress:
        result = diff(
            expected, actual, values=values, allow=allow, adapter=adapter, progress=progress, **options
        )
    return print_diff(result, as_json, html, expected, actual)
