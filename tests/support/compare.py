"""Comparing an op's outputs with expected values."""

import ml_dtypes
import numpy as np

from support.backends import BFLOAT16

# A relative tolerance, and an absolute one as a fraction of the largest expected value.
TOLERANCES = {
    np.dtype(np.float32): (1e-4, 1e-5),
    np.dtype(np.float64): (1e-10, 1e-11),
    np.dtype(np.float16): (2e-3, 1e-3),
    BFLOAT16: (1.6e-2, 8e-3),
}


def assert_close(actual, expected, what, atol=None, relative=False):
    """`relative` marks the entries that must also meet the relative tolerance by itself."""
    assert actual.shape == expected.shape, what
    if actual.dtype.kind == "i":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    rtol, fraction = TOLERANCES[actual.dtype]
    limits = ml_dtypes.finfo(actual.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        overflows = np.isinf(expected.astype(actual.dtype))
        expected = np.where(overflows, np.copysign(np.inf, expected), expected).astype(np.float64)
        actual, size = actual.astype(np.float64), np.abs(expected)
        if atol is None:
            # No type holds a value more finely than its smallest step.
            atol = fraction * size[np.isfinite(size)].max(initial=0)
            atol += float(limits.smallest_subnormal)
            atol = np.where(relative & (size > max(1e-30, float(limits.tiny))), 0, atol)
        good = np.isfinite(size) & (np.abs(actual - expected) <= rtol * size + atol)
    good |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if not good.all():
        first = tuple(np.argwhere(~good)[0].tolist())
        raise AssertionError(
            f"{what}: {np.count_nonzero(~good)} of {good.size} values differ; at {first} "
            f"expected {expected[first]!r}, got {actual[first]!r}"
        )


def _relative_entries(case, name):
    """Probabilities, and gradients proportional to them, suffer no cancellation."""
    if name == "dLogits":
        logits, label = case.inputs[:2]
        return label.reshape(*logits.shape[:-1], 1) != np.arange(logits.shape[-1])
    return (
        name.startswith(("Y", "Softmax", "MomentOut", "SecondMomentOut"))
        or case.op == "CrossEntropyGrad"
    )


def assert_outputs(case, results, expected=None, atol=None, note=""):
    """Checks types, shapes and values, by default against the float64 reference."""
    expected = case.reference() if expected is None else expected
    rows = zip(case.output_names, case.output_layouts(), results, expected, strict=True)
    described = f"{case} {note}"
    for name, layout, actual, wanted in rows:
        what = f"{name} of {described}"
        assert (actual.shape, actual.dtype) == layout, what
        if case.op.startswith("Shuffle"):
            assert_same_bits([actual], [wanted], what)
        else:
            assert_close(actual, np.asarray(wanted), what, atol, _relative_entries(case, name))


def assert_same_bits(results, expected, what=""):
    for actual, wanted in zip(results, expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), what
        bits = f"u{actual.itemsize}"
        np.testing.assert_array_equal(actual.view(bits), wanted.view(bits), err_msg=str(what))


def check(backend, case, **settings):
    """Runs a case and compares it with the reference."""
    assert_outputs(case, backend.run(case, **settings), note=str(settings or ""))
