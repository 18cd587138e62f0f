"""The code for GPUs: on a simulated one, as machine code, and on hardware if there is any."""

from pathlib import Path

import pytest
import torch
from gpu_checks import CHECKS, NotHere, mixture
from support import ROOT, python

from rxhash import FormatError, digest
from rxhash._frameworks.torch.devices import driver

needs_nvrtc = pytest.mark.skipif(
    not (torch.version.cuda and driver()), reason="needs the NVRTC and the bindings of a CUDA build of torch"
)


@needs_nvrtc
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead")
def test_on_a_simulated_device():
    here = Path(__file__).parent
    options = "-q", "--tb=short", "-p", "simulation", "-o", f"pythonpath={here} {here.parent}"
    done = python("-m", "pytest", *options, *sorted(here.glob("*_checks.py")))
    assert done.returncode == 0, done.stdout + done.stderr


@needs_nvrtc
def test_the_alu_instructions_for_a_block():
    done = python(ROOT / "benches" / "sass.py")
    assert done.returncode == 0, done.stdout + done.stderr


def test_on_device_needs_leaves_and_ignores_the_cpu():
    assert digest(mixture(), on_device=True) == digest(mixture())
    with pytest.raises(FormatError, match="only with the tree scheme"):
        digest(mixture(), on_device=True, scheme="flat")


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_hardware(check):
    if not (torch.cuda if check.__name__.startswith("cuda") else torch.accelerator).is_available():
        pytest.skip("needs a GPU")
    try:
        check()
    except NotHere as reason:
        pytest.skip(str(reason))
