"""Flags that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from .._manifest import SCHEMES

Command = TypeVar("Command", bound=Callable[..., Any])

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
threads_flag = click.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="Default: RXHASH_THREADS, or all cores."
)


def _none_if_empty(ctx: click.Context, param: click.Parameter, value: tuple[str, ...]) -> list[str] | None:
    return list(value) or None


def _allowed(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    # A comma inside a glob's brackets separates nothing.
    return [rule for value in values for rule in re.findall(r"(?:\[[^][]*\]|[^,])+", value)]


allow_flag = click.option(
    "--allow",
    multiple=True,
    metavar="KINDS",
    callback=_allowed,
    help="Findings that don't fail the check, each as KIND or KIND:GLOB, separated by commas.",
)

_DIGEST_FLAGS = (
    click.option(
        "--scheme", type=click.Choice(SCHEMES), default="tree", help="Default: tree, or a manifest's own."
    ),
    click.option(
        "--include", multiple=True, metavar="GLOB", callback=_none_if_empty, help="Only these tensors."
    ),
    click.option(
        "--exclude", multiple=True, metavar="GLOB", callback=_none_if_empty, help="Not these tensors."
    ),
    click.option("--variant", metavar="NAME", help="Which files of a folder to read, such as fp16."),
    click.option("--lenient", is_flag=True, help="Read a faulty file whose tensors are intact."),
    threads_flag,
    json_flag,
)


def digest_flags(command: Command) -> Command:
    """Add the options of `digest`, under their own names."""
    for flag in reversed(_DIGEST_FLAGS):
        command = flag(command)
    return command
