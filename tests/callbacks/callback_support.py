"""What the tests of both callbacks share."""

import contextlib
import json
import re
import warnings
from pathlib import Path

import pytest
from support import TESTS_ON_PATH, python

from rxhash import MismatchError, _cli

HERE = Path(__file__).parent


def script(*arguments):
    return python(*arguments, env={"PYTHONPATH": TESTS_ON_PATH, "OMP_NUM_THREADS": "1"})


def log_status(a, b, name="rxhash.jsonl"):
    """The exit status of `rxhash log` for the logs in two folders."""
    return _cli._run(["log", str(a / name), str(b / name)])


def steps(folder, name="rxhash.jsonl"):
    return [json.loads(line)["step"] for line in (folder / name).read_text().splitlines()]


@contextlib.contextmanager
def no_warning():
    """Fails if rxhash says that something was not checked or did not come back."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    assert not [
        each
        for each in caught
        if re.search("not checked|RNG|requires_grad|disagree|cut short", str(each.message))
    ]


def mismatch(function, *arguments, **options):
    with pytest.raises(MismatchError) as raised:
        function(*arguments, **options)
    return raised.value


def parts(error):
    return {name.partition(".")[0] for name in error.names}
