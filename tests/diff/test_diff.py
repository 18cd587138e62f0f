"""Each kind of finding, the pairing of names, and the report."""

import copy
import json
import os
import pty
import re
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from support import SCHEMES, SMOL, cli, extra_memory, kinds, save, weights
from torch_support import small_llama, small_net

from rxhash import MismatchError, diff, digest, verify
from rxhash._tensor.base import FileTensor

W, OTHER = weights("w", "other", shape=(6, 4)).values()
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def lines_of(report):
    """A report's lines, less those that name what was not compared."""
    return [line for line in str(report).split("\n") if not line.startswith("  unchecked")]


def flipped(array):
    array = array.copy()
    array.reshape(-1).view(np.uint8)[-array.itemsize] ^= 1
    return array


#: The expected and the actual tensor, the kind, and a part of its detail.
CASES = [
    (W.astype(BF16), W.astype(BF16).astype(np.float32), "widened", "bf16 to f32"),
    (np.arange(5, dtype=np.int32), np.arange(5), "widened", "i32 to i64"),
    (W, W.astype(np.float16), "rounded", "f32 to f16"),
    (np.float32([5.001, 5.002, 5.003]), np.float32([5, 5, 5]), "changed", "through bf16"),
    (W, W.astype(ml_dtypes.float8_e4m3fn).astype(np.float32), "changed", "through f8_e4m3"),
    (W, W.reshape(3, 8), "reshaped", "[6, 4] to [3, 8]"),
    (W, W.T, "reshaped", "transposed"),
    (W[:4], W[:4].T, "reshaped", "transposed"),
    (W.reshape(2, 3, 4), W.reshape(2, 3, 4).transpose(2, 0, 1), "reshaped", "transposed"),
    (W, W * 0 + 0.0, "zeroed", ""),
    (W * 1e-9, np.zeros_like(W), "zeroed", ""),
    (W, OTHER, "swapped", "'other'"),
    (W, np.roll(W, 3, axis=0), "reordered", "6 of 6"),
    (W[0], W[0, [1, 0, 2, 3]], "reordered", "2 of 4"),
    (W, flipped(W), "changed", ""),
    (W, W[:, ::-1], "changed", ""),
    (W, W[[0, 0, 2, 3, 4, 5]], "changed", ""),
    (W, W[:5], "changed", "[6, 4] to [5, 4]"),
    (W, W.view(np.int32), "changed", "f32 to i32"),
    (W, flipped(W.astype(np.float64)), "changed", "f32 to f64"),
    (np.int8([-1, 2]), np.int8([-1, 2]).astype(np.uint16), "changed", ""),
    (np.float32([0.0, 1]), np.float32([-0.0, 1]), "changed", ""),
    # A cast that overflows, saturates, wraps around or loses a sign does more than round.
    (np.float32([70_000, 1]), np.float16([np.inf, 1]), "changed", "f32 to f16"),
    (np.float32([-70_000, 1]), np.float32([-np.inf, 1]), "changed", ""),
    (np.float32([np.inf, 70_000, 1]), np.float16([np.inf, np.inf, 1]), "changed", ""),
    (np.float32([65_519, 1e-9, -np.inf]), np.float16([65_504, 0, -np.inf]), "rounded", "f32 to f16"),
    (np.float32([np.nan, 0.1]), np.float16([np.nan, 0.1]), "rounded", "f32 to f16"),
    (np.float32([470, 1]), np.float32([448, 1]).astype(E4M3), "changed", ""),
    (np.float32([460, 1]), np.float32([448, 1]).astype(E4M3), "rounded", "f32 to f8_e4m3"),
    (np.float32([np.inf, 1]), np.float32([448, 1]).astype(E4M3), "changed", ""),
    (np.float32([1000, 1]), np.float32([448, 1]), "changed", ""),
    (np.float32([-2, 4]), np.float32([2, 4]).astype(ml_dtypes.float8_e8m0fnu), "changed", ""),
    (np.int64([300, 1]), np.int8([44, 1]), "changed", "i64 to i8"),
    (np.int64([-1, 1]), np.uint8([255, 1]), "changed", ""),
    (np.uint64([2**64 - 1, 1]), np.int8([-1, 1]), "changed", ""),
    (np.int64([-128, 127]), np.int8([-128, 127]), "rounded", "i64 to i8"),
    (np.float32([1e-9, 2e-9]), np.float16([0, 0]), "zeroed", ""),
    (np.float32([1e-9, -2e-9]), np.float16([0, -0.0]), "changed", ""),
    (np.float32([0, 0]), np.float16([0, 0]), "rounded", "f32 to f16"),
    (np.float32([1, 2]), np.uint8([0, 0]).view(ml_dtypes.float8_e8m0fnu), "changed", ""),
    # Some detour leads from many a value to a round constant.
    (np.full(4, 1.05, np.float32), np.ones(4, np.float32), "changed", ""),
    (np.full(4, 1.001, np.float32), np.ones(4, np.float32), "changed", ""),
    (np.float32([0.98, 1.01, 1.04]), np.ones(3, np.float32), "changed", ""),
    (np.float32([4.6052]), np.float32([4.59375]), "changed", "through bf16"),
    (np.full(4, 0.1, np.float32), np.full(4, 0.1, np.float16), "rounded", "f32 to f16"),
]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("expected", "actual", "kind", "detail"), CASES, ids=[f"{n}-{case[2]}" for n, case in enumerate(CASES)]
)
def test_each_kind(scheme, expected, actual, kind, detail):
    beside = {"other": OTHER}, {"other": W if kind == "swapped" else OTHER}
    found = {
        f.name: f
        for f in diff(
            {"w": expected} | beside[0], {"w": actual} | beside[1], scheme=scheme, values=True
        ).findings
    }
    assert (found["w"].kind, detail in found["w"].detail) == (kind, True)
    assert len(found) == 1 + (kind == "swapped")


