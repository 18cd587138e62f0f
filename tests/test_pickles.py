"""People keep results inside their checkpoints, so those that the first release pickled must keep opening."""

import pickle

import numpy as np
import pytest
from support import FROZEN, VECTORS, kinds

import rxhash


def released(name):
    return pickle.loads((FROZEN / "pickles-1" / f"{name}.pickle").read_bytes())


def test_manifests():
    manifest = rxhash.Manifest.load(FROZEN / "manifest-1.json")
    assert rxhash.verify(released("manifest"), against=manifest).identical
    assert released("tensor-digest") == next(iter(manifest.tensors.values()))
    assert released("windows") == rxhash.tokens.WindowManifest.load(FROZEN / "windows-1.json")


def test_an_adapter_report():
    old, new = released("adapter"), rxhash.lora.inspect(VECTORS / "adapter")
    assert (old.adapter_sha256, old.manifest) == (new.adapter_sha256, new.manifest)
    assert old.to_dict().items() <= new.to_dict().items()


def test_a_mismatch_and_its_diff():
    error = released("mismatch")
    assert isinstance(error, rxhash.MismatchError)
    assert isinstance(error.diff, rxhash.Diff)
    assert (error.names, kinds(error.diff)) == (
        ["a", "w", "lr"],
        {"a": "renamed", "w": "changed", "lr": "extra"},
    )
    assert str(error.diff).startswith("DIFFERENT: 1 renamed, 1 changed, 1 extra (2 tensors compared")
    facts = error.diff.to_dict()
    assert (facts["unchecked"], [each["allowed"] for each in facts["findings"]]) == (1, [True, False, False])


def test_todays_results_come_back_whole():
    with pytest.raises(rxhash.MismatchError) as caught:
        rxhash.verify({"w": np.ones(2), "f": print}, against={"w": np.arange(2.0)}, values=True)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.diff.to_dict(), str(copy.diff)) == (caught.value.diff.to_dict(), str(caught.value))
