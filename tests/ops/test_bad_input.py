"""Errors name the op, the argument, what was expected and what came; faults do no harm."""

import re

import numpy as np
import pytest
from onnx import helper

import arctune
from arctune import runtime
from arctune.ops.table import OPS
from support import cases
from support.backends import Case, SessionBackend, run_session
from support.cases import KERNELS, generator
from support.compare import assert_outputs, assert_same_bits, check

SHAPE = (4, 6)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def good(kernel, shape=SHAPE):
    return KERNELS[kernel](generator(kernel), shape, np.float32)


def replace(case, argument, value):
    case.inputs[list(OPS[case.op].inputs).index(argument)] = value
    return case


def message(op, argument, expected, got):
    return f"{op}: {argument}: expected .*{re.escape(expected)}.*, got .*{re.escape(got)}"


def run_unchecked(backend, case, **attrs):
    """Hands a bad case to the library itself, past the checks of the Python builders."""
    if not isinstance(backend, SessionBackend):
        send = runtime.DeviceArray.from_numpy if backend.device == "cuda" else np.asarray
        arctune.call(case.op, *(x if x is None else send(x) for x in case.inputs), **attrs)
        return
    model = case.model()
    del model.graph.node[0].attribute[:]
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attrs.items())
    for output in model.graph.output:
        output.ClearField("type")
    run_session(backend.open(model), case.feeds)


