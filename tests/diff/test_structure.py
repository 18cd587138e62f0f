"""What tools and contributors rely on: the members of `Diff`, the table of causes, and a light match."""

import importlib
import pkgutil
import subprocess
import sys

from support import save, weights

import rxhash
from rxhash._diff import causes
from rxhash._diff.causes.table import CAUSES


def test_diff_defines_its_public_members_itself():
    public = {name for name in vars(rxhash.Diff) if not name.startswith("_")}
    assert public == {"findings", "identical", "unchecked", "to_dict"}


def test_every_cause_has_one_line_in_the_table():
    names = [module.name for module in pkgutil.iter_modules(causes.__path__)]
    written = [
        name for name in names if hasattr(importlib.import_module(f"{causes.__name__}.{name}"), "explain")
    ]
    assert sorted(written) == sorted(cause.module for cause in CAUSES)


def test_a_match_does_not_import_numpy(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.safetensors", weights("w", "v"))
    code = (
        "import sys, rxhash; "
        "print(rxhash.verify('a.safetensors', against='b.safetensors', allow='rounded', values=True)); "
        "sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
