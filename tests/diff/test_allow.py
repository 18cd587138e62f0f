"""One `allow` accepts one difference, and a name that only one side ties is never passed over."""

import json

import numpy as np
import pytest
import torch
from signing_support import Signed
from support import kinds, save, weights

from rxhash import MismatchError, diff, digest, verify
from rxhash._diff import not_finite

W, V = weights("w", "v", shape=(8, 8)).values()


def passes(actual, allow, expected=None):
    return diff(expected or {"w": W, "v": V}, {"v": V} | actual, allow=allow).passed


def test_a_new_name_and_a_new_dtype_are_two_differences():
    actual = {"_orig_mod.w": W.astype(np.float16)}
    assert not passes(actual, "rounded")
    assert not passes(actual, "renamed")
    assert passes(actual, ["rounded", "renamed"])
    with pytest.raises(MismatchError) as caught:
        verify(actual, against={"w": W})
    assert caught.value.names == ["w"]


def test_a_cause_does_not_accept_the_cast_that_came_with_it():
    actual = {"w": W[:4].astype(np.float16)}
    assert not passes(actual, "sliced")
    assert not passes(actual, "rounded")
    assert passes(actual, ["sliced", "rounded"])


def test_a_renamed_quantised_weight_needs_both_rules():
    scale = np.abs(W).max(1, keepdims=True) / 127
    stored = {
        "model.l.weight": np.rint(W / scale).astype(np.int8),
        "model.l.weight_scale": scale,
        "model.v": V,
    }
    expected = {"l.weight": W, "v": V}
    assert not diff(expected, stored, allow=["quantized", "renamed:v"]).passed
    assert diff(expected, stored, allow=["quantized", "renamed"]).passed


@pytest.mark.parametrize("new", [torch.bfloat16, torch.float32])
def test_rounded_accepts_no_detour(new):
    ruined = torch.tensor(W).to(torch.float8_e5m2).to(new)
    assert not passes({"w": ruined}, "rounded")
    assert "--allow" not in str(diff({"w": W}, {"w": ruined}))


def test_a_detour_that_is_meant_is_accepted_with_cast():
    back = torch.tensor(W).bfloat16().float()
    assert verify({"w": back}, against={"w": W}, cast="bf16", allow="widened").passed


@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
def test_only_nan_accepts_a_nan_however_much_has_changed(monkeypatch, flaw, values):
    monkeypatch.setattr(not_finite, "LEAST", 0)
    before = weights(*"abcdefgh")
    after = {name: each * each for name, each in before.items()}
    assert diff(before, after, allow="changed", values=values).passed
    after["h"][1, 1] = flaw
    result = diff(before, after, allow="changed", values=values)
    assert [each["name"] for each in result.to_dict()["findings"] if not each["allowed"]] == ["h"]
    assert not diff(before, after, allow="nan", values=values).passed
    assert diff(before, after, allow=["changed", "nan:h"], values=values).passed


def test_nan_alone_accepts_a_tensor_in_which_nothing_else_differs():
    holed = W.copy()
    holed[0, 0] = np.nan
    assert passes({"w": holed}, "nan")
    moved = W.copy()
    moved[0, 1] = np.nan
    assert not passes({"w": moved}, "changed", {"w": holed, "v": V})
    assert passes({"w": holed * holed}, "changed", {"w": holed, "v": V})


def test_a_nan_is_not_accepted_as_another_kind():
    nan = W * np.float32("nan")
    assert not passes({"w": W, "u": nan}, "unexpected")
    assert passes({"w": W, "u": nan}, ["unexpected", "nan"])
    assert not diff({"w": W, "lr": 1.0}, {"w": W, "lr": float("nan")}, allow="extra").passed
    ours, theirs = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    theirs.load_state_dict(ours.state_dict())
    ours.register_buffer("table", torch.ones(2), persistent=False)
    theirs.register_buffer("table", torch.ones(2) / 0, persistent=False)
    assert not diff(ours, theirs, allow="buffer").passed


def test_values_that_cannot_be_read_may_hold_a_nan():
    manifest = digest({"w": W * W, "steps": np.arange(3)})
    expected = {"w": W, "steps": np.arange(1, 4)}
    assert not diff(expected, manifest, allow="changed").passed
    assert diff(expected, manifest, allow=["changed", "nan:w"]).passed


