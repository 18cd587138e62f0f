"""`--markdown`, whose file is read here as a renderer reads it."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from support import cli, save, weights

from rxhash import digest

A = weights("a", "b")
GOOD = "model/model.safetensors"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    save(tmp_path / GOOD, A)
    save(tmp_path / "bad.safetensors", A | {"b": A["b"] * np.float32("nan")})


def rendered(path="s.md"):
    return MarkdownIt("commonmark").enable("table").render(Path(path).read_text())


def headings(path="s.md"):
    return re.findall("<h3>rxhash (.*)</h3>", rendered(path))


def rows():
    cells = [html.unescape(re.sub("<[^>]*>", "", cell)) for cell in re.findall("<td>(.*)</td>", rendered())]
    return [cells[start : start + 3] for start in range(0, len(cells), 4)]


def test_each_command_appends_and_prints_what_it_would_without():
    Path("s.md").write_text("An earlier step, with no end of line")
    commands = (
        ["diff", GOOD, GOOD],
        ["verify", "bad.safetensors", "--against", GOOD],
        ["scan", "bad.safetensors"],
    )
    for command in commands:
        plain = cli(*command)
        done = cli(*command, "--markdown", "s.md")
        assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert rendered().startswith("<p>An earlier step, with no end of line</p>")
    assert headings() == ["diff: passed", "verify: failed", "scan: failed"]
    assert rows() == [["yes", "changed", "b"], ["yes", "nan", "b"]]


@pytest.mark.parametrize(
    ("arguments", "status", "heading", "word"),
    [
        (["verify", "bad.safetensors", "--against", str(digest(A))], 1, "verify: failed", digest(A).digest),
        (["diff", GOOD, "nowhere"], 2, "diff: error", "No such file"),
        (["scan", "nowhere", "--json"], 2, "scan: error", "No such file"),
        (["diff", GOOD, GOOD, "--alow", "rounded"], 2, "diff: error", "--alow"),
        (["diff", GOOD, GOOD, "--split", "{"], 2, "diff: error", "--split"),
        (["verify", GOOD], 2, "verify: error", "--against"),
    ],
)
def test_a_failed_job_always_has_a_summary(arguments, status, heading, word):
    assert cli(*arguments, "--markdown=s.md").returncode == status
    assert headings() == [heading]
    assert word in rendered()


def test_names_stay_text(tmp_path):
    names = ["<img src=x>", "[a](b) **c**", "`` ` | d", "e\\|<b>", "f\n# g\n```"]
    save(tmp_path / "odd/model.safetensors", A | weights(*names))
    (tmp_path / "odd/``` <i>.pt.old").touch()
    assert cli("diff", "model", "odd", "--markdown", "s.md").returncode == 1
    assert {row[2] for row in rows()} == {name.replace("\n", "\\n") for name in names}
    plain = {"h3", "p", "code", "pre", "ul", "li", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", rendered())) <= plain


def test_the_size_is_bounded(tmp_path):
    save(
        tmp_path / "many.safetensors",
        A | weights(*(f"n{number}" + "\U000e0001" * 300 for number in range(300))),
    )
    command = "diff", GOOD, "many.safetensors", "--markdown", "s.md"
    assert cli(*command).returncode == 1
    assert Path("s.md").stat().st_size <= 64 << 10
    assert f"And {300 - len(rows())} more" in rendered()
    for free, expected in (3000, ["diff: failed"]), (10, []):
        Path("s.md").write_text("\n" * ((1 << 20) - free))
        assert cli(*command).returncode == 1
        assert Path("s.md").stat().st_size <= 1 << 20
        assert headings() == expected


@pytest.mark.parametrize("more", [[], ["--wrong"]])
@pytest.mark.parametrize(
    "path",
    ["bad.safetensors", "new.gguf", "config.json", "model/README.md", "run.jsonl", "blob", "link.md", "m.md"],
)
def test_it_never_appends_to_data(path, more):
    for name in "model/README.md", "run.jsonl", "blob":
        Path(name).write_text("{}")
    Path("link.md").symlink_to("blob")
    digest(A).save("m.md")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert cli("diff", "m.md", "model", "--markdown", path, *more).returncode == 2
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before


def test_githubs_file_has_no_suffix(monkeypatch):
    Path("step_summary_1").write_text("## Release\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step_summary_1")
    assert cli("scan", "model", "--markdown", "step_summary_1").returncode == 0
    assert headings("step_summary_1") == ["scan: passed"]
