"""Runs trial_checks.py in a process of its own, since a process loads only one op table."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from arctune import library_path

TESTS = Path(__file__).parents[1]
BUILD = Path(os.environ.get("ARCTUNE_NATIVE_BUILD", TESTS.parent / "build/native"))


def test_every_adapter_follows_a_new_description(tmp_path):
    if not (library := BUILD / "tests/native/trial/libarctune.so").exists():
        pytest.skip("needs the trial library, which `make test-native` builds")
    # TensorRT's libraries are the usual ones. They take the table from the library beside them.
    for source in (*Path(library_path()).parent.glob("libarctune_*.so"), library):
        shutil.copy(source, tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "ops/trial_checks.py"],
        cwd=TESTS,
        env=os.environ | {"ARCTUNE_LIBRARY_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
