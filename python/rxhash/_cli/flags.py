"""What several commands share: their flags, and the layout of the examples that end their help."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypedDict, TypeVar

import click

from .._base.parsing import JsonObject, parse_json
from .._base.text import label_of
from .._base.writing import ResultKind, check_folder, check_replaceable, has_weights_suffix, names_of
from .._errors import FormatError
from .._io.opening import read_json
from .._manifest import SCHEMES

Command = TypeVar("Command", bound=Callable[..., object])

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
threads_flag = click.option(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many threads to use. Default: RXHASH_THREADS, or all cores.",
)
variant_flag = click.option(
    "--variant", metavar="NAME", help="Read this variant of a folder's weights, such as fp16."
)
lenient_flag = click.option(
    "--lenient",
    is_flag=True,
    help="Only warn about a faulty file whose tensors are intact, as with trailing bytes.",
)

INCLUDE_HELP = "Take only tensors whose whole name matches, such as '*.mlp.*'. Repeat it for more."
EXCLUDE_HELP = "Leave out tensors whose whole name matches. Repeat it for more."


def check_output(path: str, kind: ResultKind, *inputs: str | None) -> None:
    """Refuse, before any long work, a name for a result that would cost the user a file."""
    check_replaceable(path, kind, filter(None, inputs))
    if any(map(has_weights_suffix, names_of(path))):
        suffix = ".html" if kind is ResultKind.PAGE else ".json"
        raise FormatError(
            f"{label_of(path)}: a {kind.value} under this name would be taken for weights. End it with {suffix}."
        )


def check_page(path: str | None, *inputs: str | None) -> None:
    """Refuse, before any long work, a name that `--html` can't or must not write to."""
    if path == "":
        raise click.BadParameter("give the name of a file, such as report.html.", param_hint="--html")
    if path is not None:
        check_folder(path)
        check_output(path, ResultKind.PAGE, *inputs)


def _none_if_empty(ctx: click.Context, param: click.Parameter, value: tuple[str, ...]) -> list[str] | None:
    return list(value) or None


def _allowed(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    # A comma inside a glob's brackets separates nothing.
    return [rule for value in values for rule in re.findall(r"(?:\[[^][]*\]|[^,])+", value)]


values_flag = click.option(
    "--values", is_flag=True, help="Also measure how far the values of changed tensors moved."
)
tensors_only_flag = click.option(
    "--tensors-only",
    is_flag=True,
    help="Compare only the tensors, and not the config, the tokenizer or other settings.",
)
html_flag = click.option(
    "--html",
    metavar="FILE",
    help="Also write the report as a web page, with a heat map and a sortable table.",
)
adapter_flag = click.option(
    "--adapter",
    metavar="SOURCE",
    help="Check a merge: take EXPECTED as the base model, and merge this LoRA adapter into it for the check.",
)
allow_flag = click.option(
    "--allow",
    multiple=True,
    metavar="KINDS",
    callback=_allowed,
    help="Differences to accept, separated by commas. Give a kind or cause as the report names it, "
    "such as rounded, or KIND:GLOB for only some tensors.",
)


def _renames(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    if not all("=" in value for value in values):
        raise click.BadParameter(r"write it as REGEX=REPLACEMENT, such as '^module\.=' to drop that prefix.")
    return {pattern: new for pattern, _, new in (value.rpartition("=") for value in values)} or None


def _casts(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> str | dict[str, str] | None:
    if len(values) == 1 and "=" not in values[0]:
        return values[0]
    return {
        pattern or "*": dtype for pattern, _, dtype in (value.rpartition("=") for value in values)
    } or None


def _splits(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> JsonObject | None:
    rules: JsonObject = {}
    for value in values:
        name, _, config = value.partition("=")
        if name in ("fused_projections", "stacked_experts") and config:
            from .. import layouts

            more = getattr(layouts, name)(config)
        else:
            more = parse_json(value, "--split") if value.lstrip().startswith("{") else read_json(value)
        if not isinstance(more, dict):
            raise click.BadParameter(
                'the JSON must be an object of rules, such as {"qk$": [0, [["q", 64], ["k", 64]]]}, '
                "which cuts axis 0 into two parts of 64."
            )
        rules |= more
    return rules or None


_DIGEST_FLAGS = (
    click.option(
        "--whole",
        is_flag=True,
        help="Cover more than the weights: every file of a folder, and values such as a learning rate.",
    ),
    click.option(
        "--scheme",
        type=click.Choice(SCHEMES),
        default="tree",
        help="How to digest: tree is the fastest, flat gives each tensor's plain SHA-256, and strict "
        "matches sglang-omni's weight checker. Default: tree, or a manifest's own.",
    ),
    click.option(
        "--rename",
        multiple=True,
        metavar="REGEX=NEW",
        callback=_renames,
        help="Rename tensors, as Python's re.sub does. Repeat it for more rules.",
    ),
    click.option(
        "--split",
        multiple=True,
        metavar="RULES",
        callback=_splits,
        help="Cut fused tensors into their parts. Give fused_projections=CONFIG or stacked_experts=CONFIG "
        "with the model's config.json, or rules as JSON or in a JSON file.",
    ),
    click.option("--include", multiple=True, metavar="GLOB", callback=_none_if_empty, help=INCLUDE_HELP),
    click.option("--exclude", multiple=True, metavar="GLOB", callback=_none_if_empty, help=EXCLUDE_HELP),
    click.option(
        "--cast",
        multiple=True,
        metavar="[GLOB=]DTYPE",
        callback=_casts,
        help="Treat floating tensors as if they were cast to this dtype, such as bf16.",
    ),
    variant_flag,
    lenient_flag,
    threads_flag,
    json_flag,
)


class DigestFlags(TypedDict):
    """The values that `digest_flags` gives a command, apart from `as_json`."""

    whole: bool
    scheme: str
    rename: dict[str, str] | None
    split: JsonObject | None
    include: list[str] | None
    exclude: list[str] | None
    cast: str | dict[str, str] | None
    variant: str | None
    lenient: bool
    threads: int | None


def digest_flags(command: Command) -> Command:
    """Add the options of `digest`, under their own names."""
    for flag in reversed(_DIGEST_FLAGS):
        command = flag(command)
    return command


def examples(*pairs: tuple[str, str]) -> str:
    """The epilog for pairs of a purpose and a command line. A newline in a command continues it."""
    lines = ["\b", "Examples:"]  # click does not rewrap a paragraph that starts with \b.
    for purpose, command in pairs:
        lines += [f"  # {purpose}", "  " + command.replace("\n", " \\\n      ")]
    return "\n".join(lines)
