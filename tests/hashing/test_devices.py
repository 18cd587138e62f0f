"""Pulling tensors from a device: on a GPU if there is one, and always on a simulated stream."""

import contextlib
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_checks import CHECKS, NotHere, mixture
from support import SCHEMES
from torch_support import torch_reference

from rxhash import FormatError, digest, watch
from rxhash._frameworks.torch import devices
from rxhash._frameworks.torch.framework import FRAMEWORK
from rxhash._frameworks.torch.tensors import TorchTensor
from rxhash._hashing.gpu import pull as torch_devices
from rxhash._tensor.base import Access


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
    """Sends CPU tensors down the path of CUDA ones. Every copy on a side stream finishes late."""
    copy, cat, empty = torch.Tensor.copy_, torch.cat, torch.empty
    gpu = types.SimpleNamespace(callers=LateStream(), other=LateStream(), transfers=0, is_capturing=False)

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

    class Queue(torch_devices.StreamQueue):
        def __init__(self, device):
            super().__init__(device)
            self.packs = True

    api = types.SimpleNamespace(
        Stream=LateStream,
        Event=Event,
        device=device,
        stream=stream,
        current_stream=lambda _: own.streams[-1] if own.streams else gpu.callers,
        synchronize=lambda _: (gpu.callers.synchronize(), gpu.other.synchronize()),
        is_current_stream_capturing=lambda: gpu.is_capturing,
    )
    monkeypatch.setattr(devices, "has_streams", lambda device: True)
    monkeypatch.setattr(torch, "cat", lambda parts, out: own.streams[-1].queue(lambda: cat(parts, out=out)))
    monkeypatch.setattr(torch, "get_device_module", lambda device: api)
    monkeypatch.setattr(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))
    monkeypatch.setattr(torch.Tensor, "copy_", late_copy)
    monkeypatch.setattr(torch_devices, "open_queue", Queue)
    monkeypatch.setattr(TorchTensor, "span", lambda *_: None)
    monkeypatch.setattr(type(FRAMEWORK), "contiguous", lambda *_: None)
    monkeypatch.setattr(TorchTensor, "access", lambda _: Access(device="cpu"))
    monkeypatch.setattr(torch_devices, "BATCH", 1 << 19)
    monkeypatch.setattr(torch_devices, "SERIAL_BATCH", 1 << 19)
    return gpu


@pytest.mark.parametrize("scheme", SCHEMES)
def test_copies_that_finish_late(simulated_gpu, scheme):
    tensors = mixture()
    assert digest(tensors, scheme=scheme).digest == torch_reference(scheme, tensors)
    # The ring went round several times, and the small tensors shared their transfers.
    assert 9 < simulated_gpu.transfers < 40


EXPECTED_CASTS = {scheme: digest(mixture(), scheme=scheme, cast="f16") for scheme in SCHEMES}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_casts_among_other_tensors(simulated_gpu, scheme):
    assert digest(mixture(), scheme=scheme, cast="f16") == EXPECTED_CASTS[scheme]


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
            found = digest(tensors, scheme="flat", threads=64)
        finally:
            sys.settrace(previous)
        assert found.digest == torch_reference("flat", tensors)
        return lines.count("line")

    # Ten more batches hold 640 more pieces.
    assert 0 < lines_run(12 << 16) - lines_run(2 << 16) < 640


def test_a_storage_that_is_freed_between_batches(simulated_gpu):
    tensors = {"a": torch.ones(1 << 20), "b": torch.ones(1 << 20)}

    def free(*_):
        time.sleep(0.1)  # The copies that are under way finish first.
        tensors["b"].untyped_storage().resize_(0)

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
    monkeypatch.setattr(torch, "empty", only_pinned)
    assert digest(tensors, scheme=scheme).digest == expected


def test_a_graph_capture_is_refused(simulated_gpu):
    simulated_gpu.is_capturing = True
    with pytest.raises(RuntimeError, match="graph is being captured"):
        digest(torch.ones(3))


def test_a_background_record_waits_for_the_step_and_for_nothing_else(simulated_gpu):
    model, release = torch.nn.Linear(8, 8, bias=False), threading.Event()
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
    tensor = torch.zeros(1000)
    getattr(simulated_gpu, stream).queue(lambda: (time.sleep(0.3), tensor.fill_(1)))
    assert digest({"w": tensor}).digest == torch_reference("tree", {"w": torch.ones(1000)})


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_hardware(check):
    if not (torch.cuda if check.__name__.startswith("cuda") else torch.accelerator).is_available():
        pytest.skip("needs a GPU")
    try:
        check()
    except NotHere as reason:
        pytest.skip(str(reason))
