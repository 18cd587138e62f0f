"""`lora.inspect` and `rxhash lora`."""

import hashlib
import io
import json
import pickle
import tempfile
import warnings

import numpy as np
import pytest
from safetensors.numpy import save as to_bytes
from support import EXPECTED, VECTORS, Pipe, cli, python, raw_file, save, tar_of

from rxhash import FormatError, _cli, _native, digest, lora
from rxhash._adapters.gate import failures
from rxhash._base.dtypes import LIBRARY_NAME
from rxhash._tensor.numbers import summarize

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


def with_value(arrays, name, value):
    arrays[name].flat[-1] = value
    return arrays


TRAINED, OTHER = factors(fill=1), factors("k", fill=1)
A, B = TRAINED
DISJOINT = {A: np.eye(4, 6, dtype="f4") * [[1], [0], [0], [0]], B: np.tile([0.0, 1, 1, 1], (6, 1))}
ONE_EXPERT_EACH = {
    A: np.ones((2, 4, 6)) * [[[1]], [[0]]],
    B: np.ones((2, 6, 4)) * [[[0]], [[1]]],
}
USELESS = {
    "NaN in 'q.lora_B": (with_value(factors(fill=1), B, np.nan) | OTHER, {}),
    "infinity in 'q.lora_A": (with_value(factors(fill=1), A, -np.inf) | OTHER, {}),
    "NaN in 'head.weight'": (TRAINED | {"head.weight": np.array([1, np.nan])}, {}),
    "lora_alpha is 0": (TRAINED, {"lora_alpha": 0}),
    "lora_alpha is nan": (TRAINED, {"lora_alpha": float("nan")}),
    "alpha_pattern is 0": (factors("base_model.model.m.q", fill=1), {"alpha_pattern": {r"^m\.q": 0.0}}),
    "alpha tensor is 0": (TRAINED | {"q.alpha": np.array(-0.0, "f2")}, {}),
    "lora_E tensor is 0": (TRAINED | {"q.lora_E": np.zeros((4, 1))}, {}),
    "B is all zero or -0.0": (factors(fill=-0.0), {}),
    "A is all zero or -0.0": (TRAINED | {A: np.full((4, 6), -0.0)}, {}),
    "no A factor: 'q.lora_B": ({B: TRAINED[B]} | OTHER, {}),
    "no B factor: 'q.lora_A": ({A: TRAINED[A]} | OTHER, {}),
    "no A factor: 'q.lora_B.two": (
        {"q.lora_A.one.weight": TRAINED[A], "q.lora_B.two.weight": TRAINED[B]},
        {},
    ),
    "A is an empty placeholder": (factors(a=(0,), fill=1) | factors("k"), {}),
    "don't fit each other: 'q": (factors(b=(6, 2), fill=1) | OTHER, {}),
    "don't fit each other: 'e": (factors("e", (3, 4, 6), (2, 6, 4), fill=1), {}),
    "their product is zero": (DISJOINT, {}),
    "B is zero wherever A is not": (ONE_EXPERT_EACH, {}),
}


def gate(capsys, source, *flags):
    return _cli._run(["lora", str(source), *flags]), capsys.readouterr().out


@pytest.mark.parametrize("says", USELESS)
def test_an_adapter_that_cannot_change_the_output_is_not_trained(tmp_path, capsys, says):
    arrays, config = USELESS[says]
    save(tmp_path / "adapter_model.safetensors", arrays)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    status, text = gate(capsys, tmp_path, "--expect", "trained")
    assert status == 1
    assert says in text.splitlines()[-1]
    assert json.loads(gate(capsys, tmp_path, "--json")[1])["trained"] is False


def test_a_fresh_adapter_has_finite_numbers(tmp_path, capsys):
    save(tmp_path / "a.safetensors", with_value(factors(), A, np.nan))
    status, text = gate(capsys, tmp_path, "--expect", "fresh")
    assert (status, "not fresh: there is NaN" in text) == (1, True)


def test_trained_pairs_are_counted(tmp_path, capsys):
    save(tmp_path / "a.safetensors", TRAINED | factors("k") | factors("v") | factors("o"))
    status, text = gate(capsys, tmp_path, "--expect", "trained")
    assert (status, "1 of 4 pairs" in text, "lora_alpha" in text) == (0, True, True)
    found = facts(TRAINED | OTHER, lora_alpha=0, alpha_pattern={"k": 2})
    assert (found["trained"], found["n_trained_pairs"], list(found["untrained_pairs"])) == (True, 1, [B])


@pytest.mark.parametrize("pattern", ["(", "(q+)+x"])
def test_an_alpha_pattern_that_cannot_be_matched(pattern):
    with pytest.raises(FormatError, match="alpha_pattern"):
        facts(TRAINED, alpha_pattern={pattern: 0})


