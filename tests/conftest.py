import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

from arctune.runtime.devices import cuda_obstacle
from support import SHARED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := cuda_obstacle()):
        # On a machine meant to test the GPU, a skip would pass for success.
        stop = pytest.fail if os.environ.get("ARCTUNE_REQUIRE_GPU") else pytest.skip
        stop(f"needs a GPU: {obstacle}")


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of golden files and data sets, which is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"needs the shared data in {SHARED} (or $ARCTUNE_SHARED)")
    return SHARED


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request) -> str:
    return request.param
