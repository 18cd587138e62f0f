"""`TrainerCallback(sync=True)` in TRL's real GRPOTrainer, with a real vLLM."""

import contextlib

import pytest
import torch
import transformers
from real_engines import Launcher
from recipes.manual_recipes import DROPPED
from recipes.running import outcomes_of
from small_models import build, saved

from rxhash import RxhashError
from rxhash.callbacks import TrainerCallback


def check_cases(outcomes, extra_passes):
    """Three syncs walk TRL's stream once each. Only the first walks it more often."""
    for case in "float32", "bf16", "lora":
        assert outcomes[case] == {"steps": 3, "passes": 3 + extra_passes}
    for case in "dropped", "lora, dropped":
        assert outcomes[case] == {"step": 2, "findings": [["changed", DROPPED]]}
    for case in "nothing sent", "forgotten":
        assert outcomes[case]["step"] == 2
        assert ["changed", DROPPED] in outcomes[case]["findings"]


@pytest.mark.engines
def test_a_colocated_engine(tmp_path):
    saved("llama", tmp_path / "model")
    (outcomes,) = outcomes_of("trl", tmp_path, "faults")
    check_cases(outcomes, extra_passes=1)


@pytest.mark.engines
def test_latent_attention_goes_stale_and_a_router_bias_does_not(tmp_path):
    """TRL has nothing derived again. It never sends the bias, which the engine keeps in float32."""
    saved("deepseek_v3", tmp_path / "model", dtype=torch.float32)
    (outcomes,) = outcomes_of("trl", tmp_path, "dtypes")
    stale = [["changed", f"model.layers.{layer}.self_attn.kv_b_proj.weight"] for layer in (0, 1)]
    assert outcomes["float32"] == outcomes["bf16"] == {"step": 1, "findings": stale}


@pytest.mark.engines
@pytest.mark.parametrize("stack", ["fsdp1", "fsdp2", "zero3"])
def test_a_sharded_trainer(stack, tmp_path):
    saved("qwen3", tmp_path / "model")  # vLLM builds a Llama through transformers, which fails under ZeRO-3.
    for outcomes in outcomes_of("trl", tmp_path, stack, ranks=2):
        if stack == "fsdp1":
            unsent = [name for _, name in outcomes["as it is"]["findings"]]
            assert unsent == ["lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]
        assert outcomes["float32"] == {"steps": 3, "passes": 4}
        assert outcomes["dropped"] == {"step": 2, "findings": [["changed", DROPPED]]}


@pytest.mark.engines
def test_an_engine_that_two_ranks_share(tmp_path):
    saved("llama", tmp_path / "model")
    first, second = outcomes_of("trl", tmp_path, "faults", ranks=2)
    check_cases(first, extra_passes=1)
    assert second == first


@pytest.mark.engines
def test_a_server_that_one_of_two_ranks_updates(tmp_path):
    model = saved("llama", tmp_path / "model")
    with (
        contextlib.closing(Launcher("vllm")) as launcher,
        launcher.serving(model, {"VLLM_SERVER_DEV_MODE": "1"}, api_key=None) as server,
    ):
        first, second = outcomes_of("trl", tmp_path, "faults", server.url, ranks=2)
    check_cases(first, extra_passes=2)  # TRL lists the stream for itself too.
    assert second == first


def test_a_trainer_with_no_engine_is_refused_before_its_first_step(tmp_path):
    args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    rows = [{"input_ids": [3, 4], "labels": [3, 4]}] * 8
    trainer = transformers.Trainer(
        build("llama"), args, train_dataset=rows, callbacks=[TrainerCallback(sync=True)]
    )
    with pytest.raises(RxhashError, match="use_vllm=True"):
        trainer.train()
    assert trainer.state.global_step == 0
