"""Manifest files, and `verify`."""

import json
import os
import pickle

import pytest
from support import EXPECTED, FROZEN, SCHEMES, VECTORS, entry, kinds, raw_file, weights

from rxhash import FormatError, Manifest, MismatchError, diff, digest, verify

A = weights()


@pytest.fixture
def saved(tmp_path):
    digest(A).save(tmp_path / "m.json")
    return tmp_path / "m.json"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_round_trip(tmp_path, scheme):
    manifest = digest(VECTORS / "mixed.safetensors", scheme=scheme)
    manifest.save(tmp_path / "m.json")
    for copy in (Manifest.load(tmp_path / "m.json"), pickle.loads(pickle.dumps(manifest))):
        assert (copy, copy.tensors) == (manifest, manifest.tensors)
    assert len((tmp_path / "m.json").read_text().splitlines()) == len(manifest.tensors) + 8


def test_the_frozen_sample_opens_and_is_still_what_is_written(tmp_path):
    manifest = Manifest.load(FROZEN / "manifest-1.json")
    assert manifest.digest == EXPECTED["mixed.safetensors"]["tree"]["digest"]
    digest(VECTORS / "mixed.safetensors").save(tmp_path / "m.json")
    assert (tmp_path / "m.json").read_bytes() == (FROZEN / "manifest-1.json").read_bytes()


@pytest.mark.filterwarnings("ignore:.*unknown dtype")
def test_an_unknown_dtype_keeps_its_length(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(raw_file({"a": entry(0, 3, "NEW", [8])}, b"abc"))
    digest(tmp_path / "m.safetensors").save(tmp_path / "m.json")
    assert Manifest.load(tmp_path / "m.json").tensors["a"].nbytes == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_people_save_it(saved, encoding):
    data = json.loads(saved.read_text()) | {"note": "unknown keys are ignored"}
    for holder in (data, *data["tensors"].values()):
        holder["digest"] = holder["digest"].upper()
    path = saved.with_suffix(".txt")
    path.write_bytes(f"\n{json.dumps(data, indent=4)}\n\n".replace("\n", "\r\n").encode(encoding))
    assert verify(A, against=path).identical


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"version": 1', '"version": 2', "Upgrade rxhash"),
        ('"version": 1', '"version": true', "version"),
        ('"tree"', '"flat"', "damaged"),
        ('"tree"', "[]", "scheme"),
        ("[4, 6]", "[6, 4]", "damaged"),
        ("[4, 6]", "[-1]", "shape"),
        ("[4, 6]", f"[{2**63}, {2**63}]", "impossible size"),
        ('"a"', '"b"', "appears twice"),
        ('"a"', '"\\ud800"', "Unicode"),
        ('"digest": "', '"digest": "g', "64 hex digits"),
        ('"tensors"', '"aliases": {"x": "y"}, "tensors"', "alias 'x'"),
        ('"tensors"', '"other"', "no tensors"),
        ("rxhash-manifest", "other", "neither"),
        ("{", "[" * 100_000, "nested too deeply"),
        ("}\n}", "", "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_manifest_is_refused(saved, old, new, says):
    saved.write_text(saved.read_text().replace(old, new, 1))
    with pytest.raises(FormatError, match=f"m.json.*{says}"):
        Manifest.load(saved)


def test_a_failed_save_loses_nothing(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"m\.json"):
        digest(weights(seed=1)).save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert Manifest.load(saved) == digest(A)


def test_verify_takes_each_kind_of_expectation(saved):
    flat = digest(A, scheme="flat")
    for against in (A, saved, flat, str(flat), f" {flat}\n".upper()):
        assert verify(A, against=against).identical
        with pytest.raises(MismatchError):
            verify(A | {"b": A["b"] + 1}, against=against)
    for against in (flat.digest, "tree:abc"):
        with pytest.raises(FormatError):
            verify(A, against=against)
    with pytest.raises(FormatError, match="flat"):
        diff(saved, flat)


def test_a_mismatch_carries_its_findings():
    actual = {"a": A["a"], "b": A["b"] + 1, "d": A["c"] + 1}
    with pytest.raises(AssertionError) as caught:
        verify(actual, against=A)
    error = pickle.loads(pickle.dumps(caught.value))
    assert kinds(error.diff) == {"b": "changed", "c": "missing", "d": "unexpected"}
    assert str(error) == str(error.diff)
    with pytest.raises(TypeError, match="passed"):
        bool(error.diff)
    assert not verify(actual, against=A, allow=["changed:b", "missing", "unexpected"]).identical
    with pytest.raises(MismatchError):
        verify(actual, against=A, allow=["changed:a", "missing", "unexpected"])
    with pytest.raises(FormatError, match="not a kind"):
        verify(actual, against=A, allow="mising")


def test_no_allow_passes_a_check_of_nothing():
    with pytest.raises(MismatchError):
        verify(weights("x", seed=1), against=A, allow=["missing", "unexpected"])


def test_a_filter_applies_to_a_manifest_and_may_match_on_one_side(saved):
    assert diff(saved, {"a": A["a"], "b": A["b"]}, exclude="c").identical
    with pytest.raises(FormatError, match="matches nothing"):
        diff(saved, A, exclude="z")
