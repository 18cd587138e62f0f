"""Seals each layer when the engine processes it, so that a reworked layer is proved with no code for its kernel.

A seal holds the digests of the slices that went in, and of the tensors that came out. It trusts the engine's own
processing, as the plan trusts its loader. Nothing here may upset a load: on any error the layer just has no seal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._frameworks.torch.tensors import DTYPE_NAMES, from_torch
from .._hashing.workers import Workers
from .boxes import Axis, BlockLink, Box, TooIrregular, covered
from .messages import Listed
from .plan import (
    PROCESS,
    Builder,
    LoadingPlan,
    Place,
    PlannedParameter,
    Twin,
    digests_of,
    joined,
    layer_of,
    loaded_parameters,
    own_tensors,
    parameters_of,
    processors,
    views_of,
    within_reach,
)
from .receipts import Receipts

#: The attribute of the model that holds its seals, so that they go when it does.
_SEALS = "_rxhash_seals"
#: A layer's buffers up to this size are scales that its processing sets. Larger ones are scratch space.
_SCALES = 1024

#: A tensor's name, and a place in it, or None for all of it.
Spot: TypeAlias = tuple[str, Place | None]


@dataclasses.dataclass
class Seal:
    #: The digest is empty where the tensor was gone, or did not have the form in which it is loaded.
    went_in: dict[Spot, str]
    came_out: dict[Spot, str]
    #: The tensors that the processing made, and the digest that each parameter of other layers had by then.
    made: set[str]
    made_from: dict[str, str]
    #: The processing function and the attributes of its owner, which decide what it does.
    setup: list[object] = dataclasses.field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        """Whether the processing left the layer as it was loaded."""
        return all(
            self.went_in.get(spot) == digest
            for spot, digest in self.came_out.items()
            if spot[0] not in self.made
        )


class _Activity(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notes whether any operation runs."""

    is_idle = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.is_idle &= func.is_view
        return func(*args, **(kwargs or {}))


