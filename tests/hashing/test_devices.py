"""Pulling tensors from a device: on a GPU if there is one, and always on a simulated stream."""

import contextlib
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_checks import CHECKS, mixture
from support import SCHEMES
from torch_support import torch_reference

from rxhash import digest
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

    def synchronize(self):
        self.queue(lambda: None).result()


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Sends CPU tensors down the path of CUDA ones. Every copy on a side stream finishes late."""
    callers, active, copy = LateStream(), [], torch.Tensor.copy_
    gpu = types.SimpleNamespace(callers=callers, transfers=0)

    class Event:
        def record(self, stream):
            self.synchronize = stream.queue(lambda: None).result

    @contextlib.contextmanager
    def stream(side):
        active.append(side)
        yield
        active.pop()

    def late_copy(target, source, non_blocking=False):
        if not active:
            return copy(target, source)
        gpu.transfers += non_blocking
        active[-1].queue(lambda: copy(target, source))
        return target

    class Queue(torch_devices.StreamQueue):
        def __init__(self, device):
            super().__init__(device)
            self.packs = True

    api = types.SimpleNamespace(
        Stream=LateStream, Event=Event, stream=stream, current_stream=lambda _: callers
    )
    empty = torch.empty
    monkeypatch.setattr(torch, "get_device_module", lambda device: api)
    monkeypatch.setattr(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))
    monkeypatch.setattr(torch.Tensor, "copy_", late_copy)
    monkeypatch.setattr(torch_devices, "open_queue", Queue)
    monkeypatch.setattr(TorchTensor, "span", lambda *_: None)
    monkeypatch.setattr(TorchTensor, "access", lambda _: Access(device="cpu"))
    monkeypatch.setattr(torch_devices, "BATCH", 1 << 19)
    return gpu


@pytest.mark.parametrize("scheme", SCHEMES)
def test_copies_that_finish_late(simulated_gpu, scheme):
    tensors = mixture()
    assert digest(tensors, scheme=scheme).digest == torch_reference(scheme, tensors)
    # The ring went round several times, and the small tensors shared their transfers.
    assert 9 < simulated_gpu.transfers < 40


def test_work_on_the_callers_stream_comes_first(simulated_gpu):
    tensor = torch.zeros(1000)
    simulated_gpu.callers.queue(lambda: (time.sleep(0.3), tensor.fill_(1)))
    assert digest({"w": tensor}).digest == torch_reference("tree", {"w": torch.ones(1000)})


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_hardware(check):
    if not (torch.cuda if check.__name__.startswith("cuda") else torch.accelerator).is_available():
        pytest.skip("needs a GPU")
    check()
