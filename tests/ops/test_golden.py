"""Values that Paddle, PyTorch and InsightFace computed."""

import json

import numpy as np
import pytest

from arctune.ops.table import OPS
from support.backends import Case
from support.cases import GOLDEN_OPS
from support.compare import assert_outputs


def golden_cases(shared, op):
    paths = sorted((shared / "golden").glob(f"{op}__*.npz"))
    assert paths
    for path in paths:
        with np.load(path) as stored:
            meta, signature = json.loads(str(stored["meta"])), OPS[op]
            inputs = [stored.get(f"in_{name}") for name in signature.inputs]
            expected = [stored[key] for n in signature.outputs if (key := f"out_{n}") in stored]
            assert len(expected) == sum(key.startswith("out_") for key in stored)
        yield Case(op, inputs, meta["attrs"], len(expected)), expected, meta.get("atol"), path.stem


each_op = pytest.mark.parametrize("op", GOLDEN_OPS)


@each_op
def test_backend(backend, shared, op):
    for case, expected, atol, name in golden_cases(shared, op):
        assert_outputs(case, backend.run(case), expected, atol, name)


@each_op
def test_reference(shared, op):
    for case, expected, atol, name in golden_cases(shared, op):
        results = [x.astype(y.dtype) for x, y in zip(case.reference(), expected, strict=True)]
        assert_outputs(case, results, expected, atol, name)
