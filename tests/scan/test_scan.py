"""`scan` counts as NumPy does, on every kind of source, and fails only what can't be healthy."""

import io
import json
import pickle
import weakref

import fsspec
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save as serialized
from support import FROZEN, SMOL, cli, entry, raw_file, save, save_sharded, tar_of, weights
from torch_support import small_llama

from rxhash import FormatError, digest, scan
from rxhash._scan import checks

ZERO = np.zeros((4, 6), np.float32)


def found(result):
    report = result.to_dict()
    return [{(each["kind"], each["name"]) for each in report[key]} for key in ("problems", "notes")]


def reference(array):
    values = array.astype(complex if array.dtype.kind == "c" else float)
    sizes = np.abs(values[np.isfinite(values)])
    return {
        "nan": np.isnan(values).sum(),
        "inf": np.isinf(values).sum(),
        "zeros": (values == 0).sum(),
        "absmax": pytest.approx(sizes.max()),
        "rms": pytest.approx(np.sqrt(np.mean(sizes**2)), rel=1e-5),
    }


@pytest.mark.parametrize(
    "dtype",
    [
        *(np.float64, np.float32, np.float16, np.complex64, np.int8, np.int64, np.bool_, np.dtype(">f4")),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    ],
)
def test_the_figures_are_numpys(dtype):
    values = np.random.default_rng(0).normal(0, 8, (263, 257))
    values[3, :5] = 0, -0.0, 0, 0, 0
    if is_floating := np.dtype(dtype).kind not in "ib":
        values[-1, -3:] = np.nan, np.inf, -np.inf
    array = values.astype(dtype)
    result = scan({"w": array, "turned": array.T})
    assert vars(result.tensors["w"]) == vars(scan({"w": array}, threads=1).tensors["w"]) == reference(array)
    assert vars(result.tensors["turned"]) == reference(array)
    assert result.healthy is not is_floating


@pytest.fixture(scope="module")
def broken():
    """Its tensors are longer than a stream's window, and the faults lie at their ends."""
    arrays = weights("a", "b", "c", "near", shape=(700, 501)) | {"empty": np.zeros((0, 3), np.float32)}
    arrays["a"][-1, -1], arrays["b"][-1, -2] = np.nan, -np.inf
    arrays["copy"], arrays["near"] = arrays["c"].copy(), arrays["c"].copy()
    arrays["near"][-1, -1] *= -1  # Only a digest can tell this one from a copy.
    return arrays | {"zero": ZERO}


def through_one_buffer(arrays):
    buffer = np.empty(max(each.size for each in arrays.values()), np.float32)
    for name, array in arrays.items():
        view = buffer[: array.size].reshape(array.shape)
        view[...] = array
        yield name, view


class Pipe:
    def __init__(self, content):
        self.read = io.BytesIO(content).read


def torch_file(arrays, path):
    torch.save({name: torch.from_numpy(each) for name, each in arrays.items()}, path)
    return path


def remote_shards(arrays, folder, store):
    for each in save_sharded(folder, arrays).iterdir():
        fsspec.filesystem("memory").pipe(f"/{folder.name}/{each.name}", each.read_bytes())
    return f"memory://{folder.name}"


