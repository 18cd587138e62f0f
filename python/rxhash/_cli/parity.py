"""The `rxhash parity` command, which compares the outputs in two files."""

import click

from .._base.text import counted, listed
from .._parity.compare import FileParity, compare_files
from .flags import json_flag
from .output import MISMATCH, print_json


def _verdict(result: FileParity) -> str:
    errors = result.errors
    if result.failures:
        return "DIFFERENT: " + "\n".join(result.failures)
    if result.is_identical:
        return f"IDENTICAL: {errors['count']:,} values, bit for bit."
    return f"WITHIN TOLERANCE: {errors['count']:,} values, and the largest error is {errors['max_abs'] or 0:.3g}."


@click.command("parity")
@click.argument("reference")
@click.argument("actual")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance. Default: 0.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to the reference. Default: 0.")
@click.option("--key", metavar="NAME", help="The JSON key or the tensor to compare. Default: all.")
@click.option(
    "--mask", metavar="FILE|NAME", help="Compare only where this mask is 1: a file, or a name in the two."
)
@json_flag
def command(
    reference: str, actual: str, atol: float, rtol: float, key: str | None, mask: str | None, as_json: bool
) -> int:
    """Compare two sets of outputs in JSON, .npy, .pt or safetensors files, or in servers' replies."""
    result = compare_files(reference, actual, key, atol, rtol, mask)
    if as_json:
        print_json(result.to_dict())
    else:
        print(_verdict(result), *result.drift, *result.notes, sep="\n")
        if masked := result.errors["masked"]:
            print(f"The mask leaves out {counted(masked, 'position')}.")
        if result.unchecked:
            print(f"Not compared: {listed(result.unchecked, 20)}.")
    return MISMATCH if result.failures else 0
