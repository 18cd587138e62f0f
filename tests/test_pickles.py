"""People keep results inside their checkpoints, so those that a release pickled must keep opening."""

import json
import pickle

import numpy as np
import pytest
from frozen_results import results
from support import FROZEN, VECTORS, kinds

import rxhash
from rxhash._diff.findings import CAUSE_NAMES, KINDS

SHOWN = json.loads((FROZEN / "results-2.json").read_text())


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


def test_the_second_release_left_a_sample_of_each_kind_and_cause():
    findings = [each for shown in SHOWN.values() for each in shown["json"].get("findings", ())]
    assert {each["kind"] for each in findings} == set(KINDS) - {"setting"}
    assert {each["cause"] for each in findings} == {None, *CAUSE_NAMES}


@pytest.mark.parametrize("name", SHOWN)
def test_a_result_of_the_second_release_opens_as_it_was(name):
    result = pickle.loads((FROZEN / "results-2.pickle").read_bytes())[name]
    for each in result, pickle.loads(pickle.dumps(result)):
        assert each.to_dict() == SHOWN[name]["json"]
        assert str(each) == SHOWN[name]["report"]


def comparable(facts):
    """Each signature has a new key, and the last digits of a norm depend on the CPU."""
    facts = json.loads(json.dumps(facts), parse_float=lambda text: f"{float(text):.4g}")
    facts.get("signature", {}).pop("key", None)
    # A finding now also says where, in a key of its own and at the end of its words.
    for each in facts.get("findings", ()):
        if each["kind"] == "changed" and not each["cause"]:
            each.update(where=None, detail=None)
        else:
            each.pop("where", None)
    return facts


def test_the_same_inputs_give_the_json_of_the_second_release(tmp_path):
    today = results(tmp_path)
    # Training state is no longer read, so it is named as a file and not by its keys.
    assert today.pop("files").unchecked == ["trainer_state.json", "README.md"]
    # A GGUF file's settings and tokenizer are now compared with the folder's.
    compared = SHOWN["converted"]["json"] | {"unchecked": 0, "unchecked_names": []}
    assert comparable(today.pop("converted").to_dict()) == comparable(compared)
    for name, result in today.items():
        assert comparable(result.to_dict()) == comparable(SHOWN[name]["json"]), name
