"""Where `--html` writes, and where it refuses to."""

import json

import pytest
from report_support import fine_tune
from support import cli, save


@pytest.fixture
def folder(tmp_path):
    for name, arrays in zip("ab", fine_tune(), strict=True):
        save(tmp_path / f"{name}.safetensors", arrays)
    return tmp_path


def test_the_output_and_the_status_stay_and_each_run_replaces_the_page(folder):
    page, diff = folder / "page.html", ("diff", "a.safetensors", "b.safetensors", "--json")
    done = cli(*diff, "--html", page, cwd=folder)
    assert done.returncode == 1
    assert json.loads(done.stdout) == json.loads(cli(*diff, cwd=folder).stdout)
    assert "DIFFERENT: 21 changed" in page.read_text()
    for against, status, word in (("a.safetensors", 0, "IDENTICAL"), (f"tree:{'0' * 64}", 1, "DIFFERENT")):
        assert (
            cli("verify", "a.safetensors", "--against", against, "--html", page, cwd=folder).returncode
            == status
        )
        assert f">{word}" in page.read_text()
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("b.safetensors", "an input of this command"),
        ("link.html", "an input of this command"),
        ("new.safetensors", "End it with .html"),
        ("notes.py", "would replace"),
        ("index.html", "would replace"),
        ("no/page.html", "folder does not exist"),
        ("", "give the name of a file"),
    ],
)
def test_a_bad_name_is_refused_before_any_work(folder, name, reason):
    (folder / "link.html").symlink_to("a.safetensors")
    (folder / "notes.py").write_text("print(1)")
    (folder / "index.html").write_text("<!DOCTYPE html>\n<html>")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = cli("diff", "a.safetensors", "b.safetensors", "--html", name, cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_large_page_of_an_earlier_run_is_replaced(folder):
    arguments = "diff", "a.safetensors", "b.safetensors", "--html", "page.html"
    cli(*arguments, cwd=folder)
    page = (folder / "page.html").read_text()
    (folder / "page.html").write_text(page + " " * 100_000)
    assert cli(*arguments, cwd=folder).returncode == 1
    assert (folder / "page.html").read_text() == page
