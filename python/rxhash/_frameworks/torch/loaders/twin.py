"""Builds the model that a config describes on the meta device, where its weights take no memory.

Such a twin shows which tensors the class has, and what its computed buffers should hold. No checkpoint stores
those: transformers leaves them empty as it loads, and then has the class's `_init_weights` fill them in.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...._base.side_file import json_values
from ...settings import copy_for_loaders, load_config, quietly_and_offline
from ..modules import survey_modules

#: A model may have been built in any of these, or have been cast to one.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: Devices disagree on the last bits of a power or a sine.
_SLACK = 2.0**-20
#: A damaged config may ask for any number of layers, and for buffers of any size.
_MAX_MODULES = 4096
_SPARE_ELEMENTS = 1 << 26
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def config_from(text: bytes, model: Any = None) -> Any:
    """As the class of `model` reads it, or else as a class of transformers' own does."""
    for name, value in json_values(json.loads(text)):
        if re.search("(layer|expert)s?$", name) and isinstance(value, int) and value > _MAX_MODULES:
            raise ValueError(f"{name} is {value:,}")
    with copy_for_loaders({"config.json": text}) as folder, quietly_and_offline():
        return load_config(folder, model)


def twin_of(kind: Any, config: Any, *modes: Any) -> Any:
    with quietly_and_offline(), contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.device("meta"))
        for each in modes:
            stack.enter_context(each)
        return kind(copy.deepcopy(config))


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _RealRanges(torch.overrides.TorchFunctionMode):
    """Tables of positions and frequencies start from a range, and weights don't, so only those get memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        place = {"device": "cpu"} if func in (torch.arange, torch.linspace) else {}
        return func(*args, **(kwargs or {}) | place)


def _unsaved(model: Any) -> dict[str, Any]:
    return survey_modules(model).unsaved


def _initialize(module: Any, owner: Any) -> bool:
    """Runs `_init_weights` on each module that has a computed buffer in it, and says whether this one has."""
    if hasattr(module, "base_model_prefix") and hasattr(module, "_init_weights"):
        owner = module
    below = [_initialize(child, owner) for child in module.children()]
    if not (any(below) or module._non_persistent_buffers_set):
        return False
    with contextlib.suppress(Exception):  # A buffer that needs the weights stays as it is.
        owner._init_weights(module)
    return True


def _filled(twin: Any, start: int) -> dict[str, Any]:
    for name, buffer in _unsaved(twin).items():
        path, _, own = name.rpartition(".")
        setattr(twin.get_submodule(path), own, torch.full_like(buffer, start, device="cpu"))
    with quietly_and_offline(), torch.no_grad(), torch.device("cpu"):
        _initialize(twin, twin)
    return _unsaved(twin)


def _agreeing(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What two runs don't agree on was left as it was, or is random."""
    return {name: each for name, each in second.items() if not each.is_meta and each.equal(first[name])}


def _computed(kind: Any, config: Any, most_elements: int) -> tuple[Any, dict[str, torch.Tensor]]:
    """A twin, and those of its computed buffers that the config decides."""
    twin = twin_of(kind, config)
    if sum(each.numel() for each in _unsaved(twin).values()) > most_elements:
        raise ValueError("its buffers are far larger than the model's")
    for weight in twin.state_dict(keep_vars=True).values():
        weight._is_hf_initialized = True
    with torch.random.fork_rng(devices=[]):
        values = _agreeing(_filled(twin, 0), _filled(twin, 1))
    if len(values) < len(_unsaved(twin)):
        # A class that was written for transformers 4 computes them only as it is built.
        with contextlib.suppress(Exception):
            built = [_unsaved(twin_of(kind, config, _RealRanges())) for _ in range(2)]
            values = _agreeing(*built) | values
    return twin, values


def _after_a_long_input(twin: Any, name: str, owner: Any) -> torch.Tensor | None:
    """Dynamic rope and LongRoPE change their frequencies with the input. `owner` is the live module."""
    from transformers import modeling_rope_utils

    path, _, own = name.rpartition(".")
    if not own.endswith("inv_freq") or own.endswith("original_inv_freq"):
        return None
    rotary = copy.deepcopy(twin.get_submodule(path))
    prefix = own.removesuffix("inv_freq")
    layer_type = prefix.removesuffix("_") or None
    try:
        rope_type = rotary.rope_type[layer_type] if layer_type else rotary.rope_type
        length = 1 << 30 if rope_type == "longrope" else int(getattr(owner, f"{prefix}max_seq_len_cached"))
        rope: Any = modeling_rope_utils
        update = rope.dynamic_rope_update(lambda *args, **kwargs: None)
        with torch.device("cpu"):
            update(rotary, torch.empty(0), torch.tensor([[length - 1]]), *filter(None, [layer_type]))
    except (AttributeError, KeyError, TypeError):  # It is no rotary module of transformers' kind.
        return None
    frequencies: torch.Tensor = getattr(rotary, own)
    return frequencies


def _holds(live: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether it has the right values, as they are or rounded to 16 bits."""
    if live.shape != right.shape:
        return False
    if live.dtype == right.dtype and live.equal(right):
        return True
    if not (live.is_floating_point() and right.is_floating_point()):
        return live.double().equal(right.double())
    right = right.float()
    # In a table of sines, the error of a frequency grows with the position.
    scale = right.abs() if right.ndim < 2 else torch.full_like(right, len(right) / 4)
    slack = (scale * _SLACK).nan_to_num(0, 0, 0)
    for dtype in _DTYPES:
        low = (right - slack).to(dtype).to(live.dtype)
        high = (right + slack).to(dtype).to(live.dtype)
        if ((low <= live) & (live <= high)).all():
            return True
    return False


class BufferCheck(NamedTuple):
    is_right: bool
    #: How many of its rows the config gives, if the model has added more for a long input.
    rows: int | None = None


def _check(live: torch.Tensor, right: torch.Tensor, owner: Any) -> BufferCheck:
    if hasattr(owner, "make_weights") and live.ndim == right.ndim == 2 and len(live) > len(right):
        return BufferCheck(_holds(live[: len(right)], right), len(right))
    return BufferCheck(_holds(live, right))


def check_buffers(model: Any, config_text: bytes | None) -> dict[int, BufferCheck]:
    """By the `id` of each computed buffer that can be computed again. With no text, the model's config counts."""
    live = {_PEFT_WRAPPERS.sub("", name): each for name, each in _unsaved(model).items()}
    owners = {id(each): module for module in model.modules() for each in module._buffers.values()}
    most_elements = sum(each.numel() for each in live.values()) + _SPARE_ELEMENTS
    checks: dict[int, BufferCheck] = {}
    try:
        config = model.config if config_text is None else config_from(config_text, model)
    except Exception:  # The judge of settings reports a config that can't be loaded.
        return checks
    for dtype in _DTYPES:
        try:
            with default_dtype(dtype):
                twin, values = _computed(type(model), config, most_elements)
        except Exception:  # A class may need more than its config.
            break
        wrong = {}
        for name in live.keys() & values.keys():
            key = id(live[name])
            found = live[name].detach().cpu()
            check = _check(found, values[name], owners[key])
            if not check.is_right:
                stretched = _after_a_long_input(twin, name, owners[key])
                check = check._replace(is_right=stretched is not None and _holds(found, stretched))
            checks[key] = check
            if not check.is_right:
                wrong[name] = live[name]
        # One tensor may have two names, and must be right under both.
        checks |= {id(each): BufferCheck(is_right=False) for each in wrong.values()}
        live = wrong
        if not live:
            break
    return checks
