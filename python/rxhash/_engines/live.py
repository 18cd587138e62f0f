"""Finds a plan's places in the model that the engine really serves, and digests them. It only reads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._frameworks.torch.tensors import DTYPE_NAMES
from .._hashing.workers import Workers
from .inspection import Inspection
from .messages import Listed, Slice
from .plan import (
    LoadingPlan,
    PlacedBox,
    PlannedParameter,
    digests_of,
    joined,
    layer_of,
    own_tensors,
    views_of,
)
from .receipts import HeldSlice, Holding
from .seals import Seal, Seals
from .tracer import storage_of

_CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")


def _plain_name(name: str) -> str:
    """An engine wraps layers when LoRA is enabled."""
    return name.replace(".base_layer.", ".")


def _short(name: str) -> str:
    """Without the layer's path, a report can group the findings of all layers."""
    return name.rpartition(".")[2]


def _every_tensor(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    # A wrapped layer comes after its wrapper, and so its tensors win.
    for path, module in model.named_modules(remove_duplicate=False):
        tensors |= {_plain_name(joined(path, name)): each for name, each in own_tensors(module).items()}
    return tensors


def _is_as_computed(live: torch.Tensor, table: torch.Tensor) -> bool | None:
    """An engine may lengthen a table or change its dtype as it runs. None if it is another table altogether."""
    if live.shape[1:] != table.shape[1:] or live.ndim != table.ndim or len(live) < len(table):
        return None
    first = live[: len(table)].cpu()
    if first.dtype == table.dtype and torch.equal(first, table):
        return True
    # A table that is computed again on another device may differ in its last bit.
    coarser = max(torch.finfo(each.dtype).eps for each in (first, table))
    tolerance = 2 * coarser if first.dtype != table.dtype or table.itemsize >= 4 else 0
    return torch.allclose(first.double(), table.double(), rtol=tolerance, atol=0, equal_nan=True)


class LiveModel:
    """One look at the served model."""

    def __init__(
        self,
        model: torch.nn.Module,
        listing: Sequence[Listed],
        plan: LoadingPlan,
        inspection: Inspection,
        seals: Seals | None,
        workers: Workers,
    ) -> None:
        self._listing = listing
        self._plan = plan
        self._inspection = inspection
        self._seals = seals
        self._workers = workers
        self._tensors = _every_tensor(model)
        self._planned = {name: each for each in plan.parameters for name in each.names}
        #: Each piece with its parameter's number, and a live view or else the digest from its seal.
        self._pieces: list[tuple[int, PlacedBox, torch.Tensor | str]] = []
        self._padding: list[tuple[str, torch.Tensor | str, torch.Tensor, float]] = []
        self._said: dict[str, dict[str, str]] = {
            key: {} for key in ("untraced", "unsealed", "broken", "unfilled", "spoiled")
        }
        self._unchecked: list[str] = []
        self._checked: set[str] = set()
        #: Whether a seal lacks places that this plan has, so that the next one should have them.
        self.has_new_places = False
        filled = [self._tensors.get(name) for each in plan.parameters if not each.gap for name in each.names]
        self._filled = set(map(id, filled))
        for number, parameter in enumerate(plan.parameters):
            self._look_at(number, parameter)
        self._look_at_seals()
        self._look_at_derived()
        self._look_at_tables()
        self.held = self._digest()

    def _say(self, key: str, parameters: Iterable[str], why: str) -> bool:
        """Of the reference's tensors that fill these parameters. Returns whether there are any."""
        pieces = [
            piece for name in parameters if name in self._planned for piece in self._planned[name].pieces
        ]
        for piece in pieces:
            self._said[key].setdefault(self._plan.names[piece.tensor], why)
        return bool(pieces)

    def _look_at(self, number: int, parameter: PlannedParameter) -> None:
        name = parameter.names[0]
        self._said["untraced"] |= {
            self._plan.names[tensor]: why for tensor, why in parameter.untraced.items()
        }
        tensors = {id(each) for each in map(self._tensors.get, parameter.names) if each is not None}
        is_loaded = bool(parameter.pieces or parameter.untraced)
        # One that is filled has since been tied. One that is gone, and was never loaded, had no use.
        is_excused = tensors <= self._filled if tensors else not is_loaded and not self._is_replaced(name)
        if parameter.gap and not is_excused:
            # Engines create scales for a quantised KV cache, which few checkpoints have.
            if not is_loaded and _CACHE_SCALE.search(name):
                self._unchecked.append(name)
            else:
                self._said["unfilled"][name] = parameter.gap
        if not (parameter.pieces or parameter.padding):
            return
        # A parameter that was tied when loading may since have been replaced under one of its names.
        seen = set()
        for name in parameter.names:
            live = self._tensors.get(name)
            if self._seals and self._seals.is_sealed(layer_of(name)):
                self._read_seal(number, parameter, name, self._seals.by_layer[layer_of(name)].values())
            elif self._is_plain(name) and id(live) not in seen:
                self._read_live(number, parameter, name, live)
                seen.add(id(live))

    def _is_replaced(self, name: str) -> bool:
        """Whether its layer has a weight that no checkpoint has, which the engine may have made of it."""
        layer = layer_of(name)
        made = (each for each in self._tensors if layer_of(each) == layer and each not in self._planned)
        return any(
            isinstance(self._tensors[each], torch.nn.Parameter) and self._tensors[each].numel()
            for each in made
        )

    def _is_plain(self, name: str) -> bool:
        """Whether the kernels read the parameter as it was loaded. If not, or if that is unknown, it says so."""
        layer = layer_of(name)
        if layer in self._inspection.reworked:
            self._say("unsealed", [name], "the engine reworks its layer after loading")
            return False
        error = self._inspection.doubtful.get(layer)
        if error and not (self._seals and self._seals.by_layer.get(layer)):
            self._say("unsealed", [name], f"the engine may rework its layer after loading ({error})")
            return False
        return True

    def _read_live(
        self, number: int, parameter: PlannedParameter, name: str, live: torch.Tensor | None
    ) -> None:
        places = [piece.place for piece in parameter.pieces] + [place for place, _ in parameter.padding]
        views = None if live is None else views_of(parameter, live, places)
        if views is None:
            now = "gone" if live is None else f"{live.dtype} {list(live.shape)}".removeprefix("torch.")
            self._say(
                "unsealed",
                [name],
                f"the engine has reworked it since loading, and {_short(name)} is now {now}",
            )
            return
        self._pieces += ((number, piece, view) for piece, view in zip(parameter.pieces, views, strict=False))
        for (place, value), view in zip(parameter.padding, views[len(parameter.pieces) :], strict=True):
            self._padding.append(
                (name, view, torch.full((), value).to(parameter.dtype).expand(place.shape), value)
            )

    def _read_seal(self, number: int, parameter: PlannedParameter, name: str, seals: Iterable[Seal]) -> None:
        went_in = {spot: digest for seal in reversed(list(seals)) for spot, digest in seal.went_in.items()}
        for piece in parameter.pieces:
            digest = went_in.get((name, piece.place))
            tensor = self._plan.names[piece.tensor]
            if digest:
                self._pieces.append((number, piece, digest))
            elif digest is None:
                self.has_new_places = True
                self._said["untraced"][tensor] = (
                    "its layer was last processed with no tensor of this name and shape loaded, as on dummy "
                    "weights. Check it after the next update"
                )
            else:
                self._said["broken"][tensor] = "its layer was processed again without being loaded anew"
                self._pieces.append((number, piece, digest))
        for place, value in parameter.padding:
            if (name, place) in went_in:
                filled = torch.full((), value).to(parameter.dtype).expand(place.shape)
                self._padding.append((name, went_in[name, place], filled, value))

    def _is_view(self, name: str, sources: Iterable[str]) -> bool:
        """What shares a parameter's memory follows it by itself."""
        tensors = [self._tensors.get(each) for each in (name, *sources)]
        first, *others = (None if each is None else storage_of(each) for each in tensors)
        return first is not None and first in others

    def _look_at_seals(self) -> None:
        seals = self._seals
        if seals is None:
            return
        by_layer: dict[str, list[str]] = {}
        for name in self._planned:
            by_layer.setdefault(layer_of(name), []).append(name)
        for layer, kinds in seals.by_layer.items():
            for seal in kinds.values():
                inputs = [*by_layer.get(layer, ()), *(name for name, _ in seal.went_in), *seal.made_from]
                made = {name for name in seal.made if not self._is_view(name, inputs)}
                # A seal that does not know all that a tensor is derived from can't tell whether it is stale.
                derived = self._inspection.derived
                self._checked.update(name for name in seal.made if set(derived.get(name, ())) <= set(inputs))
                if made or seals.is_sealed(layer):
                    self._look_at_seal(seals, seal, made, inputs)

    def _look_at_seal(self, seals: Seals, seal: Seal, made: set[str], inputs: list[str]) -> None:
        spots = [spot for spot in seal.came_out if spot[0] in made or spot[0] not in seal.made]
        now = seals.read(spots)
        for name in dict.fromkeys(spot[0] for spot in spots if now[spot] != seal.came_out[spot]):
            why = f"{_short(name)} was written after the engine processed it, by a bare load_weights or by damage"
            if not self._say("broken", inputs if name in made or name not in self._planned else [name], why):
                self._said["spoiled"][name] = why
        known = [self._inspection.derived.get(name, seal.made_from) for name in made]
        sources = [name for name in seal.made_from if any(name in each for each in known)]
        for (name, _), digest in seals.read((name, None) for name in sources).items():
            if digest != seal.made_from[name]:
                self._say(
                    "broken",
                    [name],
                    f"{_short(min(made))} is stale, as it was derived from its earlier values",
                )

    def _look_at_derived(self) -> None:
        for name, sources in (self._inspection.derived | self._plan.derived).items():
            if name in self._tensors and name not in self._checked and not self._is_view(name, sources):
                self._say(
                    "unsealed", sources, f"the engine derives {_short(name)} from it, which may be stale"
                )
            self._checked.add(name)

    def _look_at_tables(self) -> None:
        for name, table in self._inspection.tables.items():
            live = None if name in self._planned else self._tensors.get(name)
            is_intact = None if live is None else _is_as_computed(live, table)
            if is_intact is not None:
                self._checked.add(name)
            if is_intact is False:
                self._said["spoiled"][name] = "it is not the table that the engine computes when it starts"

    def _digest(self) -> list[HeldSlice]:
        found = [
            *(each for *_, each in self._pieces),
            *(each for entry in self._padding for each in entry[1:3]),
        ]
        fresh = iter(digests_of((each for each in found if not isinstance(each, str)), self._workers))
        digests = iter([each if isinstance(each, str) else next(fresh) for each in found])
        held = []
        for number, piece, view in self._pieces:
            holding = Holding(
                self._listing[piece.tensor], piece.box, DTYPE_NAMES[self._plan.parameters[number].dtype]
            )
            held.append(HeldSlice(holding, next(digests), None if isinstance(view, str) else view))
        for name, _, _, value in self._padding:
            if next(digests) != next(digests):
                self._said["spoiled"][name] = f"its padding is not all {value:g}"
        return held

    def slices(self) -> list[Slice]:
        """One for each entry of `held`."""
        return [
            Slice(piece.tensor, piece.box, piece.casts, number, held.digest)
            for (number, piece, _), held in zip(self._pieces, self.held, strict=True)
        ]

    def _others(self) -> Iterator[str]:
        known = self._filled | {id(self._tensors.get(name)) for name in (*self._planned, *self._checked)}
        for name, tensor in self._tensors.items():
            if id(tensor) not in known and tensor.numel() and "kv_cache" not in name:
                known.add(id(tensor))
                yield name

    def report(self) -> Mapping[str, Any]:
        """The parts of an `Answer` that tell of the weights, but for the slices."""
        plan = self._plan
        return {
            "parameters": [each.names[0] for each in plan.parameters],
            "refused": {plan.names[tensor]: why for tensor, why in plan.refused.items()},
            "unchecked": [*self._others(), *self._unchecked],
            "loader_error": plan.error,
            **self._said,
        }
