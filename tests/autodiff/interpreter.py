"""Runs the ops of small mobile classifiers in PyTorch, to borrow its gradients."""

import torch
from torch.nn import functional

from arctune.graph.nodes import attributes


def _conv(x, weight, bias=None, *, strides, pads, dilations, group, **_):
    return functional.conv2d(x, weight, bias, strides, pads[:2], dilations, group)


def _normalize(x, scale, bias, mean, variance, *, epsilon, **_):
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


OPS = {
    "Add": torch.add,
    "BatchNormalization": _normalize,
    "Cast": lambda x, to: x,  # Only of shapes.
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": torch.div,
    "Flatten": lambda x, axis: x.flatten(axis),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "HardSigmoid": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "MatMul": torch.matmul,
    "MaxPool": lambda x, kernel_shape, strides, **_: functional.max_pool2d(
        x, kernel_shape, strides
    ),
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Reshape": lambda x, shape, **_: x.reshape(shape.tolist()),
    "Shape": lambda x: torch.tensor(x.shape),
    "Slice": lambda x, start, end, *_: x[start:end],
    "Softmax": lambda x, axis: x.softmax(axis),
}


def interpret(model, values):
    values = dict(values)
    for node in model.graph.node:
        inputs = [values[name] for name in node.input]
        values[node.output[0]] = OPS[node.op_type](*inputs, **attributes(node))
    return values[model.graph.output[0].name]
