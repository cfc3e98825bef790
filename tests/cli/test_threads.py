"""`--threads` bounds every pool, and does not change the model."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import arctune
from arctune import runtime
from arctune.cli import main
from arctune.model.backbone import identity_model
from arctune.utils import threads
from support.commands import command_parsers

# Counts the threads of NumPy's BLAS, and of each session that the command opens.
_SPY = """
import json, sys
from arctune.cli import main
assert "numpy" not in sys.modules
class Spy:
    def find_spec(self, name, *_):
        if name == "arctune.train.job":
            import onnxruntime as ort
            start = ort.InferenceSession.__init__
            def counted(self, model, options, *rest, **named):
                sessions.append(options.intra_op_num_threads)
                start(self, model, options, *rest, **named)
            ort.InferenceSession.__init__ = counted
sessions = []
sys.meta_path.insert(0, Spy())
assert main(sys.argv[1:]) == 0
import threadpoolctl
print(json.dumps([sessions, [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]]))
"""


def _rows(folder):
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3
    np.savez(folder / "rows.npz", x=np.eye(3, 8)[y] + rng.normal(0, 0.4, (90, 8)), y=y)
    return str(folder / "rows.npz")


def test_every_command_that_computes_takes_it():
    lacking = [n for n, p in command_parsers().items() if "--threads" not in p.format_help()]
    assert lacking == ["doctor"]


def test_one_thread_everywhere_gives_the_same_model(tmp_path):
    rows, one, three = _rows(tmp_path), tmp_path / "one.onnx", tmp_path / "three.onnx"
    flags = ["finetune", "--train", rows, "--epochs", "2", "--out", one, "--threads", "1"]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    printed = subprocess.check_output([sys.executable, "-c", _SPY, *flags], env=environment)
    sessions, pools = json.loads(printed.splitlines()[-1])
    assert set(sessions) == set(pools) == {1}
    arctune.finetune(rows, three, epochs=2, threads=3)
    assert one.read_bytes() == three.read_bytes()


def test_one_thread_does_not_read_ahead_in_another(tmp_path, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda t: (started.append(t.name), start(t)))
    arctune.finetune(_rows(tmp_path), tmp_path / "m.onnx", epochs=1, threads=1, progress=False)
    assert not [name for name in started if name.startswith("ThreadPool")]


def test_the_limit_ends_with_the_call():
    def opened():
        session = runtime.create_session(identity_model((1,)))
        return session.get_session_options().intra_op_num_threads

    before = dict(os.environ), opened()
    with threads.limited(3):
        assert opened() == threads.usable() == 3
    assert (dict(os.environ), opened()) == before


@pytest.mark.parametrize("count", ["0", "-2", "100000"])
def test_a_bad_count_is_refused(count, capsys):
    assert main(["predict", "model.onnx", f"--threads={count}"]) == 1
    assert f"threads must be from 1 to 4096, not {count}" in capsys.readouterr().err
