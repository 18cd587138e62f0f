"""The Hugging Face cache, with no hub to ask."""

import hashlib
import socket

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.numpy import save
from support import python

from rxhash import FormatError, digest, verify

COMMIT = "0123456789" * 4
WEIGHTS = {"w": np.arange(6, dtype=np.float32)}
CONFIG = b'{"rope_theta": 10000}'
FILES = {"model.safetensors": save(WEIGHTS), "config.json": CONFIG}
HASHES = {
    "model.safetensors": hashlib.sha256(FILES["model.safetensors"]).hexdigest(),
    "config.json": hashlib.sha1(b"blob %d\0%s" % (len(CONFIG), CONFIG)).hexdigest(),
}


@pytest.fixture
def snapshot(tmp_path):
    repository = tmp_path / "models--org--model"
    folder = repository / "snapshots" / COMMIT
    for each in (folder, repository / "refs", repository / "blobs"):
        each.mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for name, content in FILES.items():
        (repository / "blobs" / HASHES[name]).write_bytes(content)
        (folder / name).symlink_to(f"../../blobs/{HASHES[name]}")
    return folder


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def keep_listing(snapshot):
    entries = {
        "config.json": TreeCacheEntry(len(CONFIG), HASHES["config.json"]),
        "model.safetensors": TreeCacheEntry(1, "c" * 40, HASHES["model.safetensors"], 1),
    }
    write_tree_cache(str(snapshot.parent.parent), COMMIT, entries)


@pytest.fixture
def rxhash_with_cache(tmp_path, snapshot):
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
    assert "hf://org/other" in unknown.stderr


@pytest.mark.parametrize(
    ("path", "has_hint"),
    [("org/other-0.5B", True), ("other", False), ("./other", False), ("out/m.pt", False)],
)
def test_only_what_may_be_an_id_gets_a_hint(offline, path, has_hint):
    with pytest.raises(FileNotFoundError) as caught:
        verify(WEIGHTS, against=path)
    assert ("hf://" in str(caught.value)) == has_hint


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("has_listing", [True, False])
def test_a_damaged_cache_does_not_verify_against_itself(offline, snapshot, name, has_listing):
    if has_listing:
        keep_listing(snapshot)
    assert verify(snapshot, against="hf://org/model").identical
    (snapshot / name).write_bytes(FILES[name][:-2] + b"1}")
    with pytest.raises(FormatError, match=name):
        verify(snapshot, against="hf://org/model")


def test_a_cache_without_links_needs_the_hubs_listing(offline, snapshot):
    for name, content in FILES.items():
        (snapshot / name).unlink()
        (snapshot / name).write_bytes(content)
    with pytest.raises(FormatError):
        digest("hf://org/model")
    keep_listing(snapshot)
    assert digest("hf://org/model") == digest(WEIGHTS)


def test_a_cache_that_has_lost_a_listed_file_does_not_verify_against_itself(offline, snapshot):
    keep_listing(snapshot)
    (snapshot / "config.json").unlink()
    with pytest.raises(FormatError, match=r"config\.json"):
        verify(snapshot, against="hf://org/model", whole=True)
