"""The `rxhash bench` command, which times rxhash against other ways to hash."""

from __future__ import annotations

import click
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from .._bench.suite import SectionReport, measure
from .._bench.timing import machine
from .._hashing.workers import Workers
from .flags import examples, json_flag, threads_flag
from .output import print_json


def _table(section: SectionReport, fastest: float) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(f"{section['title']}, {section['bytes'] / 1e6:,.0f} MB", width=32)
    for heading in ("GB/s", "spread", "x pool" if "pool" in section["baseline"] else "x usual"):
        table.add_column(heading, justify="right")
    table.add_column()
    for row in section["rows"]:
        bar = ProgressBar(fastest, row["gb_per_s"], width=22, style="black", finished_style="bar.complete")
        table.add_row(
            row["name"], f"{row['gb_per_s']:.2f}", f"{row['spread']:.0%}", f"{row['ratio']:.2f}", bar
        )
    return table


@click.command(
    "bench",
    epilog=examples(
        ("Measure on generated tensors.", "rxhash bench"),
        ("Measure briefly on a model of your own.", "rxhash bench model --seconds 10"),
    ),
)
@click.argument("source", required=False)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, max=3600),
    default=30,
    show_default=True,
    help="Roughly how long to run.",
)
@threads_flag
@json_flag
def command(source: str | None, seconds: float, threads: int | None, as_json: bool) -> None:
    """Measure how fast rxhash hashes on this machine.

    It times rxhash against hashlib, and against BLAKE3 if that is installed, on up to 1 GiB of the
    model SOURCE or on generated tensors. The methods take turns, and every digest is checked. Each
    speed is the median of its runs, and the spread is half their range.
    """
    threads = Workers(threads).threads
    facts = machine()
    facts["threads"] = threads
    sections = (section.to_dict() for section in measure(source, threads, seconds))
    if as_json:
        return print_json({"machine": facts, "sections": list(sections)})
    console, fastest = Console(markup=False, highlight=False), 0.0
    console.print(f"{facts['cpu']}, threads: {threads}, kernel: {facts['kernel']}")
    for section in sections:
        fastest = max(fastest, *(row["gb_per_s"] for row in section["rows"]))
        console.print("", _table(section, fastest))
    return None
