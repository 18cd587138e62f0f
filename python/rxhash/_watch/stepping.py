"""Knows when a training step is done under each stack, and which parameters its optimizers hold.

A step is done when the outermost call that contains the update returns. A torch optimizer's own hook can be too
early for that: DeepSpeed and Megatron step it on float32 copies, and write the model's weights afterwards.
"""

from __future__ import annotations

import functools
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn import Module

from .._base.libraries import is_instance
from .._base.text import counted, listed
from .._errors import FormatError, StateError, WrongTypeError
from .._frameworks.torch.tensors import PLAIN

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

#: The attributes in which torch's wrappers keep the real module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
#: The wrappers of these libraries do nothing to the weights after the optimizer that they wrap.
_PASS_THROUGH = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
#: Code that steps a torch optimizer and writes the model's weights afterwards, with what `watch` needs instead.
_OWNERS = {
    "deepspeed.runtime.zero.": "the engine that deepspeed.initialize returns",
    "deepspeed.runtime.fp16.": "the engine that deepspeed.initialize returns",
    "deepspeed.runtime.bf16_optimizer": "the engine that deepspeed.initialize returns",
    "megatron.core.optimizer.": "Megatron's own optimizer",
    "torch.distributed.optim.zero_redundancy_optimizer": "the ZeroRedundancyOptimizer itself",
}
#: Where DeepSpeed's and Megatron's optimizers keep the model's own parameters, as lists of groups.
_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups", "float16_groups", "fp32_from_fp32_groups")

uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class ModuleHook:
    """A module's hook. It does nothing in compiled code, and nothing in a copy or a pickle of the module."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call and uncompiled(call)

    def __call__(self, *arguments: Any) -> None:
        # Leaving the compiled graph would change how it is fused, and so the bits that it computes.
        if not torch.compiler.is_compiling() and self._call is not None:
            self._call(*arguments)

    def __reduce__(self) -> tuple[type[ModuleHook], tuple[()]]:
        return ModuleHook, ()


# Names the modules and the tensors of whatever is watched.


def joined(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def _is_engine(value: object) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def _parts(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for label, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(each, joined(name, label))
    else:
        yield name, value


def _descend(module: Module, name: str, is_wrapped: bool) -> Iterator[tuple[str, Module, bool]]:
    yield name, module, is_wrapped
    is_parallel = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    for key, child in module.named_children():
        wraps = key in WRAPPED or (key == "module" and (is_parallel or _is_engine(module)))
        yield from _descend(child, name if wraps else joined(name, key), wraps)


def named_modules(model: object) -> Iterator[tuple[str, Module, bool]]:
    """Each module, its name without wrappers, and whether a wrapper stands for it under that name."""
    for name, part in _parts(model):
        if isinstance(part, Module):
            yield from _descend(part, name, is_wrapped=False)


def _fsdp2_shards(module: Any) -> dict[tuple[Module, str], torch.Tensor]:
    """After a pass, FSDP2 may leave gathered copies in the places of the parameters that the optimizer has."""
    if not is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
        return {}
    state = module._get_fsdp_state()
    shards: dict[tuple[Module, str], torch.Tensor] = {}
    # Older versions of torch have one group for a module.
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        for each in group.fsdp_params:
            info = each._module_info
            places = zip(
                [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True
            )
            shards |= dict.fromkeys(places, each.sharded_param)
    return shards


def _named_tensors(model: object) -> dict[str, torch.Tensor]:
    """The parameters of its modules, and the tensors that were given as such. Each has its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, part in _parts(model):
        if isinstance(part, torch.Tensor):
            found.setdefault(id(part), (name, part))
    shards: dict[tuple[Module, str], torch.Tensor] = {}
    for name, module, _ in named_modules(model):
        shards |= _fsdp2_shards(module)
        for key, own in module._parameters.items():
            parameter = shards.get((module, key), own)
            if parameter is not None:
                found.setdefault(id(parameter), (joined(name, key), parameter))
    return dict(found.values())


# Sees through the wrappers of an optimizer.


