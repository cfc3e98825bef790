"""Every op against the float64 reference, on seeded random inputs."""

import numpy as np
import pytest

from support import cases
from support.backends import FLOATS, INDICES
from support.cases import KERNELS, MARGINS, generator
from support.compare import assert_outputs, assert_same_bits, check

each_type = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


@each_kernel
@each_type
def test_types_and_widths(backend, kernel, dtype):
    for shape in [(1, 1), (7, 2), (5, 10), (33, 77), (3, 128), (9, 1001), (2, 4099), (0, 5)]:
        check(backend, KERNELS[kernel](generator(kernel, shape), shape, dtype))


@each_kernel
def test_ranks(backend, kernel):
    for shape in [(37,), (2, 3, 19), (2, 0, 4), (2, 1, 3, 1, 2, 1, 1, 2, 1, 5)]:
        check(backend, KERNELS[kernel](generator(kernel, shape), shape, np.float32))


@pytest.mark.parametrize("make", [cases.softmax, cases.softmax_grad])
@each_type
def test_inner_axes(backend, make, dtype):
    shapes = [(1, 1, 1), (3, 5, 1), (2, 33, 3), (3, 7, 65), (1, 1030, 8), (2, 3, 1031), (2, 0, 3)]
    for shape in [*shapes, (2, 3, 0), (0, 3, 2)]:
        for axis in (1, -3):
            check(backend, make(generator(shape, axis), shape, dtype, axis))


@pytest.mark.parametrize("make", [cases.softmax, cases.softmax_grad])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_few_long_columns(direct, make, dtype):
    """The CPU folds up to seven columns of 16 or more values into whole vectors."""
    for inner in range(2, 9):
        for length in (15, 16, 17, 1027):
            shape = (2, length, inner)
            check(direct, make(generator(shape), shape, dtype, 1))


@pytest.mark.parametrize("family", MARGINS)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_margin_families(backend, family, dtype):
    rng, attrs = generator(family), MARGINS[family]
    check(backend, cases.margin(rng, (40, 23), dtype, **attrs))
    check(backend, cases.margin_grad(rng, (40, 23), dtype, outputs=1, **attrs))
    check(backend, cases.margin_grad(rng, (40, 23), dtype, detach_margin=1, **attrs))


@pytest.mark.parametrize("make", [cases.cross_entropy_grad, cases.margin_grad])
def test_label_and_dloss_may_end_in_a_dimension_of_one(backend, make):
    case = make(generator(), (2, 3, 9), np.float32)
    expected = case.reference()
    case.inputs[1:] = [x[..., None] for x in case.inputs[1:]]
    assert_outputs(case, backend.run(case), expected)


@pytest.mark.parametrize("make", [cases.shuffle, cases.shuffle_grad])
@pytest.mark.parametrize("dtype", INDICES, ids=str)
def test_integers_are_shuffled(backend, make, dtype):
    for shape in [(300,), (0,), (6, 3), (6, 0), (300, 5)]:
        check(backend, make(generator(shape), shape, dtype))


@pytest.mark.parametrize("make", [cases.adagrad, cases.sparse_adagrad])
@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_optional_tensors_of_adagrad(backend, make, dtype):
    rng, shape = generator(), (6, 11)
    check(backend, make(rng, shape, dtype, scale=3.0, epsilon=0.25))
    case = make(rng, shape, dtype, master=True)
    check(backend, case)
    case.outputs = 2
    check(backend, case)


def test_adagrad_takes_a_scalar_weight(backend):
    check(backend, cases.adagrad(generator(), (), np.float16, scale=2.0, master=True))


@pytest.mark.parametrize(("height", "count"), [(1, 70), (5, 0), (3, 3000), (5000, 1), (900, 2100)])
def test_sparse_rows_from_all_repeated_to_all_distinct(backend, height, count):
    for width in (1, 12):
        check(backend, cases.sparse_adagrad(generator(), (height, width), np.float32, count=count))


@each_kernel
@each_type
def test_misaligned_tensors(direct, kernel, dtype):
    for width, offsets in [
        (64, (1,)),
        (67, (3, 0)),
        (8, (0, 1, 2)),
        (1032, (0, 0, 5)),
        (2051, (7,)),
    ]:
        case = KERNELS[kernel](generator(kernel, width), (5, width), dtype)
        check(direct, case, offsets=offsets)


@each_kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_in_place(direct, kernel, dtype):
    for shape in [(40, 7), (6, 515), (2, 70001)]:
        check(direct, KERNELS[kernel](generator(kernel, shape), shape, dtype), in_place=True)


@pytest.mark.parametrize("make", [cases.softmax, cases.softmax_grad])
def test_in_place_on_an_inner_axis(direct, make):
    check(direct, make(generator(), (3, 130, 37), np.float32, 1), in_place=True)


@each_kernel
def test_same_bits_run_after_run(native, kernel):
    for shape in [(300, 130), (2, 100003)]:
        case = KERNELS[kernel](generator(kernel), shape, np.float32)
        if case.op.startswith("Sparse"):  # whose sums must now depend on their order
            case.inputs[2] = generator().normal(size=shape).astype(np.float32)
        first = native.run(case)
        for _ in range(2):
            assert_same_bits(native.run(case), first, case)


@each_kernel
@each_type
def test_comparison_rejects_zeros_and_small_errors(kernel, dtype):
    case = KERNELS[kernel](generator(kernel), (2, 4099), dtype)
    expected = case.reference()
    right = [x.astype(kind) for x, (_, kind) in zip(expected, case.output_layouts(), strict=True)]
    assert_outputs(case, right, expected)
    for position, output in enumerate(right):
        for wrong in (np.zeros_like(output), output * 0.95):
            results = [*right[:position], wrong.astype(output.dtype), *right[position + 1 :]]
            with pytest.raises(AssertionError):
                assert_outputs(case, results, expected)
