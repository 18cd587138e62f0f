"""Each public call gives on a device whose memory the host can't read what it gives on the CPU."""

import copy

import peft
import pytest
import torch
from gpu_checks import mixture, sealed_layers
from safetensors.torch import save_file
from simulated_ranks import World
from simulation import FAR, far
from support import SCHEMES
from torch_support import small_llama, small_net, torch_reference

import rxhash
from rxhash._hashing.options import DigestOptions
from rxhash._ranks.digest import digest_on_all_ranks


def damaged(device):
    old = {name: torch.randn(96, 700) for name in "abcdefgh"}
    new = {
        "a": old["a"].bfloat16(),
        "b": old["b"].T,
        "c": old["c"] * 2,
        "d": old["d"].roll(1, 0),
        "e": old["e"][:, :350],
        "f": old["f"].index_fill(1, torch.tensor([5]), torch.nan),
        "g": old["g"] * 0,
        "renamed": old["h"],
    }
    return [{name: each.to(device) for name, each in side.items()} for side in (old, new)]


def digests(device, folder):
    tensors = far(mixture()) if device == FAR else mixture()
    found = [rxhash.digest(tensors, scheme=scheme, cast=cast) for scheme in SCHEMES for cast in (None, "f16")]
    found.append(rxhash.digest({**tensors, "step": 3}, whole=True))
    return found, rxhash.tensor_digest(tensors["transposed"]), rxhash.sha256_many(list(tensors.values()))


def comparisons(device, folder):
    old, new = damaged(device)
    save_file({name: each.cpu() for name, each in old.items()}, folder / "old.safetensors")
    sides = old, folder / "old.safetensors", rxhash.digest(old)
    return [rxhash.diff(each, new, values=True).to_dict()["findings"] for each in sides]


def a_model_and_its_folder(device, folder):
    model = small_llama()
    model.save_pretrained(folder)
    return rxhash.verify(model.to(device), against=folder).to_dict(), rxhash.scan(model).to_dict()


def scans(device, folder):
    return rxhash.scan(damaged(device)[1]).to_dict()


def taps(device, folder):
    sent = rxhash.tap(damaged(device)[1].items(), cast="bf16")
    assert all(tensor.device == device for _, tensor in sent)
    return sent.manifest


def the_checker(device, folder):
    checker = rxhash.StrictWeightChecker(small_net().to(device), scramble=True)
    before = checker.checksum()["checksums"]
    checker.snapshot()
    checker.reset_tensors()
    return before, checker.checksum()["checksums"] == before


def outputs(device, folder):
    ours, ids = -torch.rand(4, 50).to(device), torch.arange(400).to(device)
    errors = rxhash.parity.parity_errors(ours, ours.bfloat16(), mask=ours < -0.1)
    windows = rxhash.tokens.window_digests(ids, [0, 7], 16)
    return errors, rxhash.parity.output_fingerprint(ours), rxhash.token_digest(ids), windows


def adapters(device, folder):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small_llama(), config)
    merged = copy.deepcopy(model).merge_and_unload().to(device)
    model.to(device)
    found = rxhash.diff(small_llama().to(device), merged, adapter=model)
    assert found.passed
    return str(rxhash.lora.inspect(model)), str(found)


def watches(device, folder):
    found = []
    for options in {}, {"background": True}, {"trace": True, "log": folder / device.type}:
        model = torch.nn.Linear(8, 8).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with rxhash.watch(model, optimizer, **options) as watch:
            model(torch.ones(8, device=device)).sum().backward()
            optimizer.step()
            found.append(watch.latest)
    return found


def seals(device, folder):
    load, are_sealed = sealed_layers(3, 64, device)
    load()
    return are_sealed()


CALLS = [
    digests,
    comparisons,
    a_model_and_its_folder,
    scans,
    taps,
    the_checker,
    outputs,
    adapters,
    watches,
    seals,
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_call_gives_the_same(call, tmp_path):
    results = []
    for device in torch.device("cpu"), FAR:
        torch.manual_seed(0)
        results.append(call(device, tmp_path))
    assert results[0] == results[1]
    assert results[0]


@pytest.mark.parametrize("options", [{}, {"on_device": True}, {"on_device": True, "cast": "bf16"}], ids=str)
def test_shards_of_columns_stay_on_their_devices(gpu, options):
    wholes = {"rows": torch.randn(300, 256), "columns": torch.randn(200, 900), "nan": torch.ones(6, 6) / 0}
    axes = {"rows": 0, "columns": 1, "nan": 1}
    states = [
        {name: each.chunk(3, axes[name])[rank].to(FAR) for name, each in wholes.items()} for rank in range(3)
    ]
    world = World(3)
    found = world.run(
        lambda ranks: digest_on_all_ranks(ranks, states[ranks.rank], axes, DigestOptions.among(options), True)
    )
    expected = {name: each.bfloat16() for name, each in wholes.items()} if "cast" in options else wholes
    assert {each.digest for each in found} == {torch_reference("tree", expected)}
    assert found[0]._table.suspects() == ["nan"]
    through_the_host = sum(size for each in world.ranks for device, size in each.sent if device == "cpu")
    assert (through_the_host < 50_000 and not gpu.pulled) == bool(options)
