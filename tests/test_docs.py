"""The manual's samples run in an empty folder and print what it shows, and it names all that is public."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from fake_tinker import FakeTinker
from manual import BLOCK, follow, samples_of
from servers import serving
from support import FROZEN, ROOT, SMOL, python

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
        assert skipped or language in ("python", "console", "sh", "text", "json")
        assert language == "console" or not status
        assert language != "console" or text.startswith("$ ")


@pytest.mark.parametrize("page", [page for page in PAGES if "/guides/" in page])
def test_a_guide_opens_with_a_call_and_its_output_and_is_listed(page):
    opening = "".join(re.split(r"^(?=## )", TEXTS[page], flags=re.M)[:2])
    outputs = [sample.output or "" for sample in samples_of(opening)]
    assert any(output.replace("...", "").strip() for output in outputs)
    assert f"({page})" in TEXTS["README.md"]


def sections_of(page):
    """The prose of each section by its heading. The opening has an empty one."""
    parts = re.split(r"^##+ (.*)\n", BLOCK.sub("", page), flags=re.M)
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


def code_in(text):
    return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", text)]


def words_in(spans):
    return {word for span in spans for word in re.findall(r"[\w-]+", span)}


def is_in_the_commands(line, page):
    """Whether a flag or an argument is code in its command's section, or in one that gives it that command."""
    _, _, *path, word = line.split()
    sections = sections_of(page)
    if not path:
        return word in words_in(code_in(sections[""]))
    (own,) = [text for heading, text in sections.items() if path[0] in heading.split(" and ")]
    if not word.startswith("-"):
        call = " ".join(["rxhash", *path, ""])
        return word in words_in(span.removeprefix(call) for span in code_in(own) if span.startswith(call))
    if word == "--json":
        own = sections["Output and exit statuses"]
    elif len(path) > 1:
        own = about_subcommand(own, *path)
    elif path[0] in ("hash", "verify", "diff"):
        own += sections["Flags for reading a model"]
    return word in words_in(code_in(own))


def about_subcommand(section, group, name):
    """The subcommand's own row, and the flags of the rows whose second column takes it in."""
    kept = re.findall(rf"^\| `rxhash {group} {name}\b.*", section, re.M)
    for flags, commands in re.findall(r"^\| (`-.*?) \| (.*?) \|", section, re.M):
        if commands.startswith("All") != (name in code_in(commands)):
            kept.append(flags)
    return "\n".join(kept)


def is_in_the_api(line, page):
    """Whether a name opens some code in a section that has its class or module, and its parameters follow."""
    *owners, name = re.match(r"rxhash\.([\w.]+)", line)[1].split(".")
    parameters = set(re.findall(r"[(,] ?(\w+)", line.partition(" < ")[0])) - {"self"}
    qualifier = rf"(({'|'.join(owners)})?\.)*" if owners else ""
    sections = sections_of(page)
    for heading, text in sections.items():
        spans = code_in(f"{heading}\n{text}")
        mentions = [span for span in spans if re.match(rf"{qualifier}{name}(\(|$)", span)]
        if not mentions or not words_in(spans) >= set(owners):
            continue
        named = words_in(mentions)
        if "options" in named:
            named |= words_in(code_in(sections["Options"]))
        if name.endswith("Callback") or re.search(r"\.\.\.\)|\*\*reading", " ".join(mentions)):
            named = words_in(spans)  # The prose gives the parameters that the signature leaves out.
        is_hook = "callbacks" in owners[:-1]  # Only a trainer calls these.
        if is_hook or parameters <= named:
            return True
    return False


def is_in_the_reference(
    line, commands=TEXTS["docs/reference/commands.md"], api=TEXTS["docs/reference/api.md"]
):
    return is_in_the_commands(line, commands) if line.startswith("$") else is_in_the_api(line, api)


def test_the_reference_names_every_public_name_and_flag():
    lines = (FROZEN / "api.txt").read_text().splitlines()
    assert [line for line in lines if not is_in_the_reference(line)] == []


@pytest.mark.parametrize(
    "line",
    [
        "$ rxhash log the",
        "$ rxhash log --threads",
        "$ rxhash sum --che",
        "$ rxhash sum -k",
        "$ rxhash tinker init path",
        "$ rxhash tokens digest --count",
        "$ rxhash tinker adapter --renderer",
        "rxhash.model",
        "rxhash.Diff.healthy",
        "rxhash.Watch.scheme",
        "rxhash.lora.pin",
        "rxhash.sign(source, *, key, out, threads=None)",
    ],
)
def test_a_word_of_the_prose_or_of_another_section_names_nothing(line):
    assert not is_in_the_reference(line)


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
