"""What several commands share: their flags, and the layout of the examples that end their help."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypedDict, TypeVar

import click

from .._base.parsing import JsonObject, parse_json
from .._base.side_file import role_of
from .._base.text import label_of, redacted
from .._base.writing import ResultKind, check_folder, check_replaceable, has_weights_suffix, names_of
from .._errors import FormatError, RxhashError
from .._io.opening import read_json
from .._manifest import SCHEMES
from .output import describe, print_warning

if TYPE_CHECKING:
    from .._diff.report.markdown import Report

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


# `--markdown` appends to a file that other programs write to as well, such as the summary of a CI job.

markdown_flag = click.option(
    "--markdown",
    metavar="FILE",
    help="Also append the report, or the error, to this file as Markdown, as for a CI job's summary.",
)
#: GitHub shows nothing of a summary that is larger.
MAX_SUMMARY = 1 << 20
MAX_REPORT = 64 << 10


def _is_same_file(path: str, other: str) -> bool:
    if os.path.exists(path) and os.path.exists(other):
        return os.path.samefile(path, other)
    return os.path.realpath(path) == os.path.realpath(other)


def _why_no_summary(path: str, others: list[str]) -> str | None:
    """What the file is, if a report must not be appended to it. `others` are the command's other paths."""
    from .._diff.report.markdown import MARKER

    names = names_of(path)
    if any(_is_same_file(path, other) for other in others):
        return "a file that this command reads or writes"
    if any(has_weights_suffix(name) or role_of(name) for name in names):
        return "named as a model's weights or settings"
    if not os.path.exists(path):
        return None
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        return "a disk" if stat.S_ISBLK(mode) else None
    if not mode & 0o222 or not os.access(path, os.W_OK):
        return "read-only"
    with open(path, "rb") as file:
        start = file.read(MAX_REPORT)
    if not start or start.lstrip().startswith(MARKER.encode()):
        return None
    if b"\0" in start:
        return "no text file"
    if _is_same_file(path, os.environ.get("GITHUB_STEP_SUMMARY", "")):  # Its name has no suffix.
        return None
    for other in others:
        folder = os.path.join(os.path.realpath(other), "")
        if os.path.realpath(path).startswith(folder):
            return "a file of a folder that this command reads"
    if not all(name.lower().endswith((".md", ".markdown")) for name in names):
        return "not empty, and not named as Markdown"
    return None


class MarkdownFile:
    """Where one command's report goes. `inputs` are what it checks, by their roles."""

    def __init__(self, path: str, command: str, inputs: Mapping[str, str], *others: str | None) -> None:
        if path in ("", "-"):
            raise click.BadParameter("give the name of a file, such as summary.md.", param_hint="--markdown")
        check_folder(path)
        reason = _why_no_summary(path, [*filter(None, [*inputs.values(), *others])])
        if reason:
            raise FormatError(
                f"{label_of(path)}: it is {reason}, so no report is appended to it. Give --markdown another "
                "file, such as summary.md."
            )
        self._path = path
        self._command = command
        self._inputs = {role: label_of(each) for role, each in inputs.items()}

    def append(self, report: Report) -> None:
        from .._diff.report.markdown import markdown_of

        with open(self._path, "ab") as file:
            left = MAX_SUMMARY - os.fstat(file.fileno()).st_size
            data = markdown_of(report, self._command, self._inputs, min(left, MAX_REPORT)).encode()
            if len(data) > left:
                print_warning(
                    f"{label_of(self._path)}: the report would take it past 1 MiB, so it is left out."
                )
            else:
                file.write(data)

    def append_message(self, message: str, passed: bool | None) -> None:
        from .._diff.report.markdown import Report

        first, *rest = message.split("\n")
        self.append(Report(passed, first, notes=rest))

    def append_error(self, error: BaseException) -> None:
        message = error.format_message() if isinstance(error, click.ClickException) else None
        with contextlib.suppress(OSError):  # The first error is the one to tell of.
            self.append_message(redacted(message or describe(error) or type(error).__name__), passed=None)


@contextlib.contextmanager
def markdown_file(
    path: str | None, command: str, inputs: Mapping[str, str], *others: str | None
) -> Iterator[MarkdownFile | None]:
    """Refuse a wrong file before any long work, and append whatever error ends the block."""
    if path is None:
        yield None
        return
    summary = MarkdownFile(path, command, inputs, *others)
    try:
        yield summary
    except BrokenPipeError:
        raise
    except BaseException as error:
        summary.append_error(error)
        raise


class CommandWithMarkdown(click.Command):
    """Also appends an error in its flags. click then gives no values, so `--markdown` is looked for here."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = []
        for argument in args:
            words += argument.split("=", 1) if argument.startswith("--") else [argument]
        try:
            return super().parse_args(ctx, args)
        except (click.ClickException, RxhashError, OSError) as error:
            if "--markdown" in words[:-1]:
                path = words.pop(words.index("--markdown") + 1)
                if not path.startswith("-"):
                    with contextlib.suppress(click.ClickException, RxhashError, OSError):
                        MarkdownFile(path, self.name or "", {}, *words).append_error(error)
            raise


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
    help="Check a merge: take EXPECTED as the base model, and merge this LoRA adapter into it for the check. "
    "A running engine must have loaded the adapter instead.",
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
