"""What tools and contributors rely on: the members of `Diff` and a light match."""

import subprocess
import sys

from support import save, weights

import rxhash


def test_diff_defines_its_public_members_itself():
    public = {name for name in vars(rxhash.Diff) if not name.startswith("_")}
    assert public == {"findings", "identical", "passed", "unchecked", "to_dict"}


def test_a_match_does_not_import_numpy(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.safetensors", weights("w", "v"))
    code = (
        "import sys, rxhash; "
        "print(rxhash.verify('a.safetensors', against='b.safetensors', allow='rounded', values=True)); "
        "sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
