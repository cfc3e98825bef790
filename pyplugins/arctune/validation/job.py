"""A validation from start to end."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from arctune.errors import InputError
from arctune.graph.nodes import described
from arctune.graph.storage import Model
from arctune.validation.backends import NAMES, NotRun, open_backend
from arctune.validation.generation import complete
from arctune.validation.given import Inputs, Sample, read_samples
from arctune.validation.interpreter import NodeError
from arctune.validation.judge import Judge
from arctune.validation.randomness import random_tensors, with_fixed_draws
from arctune.validation.results import Outcome, Status, Validation
from arctune.validation.sizes import Shapes
from arctune.validation.subject import Subject, open_subject
from arctune.validation.tensors import Values, as_array, has_nan, is_float

_VERDICTS = ("agree", "inconclusive", "mismatch")


def validate(
    model: Model,
    inputs: Inputs | None = None,
    *,
    against: Model | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    backends: Sequence[str] | None = None,
) -> Validation:
    """Runs a model on every back end here, and compares each with the NumPy reference.

    A mismatch is a result, not an exception: see `ok`.

    Args:
        inputs: Arrays by name, or a file or folder of them. Missing inputs are generated, and
            arrays named after outputs are compared too.
        against: A model that should compute the same, such as the one that `model` was made from.
        shapes: For generated inputs, the size of a dynamic dimension or the shape of an input.
        backends: Some of "portable", "cpu", "cuda" and "tensorrt", all of which must then run.

    Raises:
        InputError: The model or the inputs cannot be read, or do not fit each other.
    """
    names = _backend_names(backends)
    with contextlib.ExitStack() as stack:
        subjects = [stack.enter_context(open_subject(model))]
        if against is not None:
            subjects.append(stack.enter_context(open_subject(against, "the original")))
            _check_same_inputs(*subjects)
        samples = read_samples(inputs, subjects[0])
        results = [_validate(subjects, each, shapes, seed, names) for each in samples]
    result = max(results, key=lambda each: (_VERDICTS.index(each.verdict), _largest_error(each)))
    if len(samples) > 1:
        worst = samples[results.index(result)].source
        result.notes.append(f"This is the worst of {len(samples)} sets of inputs, {worst}.")
    if backends is not None:
        absent = [name for name in names if result.backends[name].status != "agrees"]
        result.doubts += [f"{name} was asked for, and was not compared." for name in absent]
    return result


def _backend_names(backends: Sequence[str] | None) -> list[str]:
    names = list(
        NAMES if backends is None else [backends] if isinstance(backends, str) else backends
    )
    if not names or not all(
        re.fullmatch(r"portable|cpu|(cuda|tensorrt)(:[0-9]+)?", str(name)) for name in names
    ):
        raise InputError(f"backends: expected some of {', '.join(NAMES)}, got {backends!r}")
    return list(dict.fromkeys(names))


def _check_same_inputs(subject: Subject, original: Subject) -> None:
    mine, theirs = (
        {v.name: v.type.tensor_type.elem_type for v in s.inputs} for s in (subject, original)
    )
    if mine.keys() != theirs.keys():
        raise InputError(
            f"The models take different inputs: {subject.name} has {sorted(mine)}, and "
            f"{original.name} has {sorted(theirs)}."
        )
    if other := [name for name in mine if mine[name] != theirs[name]]:
        raise InputError(f"The two models give the input {other[0]!r} different types.")
    if lost := [name for name in original.outputs if name not in subject.outputs]:
        raise InputError(f"{subject.name} lacks the output {lost[0]!r} of {original.name}.")


def _validate(
    subjects: list[Subject], sample: Sample, shapes: Shapes | None, seed: int, names: list[str]
) -> Validation:
    feeds = complete(subjects, sample.inputs, shapes, seed)
    origins = {name: "given" if name in sample.inputs else f"seed {seed}" for name in feeds}
    layouts = {name: f"{x.dtype} {list(x.shape)}" for name, x in _arrays(feeds).items()}
    result = Validation(subjects[0].name, {n: f"{layouts[n]}, {origins[n]}" for n in feeds}, {})
    judges = []
    for subject in subjects:
        try:
            fixed, count = with_fixed_draws(subject, feeds, seed)
            judges.append(Judge(fixed, feeds))
        except NodeError as error:
            raise InputError(f"Cannot run {subject.name} on {sample.source}: {error}") from error
        if count and subject is subjects[0]:
            result.notes.append(f"Random nodes ({count}) were replaced by one draw for all.")
    judge = judges[0]
    for name in names:
        try:
            result.backends[name] = judge.check(open_backend(name, judge.subject))
        except NotRun as error:
            result.backends[name] = Outcome(error.status, str(error))
    if not any(outcome.outputs for outcome in result.backends.values()):
        result.doubts.append("no back end's output was compared with the reference.")
    random = random_tensors(subjects[0].model.graph)
    if expected := {name: x for name, x in sample.outputs.items() if name not in random}:
        found = judge.expectation(False).compare(expected)
        status: Status = "differs" if any(each.wrong for each in found) else "agrees"
        result.backends["expected"] = Outcome(status, f"the outputs in {sample.source}", found)
    if judges[1:]:
        result.backends["original"] = _compare_original(*judges)
    if sample.unused:
        result.notes.append(f"{sample.source}: not used: {', '.join(sample.unused)}.")
    if borrowed := judge.interpreter.borrowed_ops():
        result.notes.append(f"The reference took {', '.join(borrowed)} from ONNX Runtime.")
    _weigh_evidence(result, judge, generated=len(feeds) > len(sample.inputs))
    return result


def _arrays(values: Values) -> dict[str, np.ndarray]:
    return {name: as_array(value) for name, value in values.items()}


def _compare_original(judge: Judge, original: Judge) -> Outcome:
    """The original as its user ran it, within the rounding of both models."""
    try:
        backend = open_backend("cpu", original.subject)
        results, account = backend.run(original.feeds), f"in {backend.account}"
    except NotRun as error:
        results, account = original.values, f"in the reference, as it does not run here: {error}"
    expectation, also = judge.expectation(False), [original.expectation(False)]
    found = expectation.compare({name: results[name] for name in original.outputs}, also)
    outcome = Outcome("agrees", f"{original.subject.name} {account}", found)
    if wrong := [each.name for each in found if each.wrong]:
        outcome.status, outcome.first_divergence = (
            "differs",
            judge.first_difference(original, wrong),
        )
        if not outcome.first_divergence:
            outcome.reason += "; both graphs compute the same, but the runtime strays on this one"
    elif not any(each.compared for each in found):
        outcome.status, outcome.reason = "skipped", "no output of the two models can be compared"
    return outcome


def _weigh_evidence(result: Validation, judge: Judge, generated: bool) -> None:
    """Says where agreement would mean nothing."""
    values = _arrays(judge.values)
    if random := [name for name in judge.subject.outputs if name not in values]:
        result.notes.append(f"Not compared, as a subgraph draws at random: {', '.join(random)}.")
    if empty := [name for name, x in values.items() if not x.size]:
        result.notes.append(f"Empty on these inputs: {', '.join(empty)}.")
    if values and len(empty) == len(values):
        result.doubts.append("every output is empty. Give other inputs with --inputs or --shape.")
    node = judge.first_nan() if any(map(has_nan, values.values())) else None
    for name, x in values.items():
        void = is_float(x) and x.size and not np.isfinite(x).any()
        if void or has_nan(x):
            fact = f"the reference's {name!r} " + ("has no finite value" if void else "holds NaN")
            fact += f", from {described(node)} on" if node and has_nan(x) else ""
            if void or generated:
                result.doubts.append(f"{fact}. Give other inputs with --inputs.")
            else:
                result.notes.append(f"Only finite values count as compared: {fact}.")
    if judge.voids and not node:
        result.doubts.append(
            f"the inner tensor {judge.voids[0]!r} is all NaN, which the outputs hide. "
            "Give other inputs with --inputs."
        )
    original = result.backends.get("original")
    if original and original.status == "skipped":
        result.doubts.append(f"{original.reason}.")
    elif original and (
        coarse := [each.name for each in original.outputs if each.resolution > 0.05]
    ):
        result.notes.append(
            f"The comparison with the original is weak for {', '.join(coarse)}: on these inputs "
            "the values are all 0, or rounding can move them by over 5%."
        )


def _largest_error(result: Validation) -> float:
    outputs = (each for outcome in result.backends.values() for each in outcome.outputs)
    return max((each.error or 0 for each in outputs), default=0)
