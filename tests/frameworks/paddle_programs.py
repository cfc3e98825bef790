"""Run by Paddle's interpreter: saves programs, with inputs and Paddle's own outputs.

usage: paddle_programs.py FOLDER [GOLDEN FOLDER]
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops
from paddle.base.layer_helper import LayerHelper
from paddle.incubate.layers import shuffle_batch

random = np.random.default_rng(0)
paddle.seed(0)


def floats(*shape):
    return random.standard_normal(shape).astype(np.float32)


def save_case(prefix, inputs, outputs):
    named = {f"in_{name}": value for name, value in inputs.items()}
    np.savez(f"{prefix}.npz", **named, **{f"out_{k}": np.array(v) for k, v in outputs.items()})


class Network(paddle.nn.Layer):
    """Paddle has no CPU kernel for the margin loss: `margins` are saved, but not run."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = paddle.nn.Conv2D(3, 4, 3), paddle.nn.BatchNorm2D(4)
        self.first, self.second = paddle.nn.Linear(36, 6), paddle.nn.Linear(6, 6)
        self.weight, self.moment = self.create_parameter([6]), self.create_parameter([6])
        self.moment.set_value(np.full(6, 0.5, np.float32))
        self.margins = {}

    def cases(self, images, label, maps, pixel_label, seed, rate):
        features = F.relu(self.norm(self.conv(images))).flatten(1)
        logits = self.second(F.softmax(self.first(features) * 3))
        probabilities = F.softmax(logits)
        soft = probabilities.flip(1)
        shuffled, order, next_seed = _C_ops.shuffle_batch(logits, seed, 0)
        step = _C_ops.adagrad_(self.weight, logits.mean(0), self.moment, rate, None, 1e-3, False)
        weights = self.moment + 1
        pixel_loss, pixel_softmax = F.softmax_with_cross_entropy(
            maps, pixel_label.unsqueeze(1), return_softmax=True, axis=1
        )
        return {
            "logits": logits,
            "softmax": probabilities,
            "softmax of an inner axis": F.softmax(maps, axis=1),
            "mean loss": F.cross_entropy(logits, label),
            "ignored rows": F.cross_entropy(logits, label, ignore_index=2, reduction="none"),
            "class weights": F.cross_entropy(logits, label, weight=weights, reduction="sum"),
            "soft labels": F.cross_entropy(logits, soft, soft_label=True, reduction="none"),
            "smoothed labels": F.cross_entropy(logits, label, label_smoothing=0.2),
            "probabilities": F.cross_entropy(probabilities, label, use_softmax=False),
            "soft probabilities": F.cross_entropy(
                probabilities, soft, soft_label=True, use_softmax=False, reduction="none"
            ),
            "pixel loss": pixel_loss,
            "pixel softmax": pixel_softmax,
            "shuffled": shuffled,
            "order": order,
            "next seed": next_seed,
            "shuffled with no seed tensor": shuffle_batch(logits, 11)
            if not paddle.in_dynamic_mode()
            else logits,
            "shuffled vector": _C_ops.shuffle_batch(label, seed, 0)[0],
            "weight after adagrad": self.weight * 2.0,
            "moment after adagrad": self.moment,
            "step": step[0] * 2.0,
        }

    @paddle.jit.not_to_static
    def everything(self, inputs):
        outputs = list(self.cases(*inputs[:6]).values())
        for position, margins in enumerate(self.margins.values()):
            logits, label = inputs[6 + 2 * position : 8 + 2 * position]
            outputs += F.margin_cross_entropy(
                logits, label, **margins, return_softmax=True, reduction=None
            )
        return outputs

    def forward(self, inputs):
        return self.everything(inputs)


