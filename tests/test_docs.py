"""The manual's samples run in an empty folder and print what it shows, and it names all that is public."""

import inspect
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from fake_tinker import FakeTinker
from manual import BLOCK, follow, samples_of
from servers import serving
from support import ROOT, SMOL, python

import rxhash

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(str(each.relative_to(ROOT)) for each in ROOT.glob("docs/**/*.md")),
]
TEXTS = {page: (ROOT / page).read_text() for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(TEXTS[page])])
def test_the_samples_run_and_print_what_is_shown(page, tmp_path, store, hub_model):
    if SMOL in TEXTS[page]:
        hub_model(SMOL)  # This skips the page where the hub can't be reached.
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with serving(FakeTinker(store)) as server:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {"TINKER_BASE_URL": server.url, "PATH": path}
        done = python(ROOT / "tests/manual.py", ROOT / page, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(tmp_path)  # Many pages leave copies of a model.


def test_an_output_that_is_not_as_shown_is_noticed():
    page = "```python\nprint('one two')\n```\n```text\n{}\n```\n```console\n$ echo three\n{}\n```\n"
    assert follow(page.format("one ...", "three")) == []
    assert len(follow(page.format("one", "four"))) == 2


@pytest.mark.parametrize("status", [0, 1, 2])
@pytest.mark.parametrize(
    ("mark", "marked"), [("", 0), ("<!-- exits with 1 -->\n", 1), ("<!-- exits with 2 -->\n", 2)]
)
def test_a_command_must_exit_with_the_status_that_is_marked(status, mark, marked):
    page = f"{mark}```console\n$ true\n$ echo rxhash: report; exit {status}\nrxhash: report\n```\n"
    assert bool(follow(page)) == (status != marked)


@pytest.mark.parametrize("page", PAGES)
def test_no_sample_escapes_its_check(page):
    """A block that is indented or of an unknown language would not be run, and a stray comment would be lost."""
    blocks = BLOCK.findall(TEXTS[page])
    assert not re.search(r"```|<!-- (exits|not run)", BLOCK.sub("", TEXTS[page]))
    for skipped, status, language, text in blocks:
        assert skipped or language in (
            "python",
            "console",
            "sh",
            "text",
            "json",
            "diff",
        )  # tests/engines runs the diffs.
        assert language == "console" or not status
        assert language != "console" or text.startswith("$ ")


@pytest.mark.parametrize("page", [page for page in PAGES if "/guides/" in page])
def test_a_guide_opens_with_a_call_and_its_output_and_is_listed(page):
    opening = "".join(re.split(r"^(?=## )", TEXTS[page], flags=re.M)[:2])
    outputs = [sample.output or "" for sample in samples_of(opening)]
    assert any(output.replace("...", "").strip() for output in outputs)
    assert f"({page})" in TEXTS["README.md"]


def test_each_public_name_is_in_the_manual_and_has_a_docstring():
    code = " ".join(re.findall(r"`([^`]+)`", BLOCK.sub("", TEXTS["docs/reference/api.md"])))
    for module in rxhash, *(getattr(rxhash, name) for name in rxhash._SUBMODULES):
        for name in module.__all__:
            assert re.search(rf"\b{name}\b", code), name
            assert inspect.getdoc(getattr(module, name)), name


def test_the_manual_is_short():
    pages = [page for page in PAGES if page.startswith(("README", "docs/"))]
    assert sum(len(TEXTS[page].split()) for page in pages) <= 20_000


def test_the_demo(hub_model):
    hub_model("sentence-transformers/all-MiniLM-L6-v2")
    done = python(ROOT / "examples/demo.py")
    assert done.returncode == 0, done.stdout + done.stderr
    for words in "weights of step 2", "The runs agree", "first difference is at step 3", "hidden_act":
        assert words in done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", TEXTS[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if path.exists() and anchor else []
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        if not path.exists() or (anchor and anchor not in anchors):
            broken.append(f"{target}#{anchor}")
    assert not broken
