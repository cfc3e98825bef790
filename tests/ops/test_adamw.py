"""What is particular to AdamW: long lists of tensors, skipped steps and the bias correction."""

import numpy as np
import pytest

import arctune
from arctune import InputError
from support import cases
from support.backends import FLOATS, parse_model
from support.cases import generator
from support.compare import assert_outputs, assert_same_bits, check

each_op = pytest.mark.parametrize("make", [cases.adamw, cases.sparse_adamw])
SIZES = [1, 2, 3, 4, 5, 0, 255, 511, 513, 1023, 1024, 1025, 2050]  # around packs and blocks


def replaced(case):
    return [case.feeds[case.described.outputs[name].may_share] for name in case.output_names]


@pytest.mark.parametrize("master", [False, True])
def test_weights_of_every_type_and_rank_in_one_node(backend, master):
    layouts = [(shape, t) for shape in [(), (1029,), (0, 2), (3, 7), (2, 1, 4)] for t in FLOATS]
    check(backend, cases.adamw_list(generator(), layouts, master=master, min_decay_rank=2))


@pytest.mark.parametrize("count", [39, 40, 117, 118, 351, 352])
def test_lists_on_either_side_of_a_launchs_limits(direct, count):
    sizes = [size for size in SIZES if size]
    layouts = [((sizes[i % len(sizes)],), np.float32) for i in range(count)]
    check(direct, cases.adamw_list(generator(count), layouts), in_place=count % 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_aligned_and_misaligned_weights_in_one_call(direct, dtype):
    layouts = [((size,), dtype) for size in [*SIZES, 150_001, *SIZES]]
    case = cases.adamw_list(generator(), layouts, master=dtype.itemsize == 2)
    check(direct, case, offsets=(0,) * 10 + (1,), in_place=True)


@each_op
@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_scale_of_zero_changes_no_bit(backend, make, master, dtype):
    case = make(generator(), (5, 12), dtype, scale=0.0, step=0, master=master)
    for name, x in case.feeds.items():
        if name == "Grad" or name.startswith("Grad_"):
            x.flat[::2], x.flat[1::3] = np.nan, np.inf
    assert_same_bits(backend.run(case), replaced(case))


@each_op
@pytest.mark.parametrize("step", [-(2**63), 0, 1, 2, 1000, 2**40])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0), (0.99, 0.999999)], ids=str)
def test_bias_correction(backend, make, step, betas):
    check(backend, make(generator(), (4, 6), np.float32, step=step, beta1=betas[0], beta2=betas[1]))


def test_the_first_step_moves_each_weight_by_the_rate(backend):
    case = cases.adamw_list(generator(), [((3,), np.float32)], step=1, weight_decay=0.0)
    case.inputs[3:] = np.array([[1, 1, 1], [4, -0.5, 0], [0, 0, 0], [0, 0, 0]], np.float32)
    expected = [[0.25, 1.75, 1], [0.2, -0.025, 0], [0.004, 0.0000625, 0]]
    assert_outputs(case, backend.run(case), np.array(expected))


def test_named_rows_take_the_dense_step_and_others_keep_their_bits(backend):
    case = cases.sparse_adamw(generator(), (40, 8), np.float32, count=30)
    param, rows, grad, first, second, *scalars = case.inputs
    summed = np.zeros_like(param)
    np.add.at(summed, rows, grad)
    dense = arctune.call("AdamW", *scalars, param, summed, first, second, **case.attrs)
    named = np.isin(np.arange(40), rows)
    for result, before, wanted in zip(backend.run(case), replaced(case), dense, strict=True):
        assert_same_bits([result[~named]], [before[~named]])
        np.testing.assert_allclose(result[named], wanted[named], rtol=1e-5, atol=1e-6)


def test_a_row_out_of_range(direct):
    case = cases.sparse_adamw(generator(), (6, 4), np.float32)
    case.inputs[1][2] = 6
    with pytest.raises(InputError, match=r"SparseAdamW: Rows\[2\] is out of range"):
        direct.run(case, in_place=True)


@each_op
@pytest.mark.parametrize("attribute", [{"beta1": 1.0}, {"beta2": 1 - 1e-12}, {"beta2": -0.5}])
def test_betas_outside_their_range(direct, make, attribute):
    with pytest.raises(InputError, match=r"AdamW: beta\d: expected a value"):
        direct.run(make(generator(), (2, 3), np.float32, **attribute))


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize(
    "text",
    [
        """(T[n, d] w, T[n, d] g, float[n, d] m, float[n, d] v, float[n, d] master, SCALARS) =>
        (T[n, d] a, float[n, d] b, float[n, d] c, float[n, d] e)
        {a, b, c, e = ai.arctune.AdamW<master_weights = 1>(r, s, t, w, g, m, v, master)}""",
        """(T[5, d] w, int64[n] i, T[n, d] g, float[5, d] m, float[5, d] v, SCALARS) =>
        (T[5, d] a, float[5, d] b, float[5, d] c)
        {a, b, c = ai.arctune.SparseAdamW(w, i, g, m, v, r, s, t)}""",
    ],
    ids=["dense", "sparse"],
)
def test_validate_makes_inputs_that_suit_it(device, text, kind):
    text = text.replace("SCALARS", "float r, float s, int64 t").replace("T[", f"{kind}[")
    result = arctune.validate(parse_model(f"g {text}"), backends=["portable", device])
    assert result.ok, result
    outputs = [each for outcome in result.backends.values() for each in outcome.outputs]
    assert max(each.limit / each.largest for each in outputs) < (2e-4 if kind == "float" else 4e-3)
