"""A real vLLM, with stand-ins for its kernels."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import small_models
import torch
from real_engines import ENVIRONMENTS, KEY, STAND_INS, Launcher, found, python_of
from safetensors.torch import load_file
from small_models import build, saved
from support import ROOT, cli

from rxhash import RxhashError, diff, digest, verify

pytestmark = pytest.mark.engines
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(Launcher("vllm")) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        yield started


def test_a_weight_sync(launcher, tmp_path, monkeypatch):
    first, second = (saved("llama", tmp_path / str(seed), seed) for seed in (0, 1))
    with launcher.serving(first, DEV_MODE, tensor_parallel_size=2, load_format="auto") as server:
        generators, before = (
            server.call("random_state").json(),
            server.request("/weight_checker", {"action": "checksum"}).json(),
        )
        done = cli("verify", server.address, "--against", first)
        assert (done.returncode, "on 2 ranks" in done.stdout) == (0, True)
        assert server.call("random_state").json() == generators
        assert diff(before, server.request("/weight_checker", {"action": "checksum"}).json()).identical

        # The update has not arrived, then reaches one rank, and then both.
        assert [detail for *_, detail in found(second, server)] == ["on ranks 0, 1"] * 21
        server.call("update_from", "0.0", second)
        assert [detail for *_, detail in found(second, server)] == ["on rank 1"] * 21
        changed = diff(before, server.request("/weight_checker", {"action": "checksum"}).json()).findings
        assert {finding.name.split(":")[3] for finding in changed} == {"tp0"}
        server.call("update_from", "0.1", second)
        assert verify(server.address, against=build("llama", 1, torch.float32), cast="bf16").identical

        server.call("flip", "0.1", DOWN, 77)
        done = cli("verify", server.address, "--against", second)
        assert (done.returncode, f"changed     {DOWN}: on rank 1\n" in done.stdout) == (1, True)

        # A paused engine is checked, and one whose weights sleep is not.
        server.request("/pause")
        assert len(found(second, server)) == 1
        server.request("/resume")
        server.request("/sleep?level=1")
        with pytest.raises(RxhashError, match="asleep"):
            found(second, server)
        server.request("/wake_up?tags=weights")
        assert len(found(second, server)) == 1

        for key in ("", "wrong-SECRET"):
            monkeypatch.setenv("VLLM_API_KEY", key)
            done = cli("verify", server.address, "--against", second)
            assert (done.returncode, "VLLM_API_KEY" in done.stderr, "SECRET" in done.stderr) == (
                2,
                True,
                False,
            )
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        assert server.request("/v1/rxhash", {"version": 1, "listing": "import os"}).status == 400
        assert "error" in str(server.call("rxhash_answer", "{}").json())

        # After a failed call, the second rank's replies lag behind. Its earlier "equal" must not count.
        for failing in ("0.0", "all"):
            server.call("flip", "0.1", DOWN, 77)
            assert found(second, server) == []
            assert server.call("fail", failing).status != 200
            server.call("flip", "0.1", DOWN, 77)
            assert found(second, server) == [("changed", DOWN, "on rank 1")]


@pytest.mark.parametrize("name", small_models.CONFIGS)
def test_an_architecture_on_two_ranks(launcher, name, tmp_path):
    with launcher.serving(saved(name, tmp_path), tensor_parallel_size=2) as server:
        assert found(tmp_path, server) == []
        assert found(build(name), server) == []
        weights = load_file(tmp_path / "model.safetensors")
        for tensor in weights.values():
            tensor.view(-1).view(torch.uint8)[-2] ^= 1
        assert {each for _, each, _ in found(weights, server)} == weights.keys()


@pytest.mark.parametrize(
    ("name", "options", "rank", "parameter", "detail"),
    [
        ("qwen2, tied, with one KV head", {"pipeline_parallel_size": 2}, "0.1", DOWN, "on rank 1"),
        (
            "llama",
            {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
            "0.3",
            DOWN,
            "on rank 3 (pp1 tp1)",
        ),
        ("llama", {"data_parallel_size": 2, "api_server_count": 1}, "1.0", DOWN, "on rank 1"),
        ("llama", {"dtype": "float32"}, "0.0", DOWN, "on rank 0"),
        ("llama", {"enable_lora": True}, "0.0", DOWN.replace(".weight", ".base_layer.weight"), "on rank 0"),
        (
            "qwen3_moe",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True},
            "0.1",
            "model.layers.0.mlp.experts.routed_experts.w2_weight",
            "on rank 1",
        ),
    ],
    ids=["PP", "PP and TP", "DP", "float32", "LoRA enabled", "EP"],
)
def test_a_layout_of_ranks(launcher, tmp_path, name, options, rank, parameter, detail):
    with launcher.serving(saved(name, tmp_path), DEV_MODE, **options) as server:
        assert found(tmp_path, server) == []
        assert server.call("flip", rank, parameter).status == 200
        expected = "model.layers.0.mlp.experts.2.down_proj.weight" if "experts" in parameter else DOWN
        assert found(tmp_path, server) == [("changed", expected, detail)]


@pytest.mark.parametrize("form", ["block", "channel"])
def test_fp8(launcher, form, tmp_path):
    with launcher.serving(small_models.saved_in_fp8(form, tmp_path), tensor_parallel_size=2) as server:
        assert found(tmp_path, server) == []
        weights = load_file(tmp_path / "model.safetensors")
        name = next(name for name in weights if "k_proj.weight_scale" in name)
        weights[name] *= 2
        assert [each[:2] for each in found(weights, server)] == [("changed", name)]


def test_dummy_weights_and_another_model(launcher, tmp_path):
    with launcher.serving(saved("llama", tmp_path), load_format="dummy") as server:
        assert sum(kind == "changed" for kind, *_ in found(tmp_path, server)) >= 21
        weights = load_file(tmp_path / "model.safetensors")
        del weights["model.layers.0.self_attn.k_proj.weight"]
        assert ("unexpected", "model.layers.0.self_attn.qkv_proj.weight") in [
            each[:2] for each in found(weights, server, include="*k_proj*")
        ]
        assert {kind for kind, *_ in found(build("gpt2"), server)} >= {"missing", "unexpected"}
        assert server.request("/health", method="GET").status == 200


def test_the_route_is_there_only_if_it_is_asked_for(launcher, tmp_path):
    with launcher.serving(saved("llama", tmp_path), {"VLLM_PLUGINS": "stand_ins"}) as server:
        done = cli("verify", server.address, "--against", tmp_path)
        assert (done.returncode, done.stderr.count("\n"), "VLLM_PLUGINS" in done.stderr) == (2, 1, True)


def test_a_sharded_trainer(launcher, tmp_path):
    with launcher.serving(saved("qwen3_moe", tmp_path / "model"), tensor_parallel_size=2) as server:
        script = Path(__file__).with_name("sharded_trainer.py")
        ranks = [
            subprocess.Popen([sys.executable, script, str(rank), tmp_path, server.address])
            for rank in range(2)
        ]
        try:
            assert [each.wait(200) for each in ranks] == [0, 0]
        finally:
            for each in ranks:
                each.kill()


def test_the_example():
    server = [ENVIRONMENTS / "vllm/bin/python", STAND_INS / "vllm_without_kernels.py"]
    example = python_of("vllm", ROOT / "examples" / "engine_sync.py", *server, stdout=subprocess.PIPE)
    output, _ = example.communicate(timeout=400)
    assert example.returncode == 0
    assert [line.partition(":")[0] for line in output.splitlines() if line.startswith(("IDE", "DIF"))] == [
        "IDENTICAL",
        "DIFFERENT",
        "IDENTICAL",
    ]


# Each version that a framework pins, and the newest.


@pytest.fixture(scope="module", params=["vllm-0.24", "vllm-0.29", "vllm", "vllm-newest"])
def environment(request):
    return request.param


@pytest.fixture(scope="module")
def each_launcher(environment):
    with contextlib.closing(Launcher(environment)) as started:
        yield started


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_version(each_launcher, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    first, second = (saved("qwen3_moe", tmp_path / str(seed), seed) for seed in (0, 1))
    repacked = "model.layers.0.self_attn.o_proj"
    settings = DEV_MODE | {"REPACKED_LAYER": repacked}
    with each_launcher.serving(first, settings, tensor_parallel_size=ranks, root_path="/v") as server:
        assert found(first, server) == []
        assert len(found(second, server)) == 45
        assert found(digest(first), server) == []

        # This is the layerwise reload.
        assert server.call("update_from", "all", second).status == 200
        assert found(second, server) == []
        assert found(digest(second), server) == []
        assert len(found(digest(first), server)) == 45
        assert digest(server.address).tensors == digest(second).tensors

        # The bytes are now the checkpoint's, which are not those that the kernel needs.
        last = f"0.{ranks - 1}"
        assert server.call("load_without_processing", last, second, f"{repacked}.weight").status == 200
        (finding,) = diff(second, server.address).findings
        assert (finding.name, f"on rank {ranks - 1}" in finding.detail) == (f"{repacked}.weight", True)

        # Under this root path, the older versions' own guard lets every request through.
        for key in ("", "wrong"):
            assert server.request("/v1/rxhash", {}, key=key).status == 401
        assert server.request("/v1/rxhash", {}).status == 400

        # A rank that can't be checked leaves no other waiting, and the server goes on.
        server.call("lose_an_internal", last)
        for reference in (build("llama"), digest(build("llama"))):
            with pytest.raises(RxhashError, match="initialize_model"):
                diff(reference, server.address)
        assert server.request("/health", method="GET").status == 200
        assert server.call("random_state").status == 200


def test_without_a_key_the_route_answers_only_on_loopback(each_launcher, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    options = {"api_key": None, "middleware": "faults.restate_settings"}
    with each_launcher.serving(saved("llama", tmp_path), **options) as server:
        assert found(tmp_path, server) == []
        for host in (None, "", "0.0.0.0", "::", "192.0.2.7", "localhost.example"):
            server.request("/settings", {"host": host})
            assert server.request("/v1/rxhash", {}).status == 403
        done = cli("verify", server.address, "--against", tmp_path)
        assert (done.returncode, done.stderr.count("\n"), "--api-key" in done.stderr) == (2, 1, True)
        for settings in ({"host": "localhost"}, {"host": "::1"}, {"host": None, "uds": "vllm.sock"}):
            server.request("/settings", settings)
            assert found(tmp_path, server) == []

        server.request("/settings", {"uds": None, "api_key": ["another", KEY]})
        assert server.request("/v1/rxhash", {}, key="").status == 401
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        assert found(tmp_path, server) == []


def run_ranks(environment, case, folder, count=1):
    """Runs a function of vllm_in_process.py in that many processes."""
    for seed in (0, 1):
        saved("qwen3_moe", folder / str(seed), seed)
    script = STAND_INS / "vllm_in_process.py"
    ranks = [python_of(environment, script, case, folder, str(rank), str(count)) for rank in range(count)]
    try:
        return [each.wait(400) for each in ranks]
    finally:
        for each in ranks:
            each.kill()


def test_engines_in_this_process(environment, tmp_path):
    assert run_ranks(environment, "objects", tmp_path) == [0]


def test_an_external_launcher(environment, tmp_path):
    assert run_ranks(environment, "launched", tmp_path, 2) == [0, 0]


def test_two_launched_engines_in_one_world(tmp_path):
    assert run_ranks("vllm", "launched", tmp_path, 4) == [0] * 4


def test_installing_rxhash_changes_nothing(tmp_path):
    assert run_ranks("vllm", "unnamed", tmp_path) == [0]
