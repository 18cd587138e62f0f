"""The `rxhash` command. It parses flags and prints results, and computes nothing."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import NoReturn

import click

from .. import _native
from .._base.text import first_line, nearest, printable, quoted
from .._errors import MismatchError, RxhashError
from . import output
from .flags import examples
from .output import (
    ERROR,
    MISMATCH,
    fit_to_print,
    print_error,
    print_failure,
    print_json,
    print_warning,
    wants_json,
)

_COMMANDS = (
    "hash",
    "verify",
    "diff",
    "sign",
    "scan",
    "sum",
    "log",
    "lora",
    "tokens",
    "parity",
    "tinker",
    "bench",
)


class _Commands(click.Group):
    """Imports a command's module only when it is used, which keeps start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __name__).command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-"):
            ctx.fail(f"No such command {quoted(args[0])}.{nearest(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)


def _show_version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted:
        kernel, lanes = _native.kernel()
        print(
            f"rxhash {_native.VERSION} (kernel: {kernel}, lanes: {lanes}, threads: "
            f"{_native.default_threads()})"
        )
        ctx.exit()


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        ("Record the digests of a model's tensors.", "rxhash hash model -o model.json"),
        ("Check a copy against that record.", "rxhash verify copy --against model.json"),
        ("See what differs between two models.", "rxhash diff base tuned --values"),
    ),
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and the SHA-256 kernel in use.",
)
def rxhash() -> None:
    """Are these the same weights, tokens or outputs, and if not, what differs?

    Give a model as a weights file, a folder, an archive, a URL, or hf://ORG/MODEL for the Hugging
    Face hub. Run `rxhash COMMAND --help` for a command's options and examples.

    Exits with 0 for success or a match, 1 for a mismatch and 2 for an error.
    """


def _print_usage_error(error: click.ClickException) -> None:
    # The message of this error, which click has had since 8.2, is the help page.
    if not isinstance(error, getattr(click.exceptions, "NoArgsIsHelpError", ())):
        vars(error)["message"] = printable(error.message)
    text = io.StringIO()
    error.show(text)
    print_failure(fit_to_print(text.getvalue()), fit_to_print(error.format_message()))


def _invoke(arguments: list[str]) -> int:
    try:
        # click empties the list that it parses, and the arguments are needed again below.
        with rxhash.make_context("rxhash", list(arguments)) as context:
            status: int | None = rxhash.invoke(context)
        return status or 0
    except click.exceptions.Exit as done:
        # Before 8.2, click reports success after it has shown a group's help for lack of a command.
        return ERROR if arguments in ([], ["tokens"], ["tinker"]) else done.exit_code
    except MismatchError as error:
        if wants_json():
            print_json({"passed": False, "message": str(error)})
        else:
            print(error)
        return MISMATCH


def _run(arguments: list[str]) -> int:
    # click's own main() exits with 1 on Ctrl-C and on a closed pipe, which here would mean "different".
    try:
        status = _invoke(arguments)
        sys.stdout.flush()
        return status
    except click.ClickException as error:
        _print_usage_error(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        pass  # The reader has left, as `head` does, and wants no message.
    except (RxhashError, OSError, MemoryError) as error:
        print_error(error)
    except BaseException as error:
        # Also a panic in the core, or a sys.exit() in a user's estimator: neither is a verdict.
        import traceback

        print_failure(fit_to_print(traceback.format_exc()), f"{type(error).__name__}: {first_line(error)}")
    return ERROR


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, which removes temporary files, and then die of the signal."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    handled = []
    for number in signal.Signals:
        # Windows has no SIGHUP, and under nohup it must stay ignored.
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, interrupt)
            handled.append(number)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def main() -> NoReturn:
    gc.set_threshold(100_000)  # Start-up makes many objects and no garbage, so collecting early is wasted.
    output.prepare()
    warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
    with _cleaning_up_on_signals():
        status = _run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # The status already tells of an error.
        output.discard(sys.stdout)
    gc.freeze()  # Otherwise Python spends its last milliseconds searching everything for garbage.
    sys.exit(status)
