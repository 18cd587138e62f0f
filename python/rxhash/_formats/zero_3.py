"""A checkpoint of DeepSpeed's ZeRO-3, read in place.

Each rank saved an equal slice of every flattened parameter. The slices of the trained ones lie end to end in the
optimizer's float32 copy, from which DeepSpeed rounds them to the model's dtype. The frozen ones lie beside the model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from .._base.dtypes import BITS
from .._base.parsing import is_count
from .._base.text import first_line, listed, quoted
from .._errors import FormatError, RxhashError
from .._io.folders import Folder
from .._io.inputs import Input
from .._tensor.base import Tensor
from .._tensor.mosaic import Mosaic, Tile
from .._tensor.pickled import PickledTensor
from .._tensor.source import Reading, Source
from .._tensor.views import Outline, Strided, cast_to, part_of
from .format import access_to, require_file
from .side_files import side_files
from .unpickling.any_pickle import content_of


def _slice_length(shape: Sequence[int], ranks: int) -> int:
    if not all(map(is_count, shape)):
        raise ValueError("a parameter has no valid shape")
    return -(-math.prod(shape) // ranks)


def _joined(name: str, dtype: str, shape: tuple[int, ...], slices: Sequence[Tensor]) -> Tensor:
    count = math.prod(shape)
    length = _slice_length(shape, len(slices))
    tiles = []
    for rank, stored in enumerate(slices):
        if stored.shape != (length,):
            raise ValueError(f"the slices of {quoted(name)} don't add up to its shape")
        size = min(length, count - rank * length)  # The rest is padding.
        if size > 0:
            part = part_of(stored, name, 0, 0, size)
            tiles.append(
                (Tile((rank * length,), (size,)), part if part.dtype == dtype else cast_to(part, dtype))
            )
    width = BITS[dtype] // 8
    flat = Mosaic(name, dtype, (count,), count * width, tiles, slices[0].access())
    outline = Outline(name, dtype, shape, flat.nbytes)
    return Strided(flat, outline, 0, [(count, width), (width, 1)], identity=name if count else None)


def _cut(flat_groups: Sequence[Any], lengths: dict[str, int]) -> Iterator[tuple[str, Tensor]]:
    """One rank's slice of each trained parameter. A group ends between two parameters."""
    groups = [each.tensor for each in flat_groups if each.tensor.nbytes]
    number = 0
    start = 0
    for name, length in lengths.items():
        if length and start == groups[number].shape[0]:
            number += 1
            start = 0
        if start + length > groups[number].shape[0]:
            raise ValueError("its optimizer holds too few values")
        yield name, part_of(groups[number], name, 0, start, length)
        start += length
    if sum(math.prod(each.shape) for each in groups) != sum(lengths.values()):
        raise ValueError("its optimizer holds values of no parameter")


class Zero3Checkpoint(Source):
    """`base` is the folder of one tag, and `root` the folder that the user gave."""

    def __init__(self, folder: Folder, root: str, base: str, reading: Reading) -> None:
        super().__init__(folder.label(root))
        self._folder = folder
        self._base = base
        self._files = set(folder.listing(base)[0])
        self._inputs: list[Input] = []
        #: Whether it was saved with `exclude_frozen_parameters`.
        self.lacks_frozen = False
        try:
            state = self._state_dict()
        except (RxhashError, OSError):
            raise
        except Exception as error:  # A damaged pickle can hold any shape of data.
            raise FormatError(
                f"{folder.label(base)}: rxhash can't join the ranks of this ZeRO-3 checkpoint "
                f"({first_line(error)}). If all its files are from one save, load it with DeepSpeed and save "
                "the whole model. To check a copy of the files as they are, pass whole=True (--whole)."
            ) from None
        self._groups = (reading.walk(state, self.label),)
        # The files stay listed as unchecked, since they also hold the optimizer's state.
        self.side_files = side_files(folder, root, ())

    def _load(self, rank: int, kind: str) -> Any:
        name = f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
        found = sorted(self._files & {name, f"bf16_{name}"})
        if len(found) > 1:
            raise ValueError(f"it has both {listed(found)}")
        if not found:
            raise FormatError(
                f"{self._folder.label(self._base)}: this ZeRO-3 checkpoint lacks {quoted(name)} (perhaps with "
                f"bf16_ in front), which holds a part of the weights. Copy it from the machine of rank {rank}."
            )
        opened = self._folder.resources.enter_context(self._folder.open(self._base + found[0]))
        self._inputs.append(opened)
        return content_of(require_file(opened, "torch"), opened.label, access_to(opened))

    def _slices(self, first: Any, shapes: dict[str, Any]) -> dict[str, list[Tensor]]:
        """Every rank's slice of each parameter. `first` is rank 0's model file, and `shapes` the trained ones'."""
        size = first["dp_world_size"]
        if first["mp_world_size"] != 1:
            raise ValueError("its model is also split by tensor parallelism")
        lengths = {name: _slice_length(shape, size) for name, shape in shapes.items()}
        slices: dict[str, list[Tensor]] = {}
        for rank in range(size):
            model = self._load(rank, "model") if rank else first
            if any(model[key] != first[key] for key in ("global_steps", "dp_world_size", "param_shapes")):
                raise ValueError(f"ranks 0 and {rank} are from different saves")
            optimizer = self._load(rank, "optim")["optimizer_state_dict"]
            if optimizer["partition_count"] != size or optimizer.get("ds_zero_partition_groups"):
                raise ValueError("its parameters are not split evenly among all ranks")
            for name, part in _cut(optimizer["fp32_flat_groups"], lengths):
                slices.setdefault(name, []).append(part)
            for name in first["frozen_param_shapes"] or ():
                slices.setdefault(name, []).append(model["frozen_param_fragments"][name].tensor)
        if any(len(each) != size for each in slices.values()):
            raise ValueError("a parameter is both trained and frozen")
        return slices

    def _state_dict(self) -> dict[str, object]:
        first = self._load(0, "model")
        shapes = {name: shape for group in first["param_shapes"] for name, shape in group.items()}
        slices = self._slices(first, shapes)
        self.lacks_frozen = first["frozen_param_shapes"] is None
        shapes |= first["frozen_param_shapes"] or {}
        module = first["module"]
        if not shapes.keys() <= module.keys():
            raise ValueError("its state dict does not name all its parameters")
        state: dict[str, object] = {}
        for name, value in module.items():
            owner = first["shared_params"].get(name, name)
            is_placeholder = isinstance(value, PickledTensor) and value.tensor.shape == (0,)
            if owner in shapes:
                tensor = _joined(owner, value.tensor.dtype, tuple(shapes[owner]), slices[owner])
                state[name] = PickledTensor(tensor)
            elif not is_placeholder or name in first["buffer_names"]:
                state[name] = value
            elif not self.lacks_frozen:
                raise ValueError(f"it has no values for {quoted(name)}")
        return state

    def check_unchanged(self) -> None:
        for opened in self._inputs:
            opened.check_unchanged()
