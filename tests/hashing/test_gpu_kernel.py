"""The CUDA kernels with no GPU: their source on the CPU behind a stand-in driver, and their machine code."""

from pathlib import Path

import pytest
import torch
from gpu_checks import mixture
from support import ROOT, python

from rxhash import FormatError, digest
from rxhash._frameworks.torch.devices import driver

needs_nvrtc = pytest.mark.skipif(
    not (torch.version.cuda and driver()), reason="needs the NVRTC and the bindings of a CUDA build of torch"
)


@needs_nvrtc
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead")
def test_behind_a_stand_in_driver():
    done = python("-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("kernel_checks.py"))
    assert done.returncode == 0, done.stdout + done.stderr


@needs_nvrtc
def test_the_alu_instructions_for_a_block():
    done = python(ROOT / "benches" / "sass.py")
    assert done.returncode == 0, done.stdout + done.stderr


def test_on_device_needs_leaves_and_ignores_the_cpu():
    assert digest(mixture(), on_device=True) == digest(mixture())
    with pytest.raises(FormatError, match="only with the tree scheme"):
        digest(mixture(), on_device=True, scheme="flat")
