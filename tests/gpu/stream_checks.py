"""Reading a device whose streams, which are simulated, do their work late."""

import contextlib
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_checks import mixture
from simulation import FAR, far
from support import SCHEMES
from torch_support import torch_reference

from rxhash import FormatError, digest, tap, watch
from rxhash._frameworks import iterables
from rxhash._frameworks.torch import devices
from rxhash._hashing.gpu import pull as torch_devices


class LateStream:
    """Does its work in order on another thread, each piece well after it was queued."""

    def __init__(self, device=None):
        self.thread = ThreadPoolExecutor(1)

    def queue(self, work):
        return self.thread.submit(lambda: (time.sleep(0.003), work()))

    def wait_stream(self, other):
        self.queue(other.queue(lambda: None).result)

    def record_event(self):
        return self.queue(lambda: None)

    def wait_event(self, event):
        self.queue(event.result)

    def synchronize(self):
        self.queue(lambda: None).result()


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Gives the device streams. Every copy on a side stream finishes late."""
    copy, cat, empty = torch.Tensor.copy_, torch.cat, torch.empty
    gpu = types.SimpleNamespace(callers=LateStream(), other=LateStream(), transfers=0, is_capturing=False)
    gpu.waits = gpu.streams = 0

    class Thread(threading.local):
        def __init__(self):
            self.devices, self.streams = [], []

    own = Thread()

    @contextlib.contextmanager
    def device(index):
        own.devices.append(index)
        yield
        own.devices.pop()

    class Event:
        def record(self, stream):
            self.synchronize = stream.queue(lambda: None).result

    @contextlib.contextmanager
    def stream(side):
        assert own.devices, "leaving this stream would create a context on device 0"
        own.streams.append(side)
        yield
        own.streams.pop()

    def late_copy(target, source, non_blocking=False):
        if not own.streams:
            return copy(target, source)
        gpu.transfers += non_blocking
        own.streams[-1].queue(lambda: copy(target, source))
        return target

    def new_stream(device):
        gpu.streams += 1
        return LateStream()

    def synchronize(device):
        gpu.waits += 1
        gpu.callers.synchronize()
        gpu.other.synchronize()

    api = types.SimpleNamespace(
        Stream=new_stream,
        Event=Event,
        device=device,
        stream=stream,
        current_stream=lambda _: own.streams[-1] if own.streams else gpu.callers,
        synchronize=synchronize,
        is_current_stream_capturing=lambda: gpu.is_capturing,
    )
    for module in devices, torch_devices:
        monkeypatch.setattr(module, "has_streams", lambda device: device.type == "far")
    devices.own_stream.cache_clear()
    monkeypatch.setattr(torch, "cat", lambda parts, out: own.streams[-1].queue(lambda: cat(parts, out=out)))
    monkeypatch.setattr(torch, "get_device_module", lambda device: api)
    monkeypatch.setattr(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))
    monkeypatch.setattr(torch.Tensor, "copy_", late_copy)
    monkeypatch.setattr(torch_devices, "BATCH", 1 << 19)
    monkeypatch.setattr(torch_devices, "SERIAL_BATCH", 1 << 19)
    return gpu


@pytest.mark.parametrize("scheme", SCHEMES)
def test_copies_that_finish_late(simulated_gpu, scheme):
    tensors = mixture()
    assert digest(far(tensors), scheme=scheme).digest == torch_reference(scheme, tensors)
    # The ring went round several times, and the small tensors shared their transfers.
    assert 9 < simulated_gpu.transfers < 40


EXPECTED_CASTS = {scheme: digest(mixture(), scheme=scheme, cast="f16") for scheme in SCHEMES}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_casts_among_other_tensors(simulated_gpu, scheme):
    assert digest(far(mixture()), scheme=scheme, cast="f16") == EXPECTED_CASTS[scheme]


def test_serial_schemes_run_no_python_for_each_piece(simulated_gpu, monkeypatch):
    monkeypatch.setattr(torch_devices, "SERIAL_BATCH", 64 << 16)

    def lines_run(length):
        tensors, lines = {str(n): torch.randint(99, (length,), dtype=torch.uint8) for n in range(64)}, []

        def trace(frame, event, _):
            lines.append(event)
            return trace if "_hashing/gpu" in frame.f_code.co_filename else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            found = digest(far(tensors), scheme="flat", threads=64)
        finally:
            sys.settrace(previous)
        assert found.digest == torch_reference("flat", tensors)
        return lines.count("line")

    # Ten more batches hold 640 more pieces.
    assert 0 < lines_run(12 << 16) - lines_run(2 << 16) < 640


def test_a_storage_that_is_freed_between_batches(simulated_gpu):
    tensors = far({"a": torch.ones(1 << 20), "b": torch.ones(1 << 20)})

    def free(*_):
        time.sleep(0.1)  # The copies that are under way finish first.
        torch.ops.far.free(tensors["b"])

    with pytest.raises(FormatError, match="storage freed"):
        digest(tensors, scheme="flat", progress=free)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_full_device_is_pulled_with_no_buffer_on_it(simulated_gpu, monkeypatch, scheme):
    empty = torch.empty

    def only_pinned(*sizes, **options):
        if "pin_memory" not in options:
            raise torch.OutOfMemoryError
        return empty(*sizes, **options)

    tensors = mixture()
    expected = torch_reference(scheme, tensors)
    tensors = far(tensors)
    monkeypatch.setattr(torch, "empty", only_pinned)
    assert digest(tensors, scheme=scheme).digest == expected


def test_a_graph_capture_is_refused(simulated_gpu):
    simulated_gpu.is_capturing = True
    with pytest.raises(RuntimeError, match="graph is being captured"):
        digest(torch.ones(3, device=FAR))


def test_a_background_record_waits_for_the_step_and_for_nothing_else(simulated_gpu):
    model, release = torch.nn.Linear(8, 8, bias=False).to(FAR), threading.Event()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, background=True) as handle:
        simulated_gpu.callers.queue(lambda: (time.sleep(0.3), model.weight.data.fill_(1)))
        elsewhere = simulated_gpu.other.queue(lambda: release.wait(10))
        optimizer.step()
        assert handle.latest.digest == torch_reference("tree", {"weight": torch.ones(8, 8)})
        assert not elsewhere.done()
        release.set()


@pytest.mark.parametrize("stream", ["callers", "other"])
def test_work_on_any_stream_comes_first(simulated_gpu, stream):
    tensor = torch.zeros(1000, device=FAR)
    getattr(simulated_gpu, stream).queue(lambda: (time.sleep(0.3), tensor.fill_(1)))
    assert digest({"w": tensor}).digest == torch_reference("tree", {"w": torch.ones(1000)})


def test_a_tap_launches_for_each_batch_and_never_waits_for_the_device(simulated_gpu, gpu, monkeypatch):
    monkeypatch.setattr(iterables, "ENOUGH_ON_A_DEVICE", 100_000)
    tensors = {str(number): torch.randn(250) for number in range(450)}
    buffer = torch.empty(250, device=FAR)
    digest(buffer, on_device=True)
    gpu.launches.value = simulated_gpu.waits = 0
    sent = tap(((name, buffer.copy_(each)) for name, each in tensors.items()), on_device=True)
    assert len(list(sent)) == 450
    assert sent.manifest.digest == torch_reference("tree", tensors)
    assert (gpu.launches.value, simulated_gpu.waits, gpu.pulled) == (5, 0, [])


def test_a_device_keeps_its_stream(simulated_gpu):
    for _ in range(3):
        digest(torch.ones(3, device=FAR))
    assert simulated_gpu.streams == 1