def save_network(prefix, golden):
    inputs = {
        "images": floats(5, 3, 5, 5),
        "label": np.array([2, 0, 5, 1, 2]),
        "maps": floats(5, 4, 3, 2).astype(np.float64),
        "pixel_label": random.integers(4, size=(5, 3, 2), dtype=np.int32),
        "seed": np.array([7]),
        "rate": np.array([0.1], np.float32),
    }
    margin_cases = {
        "margin": {
            "in_Logits": np.array([[0.5, 0.3], [0.5, 0.3]], np.float32),
            "in_Label": np.array([0, 0]),
            "meta": json.dumps({"attrs": {"margin2": 0.3, "margin3": 0.2}}),
        }
    }
    margin_cases |= {path.stem: np.load(path) for path in golden}
    network, margin_inputs = Network(), {}
    network.eval()
    for name, case in margin_cases.items():
        attributes = json.loads(str(case["meta"]))["attrs"]
        if "ignore_index" not in attributes and case["in_Logits"].size:
            network.margins[name] = attributes
            margin_inputs |= {f"{name}_{x}": case[f"in_{x}"] for x in ("Logits", "Label")}
    specs = [
        paddle.static.InputSpec([None, *x.shape[1:]] if len(x) == 5 else x.shape, x.dtype, name)
        for name, x in inputs.items()
    ]
    specs += [paddle.static.InputSpec(x.shape, x.dtype, n) for n, x in margin_inputs.items()]
    paddle.jit.save(network, prefix, [specs])
    with paddle.no_grad():
        outputs = network.cases(*map(paddle.to_tensor, inputs.values()))
    outputs |= {f"{name} {x}": [] for name in network.margins for x in ("Loss", "Softmax")}
    save_case(prefix, inputs | margin_inputs, outputs)


def save_old_program(prefix):
    """Paddle 2's format, with the ops that only it has."""

    def op(kind, inputs, outputs, **attributes):
        helper = LayerHelper(kind)
        new = helper.create_variable_for_type_inference
        outputs = {name: new("float32") if x is None else x for name, x in outputs.items()}
        helper.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attributes)
        return next(iter(outputs.values()))

    inputs = {"x": floats(5, 4), "label": np.array([[2], [0], [1], [1], [2]])}
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        x = paddle.static.data("x", [None, 4])
        label = paddle.static.data("label", [None, 1], "int64")
        logits = paddle.static.nn.fc(x, 3)
        probabilities = F.softmax(logits)
        operands = {"X": probabilities, "Label": label}
        weight, moment = (paddle.static.create_global_var([3], 0.5, "float32", True) for _ in "wm")
        rate = paddle.full([1], 0.1)
        state = {"Param": weight, "Moment": moment}
        update = {**state, "Grad": logits.mean(0), "LearningRate": rate}
        op("adagrad", update, {f"{name}Out": x for name, x in state.items()}, epsilon=1e-3)
        rows = paddle.shape(x)[0]
        rows.desc.set_shape([1])  # as it was before Paddle had scalars
        outputs = {
            "reshaped": paddle.reshape(x, [rows, 2, paddle.full([1], 2, "int32")]),
            "mean loss": F.cross_entropy(logits, label),
            "cross_entropy": op("cross_entropy", operands, {"Y": None}, ignore_index=1),
            "cross_entropy2": op(
                "cross_entropy2", operands, dict.fromkeys(["Y", "MatchX", "XShape"])
            ),
            "weight after adagrad": weight * 2.0,
            "shuffled": shuffle_batch(x, 11),
        }
    executor, fetched = paddle.static.Executor(paddle.CPUPlace()), list(outputs.values())
    executor.run(startup)
    paddle.static.save_inference_model(prefix, [x, label], fetched, executor, program=main)
    save_case(prefix, inputs, dict(zip(outputs, executor.run(main, inputs, fetched), strict=True)))


class Unconvertible(paddle.nn.Layer):
    def forward(self, x):
        return F.softmax(paddle.digamma(x))


if __name__ == "__main__":
    folder, golden = Path(sys.argv[1]), sys.argv[2:]
    golden = sorted(Path(golden[0]).glob("MarginCrossEntropy__*.npz")) if golden else []
    save_network(str(folder / "network"), golden)
    paddle.jit.save(Unconvertible(), str(folder / "digamma"), [paddle.static.InputSpec([2, 3])])
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        save_old_program(str(folder / "old"))
