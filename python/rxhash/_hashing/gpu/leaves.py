"""Hashes leaves on the GPU that holds them, so that only their digests cross to the host."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.resources
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from ... import _native
from ..._base.dtypes import BITS, LIBRARY_NAME
from ..._base.text import first_line
from ..._errors import warn
from ..._frameworks.torch.devices import call, driver, is_nvidia
from ..._frameworks.torch.tensors import DTYPE_NAMES, TorchTensor
from ..._tensor.base import Tensor
from ..._tensor.views import Cast, before_cast, cast_bytes
from ..workers import Piece, batches, by_piece, padded, size_of_pieces

# Compiles and launches the kernels. torch's CUDA wheels bring NVRTC, so no compiler is needed.

#: Small blocks spread a modest number of leaves over all multiprocessors.
THREADS = 64
_FILES = ("leaves.cu", "casts.cu")
_FUNCTIONS = ("hash_leaves", "hash_leaves_as_bf16", "cast_values")


def source() -> bytes:
    return b"".join(importlib.resources.files(__package__).joinpath(name).read_bytes() for name in _FILES)


def compile_for(capability: tuple[int, int], form: str = "CUBIN") -> bytes:
    """The kernels' machine code for one architecture, or with "PTX" what that is made from."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    program = call(nvrtc, "nvrtcCreateProgram", source(), b"rxhash.cu", 0, [], [])

    def fetched(what: str) -> bytes:
        data = bytearray(call(nvrtc, f"nvrtcGet{what}Size", program))
        call(nvrtc, f"nvrtcGet{what}", program, data)
        return bytes(data)

    try:
        call(nvrtc, "nvrtcCompileProgram", program, 1, [b"--gpu-architecture=sm_%d%d" % capability])
        return fetched(form)
    except RuntimeError as error:
        log = " ".join(fetched("ProgramLog").decode(errors="replace").rstrip("\0").split())
        raise RuntimeError(f"{error} ({log})") from None
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    """The kernels, loaded into the context that torch uses on one device."""

    def __init__(self, device: torch.device) -> None:
        if (api := driver()) is None:
            raise RuntimeError("it needs NVIDIA's cuda-bindings package, in the version of torch's CUDA")
        image = compile_for(torch.cuda.get_device_capability(device))
        self.device, self._api = device, api
        call(api, "cuInit", 0)
        self._context = call(api, "cuDevicePrimaryCtxRetain", call(api, "cuDeviceGet", device.index or 0))
        with self._current():
            module = call(api, "cuModuleLoadData", image)
            self._functions = {
                name: call(api, "cuModuleGetFunction", module, name.encode()) for name in _FUNCTIONS
            }

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        call(self._api, "cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def launch(self, name: str, threads: int, *arguments: int) -> None:
        """Queue a kernel on the current stream. Each of its arguments is 64 bits wide."""
        values = np.array(arguments, np.uint64)
        pointers = np.array([values.ctypes.data + 8 * at for at in range(len(values))], np.uint64)
        stream = self._api.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        shape = (-(-threads // THREADS), 1, 1, THREADS, 1, 1)
        with self._current():
            call(
                self._api, "cuLaunchKernel", self._functions[name], *shape, 0, stream, pointers.ctypes.data, 0
            )


# Lays out the bytes of cast and strided tensors in a bounded buffer on their device.

#: The buffer's size. A launch takes the time of one leaf at least, so a smaller one would be slower.
BUFFER = 128 << 20
#: How much of a strided tensor is gathered at once, before it is cast.
GATHERED = 32 << 20
#: casts.cu explains this.
_DROPPED_BITS = 11
_VALUES_PER_THREAD = 16


@functools.lru_cache(8)
def _cast_table(old: str, new: str) -> torch.Tensor:
    """What the core makes of each value of dtype `old`, as `cast_values` looks it up."""
    if BITS[old] <= 16:
        values = np.arange(1 << BITS[old], dtype=f"u{BITS[old] // 8}")
    elif BITS[new] <= 16:
        old, values = "F32", np.arange(1 << 32 - _DROPPED_BITS, dtype=np.uint32) << _DROPPED_BITS
    else:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(cast_bytes(values.tobytes(), old, new)), dtype=torch.uint8)


def _stored_of(piece: Piece) -> TorchTensor:
    return cast(TorchTensor, before_cast(piece.tensor))


def _address_of(piece: Piece) -> int:
    """Where a piece of a contiguous tensor, or of a cast of one, starts in the device's memory."""
    tensor, stored = piece.tensor, _stored_of(piece)
    start = tensor.in_base(piece.start) if isinstance(tensor, Cast) else piece.start
    return stored.check_storage() + stored.storage.data_ptr() + start


class Stager:
    """Writes the bytes of pieces to a buffer on their device."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._tables: dict[tuple[str, str], torch.Tensor] = {}

    def write(self, piece: Piece, out: torch.Tensor) -> None:
        if isinstance(piece.tensor, Cast):
            self._write_cast(piece, piece.tensor, out)
        else:
            _stored_of(piece).copy_to(out, piece.start, piece.stop)

    def fill(self, batch: Sequence[Piece], buffer: torch.Tensor) -> list[tuple[int, int]]:
        """Queue the work that writes the pieces, and return the address and the length of each."""
        spans, end = [], 0
        for piece in batch:
            out = buffer[end : end + piece.stop - piece.start]
            self.write(piece, out)
            spans.append((out.data_ptr(), len(out)))
            end += padded(len(out))
        return spans

    def _write_cast(self, piece: Piece, tensor: Cast, out: torch.Tensor) -> None:
        stored = _stored_of(piece)
        if stored.is_as_stored() and tensor.dtype in _native.FLOATS:
            self._cast_floats(_address_of(piece), stored.dtype, out, tensor.dtype)
            return
        step = tensor.position(GATHERED)
        for at in range(0, len(out), step):
            part, first = out[at : at + step], tensor.in_base(piece.start + at)
            gathered = torch.empty(tensor.in_base(len(part)), dtype=torch.uint8, device=out.device)
            stored.copy_to(gathered, first, first + len(gathered))
            if tensor.dtype in _native.FLOATS:
                self._cast_floats(gathered.data_ptr(), stored.dtype, part, tensor.dtype)
            else:
                part.view(getattr(torch, LIBRARY_NAME[tensor.dtype])).copy_(
                    gathered.view(stored.tensor.dtype)
                )
            del gathered  # The next step then takes the same memory.

    def _cast_floats(self, address: int, old: str, out: torch.Tensor, new: str) -> None:
        if (old, new) not in self._tables:
            self._tables[old, new] = _cast_table(old, new).to(out.device)
        old_width, new_width = BITS[old] // 8, BITS[new] // 8
        count, table = len(out) // new_width, self._tables[old, new].data_ptr()
        threads = -(-count // _VALUES_PER_THREAD)
        self._kernels.launch(
            "cast_values", threads, address, old_width, out.data_ptr(), new_width, count, table
        )


#: Bytes for each launch. Their digests take 32 MiB of the device's memory.
LAUNCH = 64 << 30
#: Each device's kernels, or None where they can never work.
_LOADED: dict[torch.device, Kernels | None] = {}


def launch_leaves(kernels: Kernels, function: str, spans: ArrayLike) -> torch.Tensor:
    """Queue the hashing of spans, each an address and a length, and return where their leaves' digests will be."""
    addresses, lengths = np.asarray(spans, np.int64).T
    counts = -(-lengths // _native.LEAF)
    ranges = np.stack([addresses, lengths, counts.cumsum() - counts], axis=1)
    table = torch.from_numpy(ranges).to(kernels.device, non_blocking=True)
    digests = torch.zeros((int(counts.sum()), 32), dtype=torch.uint8, device=kernels.device)
    kernels.launch(function, len(digests), table.data_ptr(), len(ranges), len(digests), digests.data_ptr(), 1)
    return digests


def _leaves(kernels: Kernels, function: str, spans: Sequence[tuple[int, int]]) -> bytes:
    return launch_leaves(kernels, function, spans).cpu().numpy().tobytes()


def _function_for(piece: Piece) -> str | None:
    """The kernel that reads the piece where it lies, if there is one."""
    tensor, stored = piece.tensor, _stored_of(piece)
    if not stored.is_as_stored():
        return None
    if tensor is stored:
        return "hash_leaves"
    return "hash_leaves_as_bf16" if (stored.dtype, tensor.dtype) == ("F32", "BF16") else None


def _hashed(kernels: Kernels, pieces: Sequence[Piece]) -> Iterator[tuple[list[Piece], bytes]]:
    """Batches of the pieces, each with the digests of its leaves."""
    by_function: dict[str | None, list[Piece]] = {}
    for piece in pieces:
        by_function.setdefault(_function_for(piece), []).append(piece)
    for function, own in by_function.items():
        if function:
            for batch in batches(own, LAUNCH, 1):
                spans = [(_address_of(piece), piece.stop - piece.start) for piece in batch]
                yield batch, _leaves(kernels, function, spans)
        else:
            stager = Stager(kernels)
            size = min(BUFFER, sum(padded(piece.stop - piece.start) for piece in own))
            buffer = torch.empty(size, dtype=torch.uint8, device=kernels.device)
            for batch in batches(own, max(size, _native.LEAF), 1):
                yield batch, _leaves(kernels, "hash_leaves", stager.fill(batch, buffer))


def _samples(data: torch.Tensor) -> list[Tensor]:
    """Views of some bytes that take every path through the kernels."""
    leaf = _native.LEAF
    samples: list[Tensor] = [
        TorchTensor("", data[start : start + length], "U8")
        for start in (0, 1, 2, 3, 4, 16)
        for length in (1, 55, 56, 64, 119, leaf, 2 * leaf + 77)
    ]
    casts = [(torch.float32, "BF16"), (torch.float32, "F64"), (torch.float64, "F32"), (torch.float16, "BF16")]
    return samples + [
        Cast(TorchTensor("", data.view(old)[start:-3], DTYPE_NAMES[old]), new)
        for old, new in casts
        for start in (0, 1)
    ]


def _agree_with_the_core(kernels: Kernels) -> bool:
    # Random bytes hold NaNs and subnormal numbers of every dtype.
    host = torch.from_numpy(np.random.default_rng(0).integers(256, size=3 * _native.LEAF, dtype=np.uint8))
    expected = [_native.leaves([each.read(0, each.nbytes)], (1, None)) for each in _samples(host)]
    pieces = [
        Piece(slot, each, 0, each.nbytes) for slot, each in enumerate(_samples(host.to(kernels.device)))
    ]
    found = [b""] * len(pieces)
    for batch, leaves in _hashed(kernels, pieces):
        for piece, digests in by_piece(batch, leaves):
            found[piece.slot] += digests
    return found == expected


def _is_out_of_memory(error: Exception) -> bool:
    """torch raises `OutOfMemoryError` only from its own allocator, and passes on CUDA's text otherwise."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _warn_of_pulling(device: torch.device, error: Exception) -> None:
    warn(
        f"Hashing on the GPU (on_device=True) is not used on {device}: {first_line(error)}. Tensors are "
        "copied to the CPU and hashed there instead, which gives the same digests."
    )


def kernels_for(device: torch.device) -> Kernels | None:
    if device not in _LOADED:
        try:
            if not is_nvidia(device):
                raise RuntimeError("it needs an NVIDIA GPU")
            if not _agree_with_the_core(kernels := Kernels(device)):
                raise RuntimeError("its digests differ from the CPU's")
            _LOADED[device] = kernels
        except (RuntimeError, OSError, ImportError) as error:
            if not _is_out_of_memory(error):  # Memory may be free again by the next call.
                _LOADED[device] = None
            _warn_of_pulling(device, error)
    return _LOADED.get(device)


def hash_on_device(
    pieces: Sequence[Piece], device: str, take: Callable[[Piece, bytes], None], advance: Callable[[int], None]
) -> list[Piece]:
    """Pass the digests of each piece's leaves to `take`. Return the pieces that must be pulled instead."""
    if (kernels := kernels_for(torch.device(device))) is None:
        return list(pieces)
    left, arriving = {piece.slot: piece for piece in pieces}, _hashed(kernels, pieces)
    while left:
        try:
            batch, leaves = next(arriving)
        except torch.OutOfMemoryError as error:
            _warn_of_pulling(kernels.device, error)
            break
        for piece, digests in by_piece(batch, leaves):
            take(piece, digests)
            if piece.stop < (whole := left.pop(piece.slot)).stop:
                left[piece.slot] = whole._replace(start=piece.stop)
        advance(size_of_pieces(batch))
    return list(left.values())
