"""The four actions of `StrictWeightChecker`, which replies as sglang-omni's weight checker does."""

from __future__ import annotations

import contextlib
import gc
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from .. import _native
from .._base.dtypes import LIBRARY_NAME
from .._base.parsing import Globs
from .._base.text import listed, shown
from .._errors import FormatError, StateError, WrongTypeError, warn
from .._frameworks.opening import is_module
from .._frameworks.walk import checker_entries, checker_group
from .._hashing.digests import hash_group
from .._hashing.options import TensorRules
from .._hashing.transforms import Transforms
from .._hashing.workers import Workers
from .._tensor.base import require_readable
from .._tensor.source import Bulk

if TYPE_CHECKING:
    from torch.nn import Module


# Applies the weight checker's `include` and `exclude`, with care for tensors that have several names.


def _every_name(model: object, method: str) -> list[tuple[str, object]]:
    """List parameters or buffers. Unlike a module's usual listing, a tied tensor comes under each name."""
    if is_module(model):
        import torch

        # A subclass's method may not take `remove_duplicate`, but may give other names, so both are asked.
        ties = getattr(torch.nn.Module, method)(model, remove_duplicate=False)
        own = dict(getattr(model, method)())
        listed = set(map(id, own.values()))
        return [
            *own.items(),
            *((name, each) for name, each in ties if name not in own and id(each) in listed),
        ]
    return list(getattr(model, method, tuple)())


def _computed_buffers(model: Module) -> set[int]:
    """The `id` of each buffer that no checkpoint holds, under any of its names."""
    computed = set()
    saved = set(map(id, model.parameters()))
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if name in module._non_persistent_buffers_set:
                computed.add(id(buffer))
            else:
                saved.add(id(buffer))
    return computed - saved


class _TensorSelection:
    """What the filters pick from a model. A pattern that matches nothing is an error."""

    def __init__(self, model: object, rules: TensorRules) -> None:
        self._model = model
        self._transforms = transforms = Transforms(rules)
        #: Values that an `exclude` pattern names. Scrambling must leave their memory alone.
        self.excluded: list[tuple[str, object]] = []
        self._unread: list[str] | None = None
        if not rules.filters and is_module(model):
            from .listing import entries_and_unread

            self.entries, self._unread = entries_and_unread(cast("Module", model))
            return
        if not rules.filters:
            self.entries = checker_entries(model)
            return
        kept: dict[int, tuple[str, object]] = {}
        for name, value in (*_every_name(model, "named_parameters"), *_every_name(model, "named_buffers")):
            if transforms.keeps(name):
                kept.setdefault(id(value), (name, value))
            elif rules.excludes(name):
                self.excluded.append((name, value))
        #: Each value once, under the first of its names that the filters keep.
        self.entries = list(kept.values())

    def weights(self) -> list[tuple[str, object]]:
        """The entries that a weight sync has to restore, which are all but the non-persistent buffers."""
        if not is_module(self._model):  # Only a module says which of its buffers are persistent.
            return self.entries
        computed = _computed_buffers(cast("Module", self._model))
        return [(name, value) for name, value in self.entries if id(value) not in computed]

    def unread(self) -> list[str]:
        """The tensors that the filters pick, but that are neither parameters nor buffers."""
        if self._unread is not None:
            return self._unread
        if not is_module(self._model):
            return []
        from .._frameworks.torch.modules import unread_by_checker

        return list(filter(self._transforms.keeps, unread_by_checker(cast("Module", self._model))))

    def check_matched(self) -> None:
        self._transforms.check_matched()


logger = logging.getLogger("rxhash")

_ACTIONS = ("snapshot", "reset_tensors", "compare", "checksum")
_CHOICES = (
    "Give StrictWeightChecker scramble=True to overwrite the weights and keep the snapshot, or "
    "scramble=False to take a new snapshot, as sglang-omni does."
)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A reply is many small containers and no garbage, but making them sets off searches of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _spelling(dtype: str) -> str:
    return "torch." + LIBRARY_NAME.get(dtype, dtype.lower())


def _hash(entries: list[tuple[str, object]], of_module: bool) -> tuple[_native.Table, set[str], list[str]]:
    """The digests in the model's order, the names of its NumPy arrays, and those of values that are no tensors."""
    group = checker_group(entries, Bulk.LIVE if of_module else Bulk.NONE)
    tensors = group.tensors
    require_readable(tensors)
    if not group.nbytes:
        cause = "only empty tensors" if tensors else "no tensors"
        raise FormatError(
            f"weights_checker: the model has {cause} to check, and a check of nothing never passes. Load or "
            "gather its weights, or change include= or exclude= so that some tensors remain."
        )
    from_numpy = {tensor.name for tensor in tensors if tensor.from_numpy}
    beside = [*(buffer.name for buffer in group.buffers), *group.extras]
    return hash_group("strict", group, Workers()), from_numpy, beside


