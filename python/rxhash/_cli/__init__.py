"""The `rxhash` command. It parses flags and prints results, and computes nothing."""

from __future__ import annotations

import importlib
import io
import os
import sys
import warnings
from typing import NoReturn

import click

from .. import _native
from .._errors import MismatchError, RxhashError
from .._text import redacted
from .output import ERROR, MISMATCH, print_error, print_warning

_COMMANDS = ("hash", "verify", "diff", "sum", "log", "lora", "tokens", "parity", "tinker", "bench")


class _Commands(click.Group):
    """Imports a command's module only when it is used, which keeps start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __name__).command
        return command


def _show_version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted:
        kernel, lanes = _native.kernel()
        print(
            f"rxhash {_native.VERSION} (kernel: {kernel}, lanes: {lanes}, threads: "
            f"{_native.default_threads()})"
        )
        ctx.exit()


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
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

    Exits with 0 for success or a match, 1 for a mismatch and 2 for an error.
    """


def _run(arguments: list[str]) -> int:
    # click's own main() exits with 1 on Ctrl-C and on a closed pipe, which here would mean "different".
    try:
        with rxhash.make_context("rxhash", arguments) as context:
            status: int | None = rxhash.invoke(context)
        sys.stdout.flush()
        return status or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        text = io.StringIO()
        error.show(text)
        sys.stderr.write(redacted(text.getvalue()))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MismatchError as error:
        print(error)
        return MISMATCH
    except (RxhashError, OSError, MemoryError) as error:
        print_error(error)
    except Exception:
        import traceback

        sys.stderr.write(redacted(traceback.format_exc()))
    return ERROR


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
    sys.exit(_run(sys.argv[1:]))
