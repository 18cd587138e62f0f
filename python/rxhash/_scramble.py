"""Fills a model's parameters with noise. Nothing else in rxhash writes to a model."""

from typing import Any

import torch

from ._errors import FormatError
from ._sources.base import PIECE, boxes
from ._sources.memory import flatten
from ._sources.torch_tensors import INTEGERS, TorchTensor
from ._text import quoted


def _noise(dtype: torch.dtype, count: int, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1):
        return torch.randn(count, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    # Below 120, a byte is finite in every 8-bit float.
    return (
        torch.randint(120, (count,), generator=generator, device="cpu")
        .to(INTEGERS[dtype.itemsize])
        .view(dtype)
    )


def _fill(tensor: torch.Tensor, generator: torch.Generator) -> None:
    if tensor.dtype == torch.bool:
        tensor.logical_not_()
        return
    raw = INTEGERS.get(tensor.itemsize, tensor.dtype)
    target = tensor.view(raw)
    first = target[(0,) * target.ndim].item()
    noise = _noise(tensor.dtype, min(tensor.numel(), PIECE // 4), generator).view(raw)
    while noise[0].item() == first:  # A tiny tensor could be redrawn as it was.
        noise = _noise(tensor.dtype, noise.numel(), generator).view(raw)
    noise = noise.to(tensor.device)
    for start in range(0, tensor.numel(), noise.numel()):
        for box in boxes(target.shape, start, min(start + noise.numel(), tensor.numel())):
            target[box].copy_(noise[: target[box].numel()].view(target[box].shape))


def scramble(model: Any, only: set[str] | None = None) -> int:
    """Return how many parameters it changed."""
    generator = torch.Generator()  # Its own, so that the caller's random state stays as it is.
    generator.seed()
    targets = []
    for tensor in flatten(dict(model.named_parameters()), "The model").tensors:
        if not isinstance(tensor, TorchTensor):
            raise FormatError(
                f"Parameter {quoted(tensor.name)} is no plain torch tensor, so it can't be scrambled."
            )
        if tensor.nbytes and (only is None or tensor.name in only):
            tensor.check_storage()
            targets.append(tensor.tensor.detach())
    with torch.inference_mode():  # The one mode in which every kind of tensor can be written.
        for target in targets:
            _fill(target, generator)
    return len(targets)
