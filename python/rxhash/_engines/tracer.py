"""Runs an engine's own `load_weights` on tensors with no storage, and notes where each element goes.

A view needs no note, since its strides say which part of a storage it is. Copies, casts and joins are
followed. Any other operation makes its result opaque.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._base.dtypes import INTEGERS, LIBRARY_NAME
from .._base.text import first_line
from .._frameworks.torch.tensors import DTYPE_NAMES
from .._native import FLOATS
from .boxes import Axis, BlockLink, TooIrregular, chained, without
from .messages import Listed

# Lets an engine build a second model that has no storage, and so costs it no memory.

aten = torch.ops.aten
#: Up to this size, a table of constants stays real, since a loader may look things up in it.
_SMALL = 1 << 14
_UNSET = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_like.default,
    aten.new_empty.default,
)
#: These would also move the generator from which the server samples.
_RANDOM = (aten.rand.default, aten.randn.default)
_CONSTANT = (aten.zeros.default, aten.ones.default, aten.full.default)


def storage_of(tensor: torch.Tensor) -> int:
    """A key that all views of one storage share, for as long as the storage lives."""
    return int(tensor.untyped_storage()._cdata)


class WithoutStorage(TorchDispatchMode):
    """While it is active, new tensors are made on the meta device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: The tensors that began as zeros, by their storage. What a loader leaves of them is padding.
        self.zeros: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _UNSET or func in _RANDOM or (func in _CONSTANT and math.prod(args[0]) > _SMALL):
            kwargs |= {"device": torch.device("meta"), "pin_memory": False}
        elif func._schema.is_mutable and torch.Tag.nondeterministic_seeded in func.tags:
            return args[0]  # A random initialisation, whose values nothing reads.
        elif func is aten._to_copy.default and args[0].is_meta:
            kwargs["device"] = torch.device("meta")
        result = func(*args, **kwargs)
        if (
            func in (aten.zeros.default, aten.zero_.default)
            and result.nbytes == result.untyped_storage().nbytes()
        ):
            self.zeros[storage_of(result)] = result
        return result


#: Each tensor that the loader refuses starts it anew, which takes the server's time.
MAX_REFUSALS = 200
_META = torch.device("meta")
_COPIES = (aten._to_copy.default, aten.clone.default)
_FILLS = (aten.fill_.Scalar, aten.zero_.default)
_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)
_SHAPED_LIKE = (
    "empty_like",
    "new_empty",
    "new_empty_strided",
    "ones_like",
    "new_ones",
    "full_like",
    "new_full",
)


class Copied(NamedTuple):
    """Elements that come from one tensor of the reference, by its position in the listing."""

    link: BlockLink
    tensor: int
    casts: tuple[str, ...] = ()


class Filled(NamedTuple):
    link: BlockLink
    value: float


class Opaque(NamedTuple):
    """Elements that were computed from these tensors of the reference."""

    link: BlockLink
    tensors: frozenset[int]
    operation: str


Content = Copied | Filled | Opaque


@dataclasses.dataclass
class Block:
    """What is known of one storage."""

    #: It keeps the storage alive, so that no other gets its key.
    tensor: torch.Tensor
    copied: list[Copied | Opaque] = dataclasses.field(default_factory=list)
    filled: list[Filled] = dataclasses.field(default_factory=list)
    #: Whether the loader has written to it. A rank's whole share of a tensor may be padding.
    is_written: bool = False

    @property
    def count(self) -> int:
        return self.tensor.untyped_storage().nbytes() // self.tensor.itemsize

    def sources(self) -> frozenset[int]:
        return frozenset().union(
            *({each.tensor} if isinstance(each, Copied) else each.tensors for each in self.copied)
        )


def link_of(here: torch.Tensor, there: torch.Tensor | None = None) -> BlockLink:
    """Pairs the elements of two views of one shape."""
    far = there.stride() if there is not None else (0,) * here.ndim
    offset = there.storage_offset() if there is not None else 0
    return BlockLink.between(
        int(here.storage_offset()), int(offset), list(map(Axis, here.shape, here.stride(), far))
    )


def _can_be_cast(old: str | None, new: str | None) -> bool:
    return any(old in kind and new in kind for kind in (FLOATS, INTEGERS))


class KernelCall(RuntimeError):
    """The code hands tensors of the reference to a kernel, which can't run without their memory."""


