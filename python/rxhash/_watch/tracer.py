"""Hooks a model and its optimizer, and records what each step computes, in the order of execution."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._base.libraries import is_instance
from .._errors import WrongTypeError, warn
from .._hashing.workers import Workers
from . import recorder
from .events import Trace
from .recorder import PendingEvent, Recorder, leaves
from .stepping import (
    WRAPPED,
    Arguments,
    ModuleHook,
    is_inside_another_step,
    joined,
    named_modules,
    uncompiled,
)

# Tells listeners of every optimizer's step, without keeping them or their models alive.


class Listener(Protocol):
    def before_any_update(self, optimizer: torch.optim.Optimizer) -> None: ...


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
#: All listeners share one hook, because a finalizer could remove its own while torch goes through the hooks.
_hooks: list[RemovableHandle] = []


def _tell(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():  # Leaving a compiled step could change the bits that it computes.
        for listener in list(_listeners):
            listener.before_any_update(optimizer)


def _listen(listener: Listener) -> None:
    _listeners.add(listener)
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_tell))


def _leave(listener: Listener) -> None:
    _listeners.discard(listener)
    if _hooks and not _listeners:
        _hooks.pop().remove()


_COMPILED = "the outputs inside compiled modules"
_ONLY_BATCH = "the RNG states and the modules' outputs"
_NO_PASS = f"the batch, {_ONLY_BATCH}"
_TRANSFORMED = "the calls under torch.func transforms"


def _is_compiled(module: Module) -> bool:
    return (
        is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule")
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def _in_backward() -> bool:
    """Whether a module that runs now is being recomputed by activation checkpointing."""
    return bool(torch._C._current_graph_task_id() != -1)


def _may_train() -> bool:
    """Reentrant checkpointing turns gradients off as evaluation does, but it turns off forward mode too."""
    return not torch.is_inference_mode_enabled() and (
        torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    )


def _by_name(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, so that it makes no difference whether they were given by position."""
    while inner := next((each for key, each in module.named_children() if key in WRAPPED), None):
        module = inner
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return _by_name(module.module, args, kwargs)
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # A scripted or built-in forward has no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else str(at): each for at, each in enumerate(args)} | kwargs


@dataclasses.dataclass
class _Activation:
    """A module's output within a pass."""

    #: The outermost module that returns it, and those that take it.
    maker: str
    takers: list[str] = dataclasses.field(default_factory=list)

    @property
    def users(self) -> list[str]:
        """The innermost of those that take it."""
        takers = dict.fromkeys(self.takers)
        return [name for name in takers if not any(each.startswith(f"{name}.") for each in takers)]

    @property
    def user(self) -> str:
        """The smallest module within which its gradient is computed. Plain code in the maker's parent may take it."""
        paths = [name.split(".") for name in self.users] or [self.maker.split(".")[:-1]]
        return ".".join(os.path.commonprefix(paths))


@dataclasses.dataclass
class _Pass:
    """One call of a module from outside the model."""

    module: Module
    #: Whether it is recorded at all. One without gradients is not.
    is_traced: bool
    #: Whether it belongs to the training. In eval mode, only a gradient that reaches it shows that.
    is_kept: bool
    entries: list[PendingEvent] = dataclasses.field(default_factory=list)
    generators: list[PendingEvent] = dataclasses.field(default_factory=list)
    #: How many calls of `module` are under way, since it may call itself.
    depth: int = 1
    #: By their places in the graph. It is emptied when the call ends, so that it keeps no graph alive.
    activations: dict[tuple[object, int], _Activation] = dataclasses.field(default_factory=dict)


