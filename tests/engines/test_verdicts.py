"""What makes a match, on an engine that starts at once. test_vllm.py and test_sglang.py have the real ones."""

import itertools
import json

import pytest
import torch
from safetensors.torch import save_file
from toy_engine import ADDRESS, ToyEngine, checkpoint, found

from rxhash import FormatError, MismatchError, RxhashError, diff, digest, verify
from rxhash._engines import messages
from rxhash._engines.worker import answer


def test_every_element_of_every_parameter_counts(serve, tmp_path):
    engine = serve(weights := checkpoint())
    save_file(weights, tmp_path / "model.safetensors")
    assert verify(ADDRESS, against=tmp_path).identical
    for number, rank in enumerate(engine.ranks):
        for parameter in rank.served.parameters():
            for element in parameter.data.view(-1, 1).view(torch.uint8):
                element[0] ^= 1
                ((kind, _, detail),) = found(weights)
                assert (kind, detail.partition(";")[0]) == ("changed", f"on rank {number}")
                element[0] ^= 1
    assert [rank.builds for rank in engine.ranks] == [2, 2]  # One twin is inspected, and one is traced.


def test_every_element_of_the_reference_counts(serve):
    serve(weights := checkpoint())
    for name, tensor in weights.items():
        for element in tensor.view(-1, 1).view(torch.uint8):
            element[0] ^= 1
            assert [each[:2] for each in found(weights)] == [("changed", name)]
            element[0] ^= 1


def test_the_error_has_the_names_and_the_ranks(serve):
    serve(weights := checkpoint()).ranks[1].served.down.data.zero_()
    with pytest.raises(MismatchError, match=r"zeroed +down.weight: on rank 1") as raised:
        verify(ADDRESS, against=weights)
    assert (raised.value.names, raised.value.ranks) == (["down.weight"], [1])
    assert verify(ADDRESS, against=weights, exclude="down.*").identical


def test_a_reference_with_more_or_less(serve):
    serve(weights := checkpoint())
    one = torch.ones(2)
    more = weights | {name: one.clone() for name in ("draft.w", "a_head.w", "value.w", "rotary_emb.inv_freq")}
    assert [each[:2] for each in found(more)] == [
        ("missing", name) for name in ("a_head.w", "draft.w", "value.w")
    ]
    assert "rotary_emb.inv_freq" in verify(ADDRESS, against=more, allow="missing:*.w").unchecked
    longer = weights | {
        "embed_tokens.weight": torch.cat([weights["embed_tokens.weight"], torch.zeros(7, 4).bfloat16()])
    }
    assert found(longer) == [("missing", "embed_tokens.weight", "no rank holds 4 of its 68 elements")]
    assert {each[:2] for each in found(weights | {"router.bias": one})} == {
        ("missing", "router.bias"),
        ("unexpected", "router"),
    }
    del weights["qkv.weight"]
    assert found(weights) == [
        ("unexpected", "qkv", "on ranks 0, 1; no tensor of the reference is loaded into it")
    ]


def test_a_tied_head_must_be_a_copy(serve):
    serve(weights := checkpoint())
    embedding = weights["embed_tokens.weight"]
    for head in (embedding, embedding.clone()):
        assert found(weights | {"lm_head.weight": head}) == []
    assert [each[:2] for each in found(weights | {"lm_head.weight": -embedding})] == [
        ("changed", "lm_head.weight")
    ]


def test_what_is_computed_fails_unless_it_is_allowed_by_name(serve):
    weights = {name.replace("router.bias", "router.log"): each for name, each in checkpoint().items()}
    serve(weights)
    with pytest.raises(MismatchError, match=r"unchecked +router.log: .* computes it"):
        verify(ADDRESS, against=weights)
    accepted = verify(ADDRESS, against=weights, allow="unchecked:router.log")
    assert [(each.kind, each.name) for each in accepted.findings] == [("unchecked", "router.log")]
    for rule in ("unchecked", "unchecked:*"):
        with pytest.raises(FormatError, match="only by name"):
            verify(ADDRESS, against=weights, allow=rule)


def test_a_parameter_that_was_reworked_is_unchecked_and_one_with_other_strides_is_not(serve):
    served = serve(weights := checkpoint()).ranks[0].served
    served.gate_up.data = torch.nn.functional.pad(served.gate_up.data, (0, 4))[:, :4]
    assert found(weights) == []
    served.down.data = served.down.data.view(2, 6)
    assert [each[:2] for each in found(weights)] == [("unchecked", "down.weight")]


def test_a_wider_reference_needs_cast(serve):
    serve(master := checkpoint(dtype=torch.float32))
    assert {kind for kind, *_ in found(master)} == {"rounded"}
    assert "--cast bf16" in str(diff(master, ADDRESS))
    assert found(master, cast="bf16") == []  # The router has all of float32's bits.
    serve({name: each.bfloat16() for name, each in master.items()})
    assert [each[:2] for each in found(master, cast="bf16")] == [("widened", "router.bias")]
    verify(ADDRESS, against=master, cast="bf16", allow="widened")


