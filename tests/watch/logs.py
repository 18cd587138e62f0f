"""Runs `rxhash log` in this process, which is much quicker than starting one."""

import contextlib
import io
import json

from rxhash._cli.log import command


def report(a, b=None, as_json=False):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = command.callback(str(a), b and str(b), as_json)
    return status, out.getvalue()


def verdict(a, b=None):
    status, text = report(a, b, as_json=True)
    result = json.loads(text)
    assert result["passed"] == (status == 0)
    return result


def cause(a, b):
    """The step, stage and name of the first difference, which must not depend on the order of the logs."""
    results = verdict(a, b), verdict(b, a)
    (found,) = {(each["step"], each["cause"]["stage"], each["cause"]["name"]) for each in results}
    return found
