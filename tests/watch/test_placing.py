"""Which step of a run a checkpoint is, by `verify` against the log and by `Watch.find`."""

import copy
import json
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from logs import report, verdict
from safetensors.torch import load_file, save_file
from stacks import tiny_llama
from support import FROZEN, cli

from rxhash import FormatError, MismatchError, diff, digest, verify, watch

IDS = torch.arange(8)[None]


def step(model, optimizer):
    optimizer.zero_grad()
    model(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()


def placed(source, log, **options):
    return diff(log, source, **options).to_dict()


def kinds(result):
    return {(each["kind"], each["name"]) for each in result["findings"]}


@pytest.fixture
def run(tmp_path):
    """Four steps of a model with a tied head: its watch, its log, and its weights at each step."""
    model = tiny_llama(tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters())
    states = [copy.deepcopy(model.state_dict())]
    with watch(model, optimizer, log=tmp_path / "run.jsonl") as handle, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        for number in range(1, 5):
            step(model, optimizer)
            states.append(copy.deepcopy(model.state_dict()))
            if number == 2:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}
                model.save_pretrained(tmp_path / "folder")
                torch.save(state, tmp_path / "state.pt")
                dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
                dcp.save({"model": state["model"]}, checkpoint_id=tmp_path / "dcp-model", no_dist=True)
                lightning = {"state_dict": state["model"], "optimizer_states": [state["optimizer"]]}
                torch.save(
                    lightning | {"pytorch-lightning_version": "2", "global_step": 2}, tmp_path / "a.ckpt"
                )
    return handle, tmp_path / "run.jsonl", states


def test_a_healthy_checkpoint_is_placed_at_its_step(run, tmp_path):
    handle, log, states = run
    for name in ("folder", "folder/model.safetensors", "state.pt", "dcp", "dcp-model", "a.ckpt"):
        assert verify(tmp_path / name, against=log).to_dict()["step"] == 2, name
        assert handle.find(tmp_path / name) == 2, name
    assert [placed(each, log)["step"] for each in (states[0], digest(states[3]))] == [0, 3]
    done = cli("verify", tmp_path / "folder", "--against", log, "--json")
    assert (done.returncode, json.loads(done.stdout)["step"]) == (0, 2)


def test_a_checkpoint_of_two_steps_says_which_tensors_are_from_which(run):
    handle, log, states = run
    late = sorted(name for name in states[2] if ".layers.1." in name)
    torn = states[2] | {name: states[3][name] for name in late} | {"model.norm.weight": torch.zeros(64)}
    with pytest.raises(MismatchError) as caught:
        verify(torn, against=log)
    result = caught.value.diff.to_dict()
    spans = {(each["first"], each["last"]): each["names"] for each in result["log"]["tensors"]}
    assert list(spans) == [(2, 2), (3, 3), (None, None)]
    assert (spans[3, 3], spans[None, None]) == (late, ["model.norm.weight"])
    assert (result["step"], result["log"]["nearest_step"], handle.find(torn)) == (None, 2, None)


def test_a_checkpoint_with_other_tensors_is_no_step(run):
    handle, log, states = run
    for state in states[0], states[2]:
        short = {name: each for name, each in state.items() if name != "model.norm.weight"}
        untied = state | {"lm_head.weight": states[1]["lm_head.weight"]}
        for broken in short, untied, state | {"more": torch.ones(1)}:
            assert (placed(broken, log)["passed"], handle.find(broken)) == (False, None)
    assert kinds(placed(short, log)) == {("missing", "model.norm.weight")}
    with pytest.raises(FormatError, match="whole"):
        verify(states[2], against=log, whole=True)


def test_a_checkpoint_that_states_another_step_fails(run, tmp_path):
    _, log, states = run
    for stated in 2, 3:
        (tmp_path / "folder/trainer_state.json").write_text(json.dumps({"global_step": stated}))
        result = placed(tmp_path / "folder", log)
        assert result["passed"] == (stated == 2)
    assert kinds(result) == {("extra", "trainer_state.json/global_step")}
    assert (result["findings"][0]["expected"], result["findings"][0]["actual"]) == (2, 3)
    for stated, passes in ({"step": 1}, True), ({"step": 3}, False), ({"iteration": 1}, False):
        torch.save({"model": states[2]} | stated, tmp_path / "stated.pt")
        assert placed(tmp_path / "stated.pt", log)["passed"] == passes


def test_the_stated_step_chooses_among_equal_records(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with watch(model, optimizer, log=tmp_path / "log"):
        for _ in range(3):
            optimizer.step()
    torch.save({"model": model.state_dict(), "global_step": 1}, tmp_path / "one.pt")
    assert [placed(each, tmp_path / "log")["step"] for each in (tmp_path / "one.pt", model)] == [1, 3]


@pytest.mark.parametrize("include", [None, ["*lora*", "*modules_to_save*", "*.norm.*"]])
def test_a_saved_adapter(tmp_path, include):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["model.norm"], use_dora=True)
    model = get_peft_model(tiny_llama(), config)
    optimizer = torch.optim.AdamW(model.parameters())
    log = tmp_path / "log"
    with watch(model, optimizer, log=log, include=include) as handle:
        for number in range(1, 4):
            step(model, optimizer)
            model.save_pretrained(tmp_path / str(number), save_embedding_layers=False)
        if include is None:  # The last adapter lacks this change to its base.
            model.base_model.model.lm_head.weight.data += 1
            step(model, optimizer)
            model.save_pretrained(tmp_path / "4", save_embedding_layers=False)
    assert (placed(tmp_path / "2", log)["step"], handle.find(tmp_path / "2")) == (2, 2)
    if include is None:
        assert kinds(placed(tmp_path / "4", log)) == {("missing", "base_model.model.lm_head.weight")}
        assert handle.find(tmp_path / "4") is None
    file = tmp_path / "2/adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items() if ".layers.1." not in name}
    save_file(tensors, file)
    assert (placed(tmp_path / "2", log)["passed"], handle.find(tmp_path / "2")) == (False, None)


