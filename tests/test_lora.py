"""`lora.inspect` and `rxhash lora`."""

import hashlib
import io
import json
import pickle
import tempfile

import numpy as np
import pytest
from safetensors.numpy import save as to_bytes
from support import EXPECTED, VECTORS, Pipe, cli, python, raw_file, save, tar_of

from rxhash import FormatError, digest, lora

FILES = {path.name: path.read_bytes() for path in sorted((VECTORS / "adapter").iterdir())}


def adapter_sha256(arrays):
    state = hashlib.sha256()
    for name in sorted(arrays):
        dtype = f"F{8 * arrays[name].itemsize}"
        state.update(
            json.dumps([name, arrays[name].shape, dtype], separators=(",", ":")).encode()
            + arrays[name].tobytes()
        )
    return state.hexdigest()


def factors(module="q", a=(4, 6), b=(6, 4), fill=0, dtype=np.float32):
    noise = np.random.default_rng(0).random(a).astype(dtype)
    return {f"{module}.lora_A.weight": noise, f"{module}.lora_B.weight": np.full(b, fill, dtype)}


def facts(arrays, **config):
    files = {"adapter_model.safetensors": to_bytes(arrays)} | (
        {"adapter_config.json": json.dumps(config).encode()} if config else {}
    )
    return lora.inspect(io.BytesIO(tar_of(files))).to_dict()


def test_the_vector_from_every_kind_of_source(store, tmp_path):
    backwards = tar_of({f"top/{name}": FILES[name] for name in reversed(FILES)}, "w:gz")
    (tmp_path / "a.tgz").write_bytes(backwards)
    urls = {name: store.put(name, content) for name, content in FILES.items()}
    for source in (
        VECTORS / "adapter",
        urls,
        tmp_path / "a.tgz",
        store.put("t", backwards),
        Pipe(backwards),
        io.BytesIO(backwards),
    ):
        report = pickle.loads(pickle.dumps(lora.inspect(source)))
        assert {key: report.to_dict()[key] for key in EXPECTED["adapter"]} == EXPECTED["adapter"]
        assert (
            report.manifest.tensors
            == digest(VECTORS / "adapter/a.safetensors").tensors
            | digest(VECTORS / "adapter/b.safetensors").tensors
        )


@pytest.mark.parametrize("name", ["skyrl-init.tar.gz", "skyrl-trained.tar.gz"])
def test_what_skyrl_exported(name):
    assert EXPECTED[name].items() <= lora.inspect(VECTORS / name).to_dict().items()


@pytest.mark.parametrize("mixed", [False, True])
def test_it_spools_only_when_the_order_demands_it(store, tmp_path, monkeypatch, mixed):
    arrays = factors("k", (8, 300_001), (300_001, 8), dtype=np.float16 if mixed else np.float32) | factors(
        "q", (8, 200_003), (5, 8)
    )
    spools, original = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: spools.append(1) or original())
    assert lora.inspect(save(tmp_path / "a.safetensors", arrays)).adapter_sha256 == adapter_sha256(arrays)
    assert lora.inspect(tmp_path, threads=4).adapter_sha256 == adapter_sha256(arrays)
    assert not spools
    assert lora.inspect(store.put("a", to_bytes(arrays))).adapter_sha256 == adapter_sha256(arrays)
    assert (len(spools), len(store.requests)) == (mixed, 1)


def test_experts_convolutions_and_placeholders():
    arrays = factors("experts", (1, 8, 2048), (128, 768, 8)) | factors("conv", (8, 3, 5, 5), (16, 8, 1, 1))
    found = facts(arrays | factors("unused", (0,), (0,)), r=8)
    assert [found[key] for key in ("ranks_in_adapter", "n_lora_A", "n_placeholders", "fresh")] == [
        [8],
        2,
        2,
        True,
    ]
    assert facts(factors("m.experts.base_layer", (32, 6), (6, 32)), r=8, target_parameters=["experts.up"])[
        "ranks_in_adapter"
    ] == [8]


def test_negative_zero_is_not_all_zero_bytes():
    assert not facts(factors(fill=-0.0))["all_B_zero"]


def test_a_real_peft_adapter_with_an_embedding(tmp_path):
    from peft import LoraConfig, get_peft_model
    from torch_support import small_llama

    config = LoraConfig(r=4, rank_pattern={"v_proj": 2}, target_modules=["embed_tokens", "q_proj", "v_proj"])
    get_peft_model(small_llama(), config).save_pretrained(tmp_path, save_embedding_layers=True)
    found = lora.inspect(tmp_path).to_dict()
    assert [found[key] for key in ("ranks_in_adapter", "ranks_match_config", "fresh", "trained")] == [
        [2, 4],
        True,
        True,
        False,
    ]


def test_ranks_are_checked_against_the_config(tmp_path):
    with pytest.warns(UserWarning, match="says 8"):
        assert facts(factors(), r=8)["ranks_match_config"] is False
    save(tmp_path / "adapter_model.safetensors", factors())
    (tmp_path / "adapter_config.json").write_text('{"r": 8}')
    assert cli("lora", tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"adapter_model.safetensors": raw_file(b'{"__metadata__":{"format":"pt"}}')}, "no tensors"),
        ({"adapter_config.json": b"{}"}, "no .safetensors file"),
        ({"adapter_model.safetensors.age": b"age"}, "encrypted"),
        ({"m.safetensors": to_bytes({"w": np.zeros(2)})}, "no LoRA adapter"),
        ({"m.safetensors": to_bytes(factors(a=(0,), b=(0,)))}, "no LoRA adapter"),
        ({"m.safetensors": to_bytes(factors()), "n.safetensors": to_bytes(factors())}, "two tensors"),
        ({"m.safetensors": to_bytes(factors()), "adapter_config.json": b'{"r": "4"}'}, "no valid rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_adapter(store, files, says):
    with pytest.raises(FormatError, match=says):
        lora.inspect({name: store.put(name, content) for name, content in files.items()})


def test_the_gate():
    for name, state in (("skyrl-init.tar.gz", "fresh"), ("skyrl-trained.tar.gz", "trained")):
        for expect in ("fresh", "trained"):
            assert cli("lora", VECTORS / name, "--expect", expect, "--rank", 4).returncode == (
                expect != state
            )
    done = cli("lora", VECTORS / "adapter", "--rank", 8, "--json")
    assert (done.returncode, json.loads(done.stdout)["ranks_in_adapter"]) == (1, [4])


def test_neither_torch_nor_tinker_is_needed():
    code = f"import rxhash, sys; rxhash.lora.inspect({str(VECTORS / 'adapter')!r})\n"
    code += "rxhash.parity.parity_errors([1], [2]); print(*sys.modules)"
    loaded = python("-c", code).stdout.split()
    assert "rxhash.parity" in loaded
    assert not {"torch", "tinker"} & set(loaded)