@pytest.mark.parametrize(
    ("expected", "actual", "kind", "detail"), CASES, ids=[f"{n}-{case[2]}" for n, case in enumerate(CASES)]
)
def test_digests_show_what_they_can_and_never_guess(expected, actual, kind, detail):
    ours, theirs = {"w": expected, "other": OTHER}, {"w": actual, "other": OTHER}
    by_digests = kind in ("zeroed", "swapped") or (kind == "reshaped" and detail != "transposed")
    for first, second, known in (
        (digest(ours), digest(theirs), by_digests),
        (digest(ours, scheme="flat"), digest(theirs, scheme="flat"), by_digests),
        (ours, digest(theirs), kind != "reordered"),
        (digest(ours), theirs, kind not in ("reordered", "rounded")),
    ):
        assert kinds(diff(first, second)) == {"w": kind if known else "changed"}


def test_an_overflow_is_found_anywhere_in_a_large_tensor():
    big = np.ones(3_000_000, np.float32)
    big[1_500_000] = 70_000
    with np.errstate(over="ignore"):
        assert kinds(diff({"w": big}, {"w": big.astype(np.float16)})) == {"w": "changed"}


def test_a_constant_does_not_come_from_another_that_is_still_in_place():
    ones, halves = np.ones(4), np.full(4, 0.5)
    assert kinds(diff({"a": halves, "b": ones}, {"a": ones.copy(), "b": ones})) == {"a": "changed"}
    assert kinds(diff({"a": halves, "b": ones}, {"a": ones, "b": halves})) == dict.fromkeys("ab", "swapped")


def test_a_lazily_negated_view_is_explained_like_any_tensor():
    z = torch.tensor([1 + 2j, 3 + 4j])
    assert kinds(diff(z.conj().imag, z.real, values=True)) == {"": "changed"}


@pytest.mark.parametrize("x", [torch.ones(3, 3), torch.zeros(3), torch.eye(3) / 3, torch.arange(3)])
def test_the_spelling_of_a_dtype_under_strict_is_no_difference_where_bytes_are_at_hand(x):
    ours, theirs = (digest(each, scheme="strict") for each in (x, x.numpy()))
    for sides in ((x, x.numpy()), (x.numpy(), x), (ours, x.numpy()), (x, theirs), (theirs, x)):
        assert diff(*sides, scheme="strict").identical
    assert not diff(x, (x + 1).numpy(), scheme="strict").passed
    assert kinds(diff(ours, theirs)) == kinds(diff(theirs, ours)) == {"": "changed"}


def test_large_tensors_in_files(tmp_path):
    big = weights("t", "r", "c", shape=(1501, 1203))
    moved = big["r"].copy()
    moved[[700, 1400]] = moved[[1400, 700]]
    changed = {"t": big["t"].T.copy(), "r": moved, "c": flipped(big["c"])}
    result = diff(save(tmp_path / "a.safetensors", big), save(tmp_path / "b.safetensors", changed))
    assert kinds(result) == {"t": "reshaped", "r": "reordered", "c": "changed"}
    assert "2 of 1,501 rows" in str(result)