class LoadingTracer(TorchDispatchMode):
    def __init__(self, own: Iterable[torch.Tensor], zeros: Iterable[int]) -> None:
        """`own` are the twin's tensors, and `zeros` the storages that began as zeros."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.blocks = {storage_of(tensor): Block(tensor.detach()) for tensor in own}
        for block in (self.blocks[key] for key in zeros if key in self.blocks):
            self._fill(block.tensor, 0)
            block.is_written = False
        #: For each number that `item()` handed out in place of a value, the tensor that it stands for.
        self._items: dict[float, torch.Tensor] = {}

    def source(self, number: int, entry: Listed) -> torch.Tensor:
        tensor = torch.empty(entry.shape, dtype=getattr(torch, LIBRARY_NAME[entry.dtype]), device=_META)
        self.mark(number, tensor)
        return tensor

    def mark(self, number: int, tensor: torch.Tensor) -> None:
        """From here on, the tensor stands for the reference's tensor with this number."""
        if tensor.numel():
            self._block(tensor).copied.append(Copied(link_of(tensor, tensor), number))

    def _block(self, tensor: torch.Tensor) -> Block:
        if (key := storage_of(tensor)) not in self.blocks:
            self.blocks[key] = Block(tensor.detach())
        return self.blocks[key]

    def sources(self, tensors: Iterable[torch.Tensor]) -> frozenset[int]:
        blocks = (self.blocks.get(storage_of(each)) for each in tensors)
        return frozenset().union(*(block.sources() for block in blocks if block))

    def _is_traced(self, tensor: torch.Tensor) -> bool:
        block = self.blocks.get(storage_of(tensor))
        return tensor.is_meta or bool(block and block.copied)

    def _write(self, into: torch.Tensor, contents: Iterable[Content]) -> None:
        """A copy that is overwritten stays on record, so a tensor that gets two values must equal both."""
        block = self._block(into)
        hole, block.is_written = link_of(into), True
        block.filled = [
            Filled(rest, each.value)
            for each in block.filled
            for rest in without(each.link, hole, block.count)
        ]
        for each in contents:
            block.filled.append(each) if isinstance(each, Filled) else block.copied.append(each)

    def _fill(self, into: torch.Tensor, value: float) -> None:
        if into.numel():
            self._write(into, [Filled(link_of(into), value)])

    def _obscure(self, into: torch.Tensor, sources: frozenset[int], operation: str) -> None:
        """Whatever the storage held can no longer be told from what the operation made of it."""
        block = self._block(into)
        whole = BlockLink.between(0, 0, [Axis(block.count, 1, 0)])
        block.copied, block.filled = [Opaque(whole, sources | block.sources(), operation)], []

    def _moved(self, source: torch.Tensor, into: torch.Tensor) -> list[Content]:
        """What `source` holds, at its new places."""
        block = self.blocks.get(storage_of(source))
        old, new = DTYPE_NAMES.get(source.dtype), DTYPE_NAMES.get(into.dtype)
        if block is None and not source.is_meta and source.numel() == 1:
            return [Filled(link_of(into), source.item())]
        if block is None or not (block.copied or block.filled):
            return [Opaque(link_of(into), frozenset(), "a constant")]
        widths = (block.tensor.itemsize, self._block(into).tensor.itemsize) == (
            source.itemsize,
            into.itemsize,
        )
        is_viewed = (block.tensor.dtype, self._block(into).tensor.dtype) != (source.dtype, into.dtype)
        if not widths or (old != new and (is_viewed or not _can_be_cast(old, new))):
            raise TooIrregular
        route, moved = link_of(source.expand(into.shape), into), list[Content]()
        for each in (*block.copied, *block.filled):
            if isinstance(each, Copied) and old != new:
                each = each._replace(casts=(*each.casts, str(new)))
            moved += (each._replace(link=link) for link in chained(route, each.link, block.count))
        return moved

    def _copy(self, source: torch.Tensor, into: torch.Tensor) -> None:
        try:
            if into.numel():
                self._write(into, self._moved(source, into))
        except TooIrregular:
            self._obscure(into, self.sources([source]), "a copy that is too irregular to follow")

    def _item(self, tensor: torch.Tensor) -> object:
        """A loader's checks of values get the answer that a healthy checkpoint gives.

        A wrong answer could make a wrong plan but no wrong match, as the digests must still be equal.
        """
        if tensor.dtype is torch.bool:
            return False
        if not tensor.is_floating_point():
            raise RuntimeError("the loader looks at a tensor's values")
        token = 1 + (len(self._items) + 1) / (1 << 40)
        self._items[token] = tensor
        return token

    def _mutate(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        """Note a write in place of doing it, since the twin may share a tensor with the live model."""
        into = kwargs.get("out", args[0])
        value: Any = args[1] if len(args) > 1 else 0
        # A kernel's result need not be its first argument.
        if not isinstance(into, torch.Tensor) or func.namespace != "aten":
            raise (KernelCall if self.sources(tensors) else RuntimeError)(f"the loader calls {func}")
        if func in (aten.copy_.default, aten.fill_.Tensor):
            torch.empty_like(into, device=_META).copy_(
                torch.empty_like(value, device=_META)
            )  # It checks the shapes.
            self._copy(value, into)
        elif func in _FILLS and value in self._items:
            self._copy(self._items[value], into)
        elif func in _FILLS:
            self._fill(into, value)
        else:
            self._obscure(into, self.sources(tensors), str(func.overloadpacket.__name__))
        return into

    def _join(self, parts: Sequence[torch.Tensor], axis: int, joined: torch.Tensor, stacks: bool) -> None:
        start = 0
        for part in parts:
            if stacks or part.numel():
                size = 1 if stacks else part.shape[axis]
                self._copy(part, joined.select(axis, start) if stacks else joined.narrow(axis, start, size))
                start += size

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func.is_view:
            return func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_traced = any(map(self._is_traced, tensors))
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            if is_traced or any(storage_of(each) in self.blocks for each in tensors[:1]):
                return self._mutate(func, args, kwargs, tensors)
        elif "device" in kwargs and (is_traced or func in (aten.empty.memory_format, *_ZEROS)):
            kwargs["device"] = _META
        if not (is_traced or kwargs.get("device") == _META):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return self._item(args[0])
        if func in (aten.equal.default, aten.allclose.default):
            return True
        if func.namespace != "aten":  # A kernel would be handed tensors that have no memory.
            raise (KernelCall if self.sources(tensors) else RuntimeError)(f"the loader calls {func}")
        result = func(*args, **kwargs)
        if func in _COPIES:
            self._copy(args[0], result)
        elif func in (aten.cat.default, aten.stack.default):
            self._join(args[0], args[1] if len(args) > 1 else 0, result, func is aten.stack.default)
        elif func is aten.constant_pad_nd.default and min(args[1], default=0) >= 0:
            self._pad(args[0], args[1], args[2] if len(args) > 2 else 0, result)
        elif func is aten.scalar_tensor.default:  # This is how a number is assigned to a slice.
            self._fill(result, args[0])
        elif func in _ZEROS:
            self._fill(result, 0)
        elif (name := func.overloadpacket.__name__) not in _SHAPED_LIKE:
            inputs = set(map(storage_of, tensors))
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor) and storage_of(each) not in inputs and inputs:
                    self._obscure(each, self.sources(tensors), name)
        return result

    def _pad(self, source: torch.Tensor, widths: Sequence[int], value: float, padded: torch.Tensor) -> None:
        self._fill(padded, value)
        for axis, before in enumerate(widths[::2]):
            padded = padded.narrow(-1 - axis, before, source.shape[-1 - axis])
        self._copy(source, padded)


class Refusals(NamedTuple):
    #: Why the loader refused a tensor, by its position in the listing.
    by_tensor: dict[int, str]
    #: An error that belongs to no one tensor.
    error: str = ""


def run_loader(
    tracer: LoadingTracer,
    tensors: Mapping[int, Listed],
    load: Callable[[Iterator[tuple[str, torch.Tensor]]], object],
) -> Refusals:
    """Load these tensors of the listing. If the loader refuses one, as for a name that it doesn't know, go on."""
    waiting = deque((number, entry.name, tracer.source(number, entry)) for number, entry in tensors.items())
    refused: dict[int, str] = {}
    in_hand: int | None = None

    def remaining() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal in_hand
        while waiting:
            in_hand, name, tensor = waiting.popleft()
            yield name, tensor
        in_hand = None

    while waiting:
        in_hand = None
        try:
            with tracer, torch.no_grad():
                load(remaining())
            break
        except Exception as error:
            if in_hand is None or len(refused) == MAX_REFUSALS:
                return Refusals(refused, first_line(error))
            refused[in_hand] = first_line(error)
    return Refusals(refused)
