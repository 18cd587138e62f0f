"""The arrays in a pickle: NumPy's and torch's, rebuilt from their bytes."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..._base.dtypes import BITS, FROM_LIBRARY, INTEGERS, RAW_TORCH
from ..._base.parsing import is_count
from ..._base.text import quoted
from ..._tensor.base import Refused, Tensor
from ..._tensor.numbers import dtype_name
from ..._tensor.pickled import Inert, Named, PickledDevice, PickledTensor
from ..._tensor.views import ByteSwapped, Outline, Strided, View, part_of
from .allow_list import STORAGES
from .calls import PERSISTENT, Builder

# NumPy's arrays, scalars and random generators in a pickle. NumPy is shown only bytes and a checked dtype.


def _dtype(call: Inert) -> np.dtype[Any]:
    code, (_, order, *structure) = call.arguments[0], call.state[:5]
    if not re.fullmatch(r"[<>|=][biufcSU]\d{1,6}", order + code) or any(structure):
        raise ValueError("it is no dtype of plain numbers or text")
    dtype: np.dtype[Any] = np.dtype(order + code)
    return dtype


def _array(data: object, dtype: object, shape: tuple[int, ...], order: Any) -> object:
    if not (isinstance(data, bytes) and isinstance(dtype, np.dtype) and all(map(is_count, shape))):
        raise TypeError("it is no array of plain values")
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array if dtype_name(dtype) else Inert(Named("numpy.ndarray"), (dtype, shape, array.tolist()))


def _reconstructed(call: Inert) -> object:
    _, shape, dtype, is_fortran, data = call.state
    if call.arguments[0] != Named("numpy.ndarray"):
        raise TypeError("a subclass may mean something else by its bytes")
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(call: Inert) -> object:
    data, dtype, shape, order, *axes = call.arguments
    if order != "K":
        return _array(data, dtype, shape, order)
    array: Any = _array(data, dtype, shape, "C")
    return array.transpose(*axes)


def _scalar(call: Inert) -> object:
    dtype, data = call.arguments
    if not isinstance(dtype, np.dtype):
        raise TypeError("it is no plain scalar")
    (value,) = np.frombuffer(data, dtype)
    return value


def _generator(call: Inert) -> object:
    """NumPy 2 keeps a generator's state in its bit generator, beside the seed that it started from."""
    state = call.arguments[0] if call.state is None else call.state
    state = state[0] if isinstance(state, tuple) else state
    if not isinstance(state, dict):
        raise TypeError("it has no state")
    return state


NUMPY: dict[str, Builder] = {
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _reconstructed,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy._core.multiarray.scalar": _scalar,
    **{
        f"numpy.random._pickle.__{kind}_ctor": _generator
        for kind in ("randomstate", "generator", "bit_generator")
    },
}


# torch's tensors in a pickle, as views of their storages. torch itself takes no part.

