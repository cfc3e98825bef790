"""The trainer's head, rearranged for a device's batches, which are smaller than the centres."""

import numpy as np

from arctune import autodiff
from arctune.graph.builder import Builder
from arctune.graph.edits import unit_rows
from arctune.model.export import CENTRES
from arctune.train.head import Head


class DeviceHead(Head):
    """Divides the products by the centres' lengths, which saves four passes over the centres.

    With r = 1 / |w| and cos = r x.w, dw = r sum(dcos x) - r^2 sum(dcos cos) w over the batch.
    """

    def add_loss(
        self, b: Builder, embedding: str, labels: str, d_loss: str, dtype: type
    ) -> tuple[str, dict[str, str]]:
        assert dtype is np.float32 and not self.soft_labels
        x = unit_rows(b, embedding)
        # ONNX Runtime's ReduceSumSquare takes twice as long as these two.
        squares = b.op("ReduceSum", b.op("Mul", CENTRES, CENTRES), [1], keepdims=0)
        r = b.op("Reciprocal", b.op("Sqrt", b.op("Add", squares, 1e-24)))
        cosines = b.op("Mul", b.op("Gemm", x, CENTRES, transB=1), r)
        loss, seeds = self.add_loss_of_cosines(b, cosines, labels, d_loss, dtype)
        d_cosines = autodiff.gradients(b, seeds, [cosines])[cosines]
        assert isinstance(d_cosines, str)
        d_products = b.op("Mul", d_cosines, r)
        along = b.op("Mul", b.op("ReduceSum", b.op("Mul", d_products, cosines), [0], keepdims=0), r)
        radial = b.op("Mul", CENTRES, b.op("Unsqueeze", b.op("Neg", along), [1]))
        d_centres = b.op("Add", b.op("Gemm", d_products, x, transA=1), radial)
        return loss, {x: b.op("MatMul", d_products, CENTRES), CENTRES: d_centres}
