"""One graph that holds the losses, the shuffle, the updates and the fused head."""

import numpy as np
from onnx import TensorProto, helper

from arctune import ops
from arctune.ops import reference
from support import every_op

feeds = every_op.feeds
_HEAD = {"scale": 8.0, "products": 1}


def model():
    """`every_op`, and a head with x for its embeddings and a class for each row of moment."""
    whole = every_op.model()
    update = ["moment", "moment", "x", "order", "dloss", "log_sum", "rate"]
    whole.graph.node.extend(
        [
            ops.make_node(
                "MarginHead", ["x", "moment", "order", "dloss"], ["head", "de", "log_sum"], **_HEAD
            ),
            ops.make_node("AllReduce", ["de"], ["summed"]),
            ops.make_node("MarginHeadAdagrad", update, ["centres", "centre_moment"], **_HEAD),
        ]
    )
    for name in ("head", "summed", "centres"):
        whole.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return whole


def assert_results(results, given):
    every_op.assert_results(results[:-3], given)
    x, _, seed, dloss, moment, rate = given.values()
    order = reference.shuffle_batch(x, seed)[1]
    loss, de, log_sum, _ = reference.margin_head(x, moment, order, dloss, **_HEAD)
    centres, _ = reference.margin_head_adagrad(
        moment, moment, x, order, dloss, log_sum, rate, **_HEAD
    )
    for actual, wanted in zip(results[-3:], (loss, de, centres), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
