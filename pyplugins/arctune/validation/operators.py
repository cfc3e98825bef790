"""One node, computed in float64 wherever something here can do that."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from arctune.errors import InputError
from arctune.graph.nodes import attribute, qualified, reads
from arctune.ops import DOMAIN, reference
from arctune.ops.description import resolved
from arctune.ops.table import op_of
from arctune.validation.sessions import open_session, reason_of, run_session
from arctune.validation.tensors import FLOATS, Values, is_float, is_text, widened

# Ops that only move or choose elements. They need no wider type, and they never round.
MOVES = frozenset(
    """Identity Constant ConstantOfShape Shape Size Reshape Flatten Squeeze Unsqueeze Transpose
    Expand Tile Concat Split Slice Gather Where Abs Neg Relu Min Max Clip Sign Floor Ceil Round
    ReduceMax ReduceMin ArgMax ArgMin Equal Less LessOrEqual Greater GreaterOrEqual Not And Or Xor
    IsNaN IsInf Trilu SequenceAt SequenceConstruct SequenceEmpty SequenceInsert SequenceErase
    SequenceLength SplitToSequence ConcatFromSequence""".split()  # noqa: SIM905
)
# ONNX's NumPy evaluator is quick on these and keeps float64. On many others it is neither.
_ARITHMETIC = frozenset(
    """Add Sub Mul Div Sum Mean Pow Sqrt Reciprocal Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh
    Tanh Asinh Acosh Atanh Sigmoid LeakyRelu HardSigmoid MatMul Gemm Einsum ReduceSum ReduceMean
    ReduceL1 ReduceL2 ReduceSumSquare ReduceProd GlobalAveragePool Cast CastLike""".split()  # noqa: SIM905
)
_ON_INTEGERS = frozenset(("Add", "Sub", "Mul", "Cast", "CastLike"))


class Operator:
    """Calling it gives a node's outputs, unrounded, and the type that each is stored in."""

    def __init__(self, node: onnx.NodeProto, opsets: Sequence[onnx.OperatorSetIdProto]) -> None:
        self.node, self.op = node, qualified(node.op_type, node.domain)
        self.in_numpy = True
        self.output_size = 1  # in the last call
        self._declared: dict[str, Any] = {}
        self._opsets = opsets
        self._version = next((o.version for o in opsets if qualified("", o.domain) == ""), 18)
        self._inputs = list(dict.fromkeys(reads(node)))
        self._outputs = [name for name in node.output if name]
        self._evaluator: ReferenceEvaluator | None = None
        self._sessions: dict[tuple, Any] = {}
        self._types: dict[tuple, dict[str, np.dtype]] = {}

    def __call__(self, exact: Values, declared: Values) -> tuple[Values, dict[str, np.dtype]]:
        """`exact` holds the inputs to compute from, and `declared` the same in their own types."""
        failures, self._declared = (
            [],
            {n: getattr(declared[n], "dtype", None) for n in self._inputs},
        )
        for way in self._ways(declared):
            try:
                results = way(exact)
            except (InputError, MemoryError):
                raise
            except Exception as error:  # Neither the evaluator's nor the runtime's share a base.
                failures.append((way != self._in_runtime, reason_of(error)))
                continue
            self.in_numpy = way != self._in_runtime
            self.output_size = getattr(results[self._outputs[0]], "size", 1)
            types = self._output_types(declared)
            return results, {n: types.get(n, x.dtype) for n, x in results.items() if is_float(x)}
        raise InputError(min(failures)[1])

    def _ways(self, inputs: Values) -> list[Callable[[Values], Values]]:
        if self.node.domain == DOMAIN:
            return [self._arctune]
        has_floats = any(is_float(inputs[name]) for name in self._inputs)
        if self.op in MOVES | _ON_INTEGERS or (self.op in _ARITHMETIC and has_floats):
            return [self._in_evaluator, self._in_runtime]
        own = [self._in_own_code] if self.op in _OWN else []
        return [*own, self._in_runtime, self._in_evaluator]

    def _positional(self, inputs: Values) -> list[Any]:
        return [widened(inputs[name]) if name else None for name in self.node.input]

    def _arctune(self, inputs: Values) -> Values:
        op, given = op_of(self.node)
        op.check_names(self.node.input, self.node.output)
        own = op.typed({name: value for name, value in given.items() if name in op.own_defaults})
        results = op.by_group(functools.partial(op.reference, **own), self._positional(inputs))
        pairs = zip(self.node.output, results, strict=False)
        return {name: np.asarray(x) for name, x in pairs if name}

    def _in_own_code(self, inputs: Values) -> Values:
        return {
            self._outputs[0]: _OWN[self.op](self.node, self._version, *self._positional(inputs))
        }

    def _in_evaluator(self, inputs: Values) -> Values:
        self._evaluator = self._evaluator or ReferenceEvaluator(self._model({}))
        wide = self.op not in MOVES and self.op != "CastLike"
        results = self._evaluator.run(
            None, {name: widened(inputs[name]) if wide else inputs[name] for name in self._inputs}
        )
        values = (np.asarray(x) if isinstance(x, np.generic) else x for x in results)
        return dict(zip(self._outputs, values, strict=True))

    def _in_runtime(self, inputs: Values) -> Values:
        """Runs in the widest type that ONNX Runtime has a kernel for."""
        session: Any = None
        for feeds in self._retyped({name: inputs[name] for name in self._inputs}):
            key = _signature(feeds)
            if key not in self._sessions:
                try:
                    model = self._model(feeds).SerializeToString()
                    self._sessions[key] = open_session(model, "cpu", kernels=False, alone=True)
                except Exception as error:
                    self._sessions[key] = error
            if not isinstance(session := self._sessions[key], Exception):
                return run_session(session, feeds)
        raise RuntimeError(str(session))

    def _retyped(self, inputs: Values) -> Iterator[Values]:
        if self.op not in MOVES:
            yield {name: widened(x) for name, x in inputs.items()}
        own = {n: x.astype(self._declared[n]) if is_float(x) else x for n, x in inputs.items()}
        wider = {name: widened(x, np.float32) for name, x in own.items()}
        yield {n: x.astype(wider[n].dtype) if is_float(x) else x for n, x in inputs.items()}
        yield own

    def _model(self, feeds: Values) -> onnx.ModelProto:
        return helper.make_model(
            graph_of(self.node, feeds), opset_imports=self._opsets, ir_version=10
        )

    def _output_types(self, declared: Values) -> dict[str, np.dtype]:
        inputs = {name: declared[name] for name in self._inputs}
        if (key := _signature(inputs)) not in self._types:
            self._types[key] = {} if self.op == "Constant" else self._infer_types(inputs)
        return self._types[key]

    def _infer_types(self, inputs: Values) -> dict[str, np.dtype]:
        if self.node.domain == DOMAIN:
            op, _ = op_of(self.node)
            given = zip(op.inputs, self.node.input, strict=False)
            dtypes = {formal: inputs[name].dtype for formal, name in given if name}
            outputs = zip(self.node.output, op.outputs.values(), strict=False)
            of = helper.tensor_dtype_to_np_dtype
            return {name: resolved(output.types[0], dtypes, of) for name, output in outputs}
        first = next((x.dtype for x in inputs.values() if is_float(x)), None)
        types = {} if first is None else dict.fromkeys(self._outputs, first)
        with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
            for value in onnx.shape_inference.infer_shapes(self._model(inputs)).graph.output:
                kind = value.type.tensor_type.elem_type
                if kind and (dtype := helper.tensor_dtype_to_np_dtype(kind)) in FLOATS:
                    types[value.name] = dtype
        return types


