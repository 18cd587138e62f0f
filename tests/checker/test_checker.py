"""`StrictWeightChecker`."""

import copy
import json
import types
import warnings

import numpy as np
import pytest
import torch
from support import FROZEN, kinds, reference_digest
from torch_support import raw_bytes, small_llama, small_net, torch_reference

from rxhash import FormatError, Manifest, StrictWeightChecker, diff, digest, verify


def test_the_result(caplog):
    model = small_llama(tie_word_embeddings=True).bfloat16()
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    result = StrictWeightChecker(model).run("checksum")
    assert list(result) == [
        "action",
        "tensor_count",
        "checksums",
        "tensor_metadata",
        "per_gpu_checksum",
        "elapsed_s",
    ]
    assert result["per_gpu_checksum"] == torch_reference("strict", tensors)
    assert (list(result["checksums"]), result["tensor_count"]) == (list(tensors), len(tensors))
    name = "model.embed_tokens.weight"
    expected = {
        "name": name,
        "shape": [101, 32],
        "dtype": "torch.bfloat16",
        "sha256": result["checksums"][name],
    }
    assert result["tensor_metadata"][name] == expected
    assert [record.levelname for record in caplog.records if record.name == "rxhash"] == ["WARNING"] * 2


@pytest.mark.parametrize("transposed", [False, True])
def test_thousands_of_tensors(transposed):
    model = torch.nn.Sequential(
        *(torch.nn.Linear(3, 2) for _ in range(600)), torch.nn.BatchNorm1d(2)
    ).bfloat16()
    model[5].weight = model[4].weight
    if transposed:
        model[7].weight.data = model[7].weight.data.T
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    checker = StrictWeightChecker(model)
    result = checker.snapshot()
    assert result["per_gpu_checksum"] == torch_reference("strict", tensors)
    described = [(name, each["shape"], each["dtype"]) for name, each in result["tensor_metadata"].items()]
    assert described == [(name, list(tensor.shape), str(tensor.dtype)) for name, tensor in tensors.items()]
    model[599].bias.data[1] += 1
    assert checker.compare()["changed"] == ["599.bias"]


def test_a_runner_is_read_anew_and_compare_keeps_the_snapshot():
    runner = types.SimpleNamespace(model=None)
    checker = StrictWeightChecker(runner)
    with pytest.raises(RuntimeError, match="no model"):
        checker.checksum()
    runner.model = small_net()
    with pytest.raises(RuntimeError, match="snapshot first"):
        checker.compare()
    with pytest.raises(ValueError, match="'nothing'"):
        checker.run("nothing")
    checker.snapshot()["checksums"].clear()
    assert checker.compare()["matched"]
    runner.model = small_net()
    runner.model[0].weight.data += 1
    runner.model[2].bias = None
    runner.model.register_buffer("new", torch.ones(1))
    for _ in range(2):
        result = checker.run("compare")
        assert [result[key] for key in ("matched", "missing", "unexpected", "changed")] == [
            False,
            ["2.bias"],
            ["new"],
            ["0.weight"],
        ]


def test_any_object_with_named_parameters():
    arrays = {"w": np.ones((2, 3), np.float32)}
    runner = types.SimpleNamespace(model=types.SimpleNamespace(named_parameters=arrays.items))
    result = StrictWeightChecker(runner).checksum()
    assert result["per_gpu_checksum"] == reference_digest("strict", arrays)
    assert result["tensor_metadata"]["w"]["dtype"] == "float32"


def test_a_model_with_no_tensors_is_an_error():
    with pytest.raises(FormatError, match="no tensors"):
        StrictWeightChecker(torch.nn.ReLU()).snapshot()


def test_a_plain_reset_changes_nothing_and_says_so():
    net = small_net()
    checker = StrictWeightChecker(net)
    with pytest.warns(UserWarning, match="proves nothing"):
        assert checker.reset_tensors()["action"] == "reset_tensors"
    assert checker.compare()["matched"]
    assert digest(net) == digest(small_net())


def test_a_reset_replaces_the_snapshot_only_if_asked_to():
    net = small_net()
    undecided = StrictWeightChecker(net)
    replacing = StrictWeightChecker(net, scramble=False)
    undecided.snapshot()
    replacing.snapshot()
    net[0].weight.data.zero_()
    with pytest.raises(RuntimeError, match=r"scramble=True.*scramble=False"):
        undecided.run("reset_tensors")
    assert undecided.compare()["changed"] == ["0.weight"]
    with warnings.catch_warnings(action="error"):
        result = replacing.run("reset_tensors")
    assert result["action"] == "reset_tensors"
    assert result["checksums"] == undecided.checksum()["checksums"]
    assert replacing.compare()["matched"]


def test_scramble_exposes_a_sync_of_the_parameters_alone():
    net = torch.nn.Linear(4, 4)
    net.register_buffer("router_bias", torch.ones(4))
    net.register_buffer("expanded", torch.arange(4).expand(3, 4))
    net.register_buffer("shared", torch.ones(2))
    net.register_buffer("view_of_shared", net.shared, persistent=False)
    net.register_buffer("inv_freq", torch.ones(2), persistent=False)
    sent = copy.deepcopy(dict(net.named_parameters()))
    checker = StrictWeightChecker(net, scramble=True)
    checker.reset_tensors()
    net.load_state_dict(sent, strict=False)
    assert checker.compare()["changed"] == ["expanded", "router_bias", "shared"]


