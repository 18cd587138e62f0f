"""The Hugging Face cache, with no hub to ask."""

import socket

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import python

from rxhash import digest

COMMIT = "0123456789" * 4
WEIGHTS = {"w": np.arange(6, dtype=np.float32)}


@pytest.fixture
def rxhash_with_cache(tmp_path):
    repository = tmp_path / "models--org--model"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    save_file(WEIGHTS, snapshot / "model.safetensors")
    with socket.socket() as unused:  # It is bound and never listens, so it refuses each connection.
        unused.bind(("127.0.0.1", 0))
        settings = {
            "HF_HUB_CACHE": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}",
        }
        yield lambda *arguments, **more: python("-m", "rxhash", *arguments, env=settings | more)


@pytest.mark.parametrize("place", ["", "/model.safetensors", f"@{COMMIT}"])
def test_offline_it_is_read_from_the_cache(rxhash_with_cache, place):
    done = rxhash_with_cache("hash", f"hf://org/model{place}", HF_HUB_OFFLINE="1")
    assert (done.stdout.split()[0], done.stderr) == (str(digest(WEIGHTS)), "")


def test_a_hub_out_of_reach_is_said_to_be(rxhash_with_cache):
    done = rxhash_with_cache("hash", "hf://org/model")
    assert done.stdout.startswith(str(digest(WEIGHTS)))
    assert "the hub can't be reached" in done.stderr


def test_no_other_revision_stands_in(rxhash_with_cache):
    done = rxhash_with_cache("hash", "hf://org/model@v2", HF_HUB_OFFLINE="1")
    assert (done.returncode, "no such revision" in done.stderr) == (2, True)


def test_a_cached_models_id_gets_a_hint(rxhash_with_cache):
    cached, unknown = (rxhash_with_cache("hash", name) for name in ("org/model", "org/other"))
    assert (cached.returncode, unknown.returncode) == (2, 2)
    assert "hf://org/model" in cached.stderr
    assert COMMIT in cached.stderr
    assert "hf://" not in unknown.stderr
