"""LoRA adapters that a real vLLM or SGLang has loaded beside its weights."""

import contextlib
import copy
import json
import shutil

import pytest
import torch
from real_engines import KEYS, Launcher, found
from safetensors.torch import load_file, save_file
from small_models import adapted, build, saved

from rxhash import FormatError, MismatchError, diff, digest, verify

pytestmark = [pytest.mark.engines, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
TARGETS = {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "gate_proj", "down_proj"]}
DOWN_B = "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight"
V_A = "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight"
RUNTIME = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
VERSIONS = ["vllm-0.24", "vllm-0.29", "vllm", "vllm-newest", "sglang-0.5.12", "sglang-0.5.15", "sglang"]


class Engine:
    """The same steps for a server of either kind."""

    def __init__(self, server, ranks):
        self.server = server
        self.last = ranks - 1
        self.is_vllm = server.address.startswith("vllm")

    def _post(self, path, body):
        reply = self.server.request("/v1" * self.is_vllm + path, body)
        assert reply.status == 200, reply.data

    def load(self, name, folder):
        self._post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload(self, name):
        self._post("/unload_lora_adapter", {"lora_name": name})

    def activate(self):
        if not self.is_vllm:  # vLLM does so as it loads.
            self._post("/weights_checker", {"action": "fault activate"})

    def damage_slot(self):
        if self.is_vllm:
            layer = "model.layers.1.mlp.down_proj"
            assert self.server.call("damage_slot", f"0.{self.last}", layer, 0).status == 200
        else:
            self._post("/weights_checker", {"action": f"fault damage_slot {self.last}"})

    def found(self, reference, **options):
        return [each[:2] for each in found(reference, self.server, **options)]


