"""A real SGLang, with stand-ins for its kernels."""

import contextlib
import functools

import pytest
import torch
from real_engines import KEY, Launcher, found, python_of
from safetensors.torch import load_file
from small_models import build, saved
from support import cli

from rxhash import RxhashError, diff, digest, verify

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
        update(server, second)
        assert verify(server.address, against=second).identical
        assert verify(server.address, against=digest(second)).identical
        assert len(found(digest(first), server)) == 21
        assert diff(second, digest(server.address), tensors_only=True).identical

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


@pytest.mark.parametrize("version", OLDER)
def test_a_key_that_guards_only_rxhash(launcher_of, version, tmp_path, monkeypatch):
    own = {"RXHASH_API_KEY": "another"}
    with launcher_of(version).serving(saved("llama", tmp_path), own, admin_api_key=None) as server:
        fault(server, "state", "0.0.0.0")
        with pytest.raises(RxhashError, match="refused the key"):
            found(tmp_path, server)
        monkeypatch.setenv("RXHASH_API_KEY", "another")
        assert found(tmp_path, server) == []


@pytest.mark.parametrize("layout", ["pp_size", "dp_size"])
@pytest.mark.parametrize("version", OLDER)
def test_an_older_version_with_no_key_on_loopback(launcher_of, version, layout, tmp_path, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    with launcher_of(version).serving(saved("llama", tmp_path), admin_api_key=None, **{layout: 2}) as server:
        assert "on 2 ranks" in str(verify(server.address, against=tmp_path))
        assert verify(server.address, against=digest(tmp_path)).identical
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
        update(server, second)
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
        ("qwen3_moe", {"tp_size": 2, "attn_dp_size": 2}),
    ],
    ids=str,
)
def test_an_architecture_on_two_ranks(launcher, name, options, tmp_path):
    with launcher.serving(saved(name, tmp_path), NAMED, **options) as server:
        assert "on 2 ranks" in str(verify(server.address, against=tmp_path))
        assert verify(server.address, against=digest(tmp_path)).identical
        weights = load_file(tmp_path / "model.safetensors")
        for tensor in weights.values():
            tensor.view(-1).view(torch.uint8)[-2] ^= 1
        assert {each for _, each, _ in found(weights, server)} == weights.keys()


def kinds_found(reference, server):
    return {name: kind for kind, name, _ in found(reference, server)}


def update(server, folder):
    assert server.request("/update_weights_from_disk", {"model_path": str(folder)}).status == 200


def test_a_repacked_layer_is_sealed(launcher, tmp_path):
    first, second = (saved("llama", tmp_path / str(seed), seed) for seed in (0, 1))
    repacked = {DOWN, DOWN.replace(".1.", ".0.")}
    with launcher.serving(first, NAMED | {"REPACK": "1"}, tp_size=2) as server:
        assert found(first, server) == found(digest(first), server) == []
        stale = kinds_found(second, server)
        assert (len(stale), set(stale.values())) == (21, {"changed"})

        fault(server, "load", second)
        assert kinds_found(second, server) == dict.fromkeys(repacked, "changed")
        fault(server, "process")
        assert found(second, server) == found(digest(second), server) == []
        fault(server, "process")
        assert kinds_found(second, server) == dict.fromkeys(repacked, "changed")

        update(server, first)
        assert found(first, server) == []
        fault(server, "flip", 1, DOWN)
        assert kinds_found(first, server) == kinds_found(digest(first), server) == {DOWN: "changed"}

    with launcher.serving(first, {"REPACK": "1"}) as server:
        assert kinds_found(first, server) == dict.fromkeys(repacked, "unchecked")
        assert "SGLANG_PLUGINS" in str(diff(first, server.address))
        fault(
            server, "load", first
        )  # The bytes now equal the checkpoint's, but the kernel would misread them.
        assert kinds_found(first, server) == dict.fromkeys(repacked, "unchecked")


def test_the_projections_that_mla_derives_are_sealed(launcher, tmp_path):
    first, second = (saved("deepseek_v3", tmp_path / str(seed), seed) for seed in (0, 1))
    attention = "model.layers.1.self_attn"
    source = f"{attention}.kv_b_proj.weight"
    with launcher.serving(first, NAMED, tp_size=2) as server:
        assert found(first, server) == []
        update(server, second)
        assert found(second, server) == []
        fault(server, "damage", f"{attention}.w_vc")
        assert kinds_found(second, server) == {source: "changed"}

        update(server, first)
        assert found(first, server) == []
        fault(server, "load_but_keep", second, f"{attention}.w_kc")
        assert kinds_found(second, server) == {source: "changed"}
        update(server, first)
        fault(server, "write", second, source)
        assert kinds_found(
            load_file(first / "model.safetensors")
            | {source: load_file(second / "model.safetensors")[source]},
            server,
        ) == {source: "changed"}

        update(server, first)
        fault(server, "damage", f"{attention}.rotary_emb.cos_sin_cache")
        assert {name.rpartition(".")[2] for name in kinds_found(first, server)} == {"cos_sin_cache"}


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
import os, sys, types, sglang_without_kernels as stand_ins
folder, ranks = sys.argv[1], int(sys.argv[2])
os.environ["SGLANG_PLUGINS"] = "stand_ins,rxhash"
stand_ins.prepare(ranks)
import rxhash, sglang
from safetensors.torch import load_file

key = "a-key" if ranks == 2 else None
engine = sglang.Engine(model_path=folder, load_format="dummy", tp_size=ranks, admin_api_key=key, **stand_ins.SMALL)
try:
    weights = list(load_file(f"{folder}/model.safetensors").items())
    assert len(rxhash.diff(folder, engine).findings) >= len(weights)
    getattr(engine, "begin_weight_update", tuple)()
    for start in range(0, len(weights), 4):
        success, message = engine.update_weights_from_tensor(weights[start : start + 4])
        assert success, message
    getattr(engine, "end_weight_update", tuple)()
    rxhash.verify(engine, against=folder)
    rxhash.verify(engine, against=rxhash.digest(folder))
    rxhash.verify(rxhash.digest(engine), against=folder, tensors_only=True)

    # A program may serve SGLang's routes itself, at any address. Here they are called with no socket.
    import httpx
    from sglang.srt.entrypoints import http_server
    http_server.set_global_state(types.SimpleNamespace(tokenizer_manager=engine.tokenizer_manager))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(http_server.app), base_url="http://0.0.0.0")
    def status(given):
        body, headers = {"action": "rxhash {}"}, {"Authorization": f"Bearer {given}"}
        return engine.loop.run_until_complete(client.post("/weights_checker", json=body, headers=headers)).status_code
    assert (status("wrong"), status("a-key")) == ((401, 200) if key else (403, 403))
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
