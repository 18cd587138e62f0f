"""A real SGLang, with stand-ins for its kernels."""

import contextlib
import functools

import pytest
import torch
from real_engines import KEY, Launcher, found, python_of
from safetensors.torch import load_file
from small_models import build, saved
from support import cli

from rxhash import RxhashError, diff, verify

pytestmark = pytest.mark.engines
DOWN = "model.layers.1.mlp.down_proj.weight"


OLDER = ["sglang-0.5.12", "sglang-0.5.15"]
VERSIONS = [*OLDER, "sglang"]
NAMED = {"SGLANG_PLUGINS": "stand_ins,rxhash"}


@pytest.fixture(scope="module")
def launcher_of():
    """Each environment's launcher, which starts when it is first needed."""
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_ADMIN_API_KEY", KEY)
        yield functools.cache(lambda name: stack.enter_context(contextlib.closing(Launcher(name))))


@pytest.fixture
def launcher(launcher_of):
    return launcher_of("sglang")


def own_checker(server, action):
    return server.request("/weights_checker", {"action": action}).json()


def fault(server, *words):
    """Call a function of sglang_faults.py on every rank."""
    reply = own_checker(server, " ".join(map(str, ["fault", *words])))
    assert reply["success"], reply


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_version_over_http(launcher_of, version, ranks, tmp_path):
    first, second = (saved("llama", tmp_path / str(seed), seed) for seed in (0, 1))
    with launcher_of(version).serving(first, NAMED if ranks == 2 else {}, tp_size=ranks) as server:
        assert verify(server.address, against=first).identical
        assert [kind for kind, _, _ in found(second, server)] == ["changed"] * 21
        assert server.request("/update_weights_from_disk", {"model_path": str(second)}).status == 200
        assert verify(server.address, against=second).identical

        # Only the settings say that it listens elsewhere.
        fault(server, "state", "0.0.0.0")
        with pytest.raises(RxhashError, match="--admin-api-key"):
            found(second, server)
        fault(server, "state", "0.0.0.0", KEY, 2)
        if version in OLDER:  # These check no key if they have several tokenizer workers.
            with pytest.raises(RxhashError, match="one tokenizer worker"):
                found(second, server)
        else:
            assert found(second, server) == []
        fault(server, "state", "0.0.0.0", KEY)

        fault(server, "flip", ranks - 1, DOWN)
        ((kind, name, detail),) = found(second, server)
        assert (kind, name) == ("changed", DOWN)
        assert ranks == 1 or detail == "on rank 1"
        assert DOWN not in server.log.read_text()


@pytest.mark.parametrize("layout", ["pp_size", "dp_size"])
@pytest.mark.parametrize("version", OLDER)
def test_an_older_version_with_no_key_on_loopback(launcher_of, version, layout, tmp_path, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    with launcher_of(version).serving(saved("llama", tmp_path), admin_api_key=None, **{layout: 2}) as server:
        assert "on 2 ranks" in str(verify(server.address, against=tmp_path))
        fault(server, "flip", 1 if layout == "pp_size" else 0, DOWN)
        assert [name for _, name, _ in found(tmp_path, server)] == [DOWN]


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
        fault(server, "flip", 1, DOWN)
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
    ("version", "settings", "options", "remedy"),
    [
        *((version, {"SGLANG_PLUGINS": "stand_ins"}, {}, "Install rxhash") for version in VERSIONS),
        ("sglang", {}, {"admin_api_key": None}, "--admin-api-key"),
    ],
)
def test_a_server_that_is_not_set_up(launcher_of, version, tmp_path, settings, options, remedy):
    with launcher_of(version).serving(saved("llama", tmp_path), settings, **options) as server:
        done = cli("verify", server.address, "--against", tmp_path)
        assert (done.returncode, done.stderr.count("\n"), remedy in done.stderr) == (2, 1, True)
        # SGLang logs an action that it doesn't know, so no listing may go to it.
        assert DOWN not in server.log.read_text()
        assert server.request("/v1/models", method="GET").status == 200


IN_PROCESS = """
import os, sys, sglang_without_kernels as stand_ins
folder, ranks = sys.argv[1], int(sys.argv[2])
os.environ["SGLANG_PLUGINS"] = "stand_ins,rxhash"
stand_ins.prepare(ranks)
import rxhash, sglang
from safetensors.torch import load_file

engine = sglang.Engine(model_path=folder, load_format="dummy", tp_size=ranks, **stand_ins.SMALL)
try:
    weights = list(load_file(f"{folder}/model.safetensors").items())
    assert len(rxhash.diff(folder, engine).findings) >= len(weights)
    getattr(engine, "begin_weight_update", tuple)()
    for start in range(0, len(weights), 4):
        success, message = engine.update_weights_from_tensor(weights[start : start + 4])
        assert success, message
    getattr(engine, "end_weight_update", tuple)()
    rxhash.verify(engine, against=folder)
finally:
    engine.shutdown()
"""


@pytest.mark.parametrize(
    ("version", "name", "ranks"),
    [
        *((version, "llama", ranks) for version in VERSIONS for ranks in (1, 2)),
        ("sglang", "deepseek_v3", 1),
    ],
)
def test_an_engine_in_this_process_that_starts_with_dummy_weights(version, name, ranks, tmp_path):
    assert python_of(version, "-c", IN_PROCESS, saved(name, tmp_path), str(ranks)).wait(600) == 0
