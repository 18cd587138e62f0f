"""The `rxhash log` command, which finds where two watch logs part."""

import click

from .._base.text import counted, label_of, listed
from .._watch.compare import Uncompared, compare
from .flags import json_flag
from .output import MISMATCH, print_json


def _print_uncompared(gaps: list[Uncompared], paths: dict[str, str]) -> None:
    for gap in gaps[:8]:
        steps = gap["steps"]
        numbers = ", ".join(map(str, steps if len(steps) < 7 else [*steps[:4], "...", steps[-1]]))
        part = "all" if gap["whole_run"] else counted(len(steps), "step")
        print(f"Not compared: {part} of run {gap['run']} in {label_of(paths[gap['log']])} ({numbers}).")
    if len(gaps) > 8:
        print(f"Not compared: steps of {counted(len(gaps) - 8, 'more run')}, which --json lists.")


@click.command("log")
@click.argument("a")
@click.argument("b")
@json_flag
def command(a: str, b: str, as_json: bool) -> int:
    """Name the first step, and the tensors, at which two watch logs part."""
    result = compare(a, b)
    if as_json:
        details = result.diff.to_dict() if result.diff is not None else None
        print_json({"identical": result.diff is None} | result._asdict() | {"diff": details})
    elif result.diff is None:
        print(f"The runs agree at {counted(result.compared, 'shared step')}, up to step {result.last_equal}.")
        if len(set(result.last_steps)) > 1:
            print("Only those were compared: the logs end at steps {} and {}.".format(*result.last_steps))
    else:
        run = f" of run {result.run}" if result.run > 1 else ""
        before = "" if result.last_equal is None else f" They still agree at step {result.last_equal}."
        names = listed((finding.name for finding in result.diff.findings), 8)
        print(f"The runs part at step {result.step}{run}, in {names}.{before}\n{result.diff}")
    if not as_json:
        _print_uncompared(result.uncompared, {"a": a, "b": b})
        if result.unchecked:
            print(f"Unchecked, as the records can't compare them: {listed(result.unchecked, 8)}.")
    return 0 if result.diff is None else MISMATCH