def test_only_tensors_that_differ_are_read_again(tmp_path, monkeypatch):
    read, original = set(), FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda self, *ends: read.add(self.name) or original(self, *ends))
    diff(
        save(tmp_path / "a.safetensors", weights()),
        save(tmp_path / "b.safetensors", weights() | {"b": W.T + 1}),
        values=True,
    )
    assert read == {"b"}


def test_explaining_takes_bounded_memory():
    setup = "import numpy as np; from rxhash import diff\n"
    setup += "a = np.arange(1 << 26, dtype='f4').reshape(8192, -1); b = np.roll(a, 5, 0)"
    assert extra_memory(setup, "assert diff(a, b, values=True).findings[0].kind == 'reordered'") < 100


def layers(count=12, seed=0):
    arrays = weights(
        *(f"model.layers.{n}.{part}.weight" for n in range(count) for part in ("up", "down")), seed=seed
    )
    return arrays | {
        f"model.layers.{n}.{norm}.weight": np.ones(4) for n in range(count) for norm in ("a_norm", "b_norm")
    }


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "_orig_mod." + name,
        lambda name: name.removeprefix("model."),
        lambda name: name.replace(".weight", ".base_layer.weight"),
        lambda name: name.replace("model.layers", "transformer.h").replace(".weight", ".kernel"),
    ],
)
def test_repeated_content_pairs_by_the_rule_that_other_names_follow(scheme, rename):
    expected = layers()
    actual = {rename(name): array for name, array in reversed(expected.items())}
    actual[rename("model.layers.3.a_norm.weight")] = np.zeros(4)
    result = diff(expected, actual, scheme=scheme)
    assert {f.name: f.other for f in result.findings} == {name: rename(name) for name in expected}
    assert kinds(result) == dict.fromkeys(expected, "renamed") | {"model.layers.3.a_norm.weight": "zeroed"}
    assert len(lines_of(result)) == 4


def test_a_rule_is_found_though_no_content_is_equal():
    expected = layers()
    actual = {f"module.{name}": array.astype(np.float16) + 1 for name, array in expected.items()}
    assert kinds(diff(expected, actual)) == dict.fromkeys(expected, "changed")


def test_a_swap_under_a_rename_is_no_rename():
    expected, (a, b) = layers(), (f"model.layers.{n}.up.weight" for n in (1, 2))
    actual = {f"m.{name}": array for name, array in (expected | {a: expected[b], b: expected[a]}).items()}
    assert kinds(diff(expected, actual)) == dict.fromkeys(expected, "renamed") | {a: "swapped", b: "swapped"}


def test_unrelated_names_pair_only_by_content():
    result = diff(layers() | {"head.weight": W, "x": OTHER}, layers() | {"score.weight": W + 1, "y": OTHER})
    assert kinds(result) == {"head.weight": "missing", "score.weight": "unexpected", "x": "renamed"}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_ties(scheme):
    w, b = torch.randn(3, 3), torch.randn(3)
    tied = {"embed": w, "head": w, "b": b}
    for other in (
        {"embed": w, "b": b},
        {"head": w, "b": b},
        {"head": w, "embed": w, "b": b},
        tied | {"head": w.clone()},
    ):
        assert diff(tied, other, scheme=scheme).identical
        assert diff(other, digest(tied, scheme=scheme)).identical
    assert kinds(diff(tied, tied | {"head": w + 1}, scheme=scheme)) == {"head": "changed"}
    assert kinds(diff(tied, {"b": b}, scheme=scheme)) == {"embed": "missing", "head": "missing"}
    assert kinds(diff(tied, dict.fromkeys(("embed", "head"), w + 1) | {"b": b}, scheme=scheme)) == {
        "embed": "changed"
    }


def test_a_tie_of_the_wrong_tensors_is_found_though_the_digests_are_equal():
    a, b = torch.randn(2), torch.randn(2)
    assert kinds(diff({"a": a, "b": b, "c": a}, {"a": a, "b": b, "c": b})) == {"c": "swapped"}