def test_scramble_exposes_a_sync_that_never_arrives():
    net = small_net()
    for dtype in (torch.float8_e4m3fn, torch.int8, torch.bool, torch.bfloat16):
        net.register_parameter(
            f"in_{str(dtype)[6:]}", torch.nn.Parameter(torch.ones(1).to(dtype), requires_grad=False)
        )
    saved, random_state = copy.deepcopy(net.state_dict()), raw_bytes(torch.get_rng_state())
    checker = StrictWeightChecker(net, scramble=True)
    checker.snapshot()
    for _ in range(3):
        checker.reset_tensors()
        assert checker.compare()["changed"] == sorted(saved)
    assert raw_bytes(torch.get_rng_state()) == random_state
    net.load_state_dict(saved)
    assert checker.compare()["matched"]


def test_a_result_serves_as_a_manifest(tmp_path):
    model = small_llama()
    model.save_pretrained(tmp_path / "saved")
    result = StrictWeightChecker(model).checksum()
    (tmp_path / "reply.json").write_text(json.dumps(result))
    assert verify(model, against=tmp_path / "reply.json").identical
    assert set(kinds(diff(tmp_path / "saved", result)).values()) == {"unexpected"}
    assert diff(tmp_path / "saved", result, exclude="*inv_freq").identical
    result["checksums"].popitem()
    with pytest.raises(FormatError, match="damaged"):
        diff(result, model)


def test_the_frozen_result_opens():
    expected = torch_reference("strict", {"weight": torch.ones(2, 3), "bias": torch.ones(2)})
    assert Manifest.load(FROZEN / "checker-result.json").digest == expected


def test_only_empty_tensors_are_an_error():
    net = torch.nn.ParameterList([torch.ones(0)])
    with pytest.raises(FormatError, match="only empty tensors"):
        StrictWeightChecker(net).snapshot()


@pytest.mark.parametrize(
    "filters", [{"include": iter(["*.lora_*"])}, {"exclude": ["*.base_layer.*", "*.1.*"]}]
)
def test_a_lora_run_that_never_resends_its_base(filters):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(small_net(), LoraConfig(r=2, target_modules=["0", "2"]))
    before = digest(model)
    adapter = {name: tensor.clone() for name, tensor in model.state_dict().items() if ".lora_" in name}
    checker = StrictWeightChecker(model, scramble=True, **filters)
    assert checker.snapshot()["per_gpu_checksum"] == torch_reference("strict", adapter)
    checker.reset_tensors()
    assert checker.compare()["changed"] == sorted(adapter)
    model.load_state_dict(adapter, strict=False)
    assert checker.compare()["matched"]
    assert digest(model) == before


def test_filters_that_would_check_nothing():
    net = small_net()
    for filters, says in (
        ({"include": ["0.*", "lora*"]}, "matches nothing"),
        ({"exclude": "lora*"}, "matches nothing"),
        ({"exclude": "*"}, "no tensors"),
        ({"include": "*.cache"}, "no parameter to scramble"),
    ):
        with pytest.raises(FormatError, match=says):
            StrictWeightChecker(net, scramble=True, **filters).reset_tensors()
    assert digest(net) == digest(small_net())


def test_a_tied_tensor_is_picked_by_any_of_its_names():
    checker = StrictWeightChecker(small_llama(tie_word_embeddings=True), scramble=True, include="lm_head.*")
    checker.reset_tensors()
    assert checker.compare()["changed"] == ["lm_head.weight"]


@pytest.mark.parametrize(
    "tie", [lambda weight: weight, lambda weight: torch.nn.Parameter(weight.data[2:5].T)]
)
def test_an_excluded_tensor_is_not_scrambled_through_a_tie(tie):
    net = small_net()
    net[2].shared = tie(net[0].weight)
    before = net[2].shared.clone()
    checker = StrictWeightChecker(net, scramble=True, exclude="2.shared")
    with pytest.warns(UserWarning, match=r"does not scramble '0\.weight',"):
        checker.reset_tensors()
    assert torch.equal(net[2].shared, before)
    assert "0.bias" in checker.compare()["changed"]


def test_what_is_not_digested_is_named():
    net = small_net()
    net[0].absorbed = net[0].weight.T.contiguous()
    entries = {"w": np.ones(2), "scale": 0.5}
    for model, name in (
        (net, "0.absorbed"),
        (types.SimpleNamespace(named_parameters=entries.items), "scale"),
    ):
        with pytest.warns(UserWarning, match=name):
            assert StrictWeightChecker(model).checksum()["unchecked"] == [name]
    assert "unchecked" not in StrictWeightChecker(net, exclude="*.absorbed").checksum()


def test_noise_is_no_snapshot():
    net = small_net()
    state = copy.deepcopy(net.state_dict())
    checker = StrictWeightChecker(net, scramble=True)
    checker.reset_tensors()
    for synced in ({}, {name: each for name, each in state.items() if name != "0.bias"}):
        net.load_state_dict(synced, strict=False)
        with pytest.raises(RuntimeError, match=r"'0\.bias'"):
            checker.snapshot()
        assert not checker.compare()["matched"]
    net.load_state_dict({name: each + 1 for name, each in state.items()})
    checker.snapshot()
    assert checker.compare()["matched"]


def test_scramble_is_no_text():
    with pytest.raises(TypeError):
        StrictWeightChecker(small_net(), scramble="false")
