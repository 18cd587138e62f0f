"""The one walk of a folder: its order, its bounds, and how it tells links apart."""

import os

import pytest

from rxhash import FormatError
from rxhash._io.folders import LocalFolder, PathKind


@pytest.fixture
def folder(tmp_path):
    for name in ("z", "a/b/deep", "a/x", "c/1", "c/2", "c/3"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with LocalFolder(str(tmp_path)) as opened:
        yield opened


def test_the_nearest_come_first_and_a_removed_folder_is_not_entered(folder):
    assert [each.path for each in folder.walk("")] == ["", "a/", "c/", "a/b/"]
    entered = []
    for each in folder.walk(""):
        entered.append(each.path)
        each.folders[:] = [name for name in each.folders if name != "a"]
    assert entered == ["", "c/"]


@pytest.mark.parametrize(
    ("bound", "left"), [({"most_paths": 6}, ["c/"]), ({"most_folders": 2}, ["c/", "a/b/"])]
)
def test_a_folder_past_a_bound_is_given_with_an_error(folder, bound, left):
    assert [each.path for each in folder.walk("", **bound) if isinstance(each.error, FormatError)] == left


def test_links_in_a_circle_end_at_the_bound(folder, tmp_path):
    (tmp_path / "left").symlink_to(".")
    (tmp_path / "right").symlink_to(".")
    walked = list(folder.walk("", most_paths=100))
    assert len(walked) <= 101
    assert any(each.error for each in walked)


def test_links_are_told_apart(folder, tmp_path):
    for name, target in {"file": "z", "folder": "a", "broken": "absent", "itself": "itself"}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")
    top = next(folder.walk(""))
    assert {name: folder.kind_of(name) for name in top.files + top.folders} == {
        "a": PathKind.PLAIN,
        "c": PathKind.PLAIN,
        "z": PathKind.PLAIN,
        "file": PathKind.LINK_TO_FILE,
        "folder": PathKind.LINK_TO_FOLDER,
        "broken": PathKind.BROKEN_LINK,
        "itself": PathKind.BROKEN_LINK,
        "pipe": PathKind.SPECIAL,
    }