SOURCES = {
    "mapping": lambda arrays, *_: arrays,
    "iterable": lambda arrays, *_: through_one_buffer(arrays),
    "file": lambda arrays, folder, _: save(folder / "m.safetensors", arrays),
    "shards": lambda arrays, folder, _: save_sharded(folder, arrays),
    "torch": lambda arrays, folder, _: torch_file(arrays, folder / "m.pt"),
    "pipe": lambda arrays, *_: Pipe(serialized(arrays)),
    "url": lambda arrays, _, store: store.put("m.safetensors", serialized(arrays)),
    "remote shards": remote_shards,
    "archive": lambda arrays, *_: Pipe(
        tar_of(
            {
                "model.fp16.safetensors": serialized({"c": ZERO * np.nan}),
                "model.safetensors": serialized(arrays),
            }
        )
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_one_answer(kind, broken, tmp_path, store):
    calls = []
    result = scan(SOURCES[kind](broken, tmp_path, store), progress=lambda *both: calls.append(both))
    problems, notes = found(result)
    assert problems == {("nan", "a"), ("inf", "b")}
    assert notes in ({("zeros", "zero"), ("copy", name)} for name in ("c", "copy"))
    assert result.tensors.keys() == broken.keys()
    assert all(vars(result.tensors[name]) == reference(each) for name, each in broken.items() if each.size)
    assert calls[-1][0] == calls[-1][1] >= sum(each.nbytes for each in broken.values())
    assert scan(SOURCES[kind](broken, tmp_path, store), exclude=["a", "b"]).healthy


def test_an_iterable_is_not_kept_alive():
    alive = []

    def tensors():
        for _ in range(6):
            assert sum(each() is not None for each in alive) <= 2
            alive.append(weakref.ref(array := np.ones(1 << 18, np.float32)))
            yield array

    assert len(scan(tensors()).tensors) == 6


def test_only_candidates_are_hashed(broken, monkeypatch):
    hashed, hash_tensors = [], checks.hash_tensors

    def recorded(scheme, tensors, workers):
        hashed.extend(each.name for each in tensors)
        return hash_tensors(scheme, tensors, workers)

    monkeypatch.setattr(checks, "hash_tensors", recorded)
    scan(broken | {"rows moved": broken["c"][::-1]})
    assert sorted(hashed) == ["c", "copy", "near"]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_live_model_with_ties_a_lora_and_an_optimizer(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = small_llama(tie_word_embeddings=True)
    result = scan(model)
    assert found(result) == [set(), set()]
    assert result.tensors["lm_head.weight"] == result.tensors["model.embed_tokens.weight"]
    twice = scan({name: each.clone() for name, each in model.state_dict().items()})
    assert (found(twice), "stored twice" in str(twice)) == ([set(), {("copy", "lm_head.weight")}], True)

    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"]))
    result = scan(tuned)
    assert result.healthy
    assert {each["detail"] for each in result.to_dict()["notes"]} == {"as one factor of a fresh LoRA is"}
    optimizer = torch.optim.AdamW(tuned.parameters())
    tuned(torch.tensor([[1, 2, 3]])).logits.square().sum().backward()
    optimizer.step()
    result = scan(optimizer.state_dict())
    assert (result.healthy, "optimizer's state" in str(result)) == (True, True)
    model.model.rotary_emb.inv_freq[0] = torch.nan
    assert found(scan(model))[0] == {("nan", "model.rotary_emb.inv_freq")}


MASK = np.triu(np.full((4, 6), -np.inf, np.float32), 1)


@pytest.mark.parametrize(
    ("arrays", "problems", "notes"),
    [
        ({"a.bias": ZERO[0], "b.bias": ZERO[1], "cls": ZERO[:1], "ids": ZERO.astype(int)}, "", ""),
        ({f"{n}.norm.weight": np.ones(6) for n in range(2)}, "", ""),
        ({f"h.{n}.attn.bias": np.tril(np.ones((4, 4))) for n in range(2)}, "", ""),
        ({f"{n}.inv_freq": 0.5 ** np.arange(6) for n in range(2)}, "", ""),
        ({f"{n}.g_idx": np.arange(6) for n in range(2)}, "", ""),
        ({f"{n}.qweight": np.arange(24).reshape(4, 6) for n in range(2)}, "", "copy"),
        ({"causal": MASK, "attn_mask": MASK + 1, "observer.min_val": np.array(np.inf)}, "", "inf inf inf"),
        ({"mask_decoder.weight": MASK, "logit_scale": np.array(np.inf)}, "inf inf", ""),
        ({"attn_mask": ZERO * np.nan}, "nan", ""),
        ({"0.mlp.down_proj.weight": ZERO} | weights("0.mlp.up_proj.weight", seed=1), "", "zeros"),
        ({"0.mlp.down_proj.weight": ZERO, "0.mlp.up_proj.weight": ZERO.copy()}, "zeros zeros", ""),
        ({"embed_tokens.weight": -ZERO}, "zeros", ""),
        ({"q.lora_A.weight": ZERO, "q.lora_B.weight": ZERO.T.copy()}, "zeros zeros", ""),
        ({"q.lora_A.one.weight": ZERO, "q.lora_B.two.weight": ZERO.T.copy()}, "", "zeros zeros"),
    ],
)
def test_faults_notes_and_what_is_normal(arrays, problems, notes):
    result = scan(weights("other") | arrays)
    assert [" ".join(kind for kind, _ in each) for each in found(result)] == [problems, notes]
    assert result.healthy == (not problems)


def test_nothing_but_zeros_is_a_fault_unless_a_filter_chose_them():
    assert not scan({"w": ZERO}).healthy
    assert not scan({"0.weight": ZERO, "1.weight": ZERO.copy(), "0.bias": np.ones(4)}).healthy
    assert scan(weights() | {"w": ZERO}, include="w").healthy


def test_scratch_buffers_are_notes_and_plain_attributes_are_named():
    layer = torch.nn.Linear(3, 3)
    layer.register_buffer("scratch", torch.full((3, 3), torch.nan), persistent=False)
    layer.register_buffer("cache", torch.zeros(3, 3), persistent=False)
    layer.hidden = torch.full((3,), torch.nan)
    result = scan(layer)
    assert (found(result), result.to_dict()["unchecked_names"]) == ([set(), {("nan", "scratch")}], ["hidden"])


def test_what_was_not_looked_at_is_named(tmp_path):
    header = {"packed": entry(0, 2, "F4", [4]), "w": entry(2, 4)}
    (tmp_path / "model.safetensors").write_bytes(raw_file(header, b"abcd"))
    torch.save({"m": torch.ones(2)}, tmp_path / "optimizer.pt")
    result = scan(tmp_path)
    assert result.to_dict()["unchecked_names"] == ["packed"]
    assert "optimizer.pt: by zip CRC; its values were not scanned" in str(result)
    assert all(text in str(result) for text in ("packed: a scan can't read f4", "optimizer.pt"))
    with pytest.raises(FormatError, match="never passes"):
        scan(tmp_path, include="packed")


@pytest.mark.parametrize("source", [{}, iter(()), {"lr": 0.1}, {"w": np.zeros(0)}])
def test_a_scan_of_nothing_never_passes(source):
    with pytest.raises(FormatError, match="never passes"):
        scan(source)


def test_manifests_and_idle_patterns_are_refused():
    for manifest in (digest(weights()), FROZEN / "manifest-1.json"):
        with pytest.raises(FormatError, match="is a manifest"):
            scan(manifest)
    with pytest.raises(FormatError, match="matches nothing"):
        scan(weights(), exclude="typo")


def test_the_report_fits_a_screen_and_keeps_names_as_text():
    arrays = {}
    for letter in "\x1babcdefghijklmnopqrstuvwxyz":
        for layer in range(20):
            arrays |= {f"{layer}.{letter}{n}": ZERO + each for n, each in enumerate((np.nan, np.inf, 0))}
    result = scan(arrays)
    lines = str(result).splitlines()
    assert lines[0] == "BROKEN: 540 nan, 540 inf, 540 notes (1,620 tensors scanned)"
    assert lines[1] == r"  nan         {0..19}.\x1b0 (20): 480 values"
    assert len(lines) <= 20
    assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(TypeError, match="healthy"):
        bool(result)


def test_the_command(broken, tmp_path):
    path = save(tmp_path / "m.safetensors", broken)
    done = cli("scan", "-", "--json", input=path.read_bytes(), text=False)
    assert (done.returncode, json.loads(done.stdout)["tensors"]["a"]["nan"]) == (1, 1)
    done = cli("scan", path, "--include", "c*")
    assert (done.returncode, done.stdout.splitlines()[1]) == (0, "  note: copy  copy equals c")
    path.write_bytes(path.read_bytes()[:-1])
    done = cli("scan", "-", input=path.read_bytes(), text=False)
    assert (done.returncode, done.stdout, b"Traceback" in done.stderr) == (2, b"", False)


@pytest.mark.hub
def test_a_real_model_is_quiet(hub_model):
    assert found(scan(hub_model(SMOL))) == [set(), set()]


def test_a_dead_expert_is_found_in_a_stack():
    rng = np.random.default_rng(0)
    stacks = {
        f"mlp.experts.{name}": rng.random((3, 4, 6), np.float32) for name in ("gate_up_proj", "down_proj")
    }
    stacks["mlp.experts.down_proj"][1] = 0
    assert found(scan(stacks)) == [set(), {("zeros", "mlp.experts.1.down_proj.weight")}]
    stacks["mlp.experts.gate_up_proj"][1] = 0
    assert found(scan(stacks))[0] == {("zeros", f"{name.replace('s.', 's.1.')}.weight") for name in stacks}
