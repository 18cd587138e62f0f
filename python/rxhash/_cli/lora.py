"""The `rxhash lora` command, which reports on a LoRA adapter."""

from __future__ import annotations

import click

from .._adapters.gate import failures
from .._base.parsing import JsonObject
from .._base.text import counted, listed, printable
from ..lora import AdapterReport, _inspect_on_base, inspect
from .flags import Command, examples, json_flag, threads_flag
from .output import MISMATCH, print_json, progress_bar


def gate_flags(command: Command) -> Command:
    expect = click.option(
        "--expect",
        type=click.Choice(["fresh", "trained"]),
        help="Fail unless the adapter is fresh (as initialised, so it changes nothing) or trained.",
    )
    rank = click.option(
        "--rank", type=click.IntRange(min=1), metavar="N", help="Fail unless the adapter has this rank."
    )
    return expect(rank(json_flag(command)))


def _print_pairs(facts: JsonObject) -> None:
    print(f"trained         {facts['n_trained_pairs']:,} of {counted(facts['n_pairs'], 'pair')}")
    untrained: dict[str, list[str]] = {}
    for name, reason in facts["untrained_pairs"].items():
        untrained.setdefault(reason, []).append(name)
    if not facts["fresh"]:
        for reason, names in untrained.items():
            print(f"not trained     {listed(names, 2)}: {reason}")
    for problem in facts["problems"]:
        print(f"problem         {problem}")


def _print_fit(facts: JsonObject) -> None:
    total = facts["n_lora_A"] + facts["n_lora_B"] + facts["n_placeholders"]
    print(f"fit the base    {total - len(facts['unfit_factors']):,} of {counted(total, 'factor')}")
    unfit: dict[str, list[str]] = {}
    for name, reason in facts["unfit_factors"].items():
        unfit.setdefault(reason, []).append(name)
    for reason, names in unfit.items():
        print(f"fit no weight   {listed(names, 2)}: {reason}")


def _print_unchecked(facts: JsonObject) -> None:
    if facts["other_tensors"]:
        print(f"other tensors   {listed(facts['other_tensors'], 2)}: checked only for NaN and infinity")
    # kohya's tools keep each pair's alpha in a tensor, and have no config.
    alphas = {name for name in facts["tensors"] if name.endswith(".alpha")} - set(facts["other_tensors"])
    if facts["config_file"] is None and len(alphas) < facts["n_pairs"]:
        print("unchecked       lora_alpha, as no adapter_config.json was read with the weights")
    if facts["nonzero_init"] and facts["trained"]:
        print(
            f"unchecked       whether training moved it, as {facts['nonzero_init']} starts with non-zero "
            "factors. Compare it with the initial adapter by `rxhash diff`"
        )
    if facts["unchecked"]:
        print(f"unchecked       {listed(facts['unchecked'], 8)}")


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
    _print_pairs(facts)
    if "unfit_factors" in facts:
        _print_fit(facts)
    for name, file in facts["files"].items():
        print(f"file            {file['sha256']}  {printable(name)} ({counted(file['bytes'], 'byte')})")
    _print_unchecked(facts)
    for failure in failed:
        print(f"FAILED: {failure}.")
    return MISMATCH if failed else 0


@click.command(
    "lora",
    epilog=examples(
        (
            "Check that an adapter has been trained, and has rank 16.",
            "rxhash lora my-lora --expect trained --rank 16",
        ),
        ("Check that it fits a base model.", "rxhash lora my-lora --base model"),
    ),
)
@click.argument("source")
@click.option("--base", metavar="SOURCE", help="Fail unless each A and B matrix fits a weight of this model.")
@threads_flag
@gate_flags
def command(
    source: str, base: str | None, threads: int | None, expect: str | None, rank: int | None, as_json: bool
) -> int:
    """Report a LoRA adapter's digests, rank and training state.

    SOURCE is the adapter's folder, its safetensors or torch file, or a tar archive, as a path or a
    URL. To check a model that an adapter was merged into, use `rxhash verify --adapter`.

    Exits with 1 if --expect, --rank or --base is not met, or if the factors contradict the adapter's
    config. With only one rank's rows, an adapter is not trained.
    """
    with progress_bar() as progress:
        if base is None:
            report = inspect(source, threads=threads, progress=progress)
        else:
            report = _inspect_on_base(source, base, threads, progress)
    return print_report(report, expect, rank, as_json)
