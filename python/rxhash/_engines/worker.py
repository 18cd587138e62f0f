"""Answers a request inside one rank of an engine. No exception leaves it, since one can upset the server."""

from __future__ import annotations

import abc
import contextlib
import json
from typing import TYPE_CHECKING, Any

from .._base.json_digest import json_digest
from .._base.text import first_line
from .._errors import FormatError, RxhashError
from .._hashing.workers import Workers
from .messages import ASLEEP, EngineRequest, parse_request

if TYPE_CHECKING:
    import torch

    from .plan import LoadingPlan

MAX_PLANS = 2
#: The plans are kept on the model, so that they go when it does.
_PLANS = "_rxhash_plans"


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

    def unchecked(self) -> list[str]:
        """What else it serves with, such as a draft model."""
        return []


def _plan(rank: Rank, request: EngineRequest) -> LoadingPlan | None:
    from .plan import make_plan

    plans: dict[str, LoadingPlan] = vars(rank.model()).setdefault(_PLANS, {})
    if request.key not in plans and request.listing is not None:
        if request.key != json_digest(request.listing):
            raise FormatError("the request's key is not the digest of its listing")
        plans[request.key] = make_plan(rank, request.listing)
        while len(plans) > MAX_PLANS:
            del plans[next(iter(plans))]
    return plans.get(request.key)


def _weights(rank: Rank, request: EngineRequest) -> dict[str, Any]:
    from .plan import LiveModel

    if (plan := _plan(rank, request)) is None:
        return {"needs_listing": True}
    report = LiveModel(rank.model(), plan).report(Workers(on_device=request.on_device))
    report["unchecked"] += rank.unchecked()
    return report | {"ties_embeddings": rank.ties_embeddings()}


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