def test_buffers_and_extras():
    net, other = small_net(), small_net()
    other[1].cache += 1
    assert kinds(diff(net, other)) == {"1.cache": "buffer"}
    assert "unchecked: 1" in str(verify(net, against=other.state_dict()))
    assert kinds(diff({"w": W, "lr": 0.1, "f": print, "step": 1}, {"w": W, "lr": 0.2, "f": len})) == {
        "lr": "extra",
        "step": "extra",
    }
    assert "unchecked: 1" in str(verify({"w": W}, against={"w": W, "lr": 0.1}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
def test_values_without_torch(tmp_path, dtype):
    expected = torch.tensor([[3.0, 4, 0, 0], [1, 2, 0, 0]])
    actual = torch.tensor([[3.0, 4, 0, 0.5], [torch.nan, torch.inf, 0, 0]])
    for name, tensor in (("a", expected), ("b", actual)):
        safetensors.torch.save_file({"w": tensor.to(dtype)}, tmp_path / name)
    code = "import sys, rxhash._cli; sys.modules['torch'] = None; rxhash._cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "diff", "--values", "--json", "a", "b"],
        cwd=tmp_path,
        capture_output=True,
    )
    values = {
        "fraction": 3 / 8,
        "differing": 3,
        "max_abs": 0.5,
        "index": [0, 3],
        "rel_l2": 0.1,
        "new_nan": 1,
        "new_inf": 1,
        "norm": 5.0,
        "error_norm": 0.5,
    }
    assert json.loads(done.stdout)["findings"][0]["values"] == values


def test_the_report_folds_layers_and_its_last_line_works(tmp_path):
    expected = layers(30)
    actual = {name: array.astype(np.float16) for name, array in expected.items() if "b_norm" not in name}
    paths = save(tmp_path / "a.safetensors", expected), save(tmp_path / "b.safetensors", actual)
    done = cli("diff", *paths)
    assert done.stdout.startswith("DIFFERENT: 30 missing, 90 rounded")
    assert "model.layers.{0..29}.b_norm.weight (30)" in done.stdout
    flag = re.search(r"--allow \S+", done.stdout.splitlines()[-1])[0]
    assert (done.returncode, cli("diff", *paths, *shlex.split(flag)).returncode) == (1, 0)


def test_a_terminal_gets_a_map_of_the_damage(tmp_path):
    expected = layers()
    actual = expected | {f"model.layers.{n}.up.weight": np.zeros((4, 6), np.float32) for n in (2, 3, 4, 9)}
    paths = save(tmp_path / "a.safetensors", expected), save(tmp_path / "b.safetensors", actual)
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-m", "rxhash", "diff", *paths], stdout=theirs)
    screen = os.read(ours, 9999).decode()
    assert "zeroed      model.layers.{2..4,9}.up.weight (4)" in screen
    assert re.search(r"layers\.\*\.up +\.\.000\.\.\.\.0\.\.\r", screen)
    assert "..000" not in cli("diff", *paths).stdout


def test_very_many_tensors_fit_a_screen():
    names = [f"layers.{n // 1000}.experts.{n % 1000}.w" for n in range(200_000)]
    expected = {name: (n % 5000).to_bytes(4) for n, name in enumerate(names)}
    actual = {f"model.{name}": data for name, data in expected.items()} | {
        f"odd{n}\x1b": b"x" for n in range(500)
    }
    with pytest.raises(MismatchError) as caught:
        verify(actual, against=expected)
    assert all(f.other == f"model.{f.name}" for f in caught.value.diff.findings if f.kind != "unexpected")
    assert str(caught.value).startswith("DIFFERENT: 500 unexpected, 200,000 renamed")
    assert len(lines := lines_of(caught.value)) <= 15
    assert all(line.isprintable() for line in lines)


def test_a_cast_model_matches_whether_or_not_its_buffers_were_cast(tmp_path):
    model = small_llama()
    model.save_pretrained(tmp_path)
    for engine in (
        copy.deepcopy(model).bfloat16(),
        type(model).from_pretrained(tmp_path, dtype=torch.bfloat16),
    ):
        assert diff(model, engine, cast="bf16").identical


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "loader", "dtype", "verdict"),
    [
        (SMOL, "AutoModelForCausalLM", "auto", "IDENTICAL"),
        (SMOL, "AutoModelForCausalLM", torch.float32, "DIFFERENT: 272 widened ("),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "auto", "IDENTICAL"),
        ("distilbert/distilgpt2", "AutoModel", "auto", "IDENTICAL"),
        ("distilbert/distilgpt2", "AutoModel", torch.float16, "DIFFERENT: 76 rounded ("),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "auto", "IDENTICAL"),
    ],
)
def test_healthy_public_models_against_their_folders(hub_model, name, loader, dtype, verdict):
    import transformers

    folder = hub_model(name)
    model = getattr(transformers, loader).from_pretrained(folder, dtype=dtype)
    report = str(diff(folder, model))
    print(report)
    assert report.startswith(verdict)
    assert len(lines_of(report)) <= 5
    if name == SMOL and verdict == "IDENTICAL":
        before = digest(model)
        assert digest(model.to(torch.bfloat16)) == before
        assert [f.kind for f in diff(before, model).findings] == ["buffer"] * 2