_ONE_RANKS_SHARD = (
    "is only one rank's shard, as in a file that one FSDP rank saved. Save a full state dict "
    "or with torch.distributed.checkpoint"
)
_NOT_DENSE = {
    "_rebuild_qtensor": "is quantized, so its bytes leave out its scales. Save .int_repr() and the scales",
    "_rebuild_sparse_tensor": "is a sparse tensor, not a dense one. Save it after .to_dense()",
    "_rebuild_nested_tensor": "is a nested tensor, not a dense one. Save it after .unbind()",
    "_rebuild_meta_tensor_no_storage": "was saved from the meta device, so it has no values. Save real weights",
}
_BYTE_STORAGES = ("Untyped", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4")
_STORAGES = STORAGES | {"QInt32": "I32"} | dict.fromkeys(_BYTE_STORAGES, "U8")
_DTYPES = {f"torch.{name}": dtype for name, dtype in FROM_LIBRARY.items()}
_DTYPES |= {f"torch.{dtype.lower()}": dtype for dtype in RAW_TORCH}
_WRAPPER = Named("torch._utils._rebuild_wrapper_subclass")

# A live torchao tensor lists its own parts. A pickle has only its attributes, and these tables say where the
# two differ. They decide how its settings are named, and no digest of tensors depends on them.
#: Attributes that hold either a tensor or None.
_OPTIONAL_TENSORS = (
    "zero_point act_pre_scale act_quant_scale act_quant_zero_point output_act_quant_scale group_zero "
    "row_scale per_tensor_scale act_per_tensor_scale qzeros compensation"
)
#: The classes that count a property of the outer tensor among their settings.
_OUTER_SETTINGS = {
    "dtype": (
        "Int8Tensor Float8Tensor IntxUnpackedToInt8Tensor IntxOpaqueTensor Int8LutTensor PrototypeFloat8Tensor "
        "Float8Sparse2x4_1DData1DMetadataTensor Float8Sparse2x4_2DData2DMetadataTensor UIntxBitPackedTensor"
    ),
    "shape": (
        "Int4Tensor Int4PlainInt32Tensor Int4PreshuffledTensor Int4TilePackedTo4dTensor Int4OpaqueTensor "
        "IntxOpaqueTensor Int8LutTensor"
    ),
    "tensor_meta": "NF4Tensor",
}
#: The classes whose settings go by position.
_LISTED_SETTINGS = {
    "OptimState8bit": "signed dtype",
    "OptimState4bit": "signed _shape dtype",
    "OptimStateFp8": "dtype",
    "GGUFQuantizedTensor": "n_blocks_per_superblock dtype shape",
}
#: The members of its numbered enums, of which a pickle stores only the number.
_ENUMS = {
    "MappingType": "SYMMETRIC SYMMETRIC_NO_CLIPPING_ERR ASYMMETRIC",
    "ZeroPointDomain": "INT FLOAT NONE",
}


def storage_dtype(kind: str) -> str:
    module, _, name = kind.rpartition(".")
    if module not in ("torch", "torch.cuda", "torch.storage") or not name.endswith("Storage"):
        raise ValueError(f"{quoted(kind)} is no storage")
    return _STORAGES[name.removesuffix("Storage")]


def _width(dtype: str) -> int:
    return 2 if dtype == "BITS16" else max(BITS.get(dtype, 8) // 8, 1)


class _Negated(View):
    """Its base with the sign of the real parts changed, or of the imaginary parts, or of both."""

    __slots__ = ("_signs",)

    def __init__(self, base: Tensor, is_negated: bool, is_conjugated: bool) -> None:
        super().__init__(base, base.name, base.dtype, base.shape, base.nbytes)
        is_complex = base.dtype.startswith("C")
        self._signs = (is_negated, is_negated != is_conjugated) if is_complex else (is_negated,)

    def read(self, start: int, stop: int) -> memoryview:
        width = _width(self.dtype) // len(self._signs)
        values = np.frombuffer(self.base.read(start, stop), f"<u{width}").copy()
        for position, is_flipped in enumerate(self._signs):
            part = values[position :: len(self._signs)]
            if is_flipped and self.dtype in INTEGERS:
                np.negative(part, out=part)
            elif is_flipped:
                part ^= 1 << (8 * width - 1)
        return values.view(np.uint8).data


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _PickledStorage(PickledTensor):
    """A storage that no tensor views counts as a tensor itself."""

    #: Its bytes, as the file has them.
    data: Tensor


class TorchTensors:
    """Builds the tensors of one file."""

    def __init__(
        self, storage: Callable[[str], Tensor], label: str, is_big_endian: bool, whole: bool
    ) -> None:
        """`storage` gives the bytes that the file keeps under a key, as the same object each time."""
        self._storage = storage
        self._label = label
        self._is_big_endian = is_big_endian
        self._whole = whole
        self._dtypes: dict[str, str] = {}
        self._parts: dict[object, Tensor] = {}
        self.builders: dict[str, Builder] = {
            PERSISTENT: self._whole_storage,
            "torch._C.Generator": lambda call: {"state": call.state[2]},
            "torch._tensor._rebuild_from_type_v2": self._of_type,
            _WRAPPER.name: lambda call: self._subclass(call.arguments[0]),
            **{f"torch._utils._rebuild_tensor{version}": self._tensor for version in ("", "_v2", "_v3")},
            **{f"torch._utils._rebuild_parameter{kind}": self._parameter for kind in ("", "_with_state")},
            **{f"torch._utils.{name}": self._not_dense for name in _NOT_DENSE},
        }
        if not whole:  # The digest of a whole file is defined by what pickle stores of these.
            self.builders |= {
                "torch.device": lambda call: PickledDevice(*call.arguments),
                "torch.serialization._get_layout": lambda call: Named(str(call.arguments[0])),
                "torch.nn.parameter.Parameter": lambda call: call.arguments[0] if call.arguments else call,
                "torch._utils._rebuild_device_tensor_from_cpu_tensor": self._from_device,
            }

    def _refused(self, cause: str) -> PickledTensor:
        return PickledTensor(Refused("", f"{cause}, or exclude it.", self._label))

    def _not_dense(self, call: Any) -> PickledTensor:
        return self._refused(_NOT_DENSE[call.maker.name.rpartition(".")[2]])

    def _subclass(self, kind: Named) -> PickledTensor:
        if kind.name.endswith(("DTensor", "ShardedTensor")):
            return self._refused(_ONE_RANKS_SHARD)
        return self._refused(
            f"is a {quoted(kind.name)}, whose values only its own code can give. Load it yourself"
        )

    def _view(
        self, storage: Tensor, dtype: str, first: int, shape: Any, strides: Any, flags: Collection[str] = ()
    ) -> Tensor:
        if not all(map(is_count, (first, *shape, *strides))) or len(shape) != len(strides):
            raise ValueError("a tensor has no valid shape")
        width = _width(dtype)
        nbytes = math.prod(shape) * width
        axes = [(size, step * width) for size, step in zip(shape, strides, strict=True)]
        last = first * width + sum((size - 1) * step for size, step in axes)
        if nbytes and (last + width > storage.nbytes or nbytes >> 63):
            raise ValueError("a tensor does not fit its storage")
        shape = (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else tuple(shape)
        like = Outline("", dtype, shape, nbytes)
        if not nbytes:
            return Strided(storage, like, 0, [*axes, (width, 1)])
        signs = "neg" in flags, "conj" in flags
        tie = storage, first, dtype, shape, tuple(axis for axis in axes if axis[0] > 1), signs
        stored = Strided(storage, like, first * width, [*axes, (width, 1)], tie)
        values = ByteSwapped(stored) if self._is_big_endian and width > 1 else stored
        view = _Negated(values, *signs) if any(signs) else values
        # Of these views, only a strided one can say what it is tied to.
        return stored if view is stored else Strided(view, like, 0, [(nbytes, 1)], tie)

    def _whole_storage(self, call: Inert) -> _PickledStorage:
        match call.arguments[0]:
            case ("storage", Named(kind), str(key), str(), int(count), *rest) if len(rest) < 2:
                data = self._storage(key)
                dtype = storage_dtype(kind)
            case _:
                raise ValueError("it refers to data outside the file")
        width = _width(dtype)
        if count * width != data.nbytes:
            raise ValueError("a storage has another length than the pickle says")
        if count and self._dtypes.setdefault(key, dtype) != dtype:
            raise ValueError("a storage has two dtypes")
        if rest and rest[0] is not None:  # Until torch 0.4, a storage could be a part of another.
            part, first, length = rest[0]
            if not (is_count(first) and is_count(length) and first + length <= count):
                raise ValueError("a storage does not fit the one that it is part of")
            data = self._parts.setdefault(part, part_of(data, "", 0, first * width, length * width))
        return _PickledStorage(self._view(data, dtype, 0, (data.nbytes // width,), (1,)), data=data)

    def _tensor(self, call: Inert) -> PickledTensor:
        storage, first, shape, strides, *rest = call.arguments
        if not isinstance(storage, _PickledStorage):
            raise TypeError("a tensor has no storage")
        if call.maker != Named("torch._utils._rebuild_tensor"):
            requires_grad, hooks, *rest = rest
            if not (isinstance(requires_grad, bool) and isinstance(hooks, dict | None)):
                raise TypeError("a tensor is not described as torch describes one")
        dtype = storage.tensor.dtype
        if call.maker == Named("torch._utils._rebuild_tensor_v3"):
            name = rest.pop(0).name
            if name not in _DTYPES or (_DTYPES[name] == "F4" and not shape):
                return self._refused(
                    f"is a {len(shape)}-D {quoted(name)}, which has no digest. Save it as uint8"
                )
            dtype = _DTYPES[name]
        (flags,) = rest or [None]
        return PickledTensor(self._view(storage.data, dtype, first, shape, strides, flags or ()))

    def _from_device(self, call: Inert) -> PickledTensor:
        """A tensor of XLA, or of another device that has no storages, is saved as its copy on the CPU."""
        saved, dtype, *_ = call.arguments
        if isinstance(saved.tensor, Refused) or saved.tensor.dtype == _DTYPES.get(dtype.name):
            return PickledTensor(saved.tensor)
        return self._refused("is cast as it is loaded. Save it after .cpu()")

    def _parameter(self, call: Inert) -> PickledTensor:
        return self._with_attributes(call.arguments[0], call.arguments[3] if call.arguments[3:] else None)

    def _of_type(self, call: Inert) -> object:
        maker, kind, arguments, state = call.arguments
        if maker == _WRAPPER and kind.name.startswith("torchao.") and isinstance(state, dict):
            return self._torchao(arguments, state)
        if maker.name not in self.builders:
            return self._subclass(kind)
        return self._with_attributes(self.builders[maker.name](Inert(maker, arguments)), state)

    def _with_attributes(self, saved: Any, state: Any) -> PickledTensor:
        attributes: dict[str, object] = dict(saved.attributes)
        for part in state if isinstance(state, tuple) else (state,):  # The second part holds the slots.
            attributes.update(part or {})
        if not self._whole and _is_marked_as_shard(saved.tensor, attributes):
            return self._refused(_ONE_RANKS_SHARD)
        return PickledTensor(saved.tensor, attributes)

    def _torchao(self, outer: tuple[Any, ...], state: dict[str, Any]) -> dict[str, object]:
        """Its inner tensors, and its settings as `__context__`, as a live one gives them."""
        kind, dtype, shape, strides, offset, _, device, requires_grad = outer
        name = kind.name.rpartition(".")[2]
        parts = _TorchaoParts()
        settings = {}
        for key, value in state.items():
            if isinstance(value, PickledTensor | _TorchaoParts):
                parts[key] = value
            elif key != "_is_param" and (value is not None or key not in _OPTIONAL_TENSORS.split()):
                settings[key] = value if self._whole else _setting(value)
        meta = {"original_shape": shape, "original_strides": strides, "storage_offset": offset}
        meta |= {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        properties = {"dtype": dtype, "shape": shape, "tensor_meta": meta}
        for key, classes in _OUTER_SETTINGS.items():
            if name in classes.split():
                settings[key] = properties[key]
        if name in _LISTED_SETTINGS:
            known = properties | settings
            parts["__context__"] = [known.get(key) for key in _LISTED_SETTINGS[name].split()]
        elif settings:
            parts["__context__"] = settings
        return parts


class _TorchaoParts(dict[str, object]):
    """One of torchao's tensors, which may be the inner tensor of another."""


def _setting(value: object) -> object:
    """torchao's own settings are dataclasses, named tuples and enums, which count as what they hold."""
    if isinstance(value, list):
        return [_setting(item) for item in value]
    if not (
        isinstance(value, Inert)
        and isinstance(value.maker, Named)
        and value.maker.name.startswith("torchao.")
    ):
        return value
    name = value.maker.name.rpartition(".")[2]
    match value.arguments:
        case () if isinstance(value.state, dict | None):
            fields = value.state or {}
            return {key: _setting(field) for key, field in fields.items()}
        case (int(number),) if name in _ENUMS and 1 <= number <= len(_ENUMS[name].split()):
            make_enum: Any = enum.Enum
            return make_enum(name, _ENUMS[name])(number)
        case (str(text),):
            return text
        case (_, _, *_):
            return value.arguments
    return value


def _is_marked_as_shard(tensor: Tensor, marks: dict[str, object]) -> bool:
    """ZeRO-3 and FSDP1 set attributes on the parameters that they have split."""
    count = math.prod(tensor.shape)
    if "ds_id" in marks and (count == 0 or count != marks.get("ds_numel", count)):
        return True
    return bool(marks.get("_is_flat_param") or marks.get("_fsdp_flattened"))
