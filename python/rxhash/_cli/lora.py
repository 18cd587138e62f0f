"""`rxhash lora`"""

from __future__ import annotations

import click

from .._adapter_gate import failures
from .._text import counted, printable
from ..lora import AdapterReport, inspect
from .flags import Command, json_flag, threads_flag
from .output import MISMATCH, print_json, progress_bar


def gate_flags(command: Command) -> Command:
    expect = click.option(
        "--expect", type=click.Choice(["fresh", "trained"]), help="Fail unless the adapter is so."
    )
    rank = click.option(
        "--rank", type=click.IntRange(min=1), metavar="N", help="Fail unless it has this rank."
    )
    return expect(rank(json_flag(command)))


def print_report(report: AdapterReport, expect: str | None, rank: int | None, as_json: bool) -> int:
    facts = report.to_dict()
    failed = failures(facts, expect, rank)
    if as_json:
        print_json(facts | {"passed": not failed, "failures": failed})
        return MISMATCH if failed else 0
    state = "fresh" if facts["fresh"] else "trained" if facts["trained"] else "neither fresh nor trained"
    placeholders = f", {counted(facts['n_placeholders'], 'placeholder')}" if facts["n_placeholders"] else ""
    print(f"adapter_sha256  {report.adapter_sha256}")
    print(f"digest          {report.manifest}")
    print(f"state           {state}")
    print(f"rank            {', '.join(map(str, facts['ranks_in_adapter']))}")
    print(f"factors         {facts['n_lora_A']:,} A, {facts['n_lora_B']:,} B{placeholders}")
    for name, file in facts["files"].items():
        print(f"file            {file['sha256']}  {printable(name)} ({counted(file['bytes'], 'byte')})")
    for failure in failed:
        print(f"FAILED: {failure}.")
    return MISMATCH if failed else 0


@click.command("lora")
@click.argument("source")
@threads_flag
@gate_flags
def command(source: str, threads: int | None, expect: str | None, rank: int | None, as_json: bool) -> int:
    """Report a LoRA adapter's digests and rank, and whether it is fresh."""
    with progress_bar() as progress:
        report = inspect(source, threads=threads, progress=progress)
    return print_report(report, expect, rank, as_json)
