"""A two-rank engine of a few lines, whose loader has the habits of real ones. It answers as vLLM's route does."""

import contextlib
import json

import torch
from torch.nn import Parameter

from rxhash._engines.connection import Connection
from rxhash._engines.worker import Rank, answer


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


class ToyRank(Rank):
    def __init__(self, rank, weights):
        self.served, self.builds = Toy(rank), 0
        self.served.load_weights((name, each.clone()) for name, each in weights.items())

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
        return Toy(self.served.rank)

    def folder(self):
        return ""

    def group(self):
        return None

    def ties_embeddings(self):
        return True


class ToyEngine(Connection):
    label = "the toy"

    def __init__(self, weights):
        self.ranks = [ToyRank(rank, weights) for rank in range(2)]

    def ask(self, request):
        return [json.loads(answer(rank, request.text())) for rank in self.ranks]
