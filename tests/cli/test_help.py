"""Each command's `--help` explains its flags, and ends with examples that the command accepts."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner
from support import cli

from rxhash._cli import rxhash


def commands_under(command, path=()):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands_under(command.get_command(context, name), (*path, name))


COMMANDS = dict(commands_under(rxhash))
each_command = pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(("rxhash", *path)))


def help_of(path):
    done = CliRunner().invoke(rxhash, [*path, "--help"], terminal_width=78)
    assert done.exit_code == 0
    return done.output


def parse(line):
    """Parses a command line without running it, and returns the path of its command."""
    program, *words = shlex.split(line.partition(" > ")[0])
    assert program == "rxhash"
    path = ()
    while isinstance(COMMANDS[path], click.Group):
        path = (*path, words.pop(0))
    COMMANDS[path].make_context(path[-1], words).close()
    return path


@each_command
def test_the_help_has_examples_that_parse(path):
    shown = help_of(path).partition("Examples:\n")[2]
    assert all(len(line) <= 80 for line in shown.splitlines())
    lines = re.findall(r"^ *([^#\s].*)", shown.replace("\\\n", ""), re.M)
    assert path in [parse(line)[: len(path)] for line in lines]


@pytest.mark.parametrize(
    "line", ["rxhash hash m --nope", "rxhash verify m", "rxhash tokens pin t --length x -o m"]
)
def test_a_wrong_example_is_noticed(line):
    with pytest.raises(click.UsageError):
        parse(line)


@each_command
def test_every_flag_is_explained_and_no_summary_is_cut_short(path):
    flags = [each for each in COMMANDS[path].params if isinstance(each, click.Option)]
    assert [flag.name for flag in flags if not flag.help] == []
    assert "..." not in help_of(path).partition("Commands:\n")[2]


def test_a_mistyped_name_gets_the_nearest():
    assert "Did you mean 'verify'?" in cli("verfy").stderr
    assert "Did you mean 'rounded'?" in cli("diff", "a", "b", "--allow", "round").stderr