class StepTracer:
    """Records the steps that `begin_step` asks for, from one optimizer step to the next."""

    def __init__(self, model: object, optimizer: torch.optim.Optimizer, workers: Workers) -> None:
        # A module that is used in several places goes by its first name.
        self._modules: dict[int, tuple[str, Module, bool]] = {}
        for found in named_modules(model):
            self._modules.setdefault(id(found[1]), found)
        if not self._modules:
            raise WrongTypeError(
                f"A trace needs modules to hook, and a {type(model).__name__} has none. Watch the model "
                "itself, or a dict or list of modules."
            )
        self._optimizer, self._recorder = optimizer, Recorder(workers)
        self._module_hooks: dict[int, list[RemovableHandle]] = {}
        self._gradient_hooks: MutableMapping[torch.Tensor, RemovableHandle] = WeakIdKeyDictionary()
        self._fused = [
            each
            for _, each, _ in self._modules.values()
            if isinstance(each, torch.nn.TransformerEncoderLayer)
        ]
        self._is_on = self._has_warned = False
        self._pass: _Pass | None = None
        self._passes: list[_Pass] = []
        self._batches: list[PendingEvent] = []
        self._update_generators: list[PendingEvent] = []
        self._devices: list[torch.device] = []
        #: The generators' states when they were last looked at.
        self._states: dict[str, str] = {}
        self._saw_transform = False
        self._update_hook: RemovableHandle | None = None

    def begin_step(self, is_recorded: bool) -> None:
        self._is_on, self._pass, self._passes, self._update_generators = is_recorded, None, [], []
        self._recorder.finish([])  # A step that failed may have left entries behind.
        self._saw_transform = False
        self._batches = []
        if self._update_hook is None:
            self._update_hook = self._optimizer.register_step_pre_hook(uncompiled(self._before_update))
        if not self._module_hooks:
            _listen(self)
            for _, module, _ in self._modules.values():
                self._hook(module)
        self._follow_fused_layers()
        if is_recorded:
            for name, module, _ in self._modules.values():
                self._hook_parameters(name, module)
            self._devices = sorted({each.device for _, each in self._parameters()}, key=str)
            self._states = recorder.states(self._devices)

    def _hook(self, module: Module) -> None:
        name, _, is_wrapped = self._modules[id(module)]
        # TorchScript takes no hooks.
        if id(module) not in self._module_hooks and not isinstance(module, torch.jit.ScriptModule):
            before = ModuleHook(functools.partial(self._before_forward, name))
            after = ModuleHook(functools.partial(self._after_forward, name, is_wrapped))
            self._module_hooks[id(module)] = [
                module.register_forward_pre_hook(before, with_kwargs=True),
                module.register_forward_hook(after, always_call=True),
            ]

    def _follow_fused_layers(self) -> None:
        """In eval mode, torch's encoder layer takes a fused path with other bits, unless it finds a hook."""
        for layer in self._fused:
            for module in layer.modules():
                if layer.training and id(module) in self._modules:
                    self._hook(module)
                else:
                    for hook in self._module_hooks.pop(id(module), ()):
                        hook.remove()

    def _hook_parameters(self, name: str, module: Module) -> None:
        for key, parameter in module._parameters.items():
            if (
                parameter is not None
                and parameter.requires_grad
                and parameter not in self._gradient_hooks
                and not torch.nn.parameter.is_lazy(parameter)
            ):
                record = uncompiled(functools.partial(self._on_gradient, joined(name, key)))
                self._gradient_hooks[parameter] = parameter.register_hook(record)  # type: ignore[no-untyped-call]

    def _names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for name, module, _ in self._modules.values():
            for key, parameter in module.named_parameters(recurse=False):
                names.setdefault(id(parameter), joined(name, key))
        return names

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The optimizer's parameters, under the model's names where it has them."""
        names = self._names()
        for number, group in enumerate(self._optimizer.param_groups):
            for at, parameter in enumerate(group["params"]):
                yield names.get(id(parameter), f"param_groups.{number}.params.{at}"), parameter

    def _add_generators(self) -> list[PendingEvent]:
        before, self._states = self._states, recorder.states(self._devices)
        entries = [
            PendingEvent("idle rng", name, "", state, is_drawn_outside=state != before.get(name))
            for name, state in self._states.items()
        ]
        self._recorder.entries += entries
        return entries

    def _mark_drawn(self, entries: list[PendingEvent]) -> None:
        self._states = recorder.states(self._devices)
        for entry in entries:
            if self._states[entry.name] != entry.value:
                entry.kind = "rng"

    def _skips_transform(self) -> bool:
        """Under `vmap`, `grad` and their kin, tensors are wrappers that have no bytes to read."""
        is_active: bool = torch._C._are_functorch_transforms_active()
        self._saw_transform |= is_active
        return is_active

    def _before_forward(
        self, name: str, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if _in_backward() or self._skips_transform():
            return
        if self._pass is None:
            self._follow_fused_layers()
            if id(module) not in self._module_hooks:
                return
            self._pass = _Pass(module, self._is_on and _may_train(), module.training)
            if self._pass.is_traced:
                self._begin_pass(self._pass, name, _by_name(module, args, kwargs))
        elif module is self._pass.module:
            self._pass.depth += 1
        if self._pass.is_traced:  # FSDP2 has only now put the parameters that get gradients in place.
            self._hook_parameters(name, module)
            for value in (*args, *kwargs.values()):
                place = (value.grad_fn, value.output_nr) if isinstance(value, torch.Tensor) else None
                if place in self._pass.activations:
                    self._pass.activations[place].takers.append(name)

    def _begin_pass(self, current: _Pass, name: str, arguments: dict[str, Any]) -> None:
        self._passes.append(current)
        for path, value in leaves(arguments):
            if isinstance(value, torch.Tensor) and value.grad_fn is not None:
                current.entries += self._recorder.add("input", name, path, value)
            elif value is not None:
                current.entries += self._recorder.add("batch", path, "", value)
        current.generators = self._add_generators()

    def _after_forward(self, name: str, is_wrapped: bool, module: Module, _: object, output: object) -> None:
        if (current := self._pass) is None or _in_backward() or self._skips_transform():
            return
        current.depth -= module is current.module
        if not current.depth:
            self._pass = None
            current.activations.clear()
        # A wrapper records the output of the module that it wraps, unless that was called directly.
        if not current.is_traced or (is_wrapped and current.depth):
            return
        for path, value in leaves(output):
            if isinstance(value, torch.Tensor):
                current.entries += self._recorder.add("output", name, path, value)
                if not current.depth and value.grad_fn is not None:
                    record = functools.partial(self._on_output_gradient, current, name, path)
                    value.register_hook(uncompiled(record))  # type: ignore[no-untyped-call]
                elif value.grad_fn is not None:
                    self._follow(current, name, value)
        if not current.depth:
            self._mark_drawn(current.generators)

    def _follow(self, current: _Pass, name: str, value: torch.Tensor) -> None:
        place = value.grad_fn, value.output_nr
        if place in current.activations:
            current.activations[place].maker = name
        else:
            activation = current.activations[place] = _Activation(name)
            record = functools.partial(self._on_passed_gradient, activation)
            value.register_hook(uncompiled(record))  # type: ignore[no-untyped-call]

    def _on_passed_gradient(self, activation: _Activation, gradient: torch.Tensor | None) -> None:
        if self._is_on and gradient is not None and not self._skips_transform():
            others = [name for name in activation.users if name != activation.user]
            part = f"to {activation.maker}" + f", through {', '.join(others)}" * bool(others)
            self._recorder.add("passed gradient", activation.user, part, gradient)

    def see_batch(self, batch: object) -> None:
        """For a loop that calls a compiled copy of the model, which no hook sees. It counts only then."""
        for path, value in leaves(batch) if self._is_on else ():
            if value is not None:
                self._batches += self._recorder.add("batch", path, "", value)

    @property
    def has_passes(self) -> bool:
        return any(each.is_kept for each in self._passes)

    def _on_output_gradient(self, source: _Pass, name: str, path: str, gradient: torch.Tensor | None) -> None:
        source.is_kept = True
        if self._is_on and gradient is not None and not self._skips_transform():
            self._recorder.add("output gradient", name, path, gradient)

    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._is_on and gradient is not None and not self._skips_transform():
            self._recorder.add("gradient", name, "", gradient)

    def _before_update(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """Take the arguments of `optimizer.step`, and return others if its closure has to be followed."""
        if not self._is_on or is_inside_another_step(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._add_update()
            return None

        def followed(*own: Any, **named: Any) -> object:
            """Lightning runs the passes in here, so the gradients exist only afterwards."""
            loss = closure(*own, **named)
            uncompiled(self._add_update)()
            return loss

        return (
            ((args[0], followed, *args[2:]), kwargs)
            if len(args) > 1
            else (args, kwargs | {"closure": followed})
        )

    def _add_update(self) -> None:
        """Record what the optimizer is about to work with."""
        for name, parameter in self._parameters():
            if parameter.grad is not None:
                self._recorder.add("final gradient", name, "", parameter.grad, is_steady=True)
        for number, group in enumerate(self._optimizer.param_groups):
            self._add_settings("setting", f"group {number}", group)
        self._recorder.flush()
        self._update_generators = self._add_generators()

    def _add_settings(self, kind: str, part: str, group: dict[str, Any]) -> None:
        for key in sorted(group.keys() - {"params", "param_names"}, key=str):
            for path, value in leaves(group[key], str(key)):
                is_number = isinstance(value, torch.Tensor) and value.numel() == 1
                setting = value.item() if isinstance(value, torch.Tensor) and is_number else value
                self._recorder.add(kind, path, part, setting)

    def before_any_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Record the settings of another optimizer that is about to change the model."""
        if self._is_on and optimizer is not self._optimizer:
            names = self._names()
            for group in optimizer.param_groups:
                if first := next((names[id(each)] for each in group["params"] if id(each) in names), None):
                    self._add_settings("other setting", f"the group with {first}", group)

    def end_step(self) -> Trace:
        self._mark_drawn(self._update_generators)
        for name, parameter in self._parameters():
            # The state is a defaultdict, so indexing it would add to it.
            for path, value in leaves(self._optimizer.state.get(parameter, {})):
                self._recorder.add("state", name, path, value, is_steady=True)
        self._recorder.drop(
            [x for each in self._passes if not each.is_kept for x in each.entries + each.generators]
        )
        self._recorder.drop(self._batches if self.has_passes else [])
        return self._recorder.finish(self._unseen())

    def end_replay(self) -> Trace:
        """For passes that no step follows. It takes the gradients as a step would have got them."""
        self._add_update()
        return self.end_step()

    def _unseen(self) -> list[str]:
        modules = [module for _, module, _ in self._modules.values()]
        reasons = {_TRANSFORMED: "their tensors can't be read"} if self._saw_transform else {}
        if not reasons and not self.has_passes:
            reasons[_ONLY_BATCH if self._batches else _NO_PASS] = (
                "no module was called with gradients outside compiled code"
            )
        elif any(_is_compiled(each) or isinstance(each, torch.jit.ScriptModule) for each in modules):
            reasons[_COMPILED] = "hooks would change what those compute"
        if reasons and not self._has_warned:
            self._has_warned = True
            unseen = ", or ".join(f"{what}, because {why}" for what, why in reasons.items())
            remedy = "" if self._saw_transform else " For a full trace, run without torch.compile."
            warn(f"The trace can't see {unseen}. It still has the gradients and the optimizer.{remedy}")
        return list(reasons)

    def close(self) -> None:
        _leave(self)
        if self._update_hook:
            self._update_hook.remove()
        self._is_on = False
        for hooks in (*self._module_hooks.values(), list(self._gradient_hooks.values())):
            for hook in hooks:
                hook.remove()
