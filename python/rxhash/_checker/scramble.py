"""Fills a model's weights with noise. Nothing else in rxhash writes to a model."""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from .._base.text import listed, quoted
from .._errors import FormatError, warn
from .._frameworks.torch.tensors import INTEGER_OF_WIDTH, TorchTensor
from .._frameworks.walk import checker_group
from .._tensor.base import PIECE
from .._tensor.views import boxes


def _noise(dtype: torch.dtype, count: int, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1):
        return torch.randn(count, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    # Below 120, a byte is finite in every 8-bit float.
    return (
        torch.randint(120, (count,), generator=generator, device="cpu")
        .to(INTEGER_OF_WIDTH[dtype.itemsize])
        .view(dtype)
    )


def _fill(tensor: torch.Tensor, generator: torch.Generator) -> None:
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0:  # A buffer may be an expanded view, which torch refuses to write to.
            tensor = tensor.narrow(axis, 0, 1)
    if tensor.dtype == torch.bool:
        tensor.logical_not_()
        return
    raw = INTEGER_OF_WIDTH.get(tensor.itemsize, tensor.dtype)
    target = tensor.view(raw)
    first = target[(0,) * target.ndim].item()
    noise = _noise(tensor.dtype, min(tensor.numel(), PIECE // 4), generator).view(raw)
    while noise[0].item() == first:  # A tiny tensor could be redrawn as it was.
        noise = _noise(tensor.dtype, noise.numel(), generator).view(raw)
    noise = noise.to(tensor.device)
    for start in range(0, tensor.numel(), noise.numel()):
        for box in boxes(target.shape, start, min(start + noise.numel(), tensor.numel())):
            target[box].copy_(noise[: target[box].numel()].view(target[box].shape))


def _extent(tensor: TorchTensor) -> tuple[int, int]:
    """The addresses of its first byte, and of the byte after its last."""
    view = tensor.tensor
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return view.data_ptr(), view.data_ptr() + (last + 1) * view.itemsize


def _overlapping(tensors: list[TorchTensor], others: Sequence[tuple[str, object]]) -> set[str]:
    """The names of the tensors whose memory reaches into that of one of the others."""
    held = checker_group(others).tensors
    extents = sorted(_extent(each) for each in held if isinstance(each, TorchTensor) and each.nbytes)
    starts, reach = (
        [start for start, _ in extents],
        [0, *itertools.accumulate((end for _, end in extents), max)],
    )

    def overlaps(start: int, end: int) -> bool:
        return reach[bisect.bisect_left(starts, end)] > start

    return {tensor.name for tensor in tensors if extents and overlaps(*_extent(tensor))}


def _mapped_files() -> list[tuple[int, int, str]]:
    """The addresses at which a write would reach a file on disk, or crash. Only Linux lists them."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, access, *_, path = line.decode(errors="replace").split(maxsplit=5)
            # Memory that processes share lies under /dev, or has no name left. A weight sync may use it.
            is_file = path.startswith("/") and not (path.startswith("/dev/") or path.endswith(" (deleted)"))
            if is_file and (access[3] == "s" or access[1] != "w"):
                start, end = addresses.split("-")
                found.append((int(start, 16), int(end, 16), path))
    return found


def _refuse_mapped_files(targets: Sequence[TorchTensor]) -> None:
    files = _mapped_files()
    ends = [end for _, end, _ in files]
    for target in targets:
        start, end = _extent(target)
        at = bisect.bisect_right(ends, start)
        if target.tensor.is_cpu and at < len(files) and files[at][0] < end:
            raise FormatError(
                f"The tensor {quoted(target.name)} is mapped from the file {quoted(files[at][2])}, which "
                "scrambling must not write to. Load the weights without a memory map, or clone them."
            )


def choose_targets(
    weights: Sequence[tuple[str, object]], excluded: Sequence[tuple[str, object]]
) -> list[TorchTensor]:
    """The weights that can be overwritten with no harm to an excluded tensor."""
    targets = []
    for tensor in checker_group(weights).tensors:
        if not isinstance(tensor, TorchTensor):
            raise FormatError(
                f"The tensor {quoted(tensor.name)} is no plain torch tensor, so it can't be scrambled."
            )
        if tensor.nbytes:
            tensor.check_storage()
            targets.append(tensor)
    tied = _overlapping(targets, excluded)
    if len(tied) == len(targets):
        raise FormatError(
            "weights_checker: there is no parameter to scramble, nor a persistent buffer, so a compare "
            "would pass without a weight sync. Pick one that is not tied to an excluded tensor."
        )
    targets = [tensor for tensor in targets if tensor.name not in tied]
    _refuse_mapped_files(targets)
    if tied:
        warn(
            f"reset_tensors does not scramble {listed(sorted(tied))}, as that would also change an excluded "
            "tensor. A compare proves nothing about a weight sync there."
        )
    return targets


def is_unmistakable(target: TorchTensor) -> bool:
    """Whether real weights could hardly equal its noise by chance, as a flag or a count of batches could."""
    if target.tensor.is_floating_point():
        return target.nbytes >= 4
    return target.tensor.numel() >= 32


def scramble(targets: Sequence[TorchTensor]) -> None:
    generator = torch.Generator()  # A separate generator leaves the caller's random state as it is.
    generator.seed()
    tensors = [target.tensor.detach() for target in targets]
    with torch.inference_mode():  # This is the one mode in which every kind of tensor can be written.
        for tensor in tensors:
            _fill(tensor, generator)