def linear_run(log, start, stop, slope=1.0):
    model = torch.nn.Linear(2, 1)
    model.weight.data.fill_(-start)
    model.bias.requires_grad_(False).fill_(7)
    optimizer = torch.optim.SGD([model.weight], lr=1)
    with watch(model, optimizer, log=log, start=start):
        for _ in range(start, stop):
            model.weight.grad = torch.full((1, 2), slope)
            optimizer.step()
    return log


def linear_at(value):
    return {"weight": torch.full((1, 2), -float(value)), "bias": torch.full((1,), 7.0)}


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_a_resume_after_a_kill_goes_back_in_the_log(tmp_path):
    log = linear_run(tmp_path / "log", 0, 5)
    log.write_bytes(log.read_bytes()[:-30])
    linear_run(log, 2, 4, slope=0.25)
    results = [placed(linear_at(each), log) for each in (1, 2.5, 4)]
    assert [(each["step"], each["log"]["replaced"]) for each in results] == [
        (1, False),
        (4, False),
        (4, True),
    ]
    described = verdict(log)
    assert (described["passed"], described["resumed"][0]["differs_at"]) == (False, 3)


def test_one_log_is_described(tmp_path):
    log = linear_run(linear_run(tmp_path / "log", 0, 3), 2, 4)
    result = verdict(log)
    assert result["runs"] == [
        {"run": 1, "first_step": 0, "last_step": 4, "records": 5, "traced": 0}
        | {"moved": ["weight"], "unmoved": ["bias"]}
    ]
    assert (result["passed"], result["resumed"][0]["repeated"]) == (True, [2, 3])
    assert "bias" in report(log)[1]
    assert verdict(FROZEN / "watch-2.jsonl")["nan"][0]["step"] == 3


@pytest.mark.parametrize("version", [1, 3])
def test_a_resume_appends_to_a_frozen_log(tmp_path, version):
    log = tmp_path / "log"
    log.write_bytes((FROZEN / f"watch-{version}.jsonl").read_bytes())
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data.fill_(-1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with watch(model, optimizer, log=log, start=2):
        model.weight.grad = torch.ones(1, 2)
        optimizer.step()
    assert [placed({"weight": torch.full((1, 2), 1.0 - at)}, log)["step"] for at in range(4)] == [0, 1, 2, 3]
    assert verdict(log)["passed"]


def test_a_folder_whose_experts_were_taken_apart(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(
        MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=3, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    log = tmp_path / "log"
    with watch(model, optimizer, log=log) as handle:
        step(model, optimizer)
        model.save_pretrained(tmp_path / "1")
        step(model, optimizer)
    assert (placed(tmp_path / "1", log)["step"], handle.find(tmp_path / "1")) == (1, 1)
    file = tmp_path / "1/model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    expert = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    for broken in (
        tensors | {expert: -tensors[expert]},
        {name: tensors[name] for name in tensors.keys() - {expert}},
    ):
        save_file(broken, file)
        assert (placed(tmp_path / "1", log)["passed"], handle.find(tmp_path / "1")) == (False, None)


def nomic_bert():
    from transformers import NomicBertConfig, NomicBertModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    return NomicBertModel(NomicBertConfig(vocab_size=32, **sizes))


def qwen_experts():
    from transformers import Qwen3VLMoeConfig, Qwen3VLMoeModel

    text = {"vocab_size": 32, "hidden_size": 16, "moe_intermediate_size": 12, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"deepstack_visual_indexes": [], "num_position_embeddings": 4}
    return Qwen3VLMoeModel(Qwen3VLMoeConfig(text_config=text, vision_config=vision))


@pytest.mark.parametrize(("build", "word"), [(nomic_bert, "Wqkv"), (qwen_experts, "experts.down_proj")])
def test_a_folder_whose_loader_splits_or_transposes(tmp_path, build, word):
    model = build()
    log = tmp_path / "log"
    with watch(model, torch.optim.SGD(model.parameters()), log=log) as handle:
        model.save_pretrained(tmp_path / "0")
    file = tmp_path / "0/model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    name = next(name for name in tensors if word in name and tensors[name].ndim > 1)
    if build is qwen_experts:  # The published checkpoints have this layout.
        tensors[name] = tensors[name].mT.contiguous()
    save_file(tensors, file)
    assert (placed(tmp_path / "0", log)["step"], handle.find(tmp_path / "0")) == (0, 0)
    save_file(tensors | {name: tensors[name].flip(-2)}, file)
    assert (placed(tmp_path / "0", log)["passed"], handle.find(tmp_path / "0")) == (False, None)


def test_other_names_are_not_called_a_step(run):
    _, log, states = run
    state = dict(states[2])
    state["model.last.weight"] = state.pop("model.norm.weight")
    result = diff(log, state)
    assert (result.passed, result.to_dict()["step"]) == (False, None)
    assert "has the weights" not in str(result)
