"""One step of a cookbook loop, whose results go into rxhash as they are. Any Tinker server can run it."""

import pytest
import tinker
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl.data_processing import trajectory_to_data
from tinker_cookbook.rl.types import Trajectory, Transition

import rxhash
from rxhash.parity import assert_parity, parity_errors

BOUNDS = {"max_kl": 1e-3, "max_mean": 0.03}


def datums_of(prompt, sequences):
    datums = []
    for number, each in enumerate(sequences):
        action = TokensWithLogprobs(each.tokens, each.logprobs, each.stop_reason, each.sequence_id)
        trajectory = Trajectory([Transition(prompt, action, 0.0, True)], tinker.ModelInput.empty())
        datums += trajectory_to_data(trajectory, number - 1.0)
    return datums


def without_masks(datums):
    sent = []
    for datum in datums:
        inputs = {name: data for name, data in datum.loss_fn_inputs.items() if name != "mask"}
        sent.append(tinker.Datum(datum.model_input, inputs))
    return sent


def check_a_loop(service, model):
    """Return the errors of the trainer's logprobs against the sampler's."""
    trainer = service.create_lora_training_client(model, rank=4, seed=3).result()
    sampler = trainer.save_weights_and_get_sampling_client().result()
    prompt = tinker.ModelInput.from_ints([504, 2365, 6354]).append_int(16438)
    assert rxhash.token_digest(prompt) == rxhash.token_digest([504, 2365, 6354, 16438])

    future = sampler.sample(prompt, 4, tinker.SamplingParams(max_tokens=8, seed=1))
    with pytest.raises(TypeError, match="await"):
        rxhash.digest(future)
    sample = future.result()
    datums = datums_of(prompt, sample.sequences)
    again = sampler.sample(prompt, 4, tinker.SamplingParams(max_tokens=8, seed=1)).result()
    other = sampler.sample(prompt, 4, tinker.SamplingParams(max_tokens=8, seed=99)).result()
    assert again.sequences[0].sequence_id != sample.sequences[0].sequence_id
    rxhash.verify(again, against=sample)
    rxhash.verify(datums_of(prompt, again.sequences), against=rxhash.digest(datums))
    assert not rxhash.diff(sample, other).passed
    assert not rxhash.diff(datums, datums_of(prompt, other.sequences)).passed

    sent = without_masks(datums)
    output = trainer.forward(sent, "importance_sampling").result()
    rxhash.verify(trainer.forward(sent, "importance_sampling").result(), against=output)
    errors = parity_errors(sample, output, mask=datums)
    assert errors["count"] == sum(len(each.tokens) for each in sample.sequences)
    assert parity_errors(datums, output) == parity_errors(sent, output) == errors
    assert_parity(sample, output, mask=sent, **BOUNDS)
    with pytest.raises(rxhash.MismatchError):
        assert_parity(other, output, mask=datums, **BOUNDS)

    scored = []
    for each in sample.sequences:
        whole = prompt.append(tinker.EncodedTextChunk(tokens=each.tokens))
        scored.append(sampler.compute_logprobs(whole).result())
    assert_parity(scored, output, **BOUNDS)
    assert_parity(sample, scored, mask=datums, **BOUNDS)
    assert not rxhash.diff(scored, scored[::-1]).passed

    assert_parity(datums, trainer.forward_backward(sent, "importance_sampling").result(), **BOUNDS)
    trainer.optim_step(tinker.AdamParams(learning_rate=0.3)).result()
    trained = trainer.forward(sent, "importance_sampling").result()
    assert not rxhash.diff(output, trained).passed
    with pytest.raises(rxhash.MismatchError):
        assert_parity(datums, trained, **BOUNDS)
    return errors
