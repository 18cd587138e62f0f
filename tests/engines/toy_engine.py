"""A two-rank engine of a few lines, whose loader has the habits of real ones. It answers as vLLM's route does."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import Parameter

from rxhash import diff
from rxhash._engines import check, seals
from rxhash._engines.connection import Connection
from rxhash._engines.worker import Rank, answer
from rxhash._ranks import collectives
from rxhash._ranks.collectives import Ranks


def checkpoint(seed=0, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "embed_tokens.weight": (10, 4),
        "qkv.weight": (24, 4),
        "gate.weight": (6, 4),
        "up.weight": (6, 4),
    }
    shapes |= {"down.weight": (4, 6), "router.bias": (3,), "scale": ()}
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


class Toy(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.rank = rank
        for name, shape in {
            "embed": (8, 4),
            "qkv": (12, 4),
            "gate_up": (6, 4),
            "down": (3, 4),
            "scale": (1,),
        }.items():
            setattr(self, name, Parameter(torch.empty(shape, dtype=torch.bfloat16)))
        self.router = Parameter(torch.rand(3))
        self.register_buffer("cos", torch.arange(6.0).cos().view(3, 2), persistent=False)

    def load_weights(self, weights):
        halves = {}
        for name, weight in weights:
            if name == "embed_tokens.weight":  # The vocabulary is padded.
                own = weight[8 * self.rank :][:8]
                self.embed.data[: len(own)] = own
                self.embed.data[len(own) :] = 0
            elif name == "qkv.weight":  # The checkpoint has q, k and v head by head.
                by_kind = weight.view(4, 3, 2, 4).transpose(0, 1).reshape(24, 4)
                for part, into in zip(by_kind.chunk(3), self.qkv.data.chunk(3), strict=True):
                    into.copy_(part.chunk(2)[self.rank])
            elif name in ("gate.weight", "up.weight"):
                halves[name] = weight.chunk(2)[self.rank]
                if len(halves) == 2:
                    self.gate_up.data.copy_(torch.cat([halves["gate.weight"], halves["up.weight"]]))
            elif name == "down.weight":
                self.down.data = weight.chunk(2, 1)[self.rank].t().to(torch.bfloat16).contiguous()
            elif name == "router.bias":
                self.router.data.copy_(weight)
            elif name == "router.log":
                self.router.data.copy_(weight)
                self.router.data.copy_(-self.router.exp())
            elif name == "scale":
                self.scale.data.fill_(weight.item())
            elif not name.startswith(("draft.", "lm_head.", "rotary_emb.")):
                raise KeyError(name)


class Repacking:
    """A method of quantisation, which runs `repack` on the layer."""

    def __init__(self, repack):
        self.repack = repack

    def process_weights_after_loading(self, layer):
        self.repack(layer)


class ThreadRanks(Ranks):
    """Ranks that are threads. The real engines' tests join slices over gloo."""

    def __init__(self, group):
        self.rank, self._posts, self._barrier = group
        self.size, self.global_ranks = 2, [0, 1]
        self.process_group = self

    def all_to_all(self, sent, sizes, expected):
        self._posts[self.rank] = sent.split(sizes)
        self._barrier.wait(20)
        received = torch.cat([each[self.rank] for each in self._posts])
        self._barrier.wait(20)
        return received


class ToyRank(Rank):
    def __init__(self, group, weights, repack, is_sealed, folder):
        self._group, self._repack, self._folder, self.builds = group, repack, str(folder), -1
        self.served = self.build()
        if is_sealed:
            seals.attach(self.served, self)
        self.load(weights)
        self.process()

    def load(self, weights):
        self.served.load_weights((name, each.clone()) for name, each in weights.items())

    def process(self):
        if self._repack:
            with torch.no_grad():
                self.served.quant_method.process_weights_after_loading(self.served)

    def engine(self):
        return "Toy 1.0"

    def place(self):
        return {"dp": (0, 1), "tp": (self.served.rank, 2)}

    def model(self):
        return self.served

    def loading(self):
        return contextlib.nullcontext()

    def build(self):
        self.builds += 1
        built = Toy(self._group[0])
        built.quant_method = self._repack and Repacking(self._repack)
        return built

    def folder(self):
        return self._folder

    def group(self):
        return self._group

    def ties_embeddings(self):
        return True


class ToyEngine(Connection):
    label = "the toy"

    def __init__(self, weights, repack=None, is_sealed=False, folder="no-such-folder"):
        shared = [None, None], threading.Barrier(2)
        self.ranks = [ToyRank((rank, *shared), weights, repack, is_sealed, folder) for rank in range(2)]

    def load(self, weights):
        for rank in self.ranks:
            rank.load(weights)

    def process(self):
        for rank in self.ranks:
            rank.process()

    def ask(self, request):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda rank: json.loads(answer(rank, request.text())), self.ranks))


ADDRESS = "vllm://toy"


@pytest.fixture
def serve(monkeypatch):
    engines = {}

    def start(weights, address=ADDRESS, **settings):
        engines[address] = ToyEngine(weights, **settings)
        engines[address].label = address
        return engines[address]

    monkeypatch.setattr(check, "connect", engines.get)
    monkeypatch.setattr(collectives, "Ranks", ThreadRanks)
    return start


def found(reference, **options):
    return [(each.kind, each.name, each.detail) for each in diff(reference, ADDRESS, **options).findings]
