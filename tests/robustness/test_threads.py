"""Sixteen threads at once get the results that each would get alone."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arctune
from arctune import runtime
from robustness import all_ops
from robustness.effort import seeds
from support import heads, training
from support.backends import DirectBackend, SessionBackend
from support.cases import KERNELS, generator
from support.compare import assert_outputs, assert_same_bits

THREADS = len(KERNELS) + 1  # and one for the head


def together(work, rounds):
    """Each round of `work(thread)` starts on all threads at once."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def repeat(thread):
        try:
            for _ in seeds(rounds):
                start.wait()
                work(thread)
        except threading.BrokenBarrierError:
            pass  # another thread has the failure to tell
        except BaseException:
            start.abort()
            raise

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(repeat, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def shape_of(thread):
    """Some are large enough to be cut into tasks, and to need a workspace on CUDA."""
    return [(1 + thread, 33), (3, 20000 + thread), (260 + thread, 7), (40, 128 * thread)][
        thread % 4
    ]


def test_one_session_of_every_op_with_bad_input_on_some_threads(device):
    session = SessionBackend(device).open(all_ops.model())
    feeds = [all_ops.feeds(thread, *shape_of(thread)) for thread in range(THREADS)]
    alone = [session.run(None, given) for given in feeds]
    for results, given in zip(alone, feeds, strict=True):
        all_ops.assert_results(results, given)

    def work(thread):
        given = feeds[thread]
        if thread % 3 == 0:
            with pytest.raises(Exception, match=rf"got \[{1000 + thread}\]"):
                session.run(None, given | {"dloss": np.ones(1000 + thread, np.float32)})
        if thread % 3 == 1:
            bad = given | {"label": np.full_like(given["label"], -1 - thread)}
            if device == "cuda":
                assert np.isnan(session.run(["loss"], bad)[0]).all()
            else:
                with pytest.raises(Exception, match=rf"out of range.* got {-1 - thread}\b"):
                    session.run(None, bad)
        assert_same_bits(session.run(None, given), alone[thread], f"thread {thread}")

    try:
        together(work, rounds=10)
    finally:
        runtime.clear_fault()


def test_sessions_open_and_close_on_many_threads(device):
    def work(thread):
        given = all_ops.feeds(thread, 2 + thread, 9)
        session = SessionBackend(device).open(all_ops.model(), threads=1)
        all_ops.assert_results(session.run(None, given), given)

    together(work, rounds=1)


def test_direct_calls_raise_only_their_own_errors(device):
    backend, makers = DirectBackend(device), list(KERNELS.values())
    cases = [make(generator(i), shape_of(i), np.float32) for i, make in enumerate(makers)]
    cases.append(heads.head(generator(), 20, 64, 700, products=heads.FLOAT32))
    assert len(cases) == THREADS
    alone = [backend.run(case) for case in cases]
    for case, results in zip(cases[:-1], alone, strict=False):
        assert_outputs(case, results)
    heads.Expectation(cases[-1]).check_head(alone[-1])
    x = np.ones((1, 3), np.float32)
    x = x if device == "cpu" else runtime.DeviceArray.from_numpy(x)

    def work(thread):
        if thread % 2:
            with pytest.raises(arctune.InputError, match=f"got {100 + thread}$"):
                arctune.call("CrossEntropy", x, [100 + thread])
        assert_same_bits(backend.run(cases[thread]), alone[thread], cases[thread])

    together(work, rounds=5)


@pytest.mark.parametrize("kind", ["features", "text"])
def test_one_classifier(kind, device, tmp_path):
    if kind == "text":
        data, backbone, bad = training.sentences(), training.transformer(tmp_path), ["a text", None]
    else:
        data, backbone, bad = training.blobs(), None, np.full((1, 12), np.nan)
    arctune.finetune(data, tmp_path / "trained.onnx", backbone=backbone, epochs=1)
    inputs = [data[0][thread : 3 * thread + 1] for thread in range(THREADS)]

    def answers(model, thread):
        return [(p.classes, p.scores) for p in model.predict(inputs[thread], top=2)]

    first = arctune.Classifier(tmp_path / "trained.onnx", device)
    alone = [answers(first, thread) for thread in range(THREADS)]
    shared = arctune.Classifier(tmp_path / "trained.onnx", device)  # not used yet

    def work(thread):
        assert answers(shared, thread) == alone[thread]
        if thread % 4 == 0:
            with pytest.raises(arctune.InputError):
                shared.predict(bad)

    together(work, rounds=4)