@pytest.mark.parametrize("shapes", [((4, 300_001), (300_001, 4)), ((3, 4, 70_001), (3, 70_001, 4))])
def test_one_number_counts_in_any_window_of_a_pipe(shapes):
    rng = np.random.default_rng(0)
    for _ in range(12):
        a, b = (np.full(shape, -0.0, "f4") for shape in shapes)
        a.flat[rng.integers(a.size)] = 1e-45
        b.flat[rng.integers(b.size, size=3)] = -1
        expected = bool((a.any(axis=-1) & b.any(axis=-2)).any())
        assert lora.inspect(Pipe(to_bytes({A: a, B: b}))).to_dict()["trained"] == expected
        b.flat[rng.integers(b.size)] = np.nan
        assert "NaN" in lora.inspect(Pipe(to_bytes({A: a, B: b}))).to_dict()["problems"][0]


@pytest.mark.parametrize("dtype", _native.FLOATS)
def test_bits_are_read_as_torch_reads_them(dtype):
    import torch

    kind = getattr(torch, LIBRARY_NAME[dtype])
    # Every sign and exponent, with the lowest bit clear and set.
    tops = np.arange(256 if kind.itemsize == 1 else 4096, dtype=f"u{kind.itemsize}")
    bits = tops if kind.itemsize == 1 else np.r_[(high := tops << 8 * kind.itemsize - 12), high + 1]
    for at, value in enumerate(torch.frombuffer(bytearray(bits), dtype=kind).double().tolist()):
        flaw = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else None
        assert summarize(dtype, bits[at : at + 1].data) == (value != 0, flaw)


def test_the_verdict_agrees_with_what_peft_computes(tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model

    layers = {
        "linear": lambda: (torch.nn.Linear(6, 6), torch.ones(1, 6)),
        "conv1d": lambda: (torch.nn.Conv1d(6, 6, 3), torch.ones(1, 6, 5)),
        "grouped": lambda: (torch.nn.Conv2d(6, 6, 3, groups=2), torch.ones(1, 6, 5, 5)),
    }
    for make in layers.values():
        for alphas in ({}, {"lora_alpha": 0}, {"alpha_pattern": {"^0": 0}}, {"alpha_pattern": {"x0": 0}}):
            layer, given = make()
            before = layer(given)
            config = LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, **alphas)
            with warnings.catch_warnings(action="ignore"):
                model = get_peft_model(torch.nn.Sequential(layer), config)
                model.save_pretrained(tmp_path)
            found = lora.inspect(tmp_path).to_dict()
            assert found["trained"] == (not torch.equal(model(given), before))
            assert found["ranks_in_adapter"] == [4]


def test_the_config_beside_the_weights_counts_and_the_rest_is_named(tmp_path, capsys):
    files = {
        "adapter_config.json": b'{"lora_alpha": 0}',
        "adapter_model.safetensors": to_bytes(TRAINED),
        "adapter_model.bin": b"other weights",
        "old/adapter_config.json": b'{"lora_alpha": 8}',
    }
    found = lora.inspect(Pipe(tar_of({f"top/{name}": data for name, data in files.items()}))).to_dict()
    assert (found["trained"], found["unchecked"]) == (False, ["old/adapter_config.json", "adapter_model.bin"])
    (tmp_path / "old").mkdir()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert "unchecked       'adapter_model.bin', 'old/'" in gate(capsys, tmp_path)[1]


def test_a_lone_file_has_the_config_that_its_merge_would_have(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 0}')
    own = lora.inspect(save(tmp_path / "adapter_model.safetensors", TRAINED)).to_dict()
    assert (own["config_file"], own["trained"]) == ("adapter_config.json", False)
    assert list(own["files"]) == ["adapter_model.safetensors"]
    other = lora.inspect(save(tmp_path / "other.safetensors", TRAINED)).to_dict()
    assert (other["config_file"], other["trained"]) == (None, True)


def test_one_adapter_does_not_vouch_for_another(tmp_path):
    two = {"a/adapter_model.safetensors": to_bytes(factors()), "b/adapter_model.safetensors": to_bytes(OTHER)}
    with pytest.raises(FormatError, match="2 adapters, in 'a', 'b'"):
        lora.inspect(io.BytesIO(tar_of(two)))
    save(tmp_path / "adapter_model.safetensors", factors())
    save(tmp_path / "old.safetensors", OTHER)
    assert not lora.inspect(tmp_path).to_dict()["trained"]
    named = {
        name.replace(".weight", f".{fill}.weight"): array
        for fill in (0, 1)
        for name, array in factors(fill=fill).items()
    }
    assert [facts(named)[key] for key in ("trained", "n_trained_pairs", "n_pairs")] == [False, 1, 2]


@pytest.mark.parametrize(
    ("module", "rows", "is_trained"),
    [("q", np.s_[:8], False), ("q", np.s_[32:48], False), ("q", np.s_[3:], True), ("qkv", np.s_[:32], True)],
)
def test_an_adapter_with_only_one_ranks_rows_is_not_trained(module, rows, is_trained):
    arrays = factors(module, b=(64, 4))
    arrays[f"{module}.lora_B.weight"][rows] = 0.5
    assert facts(arrays)["trained"] == is_trained


def test_an_adapter_that_starts_non_zero_cannot_be_shown_to_be_trained():
    assert not failures(facts(factors(fill=1), r=4), "trained", None)
    assert "pissa" in failures(facts(factors(fill=1), r=4, init_lora_weights="pissa"), "trained", None)[0]
