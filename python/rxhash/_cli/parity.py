"""The `rxhash parity` command, which compares the outputs in two files."""

import click

from .._base.text import counted, listed
from .._parity.files import FileParity, compare_files
from .._parity.statistics import AverageBounds
from .flags import examples, json_flag
from .output import MISMATCH, print_json


def _verdict(result: FileParity) -> str:
    errors = result.errors
    if result.failures:
        return "DIFFERENT: " + "\n".join(result.failures)
    if result.is_identical:
        return f"IDENTICAL: {errors['count']:,} values, bit for bit."
    return f"WITHIN TOLERANCE: {errors['count']:,} values, and the largest error is {errors['max_abs'] or 0:.3g}."


@click.command(
    "parity",
    epilog=examples(
        ("Check that two sets of outputs are equal.", "rxhash parity before.npy after.npy"),
        (
            "Compare logprobs within a tolerance, where a mask is 1.",
            "rxhash parity sampler.json trainer.pt --mask mask.pt --atol 0.01",
        ),
    ),
)
@click.argument("reference")
@click.argument("actual")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance. Default: 0.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to the reference. Default: 0.")
@click.option("--max-kl", type=float, help="The most that the KL estimate k3 may be.")
@click.option("--max-mean", type=float, help="The most that the mean absolute error may be.")
@click.option("--key", metavar="NAME", help="The JSON key or the tensor to compare. Default: all.")
@click.option(
    "--mask",
    metavar="FILE|NAME",
    help="Compare only where this mask is 1. Give its file, or its name in either compared file.",
)
@json_flag
def command(
    reference: str,
    actual: str,
    atol: float,
    rtol: float,
    max_kl: float | None,
    max_mean: float | None,
    key: str | None,
    mask: str | None,
    as_json: bool,
) -> int:
    """Compare two sets of logprobs or other outputs.

    REFERENCE and ACTUAL are JSON, .npy, .pt or safetensors files, or saved replies of an
    OpenAI-style or SGLang server. For logprobs, give the sampler's as REFERENCE.

    Exits with 1 unless |actual - reference| <= atol + rtol * |reference| everywhere. A NaN never
    passes. Token ids, masks and other integers must be equal. With --max-kl or --max-mean, single
    values are bounded only if --atol or --rtol is given too.
    """
    result = compare_files(reference, actual, key, atol, rtol, mask, AverageBounds(max_kl, max_mean))
    if as_json:
        print_json(result.to_dict())
    else:
        print(_verdict(result), *result.drift, *result.notes, sep="\n")
        if masked := result.errors["masked"]:
            print(f"The mask leaves out {counted(masked, 'position')}.")
        if result.unchecked:
            print(f"Not compared: {listed(result.unchecked, 20)}.")
    return MISMATCH if result.failures else 0