def test_planning_leaves_the_servers_generator_alone(serve):
    serve(weights := checkpoint())
    before = torch.get_rng_state()
    verify(ADDRESS, against=weights)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda answers: answers[:1], "1 of its 2 ranks answered, and tp1 did not"),
        (lambda answers: [answers[0]] * 2, "tp1 did not"),
        (lambda answers: [answers[0], answers[1] | {"nonce": "0" * 32}], "an earlier request"),
        (lambda answers: [], "no rank answered"),
        (
            lambda answers: [each | {"slices": [[0, [[0, 99], [0, 1]], [], 0, "", []]]} for each in answers],
            "understands",
        ),
    ],
)
def test_answers_that_prove_nothing_are_errors(serve, spoil, message):
    engine = serve(weights := checkpoint())
    engine.ask = lambda request, ask=engine.ask: spoil(ask(request))
    with pytest.raises(RxhashError, match=message) as raised:
        verify(ADDRESS, against=weights)
    assert not isinstance(raised.value, MismatchError)


def test_an_engine_that_cannot_be_traced_says_so(serve):
    engine = serve(weights := checkpoint())
    engine.ranks[1].build = None
    with pytest.raises(RxhashError, match=r"can't trace the loader of Toy 1\.0"):
        verify(ADDRESS, against=weights)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 1},
        {"wanted": "weights"},
        {"nonce": 5},
        {"key": "1" * 64},
        {"listing": [["w", "object", [1]]]},
        {"listing": [["w", "F32", [1 << 40, 1 << 40]]]},
        {"listing": [["w", "F32", [1] * 9]]},
        {"listing": [["w" * 600, "F32", [1]]]},
        {"listing": [["w", "F32", [1]]] * 2},
        {"listing": list(itertools.repeat(0, messages.MAX_TENSORS + 1))},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_worker_refuses_a_bad_request_and_raises_nothing(change):
    rank = ToyEngine(checkpoint()).ranks[0]
    request = {"version": messages.VERSION, "wanted": "slices", "nonce": "0" * 32, "key": "0" * 64}
    request |= {"listing": [["w", "F32", [1]]]} | change
    assert "error" in json.loads(answer(rank, json.dumps(request)))
    assert rank.builds == 0


def test_what_does_not_go_with_an_engine(serve):
    serve(weights := checkpoint())
    with pytest.raises(FormatError, match="have no names"):
        digest(ADDRESS)
    for call, message in [
        (lambda: verify(ADDRESS, against=digest(weights, scheme="flat")), "only into tree"),
        (lambda: verify(ADDRESS, against=digest(weights), cast="bf16"), "no values to cast"),
        (lambda: verify(weights, against=ADDRESS), "can't be the expected side"),
        (lambda: verify(ADDRESS, against=weights, rename={"a": "b"}), "own loader"),
        (lambda: verify(ADDRESS, against=weights, include="nothing"), "matches nothing"),
        (lambda: verify(ADDRESS, against={}), "a check of nothing"),
        (lambda: verify(ADDRESS, against=weights, exclude="*"), "a check of nothing"),
        (lambda: digest([ADDRESS] * 2), "no one digest"),
        (lambda: digest(ADDRESS, scheme="flat"), "only the tree"),
    ]:
        with pytest.raises(FormatError, match=message):
            call()


def test_no_option_and_no_tie_hides_a_gap(serve):
    serve(weights := checkpoint())
    assert [each[:2] for each in found(weights | {"draft.w": weights["up.weight"]})] == [
        ("missing", "draft.w")
    ]
    assert {kind for kind, *_ in found(weights, cast="f8_e4m3")} == {"changed"}
    del weights["qkv.weight"]
    assert "qkv" in diff(weights, ADDRESS, include="down.*").unchecked


def test_one_bucket_is_checked_with_include(serve, tmp_path):
    save_file(weights := checkpoint(), tmp_path / "model.safetensors")
    serve(weights, folder=tmp_path)
    bucket = [(name, weights[name]) for name in ("qkv.weight", "scale")]
    assert found(bucket, include=["qkv.weight", "scale"]) == []
    assert found(digest(bucket), include="q*") == []
    assert {kind for kind, *_ in found(bucket)} == {"unexpected"}


def test_a_table_that_the_engine_computes_is_checked(serve):
    served = serve(weights := checkpoint()).ranks[1].served
    served.cos = torch.cat([served.cos, served.cos]).bfloat16()
    assert found(weights) == []
    served.cos.zero_()
    assert [each[:2] for each in found(weights)] == [("changed", "cos")]


def test_each_of_a_list_of_servers_is_checked(serve):
    serve(weights := checkpoint())
    serve(weights | {"scale": -weights["scale"]}, "vllm://other")
    for reference in weights, digest(weights), iter(weights.items()):
        (finding,) = diff(reference, [ADDRESS, "vllm://other"]).findings
        assert (finding.name, finding.detail) == ("scale", "in vllm://other on ranks 0, 1")
