"""The `rxhash diff` command, which says what differs between two sources."""

from __future__ import annotations

import sys
from typing import Unpack

import click

from .._base.text import label_of
from .._base.writing import write_text
from .._compare import diff
from .._diff.report.layer_map import SHADES
from .._diff.report.text import report_text
from .._diff.result import Diff
from .flags import (
    CommandWithMarkdown,
    DigestFlags,
    MarkdownFile,
    adapter_flag,
    allow_flag,
    check_page,
    digest_flags,
    examples,
    html_flag,
    markdown_file,
    markdown_flag,
    tensors_only_flag,
    values_flag,
)
from .output import MISMATCH, can_print, print_json, progress_bar


def print_diff(
    result: Diff, as_json: bool, html: str | None, summary: MarkdownFile | None, expected: str, actual: str
) -> int:
    """Print the result, write it to the files that were asked for, and return the exit status."""
    if summary:
        from .._diff.report.markdown import report_of

        summary.append(report_of(result._summary))
    if as_json:
        print_json(result.to_dict())
    else:
        text = report_text(result._summary, with_map=sys.stdout.isatty())
        print(text if can_print(SHADES) else text.translate(str.maketrans(SHADES, "1234")))
    if html:
        from .._diff.report.page import report_page

        write_text(html, report_page(result._summary, (label_of(expected), label_of(actual))))
    return 0 if result.passed else MISMATCH


@click.command(
    "diff",
    cls=CommandWithMarkdown,
    epilog=examples(
        ("See which tensors a fine-tune changed, and by how much.", "rxhash diff base tuned --values"),
        (
            "Accept tensors that were only rounded to a narrower dtype.",
            "rxhash diff model-fp32 model-bf16 --allow rounded",
        ),
    ),
)
@click.argument("expected")
@click.argument("actual")
@values_flag
@allow_flag
@adapter_flag
@tensors_only_flag
@html_flag
@markdown_flag
@digest_flags
def command(
    expected: str,
    actual: str,
    values: bool,
    allow: list[str],
    adapter: str | None,
    tensors_only: bool,
    html: str | None,
    markdown: str | None,
    as_json: bool,
    **options: Unpack[DigestFlags],
) -> int:
    """Say which tensors differ between two models, and how.

    EXPECTED is the model that you trust, and ACTUAL is the one in question. Each is a weights file,
    a folder, an archive, a URL, hf://ORG/MODEL, or a manifest that `rxhash hash -o` saved.

    --rename and --split apply to ACTUAL, and --cast to EXPECTED.

    Exits with 1 if a tensor, config, tokenizer or template differs, or can't be proved equal, unless
    --allow accepts that. A comparison of no tensors fails too.
    """
    inputs = {"Expected": expected, "Actual": actual}
    with markdown_file(markdown, "diff", inputs, adapter, html) as summary:
        check_page(html, expected, actual, adapter)
        with progress_bar() as progress:
            result = diff(
                expected,
                actual,
                values=values,
                allow=allow,
                adapter=adapter,
                tensors_only=tensors_only,
                progress=progress,
                **options,
            )
        return print_diff(result, as_json, html, summary, expected, actual)
