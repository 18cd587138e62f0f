"""torch tensors, on any device, one at a time or in bulk."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ... import _native
from ..._base.dtypes import FROM_LIBRARY, RAW_TORCH
from ..._base.libraries import is_instance
from ..._base.text import first_line
from ..._tensor.base import Access, Placement, Refused, Tensor
from ..._tensor.views import boxes, part_of
from .devices import is_unmapped, reading
from .stacks.stack import Shard
from .stacks.table import described

DTYPE_NAMES: dict[torch.dtype, str] = {
    getattr(torch, library): name
    for library, name in (FROM_LIBRARY | {name.lower(): name for name in RAW_TORCH}).items()
    if hasattr(torch, library)
}
#: torch can copy these, bit for bit, where it can't copy every dtype of their width.
INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Those of which the core can read a contiguous tensor by itself.
SIMPLE_DTYPES = {
    dtype: name
    for dtype, name in DTYPE_NAMES.items()
    if not (dtype.is_complex or name == "F4" or name in RAW_TORCH)
}
PLAIN = (torch.Tensor, torch.nn.Parameter)
_ON_THE_HOST = Access(is_borrowed=True)

SHARDED = "Call rxhash.distributed.digest(model) on every rank."


class TorchTensor(Tensor):
    """Reads through the address. `.numpy()` would make the storage unresizable for good."""

    __slots__ = ("_first", "storage", "tensor")

    def __init__(self, name: str, tensor: torch.Tensor, dtype: str) -> None:
        shape = tuple(tensor.shape)
        super().__init__(name, dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape, tensor.nbytes)
        #: Detached, so that its memory and shape stay ours if someone assigns to `tensor.data`.
        self.tensor = tensor.detach()
        self.storage = tensor.untyped_storage()
        #: The offset in the storage, once it is known to be one range of the host's memory.
        self._first: int | None = None

    def check_storage(self, elements: int | None = None) -> int:
        """Return the offset of the first byte in the storage. Reading a freed storage would crash."""
        tensor = self.tensor
        if elements is None:
            elements = 1 + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
        first, width = tensor.storage_offset(), tensor.itemsize
        if (first + elements) * width > self.storage.nbytes() or not tensor.data_ptr():
            raise Refused(
                self.name, "has had its storage freed or offloaded. Bring it back before taking a digest."
            ).error
        # An engine that sleeps, as vLLM can, unmaps its weights and keeps their addresses and sizes.
        if tensor.is_cuda and any(
            is_unmapped(tensor.device, tensor.data_ptr() + at) for at in (0, elements * width - 1)
        ):
            raise Refused(
                self.name, "lies in GPU memory that is not mapped. Wake the engine before taking a digest."
            ).error
        return int(first * width)

    def is_as_stored(self) -> bool:
        """Whether its bytes are simply one range of its storage."""
        return self.tensor.is_contiguous() and not self.tensor.is_conj() and not self.tensor.is_neg()

    def as_bytes(self) -> torch.Tensor:
        """That range as a byte tensor."""
        first, empty = self.check_storage(), torch.empty(0, dtype=torch.uint8, device=self.tensor.device)
        return empty.set_(self.storage, first, (self.nbytes,), (1,))

    def access(self) -> Access:
        return _ON_THE_HOST if self.tensor.is_cpu else Access(device=str(self.tensor.device))

    def span(self, start: int, stop: int) -> _native.Span | None:
        first, storage = self._first, self.storage
        if start == stop:
            return None
        # Only the storage can have changed since an earlier call, and a comparison makes many.
        if first is not None and first + self.nbytes <= storage.nbytes() and (address := storage.data_ptr()):
            return address + first + start, stop - start
        if self.tensor.is_cpu and self.is_as_stored():
            self._first = self.check_storage(self.tensor.numel())
            return storage.data_ptr() + self._first + start, stop - start
        placement = self.placement()
        return placement and placement.span(start, stop)

    def placement(self) -> Placement | None:
        tensor = self.tensor
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            return None
        axes = [
            (size, step * tensor.itemsize) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        return Placement(
            self.storage.data_ptr(),
            self.storage.nbytes(),
            self.check_storage(),
            (*axes, (tensor.itemsize, 1)),
        )

    def identity(self) -> Hashable | None:
        tensor = self.tensor
        if not self.nbytes:
            return None
        # The stride of an axis of length 1 is arbitrary.
        steps = (
            ()
            if tensor.is_contiguous()
            else tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
        )
        return (
            self.storage._cdata,
            tensor.storage_offset(),
            self.dtype,
            self.shape,
            steps,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    def copy_to(self, out: torch.Tensor, start: int, stop: int) -> None:
        """Write a range of its bytes to the byte tensor `out`, with no temporary tensor."""
        self.check_storage()
        source = self.tensor
        if not (source.is_conj() or source.is_neg()):
            source = source.view(INTEGER_OF_WIDTH.get(source.itemsize, source.dtype))
        out, filled = out.view(source.dtype), 0
        for box in boxes(source.shape, start // out.itemsize, stop // out.itemsize):
            part = source[box]
            out[filled : filled + part.numel()].view(part.shape).copy_(part)
            filled += part.numel()

    def read(self, start: int, stop: int) -> memoryview:
        if (span := self.span(start, stop)) is not None:
            return memoryview(_native.read(span))
        with reading(self.tensor.device):
            out = torch.empty(stop - start, dtype=torch.uint8, device=self.tensor.device)
            if start < stop:
                self.copy_to(out, start, stop)
            return out.cpu().numpy().data


@part_of.register
def _part_as_a_view(whole: TorchTensor, name: str, axis: int, start: int, size: int | None) -> Tensor:
    if whole.dtype == "F4" or not whole.nbytes:
        return part_of.dispatch(Tensor)(whole, name, axis, start, size)
    whole.check_storage()
    view = whole.tensor.select(axis, start) if size is None else whole.tensor.narrow(axis, start, size)
    return TorchTensor(name, view, whole.dtype)


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _odd_type(tensor: torch.Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet. Run a forward pass or load weights first."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which doesn't show its data. Convert it to a plain tensor."
    return None


def _odd_content(tensor: torch.Tensor) -> str | None:
    if tensor.is_meta:
        return "is on the meta device, so it has no values. Load its weights, or undo the offloading."
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.").lstrip("_")
        return f"is a {kind} tensor, not a dense one. Convert it with .to_dense() or .unbind()."
    return None


def from_torch(name: str, tensor: torch.Tensor) -> Tensor:
    is_plain = type(tensor) in PLAIN
    if not is_plain or tensor.__dict__ or not tensor.numel():
        tensor = described(tensor)
    if isinstance(tensor, Shard):
        cause = tensor.refusal or f"is sharded, so this rank may hold only a part of it. {SHARDED}"
        return Refused(name, cause, value=tensor)
    oddity = (None if is_plain else _odd_type(tensor)) or _odd_content(tensor)
    if oddity:
        return Refused(name, oddity, value=tensor)
    dtype = DTYPE_NAMES.get(tensor.dtype)
    if dtype is None and tensor.is_quantized:
        return Refused(
            name, "is quantized, so its bytes leave out its scales. Digest .int_repr() and the scales."
        )
    if dtype is None or (dtype == "F4" and not tensor.ndim):
        return Refused(name, f"is a {tensor.ndim}-D {tensor.dtype}, which has no digest. View it as uint8.")
    try:
        return TorchTensor(name, tensor if is_plain else tensor.as_subclass(torch.Tensor), dtype)
    except RuntimeError as error:  # Inside vmap, for one.
        return Refused(name, f"has no storage to read ({first_line(error)}). Pass an ordinary tensor.")


def inner_tensors(tensor: torch.Tensor) -> dict[str, object] | None:
    """What a wrapper subclass, such as one of torchao's, is made of."""
    if not hasattr(tensor, "__tensor_flatten__") or is_dtensor(tensor) or tensor.is_nested:
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names} | ({"__context__": context} if context else {})
