"""Starts the checks of two_ranks.py."""

from callback_support import HERE, script
from support import ROOT


def test_two_ranks(tmp_path):
    done = script(ROOT / "tests/torchrun.py", HERE / "two_ranks.py", tmp_path)
    assert sorted(each.name for each in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"], done.stderr
