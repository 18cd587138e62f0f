import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from servers import Files, serving

from rxhash import _native

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    AWS_EC2_METADATA_DISABLED="true",
    # The count of threads changes the order of torch's sums, so runs in different processes must share it.
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    DS_ACCELERATOR="cpu",
    TINKER_TELEMETRY="0",
    TINKER_API_KEY="tml-dummy",
    # Loopback, so that nothing can fall back to the public service.
    TINKER_BASE_URL="http://127.0.0.1:9",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"rxhash kernels under test: {', '.join(_native.kernels())}"


@pytest.fixture(params=_native.kernels())
def kernel(request, monkeypatch):
    monkeypatch.setenv("RXHASH_KERNEL", request.param)
    return request.param


@pytest.fixture(scope="session")
def hub_model():
    """Downloads a public model once, and skips the test where the hub can't be reached."""
    from huggingface_hub import snapshot_download

    def fetch(name):
        try:
            return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
        except OSError as error:
            pytest.skip(f"{name} can't be downloaded: {type(error).__name__}")

    return fetch


@pytest.fixture
def store():
    with serving(Files()) as files:
        yield files
