"""Valid inputs for a model, found by running it and seeing what its nodes need."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from arctune.errors import InputError
from arctune.graph.storage import Model
from arctune.validation.demands import Demand, Survey
from arctune.validation.draws import couple, draw
from arctune.validation.interpreter import Interpreter, NodeError
from arctune.validation.sizes import PIXELS, InputShapes, Shapes, Sizes
from arctune.validation.subject import Subject, open_subject
from arctune.validation.tensors import Values, has_nan, is_all_nan

_MOST_ROUNDS = 16  # Each finds at least the demand that the one before broke on.
_MOST_SIZES = 24
_KEEP_ORDER = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def generate_inputs(
    model: Model, shapes: Shapes | None = None, seed: int = 0, against: Model | None = None
) -> dict[str, np.ndarray]:
    """Returns a valid value for each input of `model`, which also suits the model `against`."""
    with contextlib.ExitStack() as stack:
        models = [model] if against is None else [model, against]
        return complete([stack.enter_context(open_subject(m)) for m in models], {}, shapes, seed)


@dataclass(frozen=True)
class _Trial:
    feeds: Values
    has_nan: bool = False
    error: NodeError | None = None
    progress: int = 0  # the nodes that ran


def complete(
    subjects: Sequence[Subject], given: Values, shapes: Shapes | None, seed: int
) -> Values:
    """Adds to `given` the inputs that it lacks."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"The seed must be a whole number from 0 up, got {seed!r}.")
    input_shapes = InputShapes(subjects[0].inputs, shapes or {}, given)
    if all(value.name in given for value in subjects[0].inputs):
        return given
    generator = _Generator(subjects, given, input_shapes, seed)
    sizes = input_shapes.defaults
    first = best = generator.attempt(sizes)
    tried = [sizes]
    while best.error and len(tried) < _MOST_SIZES:
        other = next((each for each in _other_sizes(sizes, best.error) if each not in tried), None)
        if other is None:
            break
        tried.append(other)
        trial = generator.attempt(other)
        if not trial.error or trial.progress > best.progress:
            best, sizes = trial, other
    if best.error:
        tried_shapes = ", ".join(f"{n} {list(np.shape(x))}" for n, x in first.feeds.items())
        raise InputError(
            f"Cannot run {subjects[0].name} on generated inputs ({tried_shapes}): {first.error} "
            "If the model is sound, set its sizes with --shape, or give its inputs with --inputs."
        )
    if best.has_nan and not (gentle := generator.attempt(sizes, gentle=True)).error:
        return best.feeds if gentle.has_nan else gentle.feeds
    return best.feeds


def _other_sizes(sizes: Sizes, error: NodeError) -> Iterator[Sizes]:
    """A dimension that is declared dynamic often has to equal one of a weight's, or 1."""
    met = list(dict.fromkeys(size for shape in error.shapes[::-1] for size in shape))
    if PIXELS in sizes.values():  # an image, whose size the model may fix
        yield {dim: 224 if size == PIXELS else size for dim, size in sizes.items()}
    for dim in reversed(sizes):
        if sizes[dim] in met:
            yield from (sizes | {dim: size} for size in met)
    for dim in sizes:
        yield sizes | {dim: 1}
    # Strides need round sizes, and sound needs length.
    long = [dim for dim, size in sizes.items() if size > 8]
    for size in (32, 256, 16000)[: 3 if len(long) == 1 else 2]:
        yield sizes | dict.fromkeys(long, size)


class _Generator:
    def __init__(
        self, subjects: Sequence[Subject], given: Values, input_shapes: InputShapes, seed: int
    ):
        self._interpreters = list(map(Interpreter, subjects))
        self._given, self._input_shapes, self._seed = given, input_shapes, seed
        self._types = {v.name: _dtype(v) for v in subjects[0].inputs if v.name not in given}

    def attempt(self, sizes: Sizes, gentle: bool = False) -> _Trial:
        demands: dict[str, Demand] = {}
        shapes = self._input_shapes.shapes(sizes)
        for _ in range(_MOST_ROUNDS):
            free = {
                name: draw(self._random(name), name, shapes[name], dtype, demands.get(name), gentle)
                for name, dtype in self._types.items()
            }
            survey = Survey()
            trial = self._run(free, survey)
            found = {name: each for name, each in survey.demands().items() if name in free}
            merged = demands | {n: demands.get(n, each).meet(each) for n, each in found.items()}
            if merged == demands:
                break
            demands = merged
        return trial

    def _random(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def _run(self, free: Values, survey: Survey) -> _Trial:
        feeds, progress, met_nan, coupled = free | self._given, 0, False, dict[str, Any]()
        sources = {name: name for name in free}  # of the tensors that are an input in another form

        def watch(node: onnx.NodeProto, values: Mapping[str, Any]) -> None:
            nonlocal progress, met_nan
            progress += 1
            met_nan = met_nan or any(map(is_all_nan, values.values()))
            survey.watch(node, values)
            with contextlib.suppress(ValueError, IndexError, KeyError):  # as the node will say
                if node.op_type in _KEEP_ORDER and node.input[0] in sources:
                    sources[node.output[0]] = sources[node.input[0]]
                for name, value in couple(node, values, sources).items():
                    like = free[sources[name]]
                    coupled.setdefault(sources[name], value.reshape(like.shape).astype(like.dtype))

        try:
            results = [
                each.run(feeds, each.subject.outputs, watch=watch) for each in self._interpreters
            ]
        except NodeError as error:
            return _Trial(feeds, error=error, progress=progress)
        met_nan = met_nan or any(has_nan(x) for each in results for x in each.values())
        return _Trial(feeds | coupled, met_nan)


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    try:
        return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    except KeyError as error:
        raise InputError(
            f"The input {value.name!r} is not a tensor of a known type, so it cannot be generated. "
            "Give it with --inputs."
        ) from error