def graph_of(node: onnx.NodeProto, feeds: Values) -> onnx.GraphProto:
    """A graph of one node, whose inputs have the types of `feeds` and any shape."""
    names = dict.fromkeys(reads(node))
    inputs = [onnx.ValueInfoProto(name=name, type=_type_of(feeds.get(name))) for name in names]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    return helper.make_graph([node], "node", inputs, outputs)


def _signature(values: Values) -> tuple:
    return tuple(getattr(x, "dtype", type(x)) for x in values.values())


def _type_of(value: Any) -> onnx.TypeProto | None:
    if isinstance(value, list) and value and (element := _type_of(value[0])):
        return helper.make_sequence_type_proto(element)
    if not isinstance(value, np.ndarray):
        return None
    dtype = np.dtype(object) if is_text(value) else value.dtype
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)


def _softmax(node: onnx.NodeProto, version: int, x: np.ndarray) -> np.ndarray:
    axis, rows = attribute(node, "axis", -1 if version >= 13 else 1), x
    if version < 13:  # Then all axes from `axis` on were one.
        axis, rows = -1, x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.op_type == "Softmax":
        return reference.softmax(rows, axis=axis).reshape(x.shape)
    rows = rows - rows.max(axis, keepdims=True, initial=-np.inf)
    return (rows - np.log(np.exp(rows).sum(axis, keepdims=True))).reshape(x.shape)


def _convolution(
    node: onnx.NodeProto, _: int, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    """One matrix product for each tap of the kernel."""
    rank, groups, mode = x.ndim - 2, attribute(node, "group", 1), attribute(node, "auto_pad", "")
    strides, steps = (np.array(attribute(node, k) or [1] * rank) for k in ("strides", "dilations"))
    spans, sizes = (np.array(w.shape[2:]) - 1) * steps + 1, np.array(x.shape[2:])
    pads = np.reshape(attribute(node, "pads") or [0] * 2 * rank, (2, rank))
    if mode.startswith("SAME"):
        total = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
        pads = np.array([total // 2, total - total // 2])[:: 1 if mode == "SAME_UPPER" else -1]
    x = np.pad(x, [(0, 0), (0, 0), *pads.T])
    shape = (np.array(x.shape[2:]) - spans) // strides + 1
    if x.shape[1] != groups * w.shape[1] or shape.min() < 1:
        raise ValueError(f"the kernel {list(w.shape)} does not fit the input {list(x.shape)}")
    total = np.zeros((len(x), groups, len(w) // groups, shape.prod()))
    for tap in itertools.product(*map(range, w.shape[2:])):
        window = map(slice, steps * tap, steps * tap + (shape - 1) * strides + 1, strides)
        place: Any = (..., *tap)
        factors = np.ascontiguousarray(w[place]).reshape(groups, -1, w.shape[1])
        patch = x[:, :, *window].reshape(len(x), groups, w.shape[1], shape.prod())
        total += factors * patch if w.shape[1] == 1 else factors @ patch
    total = total.reshape(len(x), len(w), *shape)
    return total if bias is None else total + bias.reshape(-1, *[1] * rank)


def _integer_product(
    _node: onnx.NodeProto, _: int, a: np.ndarray, b: np.ndarray, *zero_points: np.ndarray | None
) -> np.ndarray:
    a_zero, b_zero = (np.float64(0 if z is None else z) for z in (*zero_points, None, None)[:2])
    a_zero = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    return ((a - a_zero) @ (b - b_zero)).astype(np.int32)


_OWN: dict[str, Callable[..., np.ndarray]] = {
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "Conv": _convolution,
    "MatMulInteger": _integer_product,
}
