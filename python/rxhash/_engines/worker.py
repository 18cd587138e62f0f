"""Answers a request inside one rank of an engine. No exception leaves it, since one can upset the server."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._base.json_digest import json_digest
from .._base.text import first_line
from .._errors import FormatError, RxhashError
from .._hashing.workers import Workers
from .messages import ASLEEP, EngineRequest, Listed, Wanted, parse_request

if TYPE_CHECKING:
    import torch

    from .._tensor.base import Tensor
    from .adapters.loaded import LoadedAdapter
    from .inspection import Inspection
    from .live import LiveModel
    from .plan import LoadingPlan
    from .receipts import HeldSlice, Receipts

MAX_PLANS = 2
#: What a rank has learnt is kept on the model, so that it goes when the model does.
_MEMORY = "_rxhash_memory"
#: The buffers for adapters. Those in use are checked with their adapter, and nothing reads the others.
_SLOTS = re.compile(r"(lora_[ab]_stacked(_2d)?|[AB]_buffer(_qkv|_gate_up)?)$")


class Rank(abc.ABC):
    """What rxhash needs of one rank of an engine. Each method may use that engine's internals."""

    @abc.abstractmethod
    def engine(self) -> str:
        """Its name and version."""

    @abc.abstractmethod
    def place(self) -> dict[str, tuple[int, int]]:
        """For each kind of parallelism, this rank's index and the number of such ranks."""

    @abc.abstractmethod
    def model(self) -> torch.nn.Module:
        """The model that it serves."""

    @abc.abstractmethod
    def loading(self) -> contextlib.AbstractContextManager[object]:
        """The settings under which the engine builds a model and loads it."""

    @abc.abstractmethod
    def build(self) -> torch.nn.Module:
        """A new model like that one, with nothing loaded."""

    @abc.abstractmethod
    def ties_embeddings(self) -> bool:
        """Whether its config says that the output head is the embedding."""

    @abc.abstractmethod
    def folder(self) -> str:
        """The checkpoint that the engine was started with: a path, or a name on the hub."""

    @abc.abstractmethod
    def group(self) -> torch.distributed.ProcessGroup | None:
        """The ranks that share out each tensor with this one. They must all get a request at the same time."""

    def adapters(self) -> Sequence[LoadedAdapter]:
        """The LoRA adapters that it has loaded."""
        return []

    def unchecked(self) -> list[str]:
        """What else it serves with, such as a draft model."""
        return []


@dataclasses.dataclass
class _Memory:
    """It holds no digest of what the engine holds now, so every check reads the weights anew."""

    inspection: Inspection
    receipts: Receipts
    plans: dict[str, tuple[list[Listed], LoadingPlan]] = dataclasses.field(default_factory=dict)
    #: The tensors of the engine's own checkpoint that have been read for their receipts.
    looked_up: set[str] = dataclasses.field(default_factory=set)


def _memory(rank: Rank) -> _Memory:
    from .inspection import inspect_engine
    from .receipts import Receipts
    from .seals import seals_of

    model = rank.model()
    if _MEMORY not in vars(model):
        devices = [each.device for each in model.parameters()]
        inspection = inspect_engine(rank, next((each for each in devices if each.type != "cpu"), devices[0]))
        seals = seals_of(model)
        if seals:
            seals.reworked = inspection.reworked
        vars(model)[_MEMORY] = _Memory(inspection, seals.receipts if seals else Receipts())
    memory: _Memory = vars(model)[_MEMORY]
    return memory


def _look(rank: Rank, request: EngineRequest, workers: Workers) -> LiveModel | None:
    """None if the rank has no plan for the request, and needs its listing."""
    from .live import LiveModel
    from .plan import make_plan
    from .seals import seals_of

    if request.listing is not None and request.key != json_digest(request.listing):
        raise FormatError("the request's key is not the digest of its listing")
    memory = _memory(rank)
    plans = memory.plans
    if request.key not in plans and request.listing is not None:
        plans[request.key] = request.listing, make_plan(rank, request.listing)
        while len(plans) > MAX_PLANS:
            del plans[next(iter(plans))]
    if request.key not in plans:
        return None
    listing, plan = plans[request.key]
    seals = seals_of(rank.model())
    if seals:
        seals.workers = workers
    live = LiveModel(rank.model(), listing, plan, memory.inspection, seals, workers)
    if seals and live.has_new_places:
        seals.layout.add(plan, listing)
    return live


