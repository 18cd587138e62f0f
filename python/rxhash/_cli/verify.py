"""The `rxhash verify` command, which checks a source against what is expected of it."""

from __future__ import annotations

from typing import Unpack

import click

from .._base.text import label_of
from .._base.writing import write_text
from .._compare import verify
from .._diff.result import Diff
from .._errors import MismatchError
from .diff import print_diff
from .flags import (
    CommandWithMarkdown,
    DigestFlags,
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
from .output import MISMATCH, describe, print_json, progress_bar


@click.command(
    "verify",
    cls=CommandWithMarkdown,
    epilog=examples(
        (
            "Check a copy against a manifest that `rxhash hash -o` saved.",
            "rxhash verify copy --against model.json",
        ),
        ("Find which step of a run a checkpoint is.", "rxhash verify checkpoint-500 --against run.jsonl"),
        (
            "Check a download against the hub.",
            "rxhash verify smol --against hf://HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
    ),
)
@click.argument("source")
@click.option(
    "--against",
    required=True,
    metavar="EXPECTED",
    help="What SOURCE should equal: another model, a manifest from `rxhash hash -o`, a digest such as "
    "tree:<hex>, the log of a training run, or with --key a signature.",
)
@click.option("--key", metavar="PUBLIC.pem", help="The signer's public key, which a signature needs.")
@values_flag
@allow_flag
@adapter_flag
@tensors_only_flag
@html_flag
@markdown_flag
@digest_flags
def command(
    source: str,
    against: str,
    key: str | None,
    values: bool,
    allow: list[str],
    adapter: str | None,
    tensors_only: bool,
    html: str | None,
    markdown: str | None,
    as_json: bool,
    **options: Unpack[DigestFlags],
) -> int:
    """Check that a model holds the expected tensors.

    SOURCE is a weights file, a folder, an archive, a URL, hf://ORG/MODEL, or - for standard input.
    It may also be a running server that has rxhash's plugin: vllm://HOST:PORT or
    sglang://HOST:PORT. The server's API key is read from VLLM_API_KEY or SGLANG_ADMIN_API_KEY.

    --rename and --split apply to SOURCE, and --cast to EXPECTED.

    Exits with 1 if a tensor, config, tokenizer or template differs, or can't be proved equal, unless
    --allow accepts that. A comparison of no tensors fails too.
    """
    inputs = {"Expected": against, "Actual": source}
    with markdown_file(markdown, "verify", inputs, adapter, key, html) as summary:
        check_page(html, source, against, adapter, key)
        try:
            with progress_bar() as progress:
                result = verify(
                    source,
                    against=against,
                    key=key,
                    values=values,
                    allow=allow,
                    adapter=adapter,
                    tensors_only=tensors_only,
                    progress=progress,
                    **options,
                )
        except MismatchError as error:
            if isinstance(error.diff, Diff):
                return print_diff(error.diff, as_json, html, summary, against, source)
            if summary:
                summary.append_message(describe(error), passed=False)
            if html:
                from .._diff.report.page import mismatch_page

                write_text(html, mismatch_page(describe(error), (label_of(against), label_of(source))))
            if as_json:
                print_json({"identical": False, "passed": False, "message": str(error)})
            else:
                print(error)
            return MISMATCH
        return print_diff(result, as_json, html, summary, against, source)