@pytest.mark.parametrize(
    ("kernel", "argument", "value", "expected", "got"),
    [
        ("softmax", "X", zeros(4, 6, dtype=np.int32), "float32", "int32"),
        ("softmax", "X", zeros(), "rank 1", "rank 0"),
        ("softmax_grad", "dY", zeros(4, 5), "[4, 6]", "[4, 5]"),
        ("softmax_grad", "dY", zeros(4, 6, dtype=np.float16), "float32", "float16"),
        ("hard", "Label", zeros(4), "int64", "float32"),
        ("hard", "Label", zeros(5, dtype=np.int64), "[4]", "[5]"),
        ("hard_grad", "dLoss", zeros(4, 2), "[4]", "[4, 2]"),
        ("soft", "Label", zeros(4, dtype=np.int64), "float32", "int64"),
        ("soft_grad", "Label", zeros(4, 1), "[4, 6]", "[4, 1]"),
        ("margin", "Label", zeros(4, dtype=np.uint8), "int32 or int64", "uint8"),
        ("margin", "Label", zeros(1, 4, dtype=np.int64), "[4]", "[1, 4]"),
        ("margin_grad", "dLoss", zeros(), "[4]", "[]"),
        ("margin_grad", "dLoss", zeros(4, dtype=np.float64), "float32", "float64"),
        ("shuffle", "X", zeros(4, dtype=np.bool_), "int64", "bool"),
        ("shuffle", "Seed", zeros(2, dtype=np.int64), "one element", "[2]"),
        ("shuffle", "Seed", zeros(1, dtype=np.int32), "int64", "int32"),
        ("shuffle_grad", "ShuffleIdx", zeros(3, dtype=np.int64), "[4]", "[3]"),
        ("adagrad", "Grad", zeros(6, 4), "[4, 6]", "[6, 4]"),
        ("adagrad", "Moment", zeros(4, 6, dtype=np.float16), "float32", "float16"),
        ("adagrad", "LearningRate", zeros(0), "one element", "[0]"),
        ("adagrad_master", "GradScale", zeros(1, 1), "one element", "[1, 1]"),
        ("adagrad_master", "MasterParam", zeros(24), "[4, 6]", "[24]"),
        ("sparse", "Rows", zeros(4, 1, dtype=np.int64), "rank 1", "[4, 1]"),
        ("sparse", "Grad", zeros(3, 6), "[4, 6]", "[3, 6]"),
        ("sparse", "Moment", zeros(3, 6), "[4, 6]", "[3, 6]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_tensor(native, kernel, argument, value, expected, got):
    case = replace(good(kernel), argument, value)
    with pytest.raises(Exception, match=message(case.op, argument, expected, got)):
        run_unchecked(native, case, **case.attrs)


@pytest.mark.parametrize(
    ("kernel", "attribute", "value", "expected"),
    [
        ("softmax", "axis", 2, "[-2, 1]"),
        ("softmax_grad", "axis", -3, "[-2, 1]"),
        ("hard", "soft_label", 2, "0 or 1"),
        ("margin", "scale", np.inf, "finite"),
        ("margin", "margin2", np.nan, "finite"),
        ("margin", "nranks", 0, "1 to"),
        ("margin_grad", "rank", 1, "0"),
        ("margin_grad", "class_offset", 5, "0"),
        ("margin_grad", "detach_margin", -1, "0 or 1"),
        ("adagrad", "epsilon", -0.5, "at least 0"),
    ],
)
def test_wrong_attribute(native, kernel, attribute, value, expected):
    case = good(kernel)
    with pytest.raises(Exception, match=message(case.op, attribute, expected, str(value))):
        run_unchecked(native, case, **{attribute: value})


def test_attribute_of_the_wrong_type_is_not_taken_for_the_default(native):
    with pytest.raises(Exception, match=r"Softmax: axis: expected .*int.*, got .*0.5"):
        run_unchecked(native, good("softmax"), axis=0.5)


INDEXED = {
    "hard": "Label",
    "hard_grad": "Label",
    "margin": "Label",
    "margin_loss": "Label",
    "margin_grad": "Label",
    "shuffle_grad": "ShuffleIdx",
    "sparse": "Rows",
    "sparse_master": "Rows",
}
each_indexed = pytest.mark.parametrize("kernel", INDEXED)


def with_bad_index(kernel, value, shape=SHAPE):
    """The case, whose third index is out of range, and the message for it."""
    case, argument = good(kernel, shape), INDEXED[kernel]
    limit = shape[1] if argument == "Label" else shape[0]
    indices = case.feeds[argument]
    extremes = np.iinfo(indices.dtype)
    indices[2] = {"limit": limit, "min": extremes.min, "max": extremes.max}.get(value, value)
    text = f"{case.op}: {argument}[2] is out of range: expected a value in [0, {limit})"
    return case, re.escape(f"{text}, got {indices[2]}")


@each_indexed
def test_index_out_of_range(backend, kernel):
    for value in (-1, "limit", "min", "max"):
        case, pattern = with_bad_index(kernel, value)
        with pytest.raises(Exception, match="(?i)range|bounds" if backend.portable else pattern):
            backend.run(case)
        check(backend, good(kernel))


def test_label_is_not_cut_to_32_bits(native):
    case, pattern = with_bad_index("margin", 2**32 + 1)
    with pytest.raises(Exception, match=pattern):
        native.run(case)


def test_no_label_fits_a_row_of_no_classes(native):
    with pytest.raises(Exception, match=r"Label\[0\] is out of range"):
        native.run(Case("MarginCrossEntropy", [zeros(2, 0), [0, 0]]))


@each_indexed
@pytest.mark.parametrize("direct", ["direct-baseline"], indirect=True)
def test_cpu_changes_nothing_before_it_raises(direct, kernel):
    case, pattern = with_bad_index(kernel, "limit")
    results, error = direct.attempt(case, in_place=True)
    assert re.search(pattern, str(error))
    originals = {x.tobytes() for x in case.feeds.values()}
    for result in results:
        assert result.tobytes() in originals | {b"\xff" * result.nbytes}


def after_a_fault(case):
    """What CUDA gives when the third index is bad: that row or entry is left out."""
    feeds = {name: x.copy() for name, x in case.feeds.items()}
    if "Label" in feeds:
        feeds["Label"][2] = -100
    elif "Rows" in feeds:
        feeds |= {name: np.delete(feeds[name], 2, axis=0) for name in ("Rows", "Grad")}
    else:
        feeds["ShuffleIdx"][2] = feeds["ShuffleIdx"][3]  # which overwrites it
    expected = Case(case.op, list(feeds.values()), case.attrs, case.outputs).reference()
    if "Loss" in case.output_names:
        expected[case.output_names.index("Loss")][2] = np.nan
    return expected


@pytest.mark.gpu
@each_indexed
@pytest.mark.parametrize("direct", ["direct-cuda"], indirect=True)
def test_cuda_finishes_the_other_rows(direct, kernel):
    for shape, value in [(SHAPE, -1), ((5, 9001), "max"), ((2500, 3), "limit"), ((70, 8), -1)]:
        case, pattern = with_bad_index(kernel, value, shape)
        results, error = direct.attempt(case, in_place=True)
        assert re.search(pattern, str(error))
        assert_outputs(case, results, after_a_fault(case))
        runtime.raise_fault()  # A direct call keeps its fault to itself.


@pytest.mark.gpu
@pytest.mark.parametrize("ort", ["ort-cuda"], indirect=True)
def test_cuda_session_records_a_fault_until_it_is_taken(ort):
    case, pattern = with_bad_index("margin_grad", "limit")
    session, fine = ort.open(case.model()), good("margin_grad")
    runtime.clear_fault()
    before = run_session(session, fine.feeds)
    assert_outputs(case, run_session(session, case.feeds), after_a_fault(case))
    assert_same_bits(run_session(session, fine.feeds), before)
    with pytest.raises(arctune.InputError, match=pattern):
        runtime.raise_fault()
    runtime.raise_fault()
    run_session(session, case.feeds)
    runtime.clear_fault()
    runtime.raise_fault()


def test_master_output_needs_a_master(ort):
    case = cases.adagrad(generator(), SHAPE, np.float32)
    model = case.model()
    model.graph.node[0].output.append("MasterParamOut")
    model.graph.output.add(name="MasterParamOut")
    with pytest.raises(Exception, match="Adagrad: MasterParam"):
        run_session(ort.open(model), case.feeds)