class _Layout:
    """Where the loader puts each tensor that it has been given so far."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._twin: Twin | None = None
        self.forms: dict[str, PlannedParameter] = {}
        self.places: dict[str, set[Place]] = {}
        #: For a tensor's name and shape, each box of it with the parameter that takes it.
        self.boxes: dict[tuple[str, tuple[int, ...]], set[tuple[Box, str]]] = {}
        self.derived: dict[str, list[str]] = {}
        self._is_covered: dict[str, bool] = {}

    def add(self, plan: LoadingPlan, listing: list[Listed]) -> None:
        for each in listing:
            self.boxes.setdefault((each.name, each.shape), set())
        self.derived |= plan.derived
        for parameter in plan.parameters:
            places = {piece.place for piece in parameter.pieces}
            places.update(() if parameter.gap else (place for place, _ in parameter.padding))
            for name in parameter.names:
                self.forms[name] = parameter
                self.places.setdefault(name, set()).update(places)
                self._is_covered.pop(name, None)
                for piece in parameter.pieces:
                    entry = listing[piece.tensor]
                    self.boxes[entry.name, entry.shape].add((piece.box, name))

    def learn(self, tensors: Iterable[Listed]) -> None:
        unknown = list(
            {each.name: each for each in tensors if (each.name, each.shape) not in self.boxes}.values()
        )
        if not unknown:
            return
        for each in unknown:  # If the trace fails, it is not tried again for every layer.
            self.boxes[each.name, each.shape] = set()
        if self._twin is None:
            with self._builder.loading():
                self._twin = Twin(self._builder)
        self.add(loaded_parameters(self._builder, self._twin, unknown), unknown)

    def covers(self, name: str) -> bool:
        """Whether the known places have every element of the parameter."""
        if name not in self._is_covered and self.places.get(name):
            count = torch.Size(self.forms[name].shape).numel()
            links = [
                BlockLink.between(offset, 0, [Axis(*axis, 0) for axis in zip(shape, strides, strict=True)])
                for shape, strides, offset in self.places[name]
            ]
            with contextlib.suppress(TooIrregular):
                self._is_covered[name] = covered(links, count) == count
        return self._is_covered.get(name, False)


class Seals:
    def __init__(self, model: torch.nn.Module, builder: Builder) -> None:
        self.layout = _Layout(builder)
        self.receipts = Receipts()
        self.workers = Workers()
        #: The layers that an inspection has found reworked. Until a check has made one, every layer is sealed.
        self.reworked: Collection[str] | None = None
        #: For each layer, a seal by each kind of thing that has processed it.
        self.by_layer: dict[str, dict[str, Seal]] = {}
        self._derived: dict[tuple[str, str], Seal] = {}
        # These are the names that a twin has too. An engine wraps layers later, as for LoRA.
        self._modules = dict(model.named_modules())
        self._paths = {id(module): path for path, module in self._modules.items()}
        self._built = {name for name, _ in parameters_of(model)}
        self._arrived: list[Listed] = []
        #: The parameters that have been loaded since their layer was processed, and within the load under way.
        self._loaded: set[str] = set()
        self._loaded_now: set[str] = set()
        self._loads = 0
        self._has_started = False
        self._wrappers: set[object] = set()
        self._may_have_new_methods = False
        self._wrap(model, "load_weights", self._load)
        self._wrap(model, "post_load_weights", self._derive)
        self._wrap_processors()

    def _wrap(self, owner: Any, name: str, around: Callable[..., object]) -> None:
        own = vars(owner).get(name)
        if own in self._wrappers or not hasattr(owner, name):
            return

        @functools.wraps(getattr(owner, name))
        def wrapper(*arguments: Any, **options: Any) -> object:
            return around(own or getattr(type(owner), name).__get__(owner), *arguments, **options)

        self._wrappers.add(wrapper)
        vars(owner)[name] = wrapper

    def _wrap_processors(self) -> None:
        for module in self._modules.values():
            for owner in processors(module):
                self._wrap(owner, PROCESS, functools.partial(self._process, owner, owner is module))

    # Digests.

    def tensor(self, name: str) -> torch.Tensor | None:
        value = getattr(self._modules[layer_of(name)], name.rpartition(".")[2], None)
        return value if isinstance(value, torch.Tensor) else None

    def _view(self, spot: Spot) -> torch.Tensor | None:
        name, place = spot
        tensor = self.tensor(name)
        if tensor is None or place is None:
            return None if tensor is None else tensor.detach().as_subclass(torch.Tensor)
        views = views_of(self.layout.forms[name], tensor, [place])
        return views[0] if views else None

    def read(self, spots: Iterable[Spot]) -> dict[Spot, str]:
        views = {spot: self._view(spot) for spot in spots}
        present = {spot: view for spot, view in views.items() if view is not None}
        digests = dict(
            zip(present, digests_of(present.values(), self.workers) if present else (), strict=True)
        )
        return {spot: digests.get(spot, "") for spot in views}

    def _wholes(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digest for (name, _), digest in self.read((name, None) for name in names).items()}

    def _spots(self, name: str, is_output: bool) -> list[Spot]:
        """Where the places cover a parameter, reading them again also tells whether it has changed."""
        spots: list[Spot] = [(name, place) for place in self.layout.places.get(name, ())]
        if not self.layout.covers(name):
            return [(name, None)] if is_output else [*spots, (name, None)]
        return [(name, None)] if is_output and self._view(spots[0]) is None else spots

    # Loading.

    def _note_arrivals(self) -> None:
        arrived = self._arrived
        self._arrived = []
        self.layout.learn(arrived)
        for each in arrived:
            names = [name for _, name in self.layout.boxes[each.name, each.shape]]
            self._loaded.update(names)
            self._loaded_now.update(names)

    def is_sealed(self, layer: str) -> bool:
        """Whether a check goes by the layer's seal, and not by its live slices."""
        seals = self.by_layer.get(layer, {}).values()
        return any(not seal.is_plain or layer in (self.reworked or ()) for seal in seals)

    def _receive(self, items: Iterable[Any], takes_receipts: bool) -> None:
        with contextlib.suppress(Exception):
            tensors = [from_torch(name, tensor) for name, tensor, *_ in items if not tensor.is_meta]
            self._arrived += (Listed(each.name, each.dtype, each.shape) for each in tensors if each.dtype)
            if not takes_receipts:
                return
            self._note_arrivals()
            for tensor in tensors:
                boxes = self.layout.boxes.get((tensor.name, tensor.shape), ())
                sealed = [(box, name) for box, name in boxes if self.is_sealed(layer_of(name))]
                held = [(box, DTYPE_NAMES[self.layout.forms[name].dtype]) for box, name in sealed]
                self.receipts.take(tensor, held, self.workers)

    def _received(self, weights: Iterable[Any]) -> Iterable[Any]:
        # At the start it is not known which layers need receipts. A check can still get those from the checkpoint.
        takes_receipts = self._has_started and any(map(self.is_sealed, self.by_layer))
        if isinstance(weights, list | tuple):
            self._receive(weights, takes_receipts)
            return weights

        def one_by_one() -> Iterator[Any]:
            for item in weights:
                self._receive([item], takes_receipts)
                yield item
                del item  # The sender may need this memory for its next tensor.

        return one_by_one()

    def _load(
        self, load: Callable[..., object], weights: Iterable[Any], *arguments: Any, **options: Any
    ) -> object:
        if self._may_have_new_methods:  # An engine may give a layer another method once it has processed it.
            self._may_have_new_methods = False
            self._wrap_processors()
        self._loaded_now.clear()
        self._loads += 1
        try:
            result = load(self._received(weights), *arguments, **options)
        finally:
            self._loads -= 1
            self._has_started = True
        self._seal_derived(is_all=False)
        return result

    def _derive(self, derive: Callable[..., object], *arguments: Any, **options: Any) -> object:
        result = derive(*arguments, **options)
        if not self._loads:
            self._seal_derived(is_all=True)
        return result

    def _seal_derived(self, is_all: bool) -> None:
        """For what the loader itself derives, as SGLang's does for MLA."""
        with contextlib.suppress(Exception):
            self._note_arrivals()
            for name, sources in self.layout.derived.items():
                if is_all or not self._loaded_now.isdisjoint(sources):
                    seal = Seal({}, self.read([(name, None)]), {name}, self._wholes(sources))
                    self._keep(layer_of(name), name, seal)

    # Processing.

    def _process(
        self, owner: object, is_module: bool, process: Callable[..., object], *arguments: Any, **options: Any
    ) -> object:
        layer = owner if is_module else next(iter([*arguments, *options.values()]), None)
        path = self._paths.get(id(layer))
        if path is None or any(each.is_meta for each in self._modules[path].parameters(recurse=False)):
            return process(*arguments, **options)
        self._may_have_new_methods = True
        self._has_started |= not self._loads
        kind = "module" if is_module else "method"

        def setup() -> list[object]:
            return [getattr(process, "__func__", process), *map(id, vars(owner).values())]

        seals = self.by_layer.setdefault(path, {})
        old = seals.get(kind)
        if (
            old
            and self.reworked is not None
            and not (self.is_sealed(path) or old.made)
            and old.setup == setup()
        ):
            return process(*arguments, **options)
        seals.pop(kind, None)
        finish = None
        with contextlib.suppress(Exception):
            finish = self._begin(path, old)
        activity = _Activity()  # type: ignore[no-untyped-call]
        with activity if old and not old.is_plain else contextlib.nullcontext():
            result = process(*arguments, **options)
        with contextlib.suppress(Exception):
            if finish:
                seal = finish()
                # An engine may skip a layer that it believes it has processed, whatever was loaded into it since.
                is_skipped = old and not old.is_plain and seal.is_plain and activity.is_idle
                self._keep(path, kind, old if old and is_skipped else seal)
                seals[kind].setup = setup()
        return result

    def _begin(self, path: str, old: Seal | None) -> Callable[[], Seal]:
        """Digest what goes in, and return the function that completes the seal."""
        self._note_arrivals()
        module = self._modules[path]
        before = {joined(path, name): tensor for name, tensor in own_tensors(module).items()}
        earlier = {name for name, _ in old.went_in} if old else set()
        names = [name for name in {*before, *earlier} if name in self._built or name in self.layout.places]
        went_in = self.read(spot for name in names for spot in self._spots(name, is_output=False))
        was_loaded = not self._loaded.isdisjoint(names)
        self._loaded.difference_update(names)
        # What was derived from these parameters is still in step with them once they are processed.
        in_step = [
            (seal, name)
            for seal, name in self._made_from(names)
            if seal.made_from[name] == self._wholes([name])[name]
        ]

        def finish() -> Seal:
            made = set(old.made if old else ())
            scales = []
            for name, tensor in own_tensors(module).items():
                is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.is_floating_point()
                if joined(path, name) in names or not is_weight or not tensor.numel():
                    continue
                if before.get(joined(path, name)) is not tensor:
                    made.add(joined(path, name))
                elif name in module._buffers and tensor.numel() <= _SCALES:
                    scales.append(joined(path, name))
            came_out = self.read(spot for name in names for spot in self._spots(name, is_output=True))
            seal = Seal(went_in, came_out, made, self._wholes(self._sources(module) if made else ()))
            seal.made.update(() if seal.is_plain else scales)
            seal.came_out |= self.read((name, None) for name in seal.made)
            for other, name in in_step:
                other.made_from |= self._wholes([name])
            # Some processing changes nothing the second time, and the first seal still tells what it came from.
            return (
                old
                if old and not was_loaded and seal.came_out == old.came_out and not seal.made_from
                else seal
            )

        return finish

    def _sources(self, module: torch.nn.Module) -> list[str]:
        others = [each for each in within_reach(module) if each is not module and id(each) in self._paths]
        names = [joined(self._paths[id(each)], name) for each in others for name in each._parameters]
        return [name for name in names if name in self._built]

    def _made_from(self, names: Collection[str]) -> Iterator[tuple[Seal, str]]:
        """The seals that name one of these parameters as a source."""
        for seal in self._derived.values():
            yield from ((seal, name) for name in names if name in seal.made_from)

    def _keep(self, layer: str, kind: str, seal: Seal) -> None:
        self.by_layer.setdefault(layer, {})[kind] = seal
        if seal.made_from:
            self._derived[layer, kind] = seal


def attach(model: torch.nn.Module, builder: Builder) -> None:
    """Call it when the engine has built the model that it will serve, and has not yet loaded it."""
    with contextlib.suppress(Exception):
        if _SEALS not in vars(model):
            vars(model)[_SEALS] = Seals(model, builder)


def seals_of(model: torch.nn.Module) -> Seals | None:
    seals: Seals | None = vars(model).get(_SEALS)
    return seals
