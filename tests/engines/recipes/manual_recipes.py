"""Reads the recipes from the manual, so that the tests run the very lines that it gives."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/reference/rl-frameworks.md"
#: The tensor that a broken sync loses.
DROPPED = "model.layers.1.mlp.down_proj.weight"


def recipe_of(heading):
    return re.search(rf"^## {heading}\n.*?^```diff\n(.*?)^```", PAGE.read_text(), re.S | re.M)[1]


def hunks_of(heading):
    """Each edit as its file, the lines that are there, and the lines that take their place."""
    hunks = []
    for part in re.split(r"^--- ", recipe_of(heading), flags=re.M)[1:]:
        path, _, edits = part.partition("\n")
        for hunk in edits.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old = "".join(line[1:] for line in lines if line[0] != "+")
            new = "".join(line[1:] for line in lines if line[0] != "-")
            hunks.append((path, f"\n{old}", f"\n{new}"))
    return hunks
