"""Standard-ONNX bodies of the two Adagrad ops."""

from onnx import TensorProto

from arctune.ops.portable._body import Body, Value
from arctune.ops.portable._indices import last_positions, product
from arctune.ops.portable._optional import float_or, tensor_or


def _update(
    b: Body, state: list[Value], grad: Value, learning_rate: Value, grad_scale: Value
) -> list[Value]:
    """The next [param, moment, master], all in the accumulator type."""
    _, moment, master = state
    factor = float_or(b, grad_scale, b.number(1.0, like=moment))
    grad = grad * factor
    moment = moment + grad * grad
    epsilon = b.float_attribute("epsilon", like=moment)
    master = master - learning_rate.reshape([]) * grad / (b.Sqrt(moment) + epsilon)
    skip = factor.equals(0.0)
    return [b.Where(skip, *pair) for pair in zip(state, [master, moment, master], strict=True)]


def _state(b: Body, param: Value, moment: Value, master_param: Value) -> list[Value]:
    wide = param.to(moment)
    return [wide, moment, tensor_or(b, master_param, wide)]


def adagrad(
    b: Body,
    param: Value,
    grad: Value,
    moment: Value,
    learning_rate: Value,
    grad_scale: Value,
    master_param: Value,
) -> list[Value]:
    state = _state(b, param, moment, master_param)
    wide, *rest = _update(b, state, grad.to(moment), learning_rate, grad_scale)
    return [wide.to(param), *rest]


def sparse_adagrad(
    b: Body,
    param: Value,
    rows: Value,
    grad: Value,
    moment: Value,
    learning_rate: Value,
    grad_scale: Value,
    master_param: Value,
) -> list[Value]:
    rows, height = rows.to(TensorProto.INT64), param.shape(end=1)
    width = product(b, param.shape(start=1))
    grad = grad.to(moment).reshape(rows.shape(), width)
    # Repeats are summed at the row's last position, and each then reads that sum.
    slots = b.Gather(last_positions(b, rows, height), rows)
    spread = b.Expand(b.Unsqueeze(slots, [1]), grad.shape())
    sums = b.ScatterElements(
        b.ConstantOfShape(grad.shape()).to(grad), spread, grad, reduction="add"
    )

    tables = [table.reshape(height, width) for table in _state(b, param, moment, master_param)]
    named = [b.Gather(table, rows) for table in tables]
    updated = _update(b, named, b.Gather(sums, slots), learning_rate, grad_scale)
    places = b.Expand(b.Unsqueeze(rows, [1]), grad.shape())
    wide, *rest = (
        b.ScatterElements(table, places, values).reshape(param.shape())
        for table, values in zip(tables, updated, strict=True)
    )
    return [wide.to(param), *rest]
