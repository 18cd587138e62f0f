"""Every `python` and `sh` sample in the docs runs, in a folder that has the files it names."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_tinker import FakeTinker
from servers import serving
from support import ROOT, SMOL, VECTORS, code_blocks, python
from torch_support import small_llama

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md"))),
]


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page) or code_blocks(page, "sh")])
def test_the_samples_run(page, tmp_path, store, hub_model):
    small_llama().save_pretrained(tmp_path / "model")
    shutil.copytree(VECTORS / "adapter", tmp_path / "adapter")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(VECTORS / "tokens.npy", tmp_path)
    with serving(FakeTinker(store)) as server:
        env = {
            "TINKER_BASE_URL": server.url,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        env |= {"MODEL": str(hub_model(SMOL))} if "tinker" in page else {}
        script = "".join(code_blocks(page, "sh"))
        shell = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=os.environ | env,
            capture_output=True,
            text=True,
        )
        assert shell.returncode == 0, shell.stdout + shell.stderr
        done = python("-c", "".join(code_blocks(page)), cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\(([^):#]+)(?:#([^)]+))?\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if path.exists() and anchor else []
        if not path.exists() or (
            anchor and anchor not in [each.lower().replace(" ", "-") for each in headings]
        ):
            broken.append(f"{target}#{anchor}")
    assert not broken
