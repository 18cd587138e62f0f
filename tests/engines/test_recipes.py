"""The recipes of docs/reference/rl-frameworks.md, applied to each framework's own sync code."""

import contextlib
import os

import pytest
from real_engines import Launcher
from recipes.manual_recipes import DROPPED, recipe_of
from recipes.running import outcomes_of
from small_models import saved

SYNCS = {"healthy": [], "broken": [["changed", DROPPED]]}


@pytest.fixture
def folder(tmp_path):
    saved("llama", tmp_path / "model")
    return tmp_path


@pytest.mark.parametrize("heading", ["verl", "OpenRLHF", "SkyRL", "slime"])
def test_a_recipe_has_at_most_five_lines(heading):
    assert 0 < recipe_of(heading).count("\n+") <= 5


@pytest.mark.engines
def test_verl(folder):
    assert outcomes_of("verl", folder) == [SYNCS]


@pytest.mark.engines
def test_openrlhf(folder):
    assert outcomes_of("openrlhf", folder, ranks=2)[0] == SYNCS


@pytest.mark.engines
def test_skyrl(folder):
    assert outcomes_of("skyrl", folder) == [SYNCS | {"statuses": [401, 200]}]


@pytest.mark.engines
@pytest.mark.skipif(
    "RXHASH_TEST_SLIME" not in os.environ, reason="RXHASH_TEST_SLIME names no checkout of slime"
)
def test_slime(folder):
    with (
        contextlib.closing(Launcher("sglang-0.5.15")) as launcher,
        launcher.serving(folder / "model", admin_api_key=None) as server,
    ):
        port = server.url.rpartition(":")[2]
        assert outcomes_of("slime", folder, os.environ["RXHASH_TEST_SLIME"], port) == [SYNCS]
