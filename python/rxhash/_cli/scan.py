"""The `rxhash scan` command, which says what is wrong with a model that has nothing to compare with."""

from __future__ import annotations

import click

from .._diff.report.markdown import Report, TableRow, outside_notes
from .._scan.api import scan
from .._scan.result import Scan
from .flags import (
    EXCLUDE_HELP,
    INCLUDE_HELP,
    CommandWithMarkdown,
    examples,
    json_flag,
    lenient_flag,
    markdown_file,
    markdown_flag,
    threads_flag,
    variant_flag,
)
from .output import MISMATCH, print_json, progress_bar


def _report_of(result: Scan) -> Report:
    rows = []
    for each in (*result.problems, *result._notes):
        rows.append(TableRow(not each.is_note, each.kind, each.name, each.other, each.detail))
    return Report(result.healthy, result._verdict(), rows, outside_notes(result._unchecked))


@click.command(
    "scan",
    cls=CommandWithMarkdown,
    epilog=examples(
        ("Look for damage in a checkpoint.", "rxhash scan checkpoint-500"),
        ("Look at one layer only.", "rxhash scan checkpoint-500 --include '*.layers.0.*'"),
    ),
)
@click.argument("source")
@click.option("--include", multiple=True, metavar="GLOB", help=INCLUDE_HELP)
@click.option("--exclude", multiple=True, metavar="GLOB", help=EXCLUDE_HELP)
@variant_flag
@lenient_flag
@threads_flag
@markdown_flag
@json_flag
def command(
    source: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    variant: str | None,
    lenient: bool,
    threads: int | None,
    markdown: str | None,
    as_json: bool,
) -> int:
    """Look for damage in a model, with nothing to compare it with.

    It looks for NaN, infinity, holes of zeros, huge values, copied tensors, settings that
    contradict the weights, and files that fail their own
    checksums. SOURCE is a weights file, a folder, an archive, a URL, or hf://ORG/MODEL.

    Exits with 1 for a problem that no healthy model has. What a healthy model may also have is
    printed as a note, and does not fail the scan.
    """
    with markdown_file(markdown, "scan", {"Source": source}) as summary, progress_bar() as progress:
        result = scan(
            source,
            include=include or None,
            exclude=exclude or None,
            variant=variant,
            lenient=lenient,
            threads=threads,
            progress=progress,
        )
    if summary:
        summary.append(_report_of(result))
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
    return 0 if result.healthy else MISMATCH
