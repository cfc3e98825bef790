"""Checks of what `make dist` made. They install packages, so only `make test-dist` runs them."""

import os
import sys
import zipfile
from pathlib import Path

import pytest

from packages.tools import Environment
from support import REPOSITORY

DIST = Path(os.environ.get("ARCTUNE_DIST", REPOSITORY / "dist")).resolve()


def package(pattern, cuda=False):
    found = [path for path in DIST.glob(pattern) if ("+cu" in path.name) == cuda]
    if not found:
        pytest.skip(f"needs {pattern} in {DIST}: run `make dist`")
    assert len(found) == 1, f"{DIST} holds several releases"
    return found[0]


@pytest.fixture(scope="session")
def sdist():
    return package("arctune-*.tar.gz")


@pytest.fixture(scope="session")
def cpu_wheel():
    return package("arctune-*.whl")


@pytest.fixture(scope="session")
def cuda_wheel():
    return package("arctune-*+cu*.whl", cuda=True)


@pytest.fixture(params=["cpu_wheel", "cuda_wheel"])
def wheel(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def unpacked(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "wheel")
    return tmp_path / "wheel"


@pytest.fixture(scope="session")
def wheel_user(cpu_wheel, tmp_path_factory):
    """Has installed the CPU wheel, for the Python that $ARCTUNE_WHEEL_PYTHON names."""
    python = os.environ.get("ARCTUNE_WHEEL_PYTHON") or sys.executable
    user = Environment(tmp_path_factory.mktemp("wheel-user"), python)
    user.install(f"{cpu_wheel}[cpu,demo]")
    return user
