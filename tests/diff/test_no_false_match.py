"""Build a random source, and change one random thing in it. The verdict must fail or name that place."""

import collections
import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from support import SCHEMES, save, save_sharded

from rxhash import MismatchError, digest, verify

SEEDS = range(60)


class Places:
    """Gives each part of a source its value. Two builds from one seed differ only at the place `changed`."""

    def __init__(self, seed, changed=None):
        self.rng, self.changed, self.names = random.Random(seed), changed, []

    def is_changed(self, name):
        self.names.append(name)
        return name == self.changed

    def array(self, name):
        shape = self.rng.choice([(3,), (2, 3), (3, 3)])
        array = np.random.default_rng(self.rng.getrandbits(32)).standard_normal(shape, np.float32)
        array.reshape(-1).view(np.uint8)[self.rng.randrange(array.nbytes)] ^= self.is_changed(name)
        return array

    def one_of(self, name, *pairs):
        return self.rng.choice(pairs)[self.is_changed(name)]


def folder(places, path):
    rng, arrays = places.rng, {name: places.array(name) for name in ("a", "b", "c")}
    if rng.random() < 0.5:
        save_sharded(path, arrays)
    else:
        save(path / rng.choice(["model.safetensors", "adapter_model.safetensors"]), arrays)
    for name in rng.sample(
        ["optimizer.pt", "README.md", "logs/run.txt", "vocab.txt", "a/b/c.py", "x.json"], 3
    ):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if (text := places.one_of(name, ("1", "2"), ("1", None), (None, "1"))) is not None:
            (path / name).write_text(text)
    for name in rng.sample(["config.json", "adapter_config.json", "generation_config.json"], 2):
        values = {
            key: places.one_of(f"{name}/{key}", (8, 0), (True, None), ([1], [1, 1]), (0.3, float("nan")))
            for key in ("lora_alpha", "theta", "inner.size")
        }
        values["inner"] = {"size": values.pop("inner.size")}
        (path / name).write_text(json.dumps(values))
    return path, {}


@dataclasses.dataclass
class Record:
    a: object
    b: object


class Stateful:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state


class Opaque:
    def __init__(self, value):
        self.value = value


def nested(places, name, depth):
    def both(first, second):
        return [nested(places, f"{name}.{key}", depth - 1) for key in (first, second)]

    leaves = [
        lambda: places.array(name),
        lambda: Opaque(places.array(name)),
        lambda: places.one_of(
            name, (0.3, float("nan")), ({1}, {2}), (torch.half, torch.float), (None, 0), ([], {})
        ),
        lambda: torch.Generator().manual_seed(places.one_of(f"{name}.state", (1, 2))),
    ]
    containers = [
        lambda: dict(zip("ab", both("a", "b"), strict=True)),
        lambda: Record(*both("a", "b")),
        lambda: Stateful(dict(zip("ab", both("a", "b"), strict=True))),
        lambda: collections.deque(both(0, 1)),
        lambda: collections.namedtuple("Two", "a b")(*both(0, 1)),
        lambda: module(places, f"{name}."),
    ]
    return places.rng.choice(containers if depth else leaves)()


def nested_object(places, path):
    return {"w": places.array("w"), "state": nested(places, "state", 3)}, {}


def module(places, prefix=""):
    def parameter(name):
        return torch.nn.Parameter(torch.tensor(places.array(prefix + name)))

    net = torch.nn.Module()
    net.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(3))
    for number, layer in enumerate(net.layers):
        layer.up, layer.down = parameter(f"layers.{number}.up"), parameter(f"layers.{number}.down")
        layer.register_buffer("cache", parameter(f"layers.{number}.cache").data, persistent=False)
        layer.absorbed = parameter(f"layers.{number}.absorbed").data
    first, second = net.layers[0], net.layers[2]
    net.tail = torch.nn.Module()
    net.tail.head = places.one_of(prefix + "tail.head", (first.up, second.up), (first.down, first.up))
    if places.is_changed(prefix + "layers.1"):
        net.layers[1].up, net.layers[1].down = net.layers[1].down, net.layers[1].up
    return net


def renamed_module(places, path):
    net = module(places)
    prefix = places.rng.choice(["model", "base", None])
    if prefix and path.name != "expected":
        net = torch.nn.ModuleDict({prefix: net})
    return net, {"allow": "renamed"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("build", [folder, nested_object, renamed_module])
def test_one_change_anywhere(tmp_path, build, seed):
    rng, original = random.Random(f"choices {seed}"), Places(seed)
    expected, options = build(original, tmp_path / "expected")
    options["scheme"] = rng.choice(SCHEMES)
    if rng.random() < 0.5 and (options["scheme"] != "strict" or build is not renamed_module):
        digest(expected, scheme=options["scheme"]).save(expected := tmp_path / "manifest.json")
    verify(build(Places(seed), tmp_path / "same")[0], against=expected, **options)
    for number, place in enumerate(rng.sample(original.names, min(len(original.names), 6))):
        changed, _ = build(Places(seed, place), tmp_path / f"changed {number}")
        try:
            result = verify(changed, against=expected, **options)
        except MismatchError:
            continue
        assert place in result.unchecked, f"{place} changed, and the report says:\n{result}"