def _is_deepspeed(layer: object) -> bool:
    return is_instance(layer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def _is_megatron(layer: object) -> bool:
    return is_instance(layer, "megatron.core.optimizer.optimizer", "MegatronOptimizer")


def _is_stack(layer: object) -> bool:
    """Whether each of its steps counts, as it does for the stack itself, even one that an overflow made it skip."""
    return _is_engine(layer) or _is_deepspeed(layer) or _is_megatron(layer)


def _layers(optimizer: Any) -> list[Any]:
    """The optimizer and all that it wraps, from the outside in. One of Megatron's may wrap several, or none."""
    layers = [optimizer]
    while not _is_megatron(layers[-1]) and getattr(layers[-1], "optimizer", None) is not None:
        layers.append(layers[-1].optimizer)
    if not (any(map(_is_stack, layers)) or hasattr(layers[-1], "register_step_post_hook")):
        raise WrongTypeError(
            f"A {type(layers[-1]).__name__} is not an optimizer. Pass a torch.optim.Optimizer, or the optimizer "
            "or the engine of your training stack."
        )
    return layers


def _with_engine(optimizer: object, model: object) -> list[Any]:
    """Its layers. They start at DeepSpeed's engine if the watched model is the engine that steps it."""
    layers = _layers(optimizer)
    for _, part in _parts(model):
        if _is_engine(part) and _layers(part)[-1] is layers[-1]:
            return _layers(part)
    return layers


def _chained(optimizer: Any) -> Iterator[Any]:
    for each in vars(optimizer).get("chained_optimizers", ()):
        yield from _chained(each)
    yield optimizer


def _held_by(layers: list[Any]) -> Iterator[torch.Tensor]:
    for layer in layers:
        for optimizer in _chained(layer) if _is_stack(layer) else ():
            own = vars(optimizer)
            for key in _GROUPS:
                for group in own.get(key, ()):
                    yield from group
            # Megatron's distributed optimizer shares out these buffers, so some rank updates each parameter.
            for buffer in own.get("buffers", ()):
                yield from buffer.params
    for group in getattr(layers[-1], "param_groups", ()):
        yield from group["params"]


def _storage(tensor: torch.Tensor) -> int | None:
    is_dense = type(tensor) in PLAIN and tensor.layout is torch.strided
    return tensor.untyped_storage()._cdata if is_dense else None


class Holdings(NamedTuple):
    """How the optimizers' tensors relate to the model's."""

    #: The trainable parameters that no optimizer holds, neither themselves nor as master copies.
    unheld: list[str]
    #: Whether the loop itself copies an optimizer's tensors into trainable parameters.
    has_masters: bool
    #: Whether the optimizers hold nothing of the model, as of an average of the weights that the loop keeps.
    is_apart: bool


def holdings(model: object, optimizers: Iterable[object]) -> Holdings:
    """It needs no other rank. Master copies are known by their gradients, so call it once a step has been taken."""
    tensors = _named_tensors(model)
    held: dict[int, torch.Tensor] = {}
    by_hand: dict[int, torch.Tensor] = {}
    for optimizer in optimizers:
        layers = _with_engine(optimizer, model)
        own = {id(each): each for each in _held_by(layers)}
        held |= own
        if not any(map(_is_stack, layers)):
            by_hand |= own
    ours = set(map(id, tensors.values()))
    # A flat parameter, or the parameter behind an entry of a state_dict(), shares the memory that it updates.
    shared = {_storage(each) for key, each in held.items() if key not in ours} - {None}
    rest = {
        name: each for name, each in tensors.items() if id(each) not in held and _storage(each) not in shared
    }
    trainable = {name: each for name, each in rest.items() if each.requires_grad}
    storages = set(map(_storage, tensors.values())) - {None}
    foreign = [each for key, each in by_hand.items() if key not in ours and _storage(each) not in storages]
    unheld = _without_masters(trainable, foreign)
    return Holdings(unheld, len(unheld) < len(trainable), bool(rest) and len(rest) == len(tensors))


def _without_masters(parameters: Mapping[str, torch.Tensor], foreign: list[torch.Tensor]) -> list[str]:
    # A parameter that the model has dropped, as in resize_token_embeddings, gets no gradient.
    if all(each.grad is None for each in foreign):
        return list(parameters)
    spare = Counter(tuple(each.shape) for each in foreign)
    unpaired = []
    for name, parameter in parameters.items():
        if spare[tuple(parameter.shape)]:
            spare[tuple(parameter.shape)] -= 1
        else:
            unpaired.append(name)
    flat = sum(shape[0] * count for shape, count in spare.items() if len(shape) == 1)
    return [] if flat >= sum(parameters[name].numel() for name in unpaired) else unpaired


def unheld_parameters(model: object, optimizers: Iterable[object]) -> list[str]:
    """The names of the trainable parameters that no optimizer holds. See `holdings`."""
    return holdings(model, optimizers).unheld


def unheld_message(names: list[str]) -> str:
    return (
        f"No optimizer holds {counted(len(names), 'trainable parameter')}, so training leaves "
        f"{listed(names, 8)} unchanged. Build the optimizer after the model's last change, such as "
        "resize_token_embeddings. If that is on purpose, set requires_grad=False."
    )


# Calls back before and after each step.


def is_inside_another_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a subclass's `step` has called its parent's, which runs the hooks twice for one step."""
    frame: types.FrameType | None = sys._getframe()
    steps = 0
    while frame:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            steps += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return steps > 1


def _refuse_hidden_owner() -> None:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        for prefix, remedy in _OWNERS.items():
            if module.startswith(prefix):
                raise StateError(
                    "The watched optimizer is stepped by another, which writes the model's weights only "
                    f"afterwards, so watch can't tell when a step is done. Give watch {remedy}."
                )
        frame = frame.f_back


def _refuse_overlap(layers: list[Any]) -> None:
    """With these options the weights are written during the next pass, so they are never those of one step."""
    for layer in layers:
        options = {
            "overlap_with_ddp": vars(layer).get("_overlap_with_ddp"),
            "zenflow": vars(layer).get("zenflow"),
        }
        if _is_megatron(layer):
            configs = [vars(each).get(key) for each in _chained(layer) for key in ("config", "ddp_config")]
            options["overlap_param_gather"] = any(
                getattr(each, "overlap_param_gather", 0) for each in configs
            )
        for name, is_on in options.items():
            if is_on:
                raise FormatError(
                    f"With {name}, the model's weights are still being written after the step, so watch can't "
                    "record them. Turn it off, or digest the checkpoints instead."
                )


class _Follower:
    """Follows one optimizer through all its layers."""

    def __init__(self, layers: list[Any], before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before = before
        self._after = after
        self._depth = 0
        self._has_updated = False
        self._is_on = True
        self._undo: list[Callable[[], None]] = []
        for layer in layers:
            if _is_engine(layer):  # Its step() is also called while gradients accumulate.
                self._wrap(layer, "_take_model_step")
                return
            if _is_stack(layer):
                self._wrap(layer, "step")
                return
            if layer is not layers[-1] and _may_write_weights(layer):
                self._wrap(layer, "step")
        self._undo.append(layers[-1].register_step_pre_hook(uncompiled(lambda *_: before())).remove)
        self._undo.append(layers[-1].register_step_post_hook(uncompiled(self._after_update)).remove)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if is_inside_another_step(optimizer):
            return
        if self._depth:
            self._has_updated = True
        else:
            _refuse_hidden_owner()
            self._after()

    def _wrap(self, layer: Any, name: str) -> None:
        method = getattr(layer, name)
        own = vars(layer).get(name)
        counts = _is_stack(layer)

        @functools.wraps(method)
        def followed(owner: Any, *arguments: Any, **options: Any) -> object:
            if owner is not layer:  # A deep copy of the optimizer is not watched.
                return getattr(type(owner), name)(owner, *arguments, **options)
            if not self._is_on:
                return method(*arguments, **options)
            self._before()
            self._depth += 1
            try:
                result = method(*arguments, **options)
            finally:
                self._depth -= 1
            self._has_updated |= counts
            if self._has_updated and not self._depth:
                self._has_updated = False
                self._after()
            return result

        # torch's schedulers wrap a step in turn, and take it for a bound method.
        bound = types.MethodType(followed, layer)

        def undo() -> None:
            if vars(layer).get(name) is bound:  # Otherwise someone has wrapped it since.
                del vars(layer)[name]
                if own is not None:
                    vars(layer)[name] = own

        vars(layer)[name] = bound
        self._undo.append(undo)

    def close(self) -> None:
        self._is_on = False
        while self._undo:
            self._undo.pop()()


def _may_write_weights(wrapper: object) -> bool:
    return hasattr(wrapper, "step") and not type(wrapper).__module__.startswith(_PASS_THROUGH)


class Driven(NamedTuple):
    """Given to `watch` as the optimizer, by a caller that ends each step itself, with `Watch._end_step(step)`.

    Such a watch does not tell of unheld parameters, since its caller does that also where there is no watch.
    """

    optimizers: list[object]


class _Rounds:
    """Tells when each of several optimizers has had its turn, in which it stepped or a scaler skipped it."""

    def __init__(self, count: int, after: Callable[[], None], may_end_at_pass: bool) -> None:
        self._count = count
        self._after = after
        self._may_end_at_pass = may_end_at_pass
        #: Whether each optimizer that has had its turn in this round has stepped.
        self._turns: dict[int, bool] = {}
        self._spans_passes = False
        #: Whether the last round had no pass within it. The loop then steps all optimizers together.
        self._was_joint = False
        #: Whether the last round had a pass within it, and none has followed to confirm its end.
        self._is_in_doubt = False

    def turn(self, number: int, has_stepped: bool = True) -> None:
        if self._is_in_doubt:
            self._is_in_doubt = False
            raise StateError(
                "The optimizers don't step in the same turns each time, so watch can't tell when a step is "
                "done, and its last record may be from the middle of one. Give watch only the optimizer that "
                "steps last."
            )
        self._turns[number] = has_stepped or self._turns.get(number, False)
        if len(self._turns) == self._count:
            self._was_joint = not self._spans_passes
            self._is_in_doubt = self._spans_passes
            self._end(counts=True)

    def before_pass(self) -> None:
        self._is_in_doubt = False
        if self._turns and self._was_joint:  # The loop itself has skipped the others.
            self._end(counts=self._may_end_at_pass)
        self._spans_passes = bool(self._turns)

    def _end(self, counts: bool) -> None:
        has_stepped = any(self._turns.values())
        self._turns = {}
        self._spans_passes = False
        if has_stepped and counts:
            self._after()


class Stepping:
    """The optimizers that train a model. With several, a step is a round in which each has had its turn."""

    def __init__(self, model: object, given: object) -> None:
        self.is_driven = isinstance(given, Driven)
        if isinstance(given, Driven):
            given = given.optimizers
        self._model = model
        self._given = list(given) if isinstance(given, list | tuple) else [given]
        if not self._given:
            raise FormatError("The list of optimizers is empty. Give each optimizer that trains the model.")
        chains = [_with_engine(each, model) for each in self._given]
        self._chains = list({id(layers[-1]): layers for layers in chains}.values())
        for layers in self._chains:
            _refuse_overlap(layers)
        self._undo: list[Callable[[], None]] = []

    @property
    def is_wrapped(self) -> bool:
        """Whether the caller has an optimizer of its own around torch's."""
        return any(_may_write_weights(layer) for layers in self._chains for layer in layers[:-1])

    def holdings(self) -> Holdings:
        return holdings(self._model, self._given)

    def traced(self) -> torch.optim.Optimizer:
        """The optimizer whose gradients and state a trace records."""
        if any(_is_stack(layer) for layers in self._chains for layer in layers):
            raise FormatError(
                "DeepSpeed and Megatron keep the gradients and the optimizer's state in buffers of their own, "
                "which a trace can't follow. Leave out trace=True."
            )
        optimizer: torch.optim.Optimizer = self._chains[-1][-1]
        return optimizer

    def follow(self, before: Callable[[], None], after: Callable[[], None], is_collective: bool) -> None:
        """Call `before` whenever an optimizer is about to change weights, and `after` once each step is done."""
        # The ranks don't start their passes together, as in a pipeline, so no collective can be made there.
        rounds = _Rounds(len(self._chains), (lambda: None) if self.is_driven else after, not is_collective)
        begun: Counter[int] = Counter()

        def begin(number: int) -> None:
            begun[number] += 1
            before()

        for number, layers in enumerate(self._chains):
            follower = _Follower(
                layers, functools.partial(begin, number), functools.partial(rounds.turn, number)
            )
            self._undo.append(follower.close)
        if len(self._chains) > 1 and not self.is_driven:
            self.before_each_pass(rounds.before_pass)
            self._follow_scalers(rounds, begun)

    def _follow_scalers(self, rounds: _Rounds, begun: Counter[int]) -> None:
        """A scaler that skips an optimizer runs no hook, and nothing leads from an optimizer to its scaler."""
        scalers: Any = torch.amp.GradScaler
        original = scalers.step
        numbers = {id(layer): number for number, layers in enumerate(self._chains) for layer in layers}

        @functools.wraps(original)
        def step(scaler: object, optimizer: object, *arguments: Any, **options: Any) -> object:
            before = begun.copy()
            result = original(scaler, optimizer, *arguments, **options)
            if id(optimizer) in numbers and begun == before:
                rounds.turn(numbers[id(optimizer)], has_stepped=False)
            return result

        def undo() -> None:
            numbers.clear()
            if scalers.step is step:  # Otherwise someone has wrapped it since.
                scalers.step = original

        scalers.step = step
        self._undo.append(undo)

    def before_each_pass(self, call: Callable[[], None]) -> None:
        """Also call this before a module trains. An evaluation does not count, as it may have other weights."""

        def before_forward(module: Module, _: object) -> None:
            if module.training or torch.is_grad_enabled():
                call()

        for _, module, _ in named_modules(self._model):
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript takes no hooks.
                self._undo.append(module.register_forward_pre_hook(ModuleHook(before_forward)).remove)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
