"""`rename`, `cast` and `split`, from every kind of source."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SCHEMES, Pipe, cli, extra_memory, save, weights
from torch_support import small_llama

from rxhash import FormatError, Manifest, _native, diff, digest, layouts, verify
from rxhash._frameworks.torch.tensors import DTYPE_NAMES
from rxhash._tensor.views import cast_bytes

FLOATS = {name: dtype for dtype, name in DTYPE_NAMES.items() if name in _native.FLOATS}
A = weights("a.w", "b.w")


def test_rename():
    expected = digest({"x.a.kernel": A["a.w"], "x.b.kernel": A["b.w"]})
    rules = {r"^(\w)": r"x.\1", r"\.w$": ".kernel"}
    assert (
        digest(A, rename=rules)
        == digest(digest(A), rename=rules)
        == digest(A, rename=lambda name: f"x.{name[0]}.kernel")
        == expected
    )
    assert "rename" in str(diff(expected, A, rename=rules, include="x.a.*"))
    for source, options, says in (
        (A, {"rename": {"[ab]": "c"}}, "both 'a.w' and 'b.w'"),
        (iter(weights("a", "b", shape=(999999,)).items()), {"rename": lambda name: "c"}, "two tensors"),
        (A, {"rename": {"z": "y"}}, "matches nothing"),
        (A, {"rename": {"(": "y"}}, "not valid"),
        (A, {"rename": {"a": r"\1"}}, "not valid"),
        (A, {"rename": lambda name: None}, "must return a name"),
        (digest(A, scheme="strict"), {"rename": {"a": "c"}, "scheme": "strict"}, "can't be renamed"),
        (digest(A), {"cast": "bf16"}, "no values to cast"),
        (A, {"cast": "int8"}, "not a floating dtype"),
        (A, {"cast": {"z*": "bf16"}}, "matches nothing"),
        (A, {"split": {"a": (0, [("x", 1), ("y", 2)])}}, "add up to 3"),
        (A, {"split": {"a": (2, [("x", 4)])}}, "axis 2"),
        (A, {"split": {"a": (0, [("x", 2), ("b", 2)])}}, "named 'b.w'"),
        (A, {"split": {"a": 3}}, "Give"),
    ):
        with pytest.raises(FormatError, match=says):
            digest(source, **options)


def every_value(dtype):
    """All bit patterns of a small dtype. For a wide one, those around every rounding boundary."""
    if dtype.itemsize <= 2:
        return (
            torch.arange(1 << 8 * dtype.itemsize)
            .to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
            .view(dtype)
        )
    singles = (
        ((torch.arange(1 << 20) << 12)[:, None] + torch.tensor([-1, 0, 1]))
        .int()
        .view(torch.float32)
        .flatten()
    )
    return (
        singles
        if dtype == torch.float32
        else torch.cat([singles.double() * (1 + 2.0**-30), singles.double() * (1 + 2.0**-24)])
    )


@pytest.mark.parametrize("source", FLOATS)
def test_the_core_casts_as_torch_does(source):
    values = every_value(FLOATS[source])
    for name, dtype in FLOATS.items():
        if name == source:
            continue
        expected = values.to(dtype)
        data = cast_bytes(values.view(torch.uint8).numpy().data, source, name)
        actual = torch.frombuffer(bytearray(data), dtype=dtype)
        unequal = (actual.view(torch.uint8) != expected.view(torch.uint8)).view(len(values), -1).any(1)
        # torch's own bits for a NaN depend on the CPU, and on where in a tensor it stands.
        assert not (unequal & ~(actual.float().isnan() & expected.float().isnan())).any(), name


@pytest.fixture
def forms(tmp_path):
    """The same tensors as each kind of source."""

    def make(tensors):
        safetensors.torch.save_file(tensors, tmp_path / "m.safetensors")
        torch.save(tensors, tmp_path / "m.pt")
        stream = Pipe((tmp_path / "m.safetensors").read_bytes())
        return tensors, iter(tensors.items()), tmp_path / "m.safetensors", tmp_path / "m.pt", stream

    return make


@pytest.mark.parametrize("scheme", SCHEMES)
def test_cast(forms, scheme):
    tensors = {
        "big": torch.randn(5_000_011),
        "half": torch.randn(3, 5).half(),
        "ids": torch.arange(4),
        "scalar": torch.tensor(0.1),
    }
    for cast, targets in (
        (torch.bfloat16, {"big", "half", "scalar"}),
        ({"h*": "bfloat16", "[ih]*": "F64"}, {"half"}),
    ):
        expected = digest(
            {name: t.bfloat16() if name in targets else t for name, t in tensors.items()}, scheme=scheme
        )
        assert {digest(form, scheme=scheme, cast=cast) for form in forms(tensors)} == {expected}


def test_cast_keeps_ties_and_builds_no_second_model():
    w = torch.randn(3)
    assert digest({"a": w, "b": w}, cast="fp16").aliases == {"b": "a"}
    setup = "import numpy; from rxhash import verify, digest; x = numpy.ones(1 << 27, 'f4')"
    assert extra_memory(setup, "digest(x, cast='F64')") < 100


@settings(max_examples=25)
@given(st.sampled_from([(5,), (3, 7), (4, 1, 6), (3, 401, 907), (700_001, 3), (0, 4), (4, 0)]), st.data())
def test_split_on_any_axis(forms, shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    first = data.draw(st.integers(0, shape[axis]))
    cast, scheme = data.draw(st.sampled_from([None, torch.float16])), data.draw(st.sampled_from(SCHEMES))
    tensor, sizes = torch.randn(shape), [first, shape[axis] - first]
    parts = {
        name: part.to(cast or torch.float32).clone()
        for name, part in zip(("x.a", "x.b"), tensor.split(sizes, axis), strict=True)
    }
    split = {"fused$": (axis, list(zip("ab", sizes, strict=True)))}
    assert {digest(form, split=split, cast=cast, scheme=scheme) for form in forms({"x.fused": tensor})} == {
        digest(parts, scheme=scheme)
    }


def fused(state):
    """The state as vLLM and SGLang hold it."""
    state = dict(state)
    for name in list(state):
        for whole, parts in (
            ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
            ("gate_up_proj", ("gate_proj", "up_proj")),
        ):
            if f".{parts[0]}." in name:
                state[name.replace(parts[0], whole)] = torch.cat(
                    [state.pop(name.replace(parts[0], part)) for part in parts]
                )
    return state


def test_fused_projections(tmp_path):
    model = small_llama(attention_bias=True, head_dim=12)
    model.save_pretrained(tmp_path / "trainer")
    engine = fused(model.state_dict())
    assert "--split" in str(diff(model, engine))
    for config in (model.config, model.config.to_dict(), tmp_path / "trainer"):
        assert digest(engine, split=layouts.fused_projections(config)) == digest(model)
    safetensors.torch.save_file(
        {name: t.bfloat16() for name, t in engine.items()}, tmp_path / "engine.safetensors"
    )
    flags = ["--cast", "bf16", "--split", f"fused_projections={tmp_path / 'trainer'}"]
    assert cli("diff", tmp_path / "trainer", tmp_path / "engine.safetensors", *flags).returncode == 0
    with pytest.raises(FormatError, match="'fused_projections' matches nothing"):
        digest(model, split=layouts.fused_projections(model.config))


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_stacked_experts_against_the_files_that_they_are_saved_as(tmp_path, family):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = (
        {"num_local_experts": 3} if family == "Mixtral" else {"num_experts": 3, "moe_intermediate_size": 8}
    )
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50, num_hidden_layers=2, num_experts_per_tok=2, **sizes, **experts
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.save_pretrained(tmp_path)
    assert digest(model) != digest(tmp_path) == digest(model, split=layouts.stacked_experts(config))
    both = layouts.fused_projections(config) | layouts.stacked_experts(config)
    assert diff(tmp_path, fused(model.state_dict()), split=both).identical


def test_the_flags_and_what_a_manifest_records(tmp_path):
    path, rules = save(tmp_path / "m.safetensors", A), {"a$": [1, [["p", 2], ["q", 4]]]}
    flags = ["--rename", r"\.w(?=$)=", "--split", json.dumps(rules), "--cast", "q=fp16", "--exclude", "b"]
    assert cli("hash", path, *flags, "-o", tmp_path / "m.json").returncode == 0
    manifest = Manifest.load(tmp_path / "m.json")
    assert manifest == digest({"p": A["a.w"][:, :2], "q": A["a.w"][:, 2:].astype(np.float16)})
    assert manifest.options == {
        "rename": {r"\.w(?=$)": ""},
        "split": rules,
        "exclude": ["b"],
        "cast": {"q": "F16"},
    }


def test_a_cast_manifest_against_a_loader_that_leaves_buffers_wide():
    def module(dtype, step):
        layer = torch.nn.Module()
        layer.weight = torch.nn.Parameter(torch.ones(3, dtype=dtype))
        layer.register_buffer("inv_freq", torch.arange(4) * step, persistent=False)
        return layer

    manifest = digest(module(torch.float32, 0.1), cast="bf16")
    assert verify(module(torch.bfloat16, 0.1), against=manifest).unchecked == ["inv_freq"]
    # With digests on both sides, nothing shows that the wide buffer is the one that was narrowed.
    assert [each.kind for each in diff(manifest, digest(module(torch.bfloat16, 0.1))).findings] == [
        "unchecked"
    ]
    assert [each.kind for each in diff(manifest, module(torch.bfloat16, 0.2)).findings] == ["buffer"]
