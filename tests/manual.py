"""Follows a page of the manual as a reader would, in the current folder, and compares what it shows with what happens.

    python tests/manual.py docs/guides/download.md

| Block | What is done with it |
|---|---|
| `python` | It is run. A `text` block that is the next block of the page, in the same section, is what it must print |
| `console` | Each line after `$ ` is run, and must print the lines below it and exit with 0 |
| `sh` | It is run, and must succeed |

In an output, `...` stands for any text. The line before a block may be one of two comments, which a reader doesn't see:

| Comment | What it does |
|---|---|
| `<!-- not run: REASON -->` | The block is passed over |
| `<!-- exits with 1 -->` | The last command of a `console` block must exit with that status |
"""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

BLOCK = re.compile(
    r"^(?:(<!-- not run: [^\n]+ -->\n)|<!-- exits with (\d+) -->\n)?```(\w*)\n(.*?)^```$", re.S | re.M
)


class Sample(NamedTuple):
    language: str
    code: str
    #: What the page says that it prints, if the page says.
    output: str | None = None
    status: int = 0


def samples_of(page):
    samples = []
    for section in re.split(r"^##+ ", page, flags=re.M):
        follows_python = False
        for skipped, status, language, text in BLOCK.findall(section):
            if skipped:
                pass
            elif language == "text" and follows_python:
                samples[-1] = samples[-1]._replace(output=text)
            elif language == "console":
                commands = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.M)
                samples += (Sample(language, *each) for each in commands)
                samples[-1] = samples[-1]._replace(status=int(status or 0))
            elif language in ("python", "sh"):
                samples.append(Sample(language, text))
            follows_python = language == "python" and not skipped
    return samples


def is_shown(output, printed):
    tidy = lambda text: "\n".join(line.rstrip() for line in text.strip().splitlines())  # noqa: E731
    pattern = ".*".join(map(re.escape, re.split(r"\s*\.\.\.\s*", tidy(output))))
    return bool(re.fullmatch(pattern, tidy(printed), re.S))


def run_shell(code):
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", code],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def follow(page):
    """Returns a description of each sample whose output or exit status is not as shown."""
    names = {"__name__": "__main__"}
    faults = []
    for sample in samples_of(page):
        if sample.language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(sample.code, names)
            printed = stream.getvalue()
        else:
            done = run_shell(sample.code)
            printed = done.stdout
            if done.returncode != sample.status:
                faults.append(
                    f"{sample.code}\n--- exited with {done.returncode}, not {sample.status}, and printed\n{printed}"
                )
        if sample.output is not None and not is_shown(sample.output, printed):
            faults.append(f"{sample.code}\n--- is shown to print\n{sample.output}--- but printed\n{printed}")
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(follow(Path(sys.argv[1]).read_text())) or None)
