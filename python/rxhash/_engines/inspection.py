"""Learns from a twin what an engine does to its layers after loading, and which tables it computes for itself.

Equal bytes prove nothing of a layer whose kernel reads another layout, so a check must know which layers those
are, even where nothing has sealed them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .._base.text import first_line
from .plan import (
    PROCESS,
    Builder,
    Twin,
    joined,
    layer_of,
    own_tensors,
    parameters_of,
    processors,
    registered,
    within_reach,
)
from .tracer import Copied, KernelCall, LoadingTracer, link_of, storage_of


class Inspection(NamedTuple):
    #: The layers whose parameters the engine changes.
    reworked: set[str]
    #: The layers whose processing failed on the twin, each with the error.
    doubtful: dict[str, str]
    #: The tensors that it makes from parameters, each with the names of those.
    derived: dict[str, list[str]]
    #: Those that it computes from its config, such as rotary caches, in the host's memory.
    tables: dict[str, torch.Tensor]


class _AsIfOn(TorchFunctionMode):
    """An engine leaves a layer alone if it is on the meta device, so the twin's claim to be on the real one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        answers = {
            "device": device,
            "is_meta": False,
            "is_cuda": device.type == "cuda",
            "is_cpu": device.type == "cpu",
        }
        self._answers = {getattr(torch.Tensor, name): answer for name, answer in answers.items()}

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(func, "__self__", None) if func.__name__ == "__get__" else None
        if attribute in self._answers:
            return self._answers[attribute]
        return func(*args, **(kwargs or {}))


class _GuardedTracer(LoadingTracer):  # type: ignore[no-untyped-call]
    """A kernel that got the null address of a meta tensor would end the server, so asking for it raises."""

    def guard(self, tensor: object) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            torch._C._set_throw_on_mutable_data_ptr(tensor)

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            self.guard(each)
        return result


class _Probe:
    """Processes a twin whose every parameter stands for a tensor of its own."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._tracer = _GuardedTracer((tensor for _, tensor in registered(model)), ())
        self._names: list[str] = []
        #: For each name, its number, and the tensor as it was built.
        self._built: dict[str, tuple[int, torch.Tensor]] = {}
        numbers: dict[int, int] = {}
        for name, parameter in parameters_of(model):
            if id(parameter) not in numbers:
                numbers[id(parameter)] = len(self._names)
                self._tracer.mark(len(self._names), parameter)
                self._tracer.guard(parameter)
                self._names.append(name)
            self._built[name] = numbers[id(parameter)], parameter.detach()
        self.found = Inspection(set(), {}, {}, {})

    def _is_as_built(self, name: str, now: torch.Tensor | None) -> bool:
        """Whether each element is where `views_of` looks for it, though it may have been copied."""
        number, built = self._built[name]
        if not built.numel():
            return True
        if now is None or now.dtype != built.dtype:
            return False
        if now.ndim == 2 and now.itemsize == 1 and now.stride() == built.t().stride():
            now = now.t()
        if now.shape != built.shape:
            return False
        copy = torch.empty_strided(built.shape, built.stride(), dtype=built.dtype, device="meta")
        with self._tracer:
            copy.copy_(now.detach())
        block = self._tracer.blocks[storage_of(copy)]
        return set(block.copied) == {Copied(link_of(copy, built), number)} and not block.filled

    def _process(
        self, path: str, module: torch.nn.Module, run: Callable[[], object], layers: set[str]
    ) -> None:
        try:
            with self._tracer, _AsIfOn(self._device), torch.no_grad():
                run()
        except KernelCall:
            self.found.reworked.update(layers if len(layers) < 2 else ())
            self.found.doubtful.update(dict.fromkeys(layers, "it calls a kernel"))
        except Exception as error:
            self.found.doubtful.update(dict.fromkeys(layers, first_line(error) or type(error).__name__))
        for name, tensor in own_tensors(module).items():
            sources = self._tracer.sources([tensor])
            if sources and joined(path, name) not in self._built:
                self.found.derived[joined(path, name)] = [self._names[each] for each in sorted(sources)]

    def run(self) -> None:
        modules = dict(self._model.named_modules())
        paths = {id(module): path for path, module in modules.items()}
        methods: list[tuple[str, torch.nn.Module, Any]] = []
        others = methods.copy()
        for path, module in modules.items():
            for owner in processors(module):
                (others if owner is module else methods).append((path, module, getattr(owner, PROCESS)))
        for path, module, process in methods:
            self._process(path, module, functools.partial(process, module), {path})
        for path, module, process in reversed(others):  # A module comes after those in it.
            layers = {
                paths[id(each)] for each in within_reach(module) if id(each) in paths and each._parameters
            }
            # Older engines pass the dtype of the activations.
            arguments = [torch.get_default_dtype()] if inspect.signature(process).parameters else []
            self._process(path, module, functools.partial(process, *arguments), layers)
        now = dict(registered(self._model))
        self.found.reworked.update(
            layer_of(name) for name in self._built if not self._is_as_built(name, now.get(name))
        )
        for name, buffer in self._model.named_buffers():
            block = self._tracer.blocks.get(storage_of(buffer))
            is_computed = block is not None and not (buffer.is_meta or block.is_written or block.copied)
            # A buffer that starts out constant is scratch space, or waits for a value.
            is_table = (
                is_computed and buffer.is_floating_point() and buffer.itemsize > 1 and buffer.numel() > 1
            )
            if is_table and bool((buffer != buffer.flatten()[0]).any()):
                self.found.tables[name] = buffer.cpu()


def inspect_engine(builder: Builder, device: torch.device) -> Inspection:
    with builder.loading():
        probe = _Probe(Twin(builder).model, device)
        probe.run()
    return probe.found
