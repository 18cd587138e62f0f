"""The text of a comparison."""

from .._text import counted, printable
from .result import Diff


def verdict(diff: Diff) -> str:
    if diff.identical:
        return f"IDENTICAL: {counted(diff._compared, 'tensor')}, {diff._actual}"
    return f"DIFFERENT: {counted(len(diff.findings), 'finding')}"


def render(diff: Diff) -> str:
    return "\n".join([verdict(diff), *(f"{f.kind}  {printable(f.name)}" for f in diff.findings)])
