"""The objects of the real SDK and cookbook, given to digest, diff, token_digest and parity as they are."""

import dataclasses

import numpy as np
import pytest
import tinker
import torch
from fake_tinker import FakeTinker
from servers import serving
from tinker import Datum, EncodedTextChunk, ModelInput, TensorData
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl.data_processing import trajectory_to_data
from tinker_cookbook.rl.types import Trajectory, TrajectoryGroup, Transition
from tinker_loop import check_a_loop, without_masks

import rxhash
from rxhash import FormatError, MismatchError, token_digest
from rxhash.parity import assert_parity, output_fingerprint, parity_errors


def digest(value, **options):
    return rxhash.digest(value, **options).digest


def text(*tokens):
    return EncodedTextChunk(tokens=list(tokens))


def image(data):
    return tinker.types.ImageChunk(data=data, format="png", expected_tokens=3)


def datum(*chunks, **inputs):
    return Datum(ModelInput(chunks=list(chunks or [text(1, 2)])), inputs or {"weights": torch.ones(2)})


def forward(*rows, **metrics):
    outputs = [{"logprobs": TensorData(row, "float32", [len(row)])} for row in rows]
    return tinker.ForwardBackwardOutput("x", outputs, metrics)


def sample(*replies, name="a", **fields):
    sequences = []
    for tokens, logprobs in replies:
        arrays = np.array(tokens, np.int32), np.array(logprobs, np.float32)
        sequences.append(tinker.SampledSequence("stop", name, *arrays))
    return tinker.SampleResponse(sequences, **fields)


def turn(prompt, tokens, logprobs, name=None, reward=0.0, **metrics):
    action = TokensWithLogprobs(tokens, logprobs, sequence_id=name)
    return Transition(ModelInput.from_ints(prompt), action, reward, True, metrics)


def trajectory(*turns):
    return Trajectory(list(turns), ModelInput.empty())


def group(final=0.0, **options):
    return TrajectoryGroup([trajectory(turn([1], [2], [-1.0], **options))], [final], [{}])


def named(*names):
    return [trajectory_to_data(trajectory(turn([1, 2], [3], [-1.0], name)), 1.0)[0] for name in names]


def sparse(value, column):
    return TensorData([value], "float32", [2, 2], [0, 1, 1], [column])


def test_a_loop_needs_no_unpacking(store, monkeypatch):
    with serving(FakeTinker(store)) as server:
        monkeypatch.setenv("TINKER_BASE_URL", server.url)
        with tinker.ServiceClient() as service:
            assert 0 < check_a_loop(service, "model")["mean_abs"] < 0.02


DIFFERENT = {
    "a token": (datum(), datum(text(9, 2))),
    "a weight": (datum(), datum(weights=[1.0, 0.0])),
    "a key": (datum(), datum(advantages=[1.0, 1.0])),
    "an image": (datum(text(1), image(b"a")), datum(text(1), image(b"b"))),
    "an image's place": (datum(text(1), image(b"a"), text(2)), datum(text(1, 2), image(b"a"))),
    "a lone input": (ModelInput.from_ints([1]), ModelInput.from_ints([2])),
    "a sparse column": (sparse(1.0, 0), sparse(1.0, 1)),
    "a listed zero": (sparse(0.0, 0), sparse(0.0, 1)),
    "which datums share a sequence": (named("a", "b"), named("a", "a")),
    "a logprob": (forward([-1.0]), forward([-2.0])),
    "a sampled token": (sample(([1], [-1])), sample(([2], [-1]))),
    "an action": (TokensWithLogprobs([1], [-1.0]), TokensWithLogprobs([2], [-1.0])),
    "a reward": (group(), group(reward=1.0)),
    "a final reward": (group(), group(1.0)),
    "a masked turn": (group(), group(parse_error_masked=1.0)),
}
WRAPPERS = [lambda each: each, lambda each: [each], lambda each: {"batch": [each]}]


@pytest.mark.parametrize("change", DIFFERENT)
def test_all_that_changes_training_is_in_the_digest(change):
    for wrap in WRAPPERS:
        one, other = map(wrap, DIFFERENT[change])
        assert digest(one) != digest(other)
        assert not rxhash.diff(one, other).passed


def test_what_differs_in_every_run_is_no_alarm(tmp_path):
    listed = tinker.SampledSequence("stop", "b", _tokens_list=[1], _logprobs_list=[-1.0])
    used = sample(([1], [-1]), name="b", prompt_cache_hit_tokens=7)
    assert used.sequences[0].tokens == [1]
    weights = torch.eye(9)
    assert datum(weights=weights).loss_fn_inputs["weights"].sparse_col_indices
    pairs = [
        (datum(), datum(text(1), text(), text(2), weights=[1, 1])),
        (datum(weights=weights), datum(weights=weights.numpy())),
        (TensorData([1, 2], "int64"), TensorData([1, 2], "int64", [2])),
        (named("a", "b"), named("c", "d")),
        (forward([-1.0], clock=1), forward([-1.0], clock=2, more=3)),
        (sample(([1], [-1])), used),
        (sample(([1], [-1])), tinker.SampleResponse([listed])),
        (group(name="a", seconds=1.0), group(name="b", seconds=2.0)),
        ([None, -1.0], [None, -1.0]),
        ([[-1.0, -2.0], [-3.0]], [[-1.0, -2.0], [-3.0]]),
    ]
    for one, other in pairs:
        assert digest(one) == digest(other)
        rxhash.verify(other, against=one)
        rxhash.digest(one).save(tmp_path / "manifest.json")
        rxhash.verify(other, against=tmp_path / "manifest.json")


def test_the_loss_is_compared():
    assert not rxhash.diff(forward([-1.0], **{"loss:sum": 1}), forward([-1.0], **{"loss:sum": 2})).passed


