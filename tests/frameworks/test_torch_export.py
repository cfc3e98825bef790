"""torch.onnx.export writes arctune nodes, and the file computes what the module does."""

import numpy as np
import onnx
import pytest

import arctune
from arctune import runtime

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

import arctune.torch as at  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*The axis name"
)

NAMES = ["x", "label", "seed", "table", "moment"]
NODES = ["Adagrad", "CrossEntropy", "MarginCrossEntropy", "MarginCrossEntropy", "MarginHead"]
NODES += ["MarginHeadAdagrad", "ShuffleBatch", "Softmax", "SparseAdagrad"]


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 6)

    def forward(self, x, label, seed, table, moment):
        x, order, seed = at.shuffle_batch(x, seed)
        cosines = self.layer(x).tanh()
        loss, softmax = at.margin_cross_entropy(cosines, label, scale=9, return_softmax=True)
        loss = loss + at.margin_cross_entropy(cosines, label, margin2=0, margin3=0.2)
        loss = loss + at.cross_entropy(at.softmax(cosines, 0), label, ignore_index=1)
        table, moment = table.clone(), moment.clone()
        head_loss, log_sum = at.margin_head(x, table, label, scale=4, products=torch.float32)
        at.margin_head_adagrad_(
            table, moment, x, label, 0.5, log_sum, 0.1, scale=4, products=torch.float32
        )
        at.adagrad_(table, table * 2, moment, 0.1, grad_scale=0.5)
        at.sparse_adagrad_(table, label, x, moment, 0.1)
        return loss, softmax, order, seed, head_loss, table, moment


def example(rows, device):
    inputs = torch.randn(rows, 8), torch.randint(6, (rows,)), torch.tensor([rows])
    return tuple(x.to(device) for x in (*inputs, torch.randn(6, 8), torch.rand(6, 8)))


@pytest.mark.parametrize("route", ["dynamo", "traced", "exported program"])
def test_export(route, device, tmp_path):
    torch.manual_seed(0)
    module, path, inputs = EveryOp().eval().to(device), tmp_path / "m.onnx", example(4, device)
    batch = {0: torch.export.Dim("batch")}
    shapes = [batch, batch, None, None, None]
    if route == "dynamo":
        torch.onnx.export(module, inputs, path, input_names=NAMES, dynamic_shapes=shapes)
    elif route == "traced":
        axes = {"x": {0: "batch"}, "label": {0: "batch"}}
        torch.onnx.export(module, inputs, path, input_names=NAMES, dynamic_axes=axes, dynamo=False)
    else:
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        torch.testing.assert_close(program.module()(*inputs), module(*inputs))
        torch.onnx.export(program, (), path, input_names=NAMES)

    model = onnx.load(path)
    ours = [node for node in model.graph.node if node.domain == arctune.ops.DOMAIN]
    assert sorted(node.op_type for node in ours) == NODES
    assert sorted(len(n.output) for n in ours if n.op_type == "MarginCrossEntropy") == [1, 2]
    assert all("plugin_namespace" in [a.name for a in node.attribute] for node in ours)
    portable = arctune.make_portable(model)
    onnx.checker.check_model(portable, full_check=True)

    inputs = example(7, device)
    feeds = {name: x.cpu().numpy() for name, x in zip(NAMES, inputs, strict=True)}
    for session in (runtime.create_session(path), runtime.create_session(portable, kernels=False)):
        for result, expected in zip(session.run(None, feeds), module(*inputs), strict=True):
            expected = expected.detach().cpu().numpy()
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)
