"""The sharded ops against the unsharded references, on MPI and on NCCL."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import arctune
from arctune import ops, runtime
from support import SHARED
from support.backends import parse_model
from support.ranks import run_ranks

GOLDEN = SHARED / "golden" / "MarginCrossEntropy__paddle_doc_two_gpus.npz"


def test_two_three_and_four_ranks(device):
    script = Path(__file__).with_name("op_checks.py")
    job = run_ranks(
        4, "-m", "mpi4py", script, device, GOLDEN, seconds=120 if device == "cpu" else 45
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert {f"in_a_session {size}" for size in (2, 3, 4)} <= set(job.stdout.splitlines())
    if not GOLDEN.is_file():
        pytest.skip(f"all passed but Paddle's example, which needs {GOLDEN}")


def test_a_sharded_op_needs_its_group():
    x, label = np.zeros((1, 2), np.float32), np.array([0])
    with pytest.raises(arctune.InputError, match="ring_id: expected the number of an open process"):
        arctune.call("MarginCrossEntropy", x, label, nranks=2, ring_id=3)


def test_the_sum_over_one_rank_is_a_copy(device):
    model = parse_model("g (float[n] x) => (float[n] y) { y = ai.arctune.AllReduce(x) }")
    x = np.arange(5, dtype=np.float32)
    stock = runtime.create_session(arctune.make_portable(model), device, kernels=False)
    for session in (runtime.create_session(model, device), stock):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)
    model.graph.node[0].attribute.append(helper.make_attribute("nranks", 2))
    with pytest.raises(arctune.InputError, match="no portable body"):
        ops.make_portable(model)