def test_a_shared_layer_that_is_used_less_often_is_a_difference():
    block = torch.nn.Linear(4, 4)
    five, two, one = (digest(torch.nn.Sequential(*[block] * count)) for count in (5, 2, 1))
    assert set(kinds(diff(five, two)).values()) == {"missing"}
    assert len(diff(two, five).findings) == 6
    # Most files keep one name of a tied tensor, so a side with no ties at all may just have left them out.
    assert diff(two, one).unchecked == diff(one, two).unchecked == ["1.bias", "1.weight"]


@pytest.mark.parametrize(
    ("config", "is_named"),
    [
        ({"tie_word_embeddings": True}, False),
        ({"model_type": "gpt2"}, False),
        ({"model_type": "llama", "tie_word_embeddings": False}, True),
        ({}, True),
    ],
)
def test_a_tie_that_the_config_declares_needs_no_remark(tmp_path, config, is_named):
    save(tmp_path / "model.safetensors", {"embed_tokens.weight": W})
    (tmp_path / "config.json").write_text(json.dumps(config))
    state = dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), torch.tensor(W))
    for folder in tmp_path, digest(tmp_path):
        assert ("lm_head.weight" in verify(state, against=folder).unchecked) == is_named


def test_a_tie_that_the_class_declares_needs_no_remark():
    class Tied(torch.nn.Module):
        _tied_weights_keys = ("out",)

    module = Tied()
    module.first = module.out = module.more = torch.nn.Parameter(torch.tensor(W))
    assert verify(module, against={"first": W}).unchecked == ["more"]


def test_a_signature_refuses_an_added_tied_name(tmp_path):
    signed = Signed(tmp_path)
    state = {name: torch.tensor(each) for name, each in weights("a", "b", "c", "d").items()}
    state["lm_head.weight"] = state["a"]
    torch.save(state, signed.source / "pytorch_model.bin")
    (signed.source / "model.safetensors").unlink()
    for source in signed.source, signed.source / "pytorch_model.bin", state:
        assert kinds(signed.failure(source).diff)["lm_head.weight"] == "unexpected"


def test_a_model_is_not_silently_compared_with_its_own_memory():
    model = torch.nn.Linear(4, 4)
    before = model.state_dict()
    model.weight.data += 1
    for source in model, model.state_dict():
        with pytest.warns(UserWarning, match="no snapshot"):
            verify(source, against=before)
    verify(model, against={name: each.clone() for name, each in before.items()})


def test_changed_accepts_no_new_dtype_or_shape():
    assert not passes({"w": (W * V).astype(np.float16)}, "changed")
    assert passes({"w": (W * V).astype(np.float16)}, ["changed", "rounded"])
    assert not passes({"w": (W * V)[:3]}, "changed")
    assert not passes({"w": (W * V)[:3]}, "reshaped")
    assert passes({"w": (W * V)[:3]}, ["changed", "reshaped"])
    assert not passes({"w": np.zeros((8, 8), np.int8)}, "zeroed")


def test_cast_does_not_hide_an_overflow():
    expected = {"w": np.float32([70_000, 1]), "mask": np.float32([-np.inf, 0])}
    actual = {"w": np.float16([np.inf, 1]), "mask": np.float16([-np.inf, 0])}
    assert kinds(diff(expected, actual, cast="f16")) == {"w": "changed"}
    assert not diff(expected, actual, cast="f16", allow="changed").passed
    assert diff(expected, actual, cast="f16", allow="nan:w").passed


def test_each_name_of_a_missing_tensor_needs_its_rule():
    expected = dict.fromkeys(("e", "h"), torch.tensor(W)) | {"v": V}
    assert not passes({}, "missing:e", expected)
    assert passes({}, ["missing:e", "missing:h"], expected)


def test_a_head_that_a_folder_ties_is_compared_with_its_embedding(tmp_path):
    save(tmp_path / "model.safetensors", {"embed_tokens.weight": W, "v": V})
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    state = {"embed_tokens.weight": W, "v": V}
    assert diff(tmp_path, state | {"lm_head.weight": W.copy()}).identical
    assert diff({"lm_head.weight": W, "v": V}, tmp_path).identical
    assert kinds(diff(tmp_path, state | {"lm_head.weight": W * V})) == {"lm_head.weight": "changed"}
    for head, is_right in (W, True), (V, False):
        scale = np.abs(head).max(1, keepdims=True) / 127
        stored = {"lm_head.weight": np.rint(head / scale).astype(np.int8), "lm_head.weight_scale": scale}
        assert diff(tmp_path, state | stored, allow="quantized").passed == is_right
    assert (
        "lm_head.weight"
        in verify(state | {"lm_head.weight": V}, against=tmp_path, exclude="embed*").unchecked
    )