def test_released_digests_stay():
    output = forward([-1.0, -2.0], clock=1)
    sampled = sample(([1, 2], [-1, -2]))
    assert digest(TensorData([1], "int64")).startswith("a6e4c15e3d88fa")
    assert digest(output).startswith("3212f6da2c96d5")
    assert digest(sampled).startswith("4f4d58745bc75a")
    assert digest(output, whole=True).startswith("5c3fa266f417a9")
    assert digest(sampled, whole=True).startswith("b781661ba2cbf0")
    assert digest([datum()], whole=True).startswith("ebc4863cff0697")
    assert digest(sparse(1.0, 0), whole=True).startswith("259bfd4dc53779")
    assert digest([None, -1.0], whole=True).startswith("3fc5b458239c2b")


def test_token_digests():
    chunked = ModelInput(chunks=[text(1), text(2, 3)])
    sampled = sample(([1, 2, 3], [-1, -1, -1]))
    for each in (chunked, [chunked], TensorData([1, 2, 3], "int64"), sampled, sampled.sequences[0]):
        assert token_digest(each) == token_digest([1, 2, 3])
    for each in (chunked.append(image(b"a")), [chunked, chunked.append_int(4)], ModelInput.empty()):
        with pytest.raises(FormatError):
            token_digest(each)
    with pytest.raises(TypeError, match="target_tokens"):
        token_digest([datum()])


def test_a_future_is_refused_everywhere():
    class Pending(tinker.APIFuture):
        result = result_async = future = None

    async def call():
        pass

    coroutine = call()
    checks = [
        rxhash.digest,
        token_digest,
        lambda each: rxhash.digest([each], whole=True),
        lambda each: rxhash.digest({"weights": torch.ones(1), "output": each}),
        lambda each: assert_parity([-1.0], each),
        lambda each: assert_parity([[-1.0]], [each]),
    ]
    for check in checks:
        for pending in (Pending(), coroutine):
            with pytest.raises(TypeError, match=r"[Aa]wait it"):
                check(pending)
    coroutine.close()


def test_a_broken_sparse_tensor_is_an_error():
    with pytest.raises(FormatError):
        rxhash.digest(sparse(1.0, 5))


TURNS = [([3, 4], [-0.5, -1.0]), ([6, 7], [0.0, -2.0])]
TRAINER = [-9.0, -0.5, -1.0, -9.0, 0.0, -2.0]


def two_turns(advantage=1.0):
    return trajectory_to_data(
        trajectory(turn([1, 2], *TURNS[0]), turn([1, 2, 3, 4, 5], *TURNS[1])), advantage
    )


@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_samples_line_up_with_a_forward_pass_over_several_turns(advantage):
    samples = [sample(each) for each in TURNS]
    for datums in (two_turns(advantage), without_masks(two_turns(advantage))):
        assert_parity(datums, forward(TRAINER))
        assert_parity(samples, datums)
        assert_parity(samples, forward(TRAINER).loss_fn_outputs, mask=datums)
        assert_parity([TokensWithLogprobs(*each) for each in TURNS], [None, *TRAINER], mask=datums)
        errors = parity_errors(samples, forward([*TRAINER[:5], -2.5]), mask=datums)
        assert (errors["worst_index"], errors["max_abs"]) == (5, 0.5)


def test_samples_of_other_tokens_fail_under_any_bound():
    (right,) = two_turns()
    late = {"target_tokens": right.loss_fn_inputs["target_tokens"], "weights": [0, 0, 1, 1, 0, 1]}
    cases = [
        (sample(*TURNS[::-1]), right),
        (sample(TURNS[0]), right),
        (sample(*TURNS, TURNS[1]), right),
        (sample(*TURNS), Datum(right.model_input, late)),
    ]
    for sampled, layout in cases:
        with pytest.raises(MismatchError):
            assert_parity(sampled, forward(TRAINER), mask=layout, atol=99)
    with pytest.raises(MismatchError):
        assert_parity(sample(([1], [-1])), sample(([2], [-1])), atol=99)
    with pytest.raises(MismatchError):
        assert_parity(right, dataclasses.replace(right, model_input=ModelInput.from_ints([9] * 6)))


def test_what_cannot_be_lined_up_is_an_error():
    both = sample(TURNS[0], prompt_logprobs_np=np.array([np.nan, -1], np.float32))
    cases = [
        (sample(TURNS[0]), forward([-0.5, -1.0])),
        (two_turns(), forward(TRAINER[1:])),
        (two_turns(), forward(TRAINER, TRAINER)),
        ([None, *TRAINER[:-1]], forward(TRAINER)),
        ([None, None, *TRAINER[1:]], forward(TRAINER)),
        (datum(target_tokens=[2, 3], weights=[1, 1]), forward([-1.0, -1.0])),
        (both, both),
        (forward(), forward()),
    ]
    for reference, actual in cases:
        with pytest.raises(FormatError):
            assert_parity(reference, actual, atol=99)


def test_an_advantage_outside_the_mask_counts():
    datums = two_turns()
    datums[0].loss_fn_inputs["advantages"] = TensorData([1.0] * 6, "float32")
    with pytest.raises(MismatchError):
        assert_parity(datums, forward(TRAINER))


def test_results_against_their_own_kind():
    assert_parity(forward([-0.5, -1.25]), [[-0.5, -1.25]])
    assert output_fingerprint(forward(TRAINER)) == output_fingerprint(TRAINER)
    assert parity_errors([None, None, -1.0], [None, None, -1.5])["worst_index"] == 2
    assert parity_errors(sample(*TURNS), sample(*TURNS, name="b"))["count"] == 4
