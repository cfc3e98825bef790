"""What the library offers to, and asks of, the process that loads it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import arctune

HEADERS = Path(__file__).parents[2].glob("plugins/*/arctune*.h")
DECLARATIONS = "".join(header.read_text() for header in HEADERS)

pytestmark = pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf, of binutils")


def readelf(option):
    command = ["readelf", "--wide", option, arctune.library_path("onnxruntime")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_exports_are_the_c_interface_and_the_entry_point():
    exported = re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\w+)", readelf("--dyn-syms"))
    declared = re.findall(r"ARCTUNE_EXPORT .*\b(arctune_\w+)\(", DECLARATIONS)
    assert sorted(exported) == sorted([*declared, "RegisterCustomOps"])


def test_needs_no_runtime_and_no_cuda_library():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", readelf("--dynamic"))
    assert "libc.so.6" in needed
    assert [name for name in needed if re.match(r"lib(cu|nv|onnx|python)", name)] == []


def test_is_never_unloaded():
    assert "NODELETE" in readelf("--dynamic")
