"""The ops' descriptions, and the files that are written from them."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

from arctune import ops
from arctune.ops.description import INT64, Axes, Input, Output, like
from arctune.ops.shapes import output_types
from arctune.ops.table import OPS
from arctune.runtime import native
from native.trial import trial_ops

WRITER = runpy.run_path(str(trial_ops.WRITER))
FLOAT, HALF, LONG = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64


def test_the_written_files_are_current():
    for path, text in WRITER["files"]().items():
        assert path.read_text() == text, "run `python cmake/write_op_table.py`"
    assert trial_ops.TABLE_FILE.read_text() == trial_ops.native_table(), "run trial_ops.py"


def test_the_library_was_built_from_these_descriptions():
    for op, built in zip(OPS.values(), native.describe()["ops"], strict=True):
        assert native.op_number(op.name) == op.number
        tensors = built["inputs"] + built["outputs"]
        assert op.optional == {tensor["name"] for tensor in tensors if tensor["optional"]}
        defaults = [attribute["default"] for attribute in built["attributes"]]
        np.testing.assert_array_equal(np.float32(defaults), np.float32([*op.defaults.values()]))


def test_released_ops_keep_their_numbers():
    assert list(OPS)[:13] == [
        *("Softmax", "SoftmaxGrad", "CrossEntropy", "CrossEntropyGrad", "MarginCrossEntropy"),
        *("MarginCrossEntropyGrad", "ShuffleBatch", "ShuffleBatchGrad", "Adagrad"),
        *("SparseAdagrad", "MarginHead", "MarginHeadAdagrad", "AllReduce"),
    ]


@pytest.mark.parametrize(
    ("op", "first", "expected"),
    [
        ("Softmax", (HALF, None), [(HALF, None)]),
        ("CrossEntropy", (TensorProto.DOUBLE, [2, "n", 5]), [(TensorProto.DOUBLE, [2, "n"])]),
        ("CrossEntropy", (0, [2, 5]), [(0, [2])]),
        ("CrossEntropy", (HALF, []), []),
        ("MarginCrossEntropy", (HALF, ["n", 5]), [(FLOAT, ["n"]), (HALF, ["n", 5])]),
        ("ShuffleBatch", (HALF, [2, "n", 5]), [(HALF, [2, "n", 5]), (LONG, ["2*n"]), (LONG, [1])]),
        ("ShuffleBatch", (LONG, [7]), [(LONG, [7]), (LONG, [7]), (LONG, [1])]),
        ("Adagrad", (HALF, [3]), [(HALF, [3]), (FLOAT, [3]), (FLOAT, [3])]),
        ("MarginHead", (FLOAT, [3, 8]), [(FLOAT, s) for s in ([3], [3, 8], [3], [1])]),
    ],
)
def test_outputs_are_as_the_manual_gives_them(op, first, expected):
    node = ops.make_node(op, list(OPS[op].inputs), list(OPS[op].outputs))
    assert output_types(node, [first] + [(0, None)] * (len(node.input) - 1)) == expected


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"inputs": {"X": Input(like("W")), "W": Input(INT64)}}, "follows an earlier"),
        ({"outputs": {"Y": Output(like("W"), [1])}}, "follows the first input"),
        ({"outputs": {"Y": Output(INT64, [Axes("V")])}}, "a shape names required inputs"),
        ({"outputs": {"Y": Output(INT64, ["j"])}}, "and integer attributes"),
        ({"inputs": {"X": Input(INT64), "W": Input(INT64, grouped=True)}}, "goes with grouped"),
        ({"number": 1}, "numbers must run from 0"),
    ],
)
def test_a_description_that_an_adapter_could_not_follow_is_refused(change, rule):
    with pytest.raises(ValueError, match=rule):
        WRITER["native_table"]([replace(trial_ops.POWERS, **change)])
