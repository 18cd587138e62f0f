"""The checks that need a GPU. They need no pytest, so that `benches/gpu.py` can run them anywhere."""

import contextlib
import os
import subprocess
import sys
import tempfile
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from support import SCHEMES
from torch_support import torch_reference

from rxhash import FormatError, digest, distributed, tap, watch
from rxhash._engines.seals import Seals
from rxhash._frameworks.torch.devices import call, driver
from rxhash._hashing import gpu
from rxhash._hashing.gpu import leaves, pull

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


class NotHere(Exception):
    """This machine lacks something that the check needs."""


@contextlib.contextmanager
def raises(kind, text):
    message = "no error"
    try:
        yield
    except kind as error:
        message = str(error)
    assert text in message, message


@contextlib.contextmanager
def nothing_pulled():
    with mock.patch.object(gpu, "pulled", wraps=gpu.pulled) as pulled:
        yield
    assert not any(each.args[0] for each in pulled.call_args_list)


def mixture():
    torch.manual_seed(0)
    small = {f"small.{n}": torch.randint(255, (n,), dtype=torch.uint8) for n in range(70)}
    return small | {
        "large": torch.randn(1_000_003),
        "transposed": torch.randn(701, 903).bfloat16().T,
        "conj": torch.randn(300, 300, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(3),
    }


def unaligned(data):
    lengths = (1, 55, 56, 63, 64, 65, 119, 120, 65535, 65536, 65537, 3 * 65536 + 56)
    return {f"{start}+{length}": data[start : start + length] for start in range(18) for length in lengths}


def awkward_values():
    """Every pattern of the narrow dtypes, and the wide values around each boundary where those round."""
    patterns = torch.arange(1 << 16)
    lows = torch.tensor([0, 1, 0x7FF, 0x800, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    singles = (patterns[:, None] << 16 | lows).to(torch.int32).view(torch.float32)
    doubles = (patterns[:, None] << 48 | torch.tensor([0, 1, 1 << 28, 3 << 28, 1 << 44])).view(torch.float64)
    narrow = {
        str(dtype): patterns.to(torch.int16).view(dtype)
        if dtype.itemsize == 2
        else patterns[:256].byte().view(dtype)
        for dtype in FLOATS[2:]
    }
    return narrow | {"singles": singles, "doubles": doubles, "turned": singles.T}


def sealed_layers(count, size, device):
    """A function that loads a model whose layers repack their weights, and one that tells if all are sealed."""

    class Layer(torch.nn.Linear):
        def process_weights_after_loading(self):
            self.weight.data.copy_(self.weight.data.roll(1, 0))

    class Model(torch.nn.Sequential):
        def load_weights(self, weights):
            for name, weight in weights:
                self.get_parameter(name).data.copy_(weight)

    def build():
        return Model(*(Layer(size, size, bias=False) for _ in range(count)))

    model = build().to(device)
    weight = torch.randn(size, size)
    before, after = (digest(each).tensors[""].digest for each in (weight, weight.roll(1, 0)))
    weight = weight.to(device)
    builder = types.SimpleNamespace(build=build, loading=contextlib.nullcontext, ties_embeddings=bool)
    seals = Seals(model, builder)

    def load():
        model.load_weights((f"{number}.weight", weight) for number in range(count))
        for layer in model:
            layer.process_weights_after_loading()

    def are_sealed():
        found = [seals.by_layer[str(number)]["module"] for number in range(count)]
        return all([*each.went_in.values(), *each.came_out.values()] == [before, after] for each in found)

    return load, are_sealed


def a_gpu_mixed_with_the_cpu():
    device, tensors = torch.accelerator.current_accelerator(), mixture() | {"huge": torch.randn(60_000_001)}
    placed = {name: tensor if name.endswith("7") else tensor.to(device) for name, tensor in tensors.items()}
    for scheme in SCHEMES:
        assert digest(placed, scheme=scheme).digest == torch_reference(scheme, tensors)
    assert digest(placed, cast="bf16") == digest(tensors, cast="bf16")


def cuda_waits_for_queued_work_and_uses_little_memory():
    expected = digest(torch.ones(16384, 16384))
    for on_device in (False, True):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(16384, 16384, device="cuda")
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.cuda._sleep(10**9)
            assert (
                digest(tensor.fill_(1) if on_device else tensor.fill_(1).T, on_device=on_device) == expected
            )
        assert torch.cuda.max_memory_allocated() - before < 256e6


def cuda_hashes_leaves_on_the_device():
    data = torch.randint(256, (1 << 18,), dtype=torch.uint8)
    placed = unaligned(data.cuda()) | {name: tensor.cuda() for name, tensor in mixture().items()}
    with nothing_pulled():
        assert digest(placed, on_device=True).digest == torch_reference("tree", unaligned(data) | mixture())


def cuda_casts_on_the_device_with_the_bits_of_the_core():
    values = awkward_values()
    placed = {name: tensor.cuda() for name, tensor in values.items()}
    for dtype in FLOATS:
        with nothing_pulled():
            assert digest(placed, cast=dtype, on_device=True).tensors == digest(values, cast=dtype).tensors


def cuda_stages_through_a_bounded_buffer():
    tensor = torch.randn(16384, 16384, device="cuda").T
    expected = digest(tensor, cast="f16")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with nothing_pulled():
        assert digest(tensor, cast="f16", on_device=True) == expected
    assert torch.cuda.max_memory_allocated() - before < 256e6


def cuda_waits_for_work_on_another_stream():
    tensor = torch.zeros(1000, device="cuda")
    for value, on_device in enumerate((False, True), 1):
        digest(tensor, on_device=on_device)  # Allocating and compiling may wait for the device by themselves.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            tensor.fill_(value)
        assert digest(tensor, on_device=on_device) == digest(torch.full((1000,), float(value)))


def cuda_pulls_serial_schemes_in_few_batches():
    tensors = {str(n): torch.randn(1 << 21) for n in range(64)}
    placed = {name: tensor.cuda() for name, tensor in tensors.items()}
    for scheme in ("flat", "strict"):
        with mock.patch.object(pull, "_load", wraps=pull._load) as loads:
            assert digest(placed, scheme=scheme, threads=64) == digest(tensors, scheme=scheme)
        assert loads.call_count == 4


def cuda_refuses_a_graph_capture():
    tensor, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.add_(1)
        for on_device in (False, True):
            with raises(RuntimeError, "graph is being captured"):
                digest(tensor, on_device=on_device)
    graph.replay()
    assert digest(tensor) == digest(torch.ones(1000))


def cuda_refuses_unmapped_memory():
    api, size = driver(), 32 << 20
    torch.zeros(1, device="cuda")
    kind, access = api.CUmemAllocationProp(), api.CUmemAccessDesc()
    kind.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for each in (kind, access):
        each.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        each.location.id = torch.cuda.current_device()
    address, memory = call(api, "cuMemAddressReserve", size, 0, 0, 0), call(api, "cuMemCreate", size, kind, 0)
    call(api, "cuMemMap", address, size, 0, memory, 0)
    call(api, "cuMemSetAccess", address, size, [access], 1)

    class Mapped:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (size,), "typestr": "|u1", "data": (int(address), False), "version": 2}

    tensor = torch.as_tensor(Mapped(), device="cuda").fill_(1)
    assert digest(tensor) == digest(torch.ones(size, dtype=torch.uint8))
    call(api, "cuMemUnmap", address, size)  # This is what vLLM does when it goes to sleep.
    call(api, "cuMemRelease", memory)
    for options in ({}, {"on_device": True}, {"scheme": "strict"}):
        with raises(FormatError, "not mapped"):
            digest(tensor, **options)
    torch.cuda.synchronize()


def cuda_forgets_running_out_of_memory():
    tensor = torch.ones(1000, device="cuda")
    leaves._LOADED.clear()
    with (
        mock.patch.object(
            leaves, "_leaves", side_effect=lambda *_: torch.empty(1 << 50, dtype=torch.uint8, device="cuda")
        ),
        warnings.catch_warnings(action="ignore"),
    ):
        assert digest(tensor, on_device=True) == digest(tensor.cpu())
    with nothing_pulled():
        assert digest(tensor, on_device=True) == digest(tensor.cpu())


def cuda_records_in_the_background():
    model = torch.nn.Linear(4096, 4096, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for on_device in (False, True):
        with watch(model, optimizer, background=True, on_device=on_device) as handle:
            model(torch.ones(4096, device="cuda")).sum().backward()
            torch.cuda._sleep(10**9)
            optimizer.step()
            assert handle.latest == digest({name: each.cpu() for name, each in model.state_dict().items()})


def cuda_taps_without_waiting_for_the_device():
    buffer = torch.zeros(1000, device="cuda")
    digest(buffer, on_device=True)
    elsewhere = torch.cuda.Stream()
    for _ in range(2):  # The first time, allocating may wait for the device by itself.
        with torch.cuda.stream(elsewhere):
            torch.cuda._sleep(4 * 10**9)
        sent = tap(((str(number), buffer.fill_(number)) for number in range(99)), on_device=True)
        with nothing_pulled():
            assert len(list(sent)) == 99
            assert sent.manifest == digest({str(number): torch.ones(1000) * number for number in range(99)})
    assert not elsewhere.query()


def cuda_makes_no_context_on_device_0():
    if torch.cuda.device_count() < 2:
        raise NotHere("it needs two GPUs")
    code = (
        "import torch, gpu_checks; torch.cuda.set_device(1); gpu_checks.cuda_records_in_the_background();"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), check=True, timeout=120)


def cuda_ranks_exchange_nothing_through_the_gpu():
    tensors = mixture()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl", f"file://{folder}/group", rank=0, world_size=1)
        try:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            assert distributed.digest(tensors) == digest(tensors)
            assert torch.cuda.max_memory_allocated() == before
        finally:
            dist.destroy_process_group()


CHECKS = [
    a_gpu_mixed_with_the_cpu,
    cuda_waits_for_queued_work_and_uses_little_memory,
    cuda_hashes_leaves_on_the_device,
    cuda_casts_on_the_device_with_the_bits_of_the_core,
    cuda_stages_through_a_bounded_buffer,
    cuda_waits_for_work_on_another_stream,
    cuda_pulls_serial_schemes_in_few_batches,
    cuda_refuses_a_graph_capture,
    cuda_forgets_running_out_of_memory,
    cuda_records_in_the_background,
    cuda_taps_without_waiting_for_the_device,
    cuda_makes_no_context_on_device_0,
    cuda_ranks_exchange_nothing_through_the_gpu,
    # It comes last, because its failure would leave the device unusable.
    cuda_refuses_unmapped_memory,
]