@contextlib.contextmanager
def serving(version, base, ranks, slots=2, **more):
    if version.startswith("vllm"):
        settings = RUNTIME
        options = {"tensor_parallel_size": ranks, "max_loras": slots}
    else:
        settings = {"SGLANG_PLUGINS": "stand_ins,rxhash"}
        options = {"tp_size": ranks, "lora_target_modules": "all", "lora_backend": "torch_native"}
    with (
        contextlib.closing(Launcher(version)) as launcher,
        launcher.serving(base, settings, enable_lora=True, max_lora_rank=8, **options, **more) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, key in KEYS.items():
            patch.setenv(name, key)
        yield Engine(server, ranks)


def edited(source, target, tensors=lambda _: None, **settings):
    shutil.copytree(source, target)
    weights = load_file(target / "adapter_model.safetensors")
    tensors(weights)
    save_file(weights, target / "adapter_model.safetensors")
    config = target / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return target


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("version", VERSIONS)
def test_an_adapter(version, ranks, tmp_path):
    base = saved("llama", tmp_path / "base")
    policy = adapted(build("llama"), **TARGETS)
    policy.save_pretrained(own := tmp_path / "own")
    factors = load_file(own / "adapter_model.safetensors")
    moved = edited(own, tmp_path / "moved", lambda weights: weights[V_A][3, 127].add_(0.5))
    rescaled = edited(own, tmp_path / "rescaled", lora_alpha=8)
    with serving(version, base, ranks) as engine:
        assert engine.found(base) == []
        assert engine.found(base, adapter=own) == [("missing", "adapter")]

        engine.load("policy", own)
        assert engine.found(base) == engine.found(digest(base)) == [("unchecked", "adapter policy")]
        with pytest.raises(MismatchError, match="adapter policy"):
            digest(engine.server.address)
        for _ in "registered", "in a slot":
            assert engine.found(base, adapter=own) == engine.found(digest(base), adapter=own) == []
            assert engine.found(policy) == engine.found(base, adapter=policy) == []
            assert engine.found(base, adapter=moved) == [("changed", V_A)]
            assert engine.found(base, adapter=rescaled) == [
                ("changed", name) for name in sorted(factors) if "lora_B" in name
            ]
            engine.activate()
        assert len(engine.found(build("llama", 1), adapter=own)) == 21
        assert "'policy'" in str(verify(engine.server.address, against=base, adapter=own))
        narrowed = edited(own, tmp_path / "narrowed", exclude_modules=["v_proj"])
        assert ("unexpected", V_A) in engine.found(base, adapter=narrowed)

        engine.damage_slot()
        (finding,) = diff(base, engine.server.address, adapter=own).findings
        assert (finding.kind, finding.name) == ("changed", DOWN_B)
        assert f"on rank {engine.last}" in finding.detail

        # vLLM's workers keep an adapter that has been unloaded, but no request can reach it.
        engine.load("next", moved)
        assert engine.found(base, adapter=moved) == [("unchecked", "adapter policy")]
        engine.unload("policy")
        assert engine.found(base, adapter=moved) == []
        engine.unload("next")
        assert engine.found(base, adapter=moved) == [("missing", "adapter")]
        assert engine.found(base) == []


@pytest.mark.parametrize("version", ["vllm-0.29", "vllm", "sglang"])
def test_what_an_engine_drops_or_ignores_as_it_loads(version, tmp_path):
    base = saved("llama", tmp_path / "base")

    def outcome(name, expected=None, **settings):
        adapted(build("llama"), **settings).save_pretrained(tmp_path / name)
        engine.load(name, tmp_path / name)
        engine.activate()
        findings = engine.found(base, adapter=tmp_path / (expected or name))
        engine.unload(name)
        return findings

    with serving(version, base, 2) as engine:
        assert outcome("fewer", target_modules=["q_proj", "v_proj"]) == []
        assert outcome("one layer", target_modules=["q_proj", "v_proj"], layers_to_transform=[1]) == []
        more = outcome("more", "fewer", target_modules=["q_proj", "k_proj", "v_proj"])
        assert "unexpected" in {kind for kind, _ in more}
        fewer = outcome("fewer", "more", target_modules=["q_proj", "v_proj"])
        assert sum("k_proj" in name for _, name in fewer) == 4

        # SGLang skips v_proj without q_proj, and vLLM 0.35 has no slots for this model's embeddings.
        alone = outcome("alone", target_modules=["v_proj"])
        assert [kind for kind, _ in alone] == ["missing"] * (4 if version == "sglang" else 0)
        embeddings = outcome("embeddings", target_modules=["embed_tokens", "lm_head", "o_proj"])
        assert [kind for kind, _ in embeddings] == ["missing"] * (4 if version == "vllm" else 0)

        # An engine that does not read `alpha_pattern` serves another model than PEFT does.
        patterned = outcome("pattern", target_modules=["q_proj", "v_proj"], alpha_pattern={"v_proj": 3})
        assert ["v_proj.lora_B" in name for _, name in patterned] == [True] * (0 if version == "vllm" else 2)


def test_an_adapter_that_vllm_has_evicted_is_unproved(tmp_path):
    base = saved("llama", tmp_path / "base")
    adapted(build("llama"), **TARGETS).save_pretrained(tmp_path / "first")
    second = edited(tmp_path / "first", tmp_path / "second", lora_alpha=8)
    with serving("vllm", base, 1, slots=1) as engine:
        engine.load("first", tmp_path / "first")
        engine.load("second", second)
        assert engine.found(base, adapter=second) == [("unchecked", "adapter first")]


def test_a_merged_engine_against_a_peft_model(tmp_path):
    policy = adapted(build("llama"), **TARGETS)
    copy.deepcopy(policy).merge_and_unload().save_pretrained(tmp_path / "merged")
    with serving("vllm", tmp_path / "merged", 2) as engine:
        verify(engine.server.address, against=policy)
        with policy.disable_adapter(), pytest.raises(FormatError, match="disabled"):
            engine.found(policy)
        with pytest.raises(FormatError, match="LoRA factors"):
            engine.found(digest(policy))
        policy.save_pretrained(tmp_path / "own")
        without_a_wrapper = build("llama")
        without_a_wrapper.load_adapter(tmp_path / "own", adapter_kwargs={"local_files_only": True})
        assert "missing" not in {kind for kind, _ in engine.found(without_a_wrapper)}
        adapted(build("llama"), target_modules=["q_proj"]).save_pretrained(tmp_path / "other")
        engine.load("other", tmp_path / "other")
        assert engine.found(policy) == [("unchecked", "adapter other")]
        engine.unload("other")
        with torch.no_grad():
            policy.get_parameter(DOWN_B.replace("lora_B", "lora_B.default")).mul_(2)
        assert engine.found(policy) == [("changed", "model.layers.1.mlp.down_proj.weight")]


def test_a_fully_sharded_factor_of_which_a_rank_has_nothing(tmp_path):
    base = saved("llama", tmp_path / "base")
    adapted(build("llama"), **TARGETS).save_pretrained(tmp_path / "own")
    with serving("vllm", base, 2, fully_sharded_loras=True) as engine:
        engine.load("policy", tmp_path / "own")
        assert engine.found(base, adapter=tmp_path / "own") == []
