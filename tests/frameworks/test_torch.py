"""torch tensors, modules and optimizers as sources."""

import copy
import random

import pytest
import safetensors.torch
import torch
from support import SCHEMES, SMOL, VECTORS, extra_memory, kinds, tensor_digest
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor
from torch_support import small_llama, small_net, torch_reference

from rxhash import FormatError, diff, digest, json_digest

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|prototype|deprecated|beta)")

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_loaded_tensors_have_the_digest_of_their_file(scheme):
    path = VECTORS / "mixed.safetensors"
    assert digest(safetensors.torch.load_file(path), scheme=scheme) == digest(path, scheme=scheme)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_plain_and_transposed(dtype):
    data = torch.arange(6 * dtype.itemsize, dtype=torch.uint8).reshape(2, 3, -1)
    tensor = data.view(dtype).squeeze(-1)
    for view, expected in ((tensor, data), (tensor.T, data.transpose(0, 1))):
        wanted = tensor_digest("strict", expected.numpy().tobytes(), "", str(dtype), view.shape)
        assert digest(view, scheme="strict").tensors[""].digest == wanted.hex()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_awkward_tensors(scheme):
    z = torch.randn(70, 90, dtype=torch.complex64)
    tensors = {
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "column": torch.randn(5, 3).bfloat16()[:, 1:2],
        "row": torch.randn(1, 5).bfloat16().T,
        "empty": torch.empty(0).expand(3, 0),
        "expanded": torch.arange(3).expand(4, 3),
        "conj": z.conj(),
        "conj.T": z.conj().T,
        "neg": z.conj().imag,
        "neg scalar": z[3, 3].conj().imag,
        "offset": torch.arange(10)[3:],
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "needs grad": torch.randn(3, 4, requires_grad=True).T * 2,
        "larger than a batch": torch.randn(3001, 1501).T,
    }
    assert digest(tensors, scheme=scheme).digest == torch_reference(scheme, tensors)
    assert digest(iter(tensors.items()), scheme=scheme).digest == torch_reference(scheme, tensors)


def _freed(view):
    tensor = view(torch.ones(100, 100))
    tensor.untyped_storage().resize_(0)
    return tensor


def _placeholder():
    parameter = torch.nn.Parameter(torch.empty(0))
    parameter.ds_id = 7
    return parameter


def _fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: torch.empty(3, device="meta"), "meta device"),
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.eye(3).to_mkldnn(), "mkldnn"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "scales"),
        (torch.nn.UninitializedParameter, "not initialised"),
        (lambda: _freed(lambda t: t), "freed"),
        (lambda: _freed(lambda t: t[3:].T), "freed"),
        (_placeholder, "ZeRO-3"),
        (_fake, "FakeTensor"),
    ],
)
def test_tensors_with_no_digest_are_named_and_can_be_excluded(make, says):
    module = torch.nn.Linear(2, 2)
    module._parameters["odd"] = make()
    for scheme in SCHEMES:
        with pytest.raises(FormatError, match=f"'odd'.*{says}"):
            digest(module, scheme=scheme)
    assert list(digest(module, exclude="odd").tensors) == ["bias", "weight"]


def test_subclasses():
    class Marked(torch.Tensor):
        pass

    a, b = torch.ones(2), torch.zeros(2)
    assert digest({"w": TwoTensor(a, b)}) == digest({"w.a": a, "w.b": b})
    assert digest(a.as_subclass(Marked)) == digest(a)


def test_the_model_is_left_as_it_was():
    net = small_net()
    before = copy.deepcopy(net.state_dict())
    net[0].weight.data = net[0].weight.data.T.contiguous().T
    digest(net)
    assert all(torch.equal(tensor, before[name]) for name, tensor in net.state_dict().items())
    assert all(parameter.untyped_storage().resizable() for parameter in net.parameters())


def test_ties_count_once_under_the_first_name():
    w = torch.randn(4, 4)
    tied = {"z": w, "a": w.detach(), "transposed": w.T, "e1": w[:0], "e2": w[:0]}
    manifest = digest(tied)
    assert (list(manifest.tensors), manifest.aliases) == (["e1", "e2", "transposed", "z"], {"a": "z"})
    assert digest(tied, exclude="z") == digest(manifest, exclude="z") != manifest
    assert "a" in digest(iter(tied.items())).tensors
    assert diff(tied, {name: tensor.clone() for name, tensor in tied.items()}).identical
    assert kinds(diff(tied, tied | {"a": w + 1})) == {"a": "changed"}


def test_wrappers_are_known_by_type_and_not_by_name():
    plain, wrapped = small_net(), small_net()
    wrapped[0] = checkpoint_wrapper(torch.compile(wrapped[0]))
    wrapped[1] = torch.compile(checkpoint_wrapper(torch.nn.DataParallel(wrapped[1])))
    manifest = digest(torch.compile(torch.nn.DataParallel(wrapped)))
    assert manifest.digest == torch_reference("tree", plain.state_dict())
    assert list(manifest.buffers) == ["1.cache"]
    named = torch.nn.ModuleDict({"module": plain[0], "_orig_mod": plain[2]})
    assert digest(named).tensors.keys() == named.state_dict().keys()


