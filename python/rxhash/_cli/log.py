"""The `rxhash log` command, which describes one watch log, or finds where two part."""

import click

from .._base.text import counted, label_of, listed, shortened
from .._diff.report.wording import fold, template
from .._diff.result import Diff
from .._watch.compare import Cause, LogComparison, LogDescription, Nan, Resumed, Uncompared, compare, describe
from .flags import examples, json_flag
from .output import MISMATCH, print_json


def _numbers(steps: list[int]) -> str:
    return ", ".join(map(str, steps if len(steps) < 7 else [*steps[:4], "...", steps[-1]]))


def _run(run: int, label: str) -> str:
    return f"run {run} of {label}" if run > 1 else label


def _print_uncompared(gaps: list[Uncompared], labels: dict[str, str]) -> None:
    for gap in gaps[:8]:
        part = "all" if gap["whole_run"] else counted(len(gap["steps"]), "step")
        print(f"Not compared: {part} of run {gap['run']} in {labels[gap['log']]} ({_numbers(gap['steps'])}).")
    if len(gaps) > 8:
        print(f"Not compared: steps of {counted(len(gaps) - 8, 'more run')}, which --json lists.")


def _print_resumed(resumes: list[Resumed], labels: dict[str, str]) -> None:
    for each in resumes[:8]:
        line = f"Resumed: {_run(each['run'], labels[each['log']])}, at step {each['step']}."
        if replaced := each["replaced"]:
            line += f" That replaces {counted(len(replaced), 'earlier record')} ({_numbers(replaced)})."
        if each["differs_at"] is not None:
            line += f" Its weights at step {each['differs_at']} are not those that it had there before."
            if not each["is_wrong"]:
                line += " The other run, which never stopped, agrees with the last attempt there."
        elif each["repeated"]:
            line += f" Its weights are as before, up to step {each['repeated'][-1]}."
        print(line)
    if len(resumes) > 8:
        print(f"Resumed: {counted(len(resumes) - 8, 'more time')}, which --json lists.")


def _print_agreement(result: LogComparison) -> None:
    print(f"The runs agree at {counted(result.compared, 'shared step')}, up to step {result.last_equal}.")
    if result.traced:
        print(f"So do the traces of {counted(result.traced, 'step')}.")
    if len(set(result.last_steps)) > 1:
        print("Only those were compared: the logs end at steps {} and {}.".format(*result.last_steps))


def _print_generators(cause: Cause, rng_differs: dict[str, int], step: int) -> None:
    """Say what part the generators may have in the first difference."""
    for name in cause["likely_rng"]:
        print(
            f"The likely cause is the {shortened(name)} random number generator: its state differs too, and "
            "both runs drew from it outside the model. Check the seed, and that a resume restores it."
        )
    named = [cause["name"]] if cause["stage"] == "rng" else cause["likely_rng"]
    for name, first in rng_differs.items():
        if first == step and name not in named:
            print(
                f"The {shortened(name)} random number generator's state also differs at that step, but the "
                "trace does not link it to this difference."
            )


def _print_flaw(flaw: str, nan: Nan, label: str) -> None:
    when = f"step {nan['step']}"
    origin = f" In that step it is first seen in {nan['origin']}." if nan["origin"] else ""
    if nan["earliest"] < nan["step"]:
        when = f"one of steps {nan['earliest']} to {nan['step']}"
        origin = " To find the step and the source, record them with every=1 and trace=True."
    print(
        f"{flaw} first appears in {_run(nan['run'], label)} at {when}, in {listed(nan['names'], 8)}.{origin}"
    )


def _print_parting(result: LogComparison, step: int, weights: Diff) -> None:
    run = f" of run {result.run}" if result.run > 1 else ""
    before = "" if result.last_equal is None else f" They still agree at step {result.last_equal}."
    is_replay = weights.identical and result.last_equal is None and result.last_steps == (step, step)
    if result.cause:
        when = "in the passes after" if is_replay else "at"
        print(f"The first difference is {when} step {step}{run}: {result.cause['description']}.")
        _print_generators(result.cause, result.rng_differs, step)
        if result.last_equal != step - 1 and not is_replay:
            print(f"Step {step - 1} was not compared, so this may follow from an earlier difference.")
    if weights.identical:
        print(f"The weights are still equal after that step.{before}")
    else:
        names = listed((finding.name for finding in weights.findings), 8)
        print(f"The runs part at step {step}{run}, in {names}.{before}\n{weights}")