class StrictWeightChecker:
    """Takes `strict` digests of a model, and compares them with a snapshot.

    Args:
        model_or_runner: A module, or an object whose `.model` is read anew at each action.
        scramble: What `reset_tensors` does. True fills the parameters and persistent buffers with noise, so
            that `compare` fails unless a weight sync has restored them. False takes a new snapshot, as
            sglang-omni does. If neither is given, it refuses to replace a snapshot.
        include, exclude: Globs that pick the tensors to digest and to scramble, by their whole name.
    """

    def __init__(
        self,
        model_or_runner: object,
        *,
        scramble: bool | None = None,
        include: Globs = None,
        exclude: Globs = None,
    ) -> None:
        if scramble not in (None, True, False):
            raise WrongTypeError(f"scramble is {shown(scramble)}. Give True or False.")
        self._rules = TensorRules.parse(include=include, exclude=exclude)
        self._model_or_runner = model_or_runner
        self._scramble = scramble
        self._snapshot: dict[str, str] | None = None
        #: The digests of the last scramble's noise, apart from those that new weights could have by chance.
        self._noise: dict[str, str] = {}

    def run(self, action: str) -> dict[str, Any]:
        """Call the method of that name."""
        if action not in _ACTIONS:
            raise FormatError(
                f"Unsupported weights_checker action {shown(action)}. Use one of: {', '.join(_ACTIONS)}."
            )
        result: dict[str, Any] = getattr(self, action)()
        return result

    def checksum(self) -> dict[str, Any]:
        """Digest the model."""
        return self._digest("checksum")

    def snapshot(self) -> dict[str, Any]:
        """Digest the model, and keep the digests for `compare`."""
        result = self._digest("snapshot")
        scrambled = [name for name, noise in self._noise.items() if result["checksums"].get(name) == noise]
        if scrambled:
            raise StateError(
                f"weights_checker: the noise of reset_tensors is still in {listed(scrambled)}, so a compare "
                "with this snapshot would pass without a weight sync. Load the weights first."
            )
        self._noise = {}
        self._snapshot = dict(result["checksums"])
        return result

    def compare(self) -> dict[str, Any]:
        """Digest the model, and list how it differs from the snapshot."""
        if self._snapshot is None:
            raise StateError("weights_checker: compare requires snapshot first.")
        result = self._digest("compare")
        before, now = self._snapshot, result["checksums"]
        lists = {
            "missing": sorted(before.keys() - now.keys()),
            "unexpected": sorted(now.keys() - before.keys()),
            "changed": sorted(name for name in before if name in now and before[name] != now[name]),
        }
        return result | {"matched": not any(lists.values())} | lists

    def reset_tensors(self) -> dict[str, Any]:
        """With `scramble=True`, overwrite the weights and keep the snapshot. With False, take a new one."""
        if self._scramble:
            return self._scramble_weights()
        if self._scramble is None:
            if self._snapshot is not None:
                raise StateError(
                    "weights_checker: reset_tensors would replace the snapshot, so a compare would pass "
                    f"whatever has happened to the weights since. {_CHOICES}"
                )
            warn(
                "reset_tensors leaves the weights as they are, so a compare that passes after it proves "
                f"nothing about a weight sync. {_CHOICES}"
            )
        return self.snapshot() | {"action": "reset_tensors"}

    def _scramble_weights(self) -> dict[str, Any]:
        from .scramble import choose_targets, is_unmistakable, scramble

        snapshot = self._snapshot or self.snapshot()["checksums"]
        selection = _TensorSelection(self._model(), self._rules)
        targets = choose_targets(selection.weights(), selection.excluded)
        scramble(targets)
        result = self._digest("reset_tensors")
        # A second scramble can bring a tiny tensor, such as one bool, back to its snapshot.
        now = result["checksums"]
        restored = [target for target in targets if now.get(target.name) == snapshot.get(target.name)]
        if restored:
            scramble(restored)
            result = self._digest("reset_tensors")
        telling = list(filter(is_unmistakable, targets)) or targets
        self._noise = {target.name: result["checksums"][target.name] for target in telling}
        return result

    def _model(self) -> object:
        # A module's own `.model`, as in transformers, is only a part of it.
        model = (
            self._model_or_runner
            if is_module(self._model_or_runner)
            else getattr(self._model_or_runner, "model", self._model_or_runner)
        )
        if not hasattr(model, "named_parameters") and not hasattr(model, "named_buffers"):
            raise StateError("weights_checker: the runner has no model. Load one first.")
        return model

    @_collector_paused()
    def _digest(self, action: str) -> dict[str, Any]:
        model = self._model()
        logger.warning("weights_checker: digesting the whole model; this call blocks until it is done.")
        started = time.perf_counter()
        selection = _TensorSelection(model, self._rules)
        attributes = selection.unread()
        selection.check_matched()
        table, from_numpy, beside = _hash(selection.entries, is_module(model))
        if unchecked := sorted({*attributes, *beside}):
            warn(
                f"weights_checker: the checksums leave out {listed(unchecked, 8)}, which no compare can vouch for."
            )
        checksums, metadata = table.checker_reply(_spelling)
        for name in from_numpy:
            metadata[name]["dtype"] = metadata[name]["dtype"].removeprefix("torch.")
        aggregate, elapsed = table.aggregate(), time.perf_counter() - started
        logger.warning("weights_checker: digested %d tensors in %.2f s.", len(table), elapsed)
        return {
            "action": action,
            "tensor_count": len(table),
            "checksums": checksums,
            "tensor_metadata": metadata,
            "per_gpu_checksum": aggregate,
            "elapsed_s": elapsed,
        } | ({"unchecked": unchecked} if unchecked else {})
