"""torch's tensors in a pickle, as views of their storages. torch itself takes no part."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .._base.dtypes import BITS, FROM_LIBRARY
from .._base.parsing import is_count
from .._base.text import quoted
from .._tensor.base import Refused, Tensor
from .._tensor.pickled import Inert, Named, PickledTensor
from .._tensor.views import ByteSwapped, Outline, Strided, origin_of
from .calls import PERSISTENT
from .pickles import ONE_RANKS_SHARD, STORAGES
from .rebuilding import Builder

_NOT_DENSE = {
    "_rebuild_qtensor": "is quantized, so its bytes leave out its scales. Save .int_repr() and the scales",
    "_rebuild_sparse_tensor": "is a sparse tensor, not a dense one. Save it after .to_dense()",
    "_rebuild_nested_tensor": "is a nested tensor, not a dense one. Save it after .unbind()",
    "_rebuild_meta_tensor_no_storage": "was saved from the meta device, so it has no values. Save real weights",
}
_STORAGES = STORAGES | {"QInt32": "I32"} | dict.fromkeys(("Untyped", "QInt8", "QUInt8", "QUInt4x2"), "U8")


def storage_dtype(kind: str) -> str:
    return _STORAGES[kind.rpartition(".")[2].removesuffix("Storage")]


class TorchTensors:
    """Builds the tensors of one file."""

    def __init__(self, storage: Callable[[str], Tensor], label: str, is_big_endian: bool = False) -> None:
        """`storage` gives the bytes that the file keeps under a key."""
        self._storage, self._label, self._is_big_endian = storage, label, is_big_endian

    def builders(self) -> dict[str, Builder]:
        return {
            PERSISTENT: self._whole_storage,
            "torch._C.Generator": lambda call: {"state": call.state[2]},
            "torch._tensor._rebuild_from_type_v2": self._of_type,
            "torch._utils._rebuild_wrapper_subclass": lambda call: self._subclass(call.arguments[0]),
            **{f"torch._utils._rebuild_tensor{version}": self._tensor for version in ("", "_v2", "_v3")},
            **{f"torch._utils._rebuild_parameter{kind}": self._parameter for kind in ("", "_with_state")},
            **{f"torch._utils.{name}": self._not_dense for name in _NOT_DENSE},
        }

    def _refused(self, cause: str) -> PickledTensor:
        return PickledTensor(Refused("", f"{cause}, or exclude it.", self._label))

    def _not_dense(self, call: Any) -> PickledTensor:
        return self._refused(_NOT_DENSE[call.maker.name.rpartition(".")[2]])

    def _subclass(self, kind: Named) -> PickledTensor:
        if kind.name.endswith(("DTensor", "ShardedTensor")):
            return self._refused(ONE_RANKS_SHARD)
        return self._refused(
            f"is a {quoted(kind.name)}, whose values only its own code can give. Load it yourself"
        )

    def _view(self, storage: Tensor, dtype: str, first: int, shape: Any, strides: Any) -> PickledTensor:
        if not all(map(is_count, (first, *shape, *strides))) or len(shape) != len(strides):
            raise ValueError("a tensor has no valid shape")
        width, count = max(BITS[dtype] // 8, 1), math.prod(shape)
        axes = [(size, step * width) for size, step in zip(shape, strides, strict=True)]
        last = first * width + sum((size - 1) * step for size, step in axes)
        if count and (last + width > storage.nbytes or (count * width) >> 63):
            raise ValueError("a tensor does not fit its storage")
        shape = (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else tuple(shape)
        tie = origin_of(storage), first, dtype, shape, tuple(axis for axis in axes if axis[0] > 1)
        like = Outline("", dtype, shape, count * width)
        view = Strided(
            storage, like, first * width if count else 0, [*axes, (width, 1)], tie if count else None
        )
        return PickledTensor(ByteSwapped(view) if self._is_big_endian and width > 1 else view)

    def _whole_storage(self, call: Inert) -> object:
        match call.arguments[0]:
            case ("storage", Named(kind), str(key), _, int(count), *view) if not any(view):
                storage, dtype = self._storage(key), storage_dtype(kind)
                if count * BITS[dtype] != 8 * storage.nbytes:
                    raise ValueError("a storage has another length than the pickle says")
                return self._view(storage, dtype, 0, (count,), (1,))
        raise ValueError("it refers to data outside the file")

    def _tensor(self, call: Inert) -> PickledTensor:
        saved, first, shape, strides, *rest = call.arguments
        storage, dtype, flags = saved.tensor, saved.tensor.dtype, rest[2:]
        if call.maker == Named("torch._utils._rebuild_tensor_v3"):
            name = flags.pop(0).name
            if (dtype := FROM_LIBRARY.get(name.removeprefix("torch."))) is None:
                return self._refused(
                    f"has the dtype {quoted(name)}, which is not read here. Save it as uint8"
                )
        if any(flags):
            return self._refused(
                "is conjugated or negated lazily. Save it after .resolve_conj().resolve_neg()"
            )
        while isinstance(storage, Strided | ByteSwapped):
            storage = storage.base
        return self._view(storage, dtype, first, shape, strides)

    def _parameter(self, call: Inert) -> PickledTensor:
        return _with_attributes(call.arguments[0], call.arguments[3] if call.arguments[3:] else None)

    def _of_type(self, call: Inert) -> PickledTensor:
        maker, kind, arguments, state = call.arguments
        if (build := self.builders().get(maker.name)) is None:
            return self._subclass(kind)
        return _with_attributes(build(Inert(maker, arguments)), state)


def _with_attributes(saved: Any, state: Any) -> PickledTensor:
    attributes: dict[str, object] = dict(saved.attributes)
    for part in state if isinstance(state, tuple) else (state,):  # The second part holds the slots.
        attributes.update(part or {})
    return PickledTensor(saved.tensor, attributes)
