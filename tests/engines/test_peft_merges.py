"""A PEFT model as the reference of an engine that holds its merged weights."""

import copy

import pytest
import torch
from peft import IA3Config, get_peft_model
from small_models import adapted, build
from toy_engine import ADDRESS, checkpoint, found

from rxhash import FormatError, diff, digest
from rxhash._engines.boxes import whole_box
from rxhash._engines.reference import Reference, ReferenceBox
from rxhash._hashing.options import DigestOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TIED = {"tie_word_embeddings": True}
PLAIN = {"target_modules": ["q_proj", "v_proj", "down_proj"]}


def digests(model):
    """Of each tensor, and of the right half of each matrix."""
    with Reference(DigestOptions()) as reference:
        reference.open(model)
        boxes = [ReferenceBox(name, whole_box(each.shape)) for name, each in reference.tensors.items()]
        matrices = [each for each in boxes if len(each.box) == 2]
        boxes += [
            each._replace(box=(each.box[0], (each.box[1][1] // 2, each.box[1][1]))) for each in matrices
        ]
        return reference.digests(boxes), reference.names


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {}, PLAIN),
        ("llama", {"dtype": torch.float32}, PLAIN | {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {}, PLAIN | {"use_dora": True}),
        ("llama", {"attention_bias": True}, {"target_modules": ["q_proj"], "lora_bias": True}),
        ("llama", {}, PLAIN | {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", TIED, PLAIN | {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, PLAIN | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, PLAIN | {"trainable_token_indices": [1, 5]}),
        ("qwen3_moe", {}, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_the_reference_is_pefts_own_merge(name, changes, settings):
    policy = adapted(build(name, **changes), **settings)
    before = digest(policy.state_dict())
    expected = digests(adapted(build(name, **changes), **settings).merge_and_unload())
    assert expected != digests(build(name, **changes))
    assert digests(policy) == expected
    assert digest(policy.state_dict()) == before
    assert not any(
        vars(each).get("merged_adapters") or vars(each).get("_caches") for each in policy.modules()
    )
    policy.merge_adapter()
    assert digests(policy) == expected


def toy_policy():
    model = torch.nn.Module()
    for name, tensor in checkpoint().items():
        path, _, own = name.rpartition(".")
        if path:
            layer = (
                torch.nn.Linear(*reversed(tensor.shape), bias=False)
                if tensor.ndim == 2
                else torch.nn.Module()
            )
            model.add_module(path, layer)
        setattr(model.get_submodule(path), own, torch.nn.Parameter(tensor))
    return adapted(model, target_modules=["qkv", "down"])


def test_an_engine_is_checked_against_the_merge(serve):
    policy = toy_policy()
    engine = serve(checkpoint())
    assert found(policy) == [("changed", name, "on ranks 0, 1") for name in ("down.weight", "qkv.weight")]
    engine.load(copy.deepcopy(policy).merge_and_unload().state_dict())
    assert diff(policy, ADDRESS).passed


def test_unmerging_moves_the_base_and_the_report_says_so(serve):
    policy = toy_policy()
    engine = serve(copy.deepcopy(policy).merge_and_unload().state_dict())
    for _ in range(20):
        policy.base_model.model.qkv.lora_B.default.weight.data += 0.01
        engine.load(copy.deepcopy(policy).merge_and_unload().state_dict())
        policy.merge_adapter()
        assert diff(policy, ADDRESS).passed
        policy.unmerge_adapter()
        result = diff(policy, ADDRESS)
        if not result.passed:
            break
    assert "rxhash.tap" in str(result)


def test_what_is_no_lora_is_refused():
    policy = get_peft_model(build("llama"), IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    with pytest.raises(FormatError, match=r"IA3Config.*rxhash\.tap"):
        digests(policy)
