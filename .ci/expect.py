"""Stops a stage of CI that is about to test something other than what it means to."""

import sys

from arctune.runtime import _native, import_onnxruntime

subject, *expected = sys.argv[1:]
if subject == "cuda":
    found = [str(architecture) for architecture in _native.describe()["cuda_architectures"]]
else:
    found = [import_onnxruntime().__version__]
if found != expected:
    sys.exit(f"{subject}: expected {expected}, found {found}")