def _print_failure(result: LogComparison | LogDescription) -> None:
    flaw = "NaN" if result.nan else "infinity"
    fault = "a resume did not repeat its run" if result.has_wrong_resume else f"the weights hold {flaw}"
    print(f"FAILED: {fault}.")


def _print_flaws(result: LogComparison | LogDescription, labels: dict[str, str]) -> None:
    for each in result.nan:
        _print_flaw("NaN", each, labels[each["log"]])
    for each in result.infinite:
        _print_flaw("Infinity", each, labels[each["log"]])


def _patterns(names: list[str]) -> str:
    groups: dict[object, list[str]] = {}
    for name in names:
        groups.setdefault(template(name).text, []).append(name)
    texts = [fold(group) for group in groups.values()]
    return ", ".join(texts[:6]) + (" and more, which --json lists" if texts[6:] else "")


def _print_description(result: LogDescription, label: str) -> None:
    if not result.passed:
        _print_failure(result)
    if result.runs[:-8]:
        print(f"{label} starts with {counted(len(result.runs) - 8, 'earlier run')}, which --json lists.")
    for run in result.runs[-8:]:
        traced = f", {run['traced']:,} with a trace" if run["traced"] else ""
        steps = f"steps {run['first_step']} to {run['last_step']}"
        print(f"{_run(run['run'], label)}: {steps}, in {counted(run['records'], 'record')}{traced}.")
        for words, names in ("moved", run["moved"]), ("never moved", run["unmoved"]):
            if names:
                print(f"  {words:<12} {counted(len(names), 'tensor')}: {_patterns(names)}")
    _print_flaws(result, {"a": label})
    _print_resumed(result.resumed, {"a": label})


def _print_report(result: LogComparison, labels: dict[str, str]) -> None:
    for start in result.aligned:
        print(
            f"Aligned: {_run(start['run'], labels[start['log']])} starts with the weights of the other run's "
            f"step {start['start']}, so its steps are numbered from there."
        )
    if not result.passed and result.diff is None:  # To open with the agreement would read as a pass.
        _print_failure(result)
    if result.step is None or result.diff is None:
        _print_agreement(result)
    else:
        _print_parting(result, result.step, result.diff)
    for start in result.could_align:
        print(
            f"The weights would agree if {_run(start['run'], labels[start['log']])} began at step "
            f"{start['start']}. If it was resumed there, record it with watch(start={start['start']})."
        )
    _print_flaws(result, labels)
    for name, step in result.rng_differs.items():
        if step != result.step and not (result.cause and name in result.cause["likely_rng"]):
            print(
                f"The {shortened(name)} random number generator's state first differs at step {step}, "
                "which changed nothing else in that step."
            )
    _print_resumed(result.resumed, labels)
    _print_uncompared(result.uncompared, labels)
    if result.unchecked:
        print(f"Unchecked, as the records can't compare them: {listed(result.unchecked, 8)}.")


@click.command(
    "log",
    epilog=examples(
        ("See what a run trained, and whether it went wrong.", "rxhash log run.jsonl"),
        ("Find where a resumed run departs from the original.", "rxhash log original.jsonl resumed.jsonl"),
    ),
)
@click.argument("a")
@click.argument("b", required=False)
@json_flag
def command(a: str, b: str | None, as_json: bool) -> int:
    """Describe a training run, or find where two differ.

    A and B are logs that rxhash.watch(model, optimizer, log=FILE) or a callback wrote during the
    runs. For one, the report gives its steps, its resumes, its first NaN and what moved. For two,
    it names the first step and the tensors that differ. If both runs were watched with trace=True, it
    also names the first thing that differs in that step, such as the batch or a gradient.

    Exits with 1 if the runs differ, if the weights of either hold a NaN or a new infinity, or if a
    resume did not repeat its run.
    """
    if b is None:
        description = describe(a)
        if as_json:
            print_json(description.to_dict())
        else:
            _print_description(description, label_of(a))
        return 0 if description.passed else MISMATCH
    result = compare(a, b)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_report(result, {"a": label_of(a), "b": label_of(b)})
    return 0 if result.passed else MISMATCH