def test_strict_lists_a_module_as_checkers_do():
    net = torch.compile(small_net())
    expected = dict(net.named_parameters()) | dict(net.named_buffers())
    assert digest(net, scheme="strict").digest == torch_reference("strict", expected)


def test_optimizer_state():
    net = small_net()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.5)
    net(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    manifest = digest(optimizer.state_dict())
    assert manifest == digest(optimizer)
    assert manifest.tensors["state.0.exp_avg"].shape == (8, 4)
    assert manifest.extras["param_groups.0.lr"] == json_digest(0.5)


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_has_the_digest_of_what_it_saves(tmp_path, tied):
    model = small_llama(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert digest(model) == digest(tmp_path)


@pytest.mark.hub
def test_a_real_model_has_the_digest_of_its_folder(hub_model):
    from transformers import AutoModelForCausalLM

    folder = hub_model(SMOL)
    assert digest(AutoModelForCausalLM.from_pretrained(folder)) == digest(folder)


@pytest.mark.parametrize(("view", "limit"), [("x", 30), ("x.T", 100)])
def test_memory_is_bounded(view, limit):
    setup = "import torch; from rxhash import digest; x = torch.ones(8192, 16384)"
    assert extra_memory(setup, f"digest({view})") < limit


@pytest.mark.parametrize("custom", [False, True])
def test_a_module_of_very_many_tensors(custom):
    net = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(600)), small_net())
    net[5].weight = net[9].weight
    net[6].weight.data = net[7].weight.data.T
    net[8].bias.data = torch.randn(3, dtype=torch.complex64).conj()
    if custom:
        net[2].register_state_dict_post_hook(
            lambda _, state, prefix, __: state.update({prefix + "x": torch.ones(1)})
        )
    saved = {name: tensor for name, tensor in net.state_dict().items() if name != "9.weight"}
    manifest = digest(net)
    assert (manifest.digest, manifest.aliases) == (torch_reference("tree", saved), {"9.weight": "5.weight"})
    assert list(manifest.buffers) == ["600.1.cache"]
    net[3].bias.untyped_storage().resize_(0)
    with pytest.raises(FormatError, match=r"'3\.bias'.*freed"):
        digest(net)


def test_moments_are_bound_to_their_parameters_outside_the_digest(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 4)).sum().backward()
    optimizer.step()

    def resumed(order):
        new = torch.optim.AdamW([model[number].weight for number in order])
        new.load_state_dict(optimizer.state_dict())
        return {"optimizer": new, "model": model}

    live = {"model": model, "optimizer": optimizer}
    assert diff(digest(live), resumed([0, 1, 2])).identical
    findings = diff(digest(live), resumed([1, 0, 2])).findings
    assert [each.name for each in findings] == [f"optimizer.state.{number}.<parameter>" for number in (0, 1)]
    twin = copy.deepcopy(live)
    assert diff(twin, resumed([0, 1, 2]), whole=True).identical
    whole = diff(twin, resumed([1, 0, 2]), whole=True).findings
    assert [each.name for each in whole] == [each.name for each in findings]

    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, tmp_path / "state.pt")
    result = diff(tmp_path / "state.pt", live)
    assert result.identical
    assert not result.unchecked
    for whole in False, True:
        assert digest(live, whole=whole) == digest(saved, whole=whole)


@pytest.mark.parametrize("seed", range(8))
def test_nothing_is_kept_that_outlives_a_change(seed):
    draw = random.Random(seed)
    model = torch.nn.ModuleList(torch.nn.Linear(draw.randint(1, 200), 90) for _ in range(6))

    def some():
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float64])
        return torch.randn(draw.randint(1, 300), draw.randint(1, 300), dtype=dtype)

    changes = [
        lambda layer: layer.weight.data.view(-1)[-1:].add_(1) if layer.weight.is_contiguous() else None,
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(some())),
        lambda layer: setattr(layer.weight, "data", some().T),
        lambda layer: setattr(layer.weight, "data", layer.weight.data[: len(layer.weight) // 2 + 1]),
        lambda layer: layer.register_buffer(f"b{draw.randrange(3)}", some(), persistent=draw.random() < 0.7),
        lambda layer: setattr(layer, "bias", None),
    ]
    for _ in range(25):
        draw.choice(changes)(draw.choice(model))
        state, scheme = model.state_dict(), draw.choice(["tree", "flat"])
        assert digest(model, scheme=scheme).digest == torch_reference(scheme, state)
        kept = {name: each.half() for name, each in state.items() if not name.startswith("2.")}
        assert digest(model, cast="f16", exclude="2.*").digest == torch_reference("tree", kept)
    model[0].weight.untyped_storage().resize_(0)
    with pytest.raises(FormatError, match="storage freed"):
        digest(model)