@contextlib.contextmanager
def _checkpoint(rank: Rank) -> Iterator[list[Tensor]]:
    """The tensors that the engine was started with. On dummy weights its folder may have none."""
    from .._hashing.digester import Digester
    from .._hashing.options import DigestOptions

    digester = Digester(DigestOptions())
    with contextlib.ExitStack() as resources:
        tensors = []
        with contextlib.suppress(RxhashError, OSError):
            tensors = digester.whole(resources.enter_context(digester.open(rank.folder()))).tensors
        yield tensors


def _own_listing(rank: Rank) -> list[Listed]:
    with _checkpoint(rank) as tensors:
        listing = sorted(Listed(each.name, each.dtype, each.shape) for each in tensors)
    plans = _memory(rank).plans
    return listing or max((each for each, _ in plans.values()), key=len, default=[])


def _look_up(rank: Rank, held: Sequence[HeldSlice], workers: Workers) -> None:
    """The slices that were sealed at the start have no receipts, but the checkpoint that they came from gives them."""
    memory = _memory(rank)
    lacking: dict[str, list[HeldSlice]] = {}
    for each in held:
        name = each.holding.tensor.name
        is_sealed = each.view is None and each.holding.needs_receipt
        if is_sealed and name not in memory.looked_up and not memory.receipts.wholes(each):
            lacking.setdefault(name, []).append(each)
    if not lacking:
        return
    with _checkpoint(rank) as tensors:
        for tensor in tensors:
            holdings = [each.holding for each in lacking.get(tensor.name, ())]
            boxes = [(box, dtype) for listed, box, dtype in holdings if listed.shape == tensor.shape]
            memory.receipts.take(tensor, boxes, workers)
    memory.looked_up.update(lacking)


def _with_receipts(rank: Rank, request: EngineRequest, workers: Workers) -> LiveModel | None:
    """The ranks of the group take each step together, so that one that fails leaves none waiting."""
    from .._ranks.collectives import Ranks

    def look() -> tuple[LiveModel | None, bool]:
        live = _look(rank, request, workers)
        if live:
            _look_up(rank, live.held, workers)
        return live, live is not None

    group = rank.group()
    if group is None:
        return look()[0]
    ranks = Ranks(group)
    live, are_ready = ranks.keep_and_gather(look)
    if live is None or not all(are_ready):
        return None
    _memory(rank).receipts.join(ranks, live.held, workers)
    return live


def _weights(rank: Rank, request: EngineRequest) -> dict[str, Any]:
    if request.wanted is Wanted.LISTING:
        return {"listing": _own_listing(rank)}
    workers = Workers(on_device=request.on_device)
    if request.wanted is Wanted.ADAPTERS:
        from .adapters.loaded import read_adapters

        return {"factors": read_adapters(rank.adapters(), request.listing, workers)}
    wants_receipts = request.wanted is Wanted.RECEIPTS
    live = (_with_receipts if wants_receipts else _look)(rank, request, workers)
    if live is None:
        return {"needs_listing": True}
    slices = live.slices()
    if wants_receipts:
        receipts = _memory(rank).receipts
        slices = [
            each._replace(receipts=receipts.of(held.holding))
            for each, held in zip(slices, live.held, strict=True)
        ]
    report = {**live.report(), "slices": slices, "ties_embeddings": rank.ties_embeddings()}
    report["unchecked"] = [name for name in report["unchecked"] if not _SLOTS.search(name)] + rank.unchecked()
    report["adapters"] = [each.name for each in rank.adapters()]
    return report


def answer(rank: Rank, text: str | bytes, is_asleep: bool = False) -> str:
    """An `Answer`, as JSON."""
    reply: dict[str, Any] = {"nonce": "", "place": {}}
    try:
        request = parse_request(text)
        reply["nonce"] = request.nonce
        reply["place"] = rank.place()
        reply |= {"error": ASLEEP} if is_asleep else _weights(rank, request)
        return json.dumps(reply, separators=(",", ":"))
    except RxhashError as error:
        cause = first_line(error)
    except BaseException as error:  # Also a panic in the core, which is no Exception.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise  # These are how the engine stops its workers.
        name = "this engine"
        with contextlib.suppress(Exception):
            name = rank.engine()
        cause = (
            f"rxhash can't trace the loader of {name} ({type(error).__name__}: {first_line(error)}), so "
            "upgrade rxhash on the server, or compare the replies of the engine's own weight checker"
        )
    return json.dumps({"nonce": reply["nonce"], "place": {}, "error": cause})
