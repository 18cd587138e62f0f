"""A real SGLang, with stand-ins for its kernels."""

import contextlib

import pytest
import torch
from real_engines import KEY, Launcher, found, python_of
from safetensors.torch import load_file
from small_models import build, saved
from support import cli

from rxhash import RxhashError, diff, verify

pytestmark = pytest.mark.engines
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(Launcher("sglang")) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_ADMIN_API_KEY", KEY)
        yield started


def own_checker(server, action, *names):
    return server.request("/weights_checker", {"action": action, "names": list(names) or None}).json()


def test_a_weight_sync(launcher, tmp_path, monkeypatch):
    first, second = (saved("llama", tmp_path / str(seed), seed) for seed in (0, 1))
    with launcher.serving(first, tp_size=2) as server:
        before = own_checker(server, "raw_checksum")
        done = cli("verify", server.address, "--against", first)
        assert (done.returncode, "on 2 ranks" in done.stdout) == (0, True)
        assert diff(before, own_checker(server, "raw_checksum")).identical

        assert [detail for *_, detail in found(second, server)] == ["on ranks 0, 1"] * 21
        assert server.request("/update_weights_from_disk", {"model_path": str(second)}).status == 200
        assert verify(server.address, against=build("llama", 1, torch.float32), cast="bf16").identical

        before = [own_checker(server, action) for action in ("raw_checksum", "checksum")]
        assert not own_checker(server, "an action that fails")["success"]
        own_checker(server, "flip", "1", DOWN)
        assert found(second, server) == [("changed", DOWN, "on rank 1")]
        for reply, action in zip(before, ("raw_checksum", "checksum"), strict=True):
            assert [each.name for each in diff(reply, own_checker(server, action)).findings] == [
                f"dp0:pp0:tp1:{DOWN}"
            ]

        assert server.request("/release_memory_occupation", {"tags": ["weights"]}).status == 200
        with pytest.raises(RxhashError, match="asleep"):
            found(second, server)
        server.request("/resume_memory_occupation", {"tags": ["weights"]})
        assert len(found(second, server)) == 1

        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "wrong-SECRET")
        done = cli("verify", server.address, "--against", second)
        assert (done.returncode, "SGLANG_ADMIN_API_KEY" in done.stderr, "SECRET" in done.stderr) == (
            2,
            True,
            False,
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {"tp_size": 2})
            for name in ("qwen2, tied, with one KV head", "qwen3_moe", "mixtral", "gpt2", "deepseek_v3")
        ),
        ("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        ("llama", {"dp_size": 2}),
        ("llama", {"pp_size": 2}),
    ],
    ids=str,
)
def test_an_architecture_on_two_ranks(launcher, name, options, tmp_path):
    with launcher.serving(saved(name, tmp_path), **options) as server:
        assert "on 2 ranks" in str(verify(server.address, against=tmp_path))
        weights = load_file(tmp_path / "model.safetensors")
        for tensor in weights.values():
            tensor.view(-1).view(torch.uint8)[-2] ^= 1
        assert {each for _, each, _ in found(weights, server)} == weights.keys()


@pytest.mark.parametrize(
    ("settings", "options", "remedy"),
    [
        ({"SGLANG_PLUGINS": "stand_ins"}, {}, "Install rxhash"),
        ({}, {"admin_api_key": None}, "--admin-api-key"),
    ],
)
def test_a_server_that_is_not_set_up(launcher, tmp_path, settings, options, remedy):
    with launcher.serving(saved("llama", tmp_path), settings, **options) as server:
        done = cli("verify", server.address, "--against", tmp_path)
        assert (done.returncode, done.stderr.count("\n"), remedy in done.stderr) == (2, 1, True)


IN_PROCESS = """
import sys, sglang_without_kernels as stand_ins
stand_ins.prepare(1)
import rxhash, sglang
engine = sglang.Engine(model_path=sys.argv[1], load_format="dummy", **stand_ins.SMALL)
assert len(rxhash.diff(sys.argv[1], engine).findings) >= 21
engine.update_weights_from_disk(sys.argv[1], load_format="auto")
rxhash.verify(engine, against=sys.argv[1])
engine.shutdown()
"""


def test_an_engine_in_this_process_that_starts_with_dummy_weights(tmp_path):
    assert python_of("sglang", "-c", IN_PROCESS, saved("llama", tmp_path)).wait(300) == 0
