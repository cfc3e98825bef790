"""Sharded training: the same run as on one rank, and what happens when a rank fails."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import arctune
from arctune import cli
from arctune.train.checkpoint import Checkpoint
from support import training
from support.ranks import run_ranks

HERE = Path(__file__).parent
ROWS = np.arange(60)
DATA = np.stack([ROWS % 6, ROWS % 5, ROWS % 7], axis=1).astype("f"), ROWS % 6
FLAGS = "--epochs 4 --batch-size 10 --width 4 --validation 0.25 --scale 16 --margin 0.2"
FLAGS += " --learning-rate 0.1 --projection-rate 0.03 --no-refit --json --checkpoint-seconds 0"


class Run:
    """One small run, of 5 steps an epoch, with a checkpoint after each."""

    def __init__(self, folder):
        np.savez(folder / "data.npz", x=DATA[0], y=DATA[1])
        self.out, self.checkpoint = folder / "out.onnx", folder / "out.onnx.checkpoint"
        self.arguments = ["finetune", f"--train={folder}/data.npz", f"--out={self.out}"]
        self.arguments += FLAGS.split()

    def on_ranks(self, ranks, *flags):
        return run_ranks(ranks, "-m", "arctune", *self.arguments, *flags)

    def with_fault(self, ranks, fault, rank, call, *flags):
        job = run_ranks(ranks, HERE / "faulty_rank.py", fault, rank, call, *self.arguments, *flags)
        assert job.returncode != 0 and not self.out.exists(), job.stderr
        assert "Traceback" not in job.stderr
        return job

    def saved_step(self):
        return Checkpoint.load(self.checkpoint).progress["trials"][0]["step"]

    def scores(self):
        return training.run_stock(self.out, x=DATA[0])[1]

    def assert_as_uninterrupted(self):
        assert sorted(path.name for path in self.out.parent.iterdir()) == ["data.npz", "out.onnx"]
        resumed = self.scores()
        assert cli.main(self.arguments) == 0
        np.testing.assert_allclose(resumed, self.scores(), atol=1e-3)

    def assert_resumes_alone(self, step):
        assert self.saved_step() == step
        assert cli.main([*self.arguments, "--resume"]) == 0
        self.assert_as_uninterrupted()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_three_ranks_train_as_one_does(device, tmp_path):
    pytest.importorskip("tokenizers")
    training.transformer(tmp_path)
    job = run_ranks(3, "-m", "mpi4py", HERE / "training_checks.py", device, tmp_path, seconds=180)
    assert (job.returncode, job.stdout.count("compared")) == (0, 3), job.stdout + job.stderr


def test_one_of_four_ranks_is_killed_in_mid_step_and_two_resume(run):
    run.with_fault(4, "killed", 2, 13)
    assert run.saved_step() == 12
    job = run.on_ranks(2, "--resume")
    assert (job.returncode, job.stderr) == (0, "")
    assert json.loads(job.stdout)["facts"]["ranks"] == 2  # one report, from rank 0
    run.assert_as_uninterrupted()


def test_a_checkpoint_counts_only_when_every_rank_has_written(run):
    run.with_fault(2, "killed_saving", 1, 8)
    run.assert_resumes_alone(7)


@pytest.mark.parametrize(
    ("fault", "rank", "call", "message"),
    [
        ("frozen", 1, 6, "waiting 4 s in step 6: rank 1 does not answer"),
        ("stuck", 0, 2, "waiting 4 s in step 6: rank 0 has not got there"),
    ],
)
def test_a_rank_that_hangs_is_named(run, fault, rank, call, message):
    job = run.with_fault(2, fault, rank, call, "--rank-timeout", 4)
    assert job.stderr.count(message) == 1, job.stderr
    run.assert_resumes_alone(5)


def test_bad_data_on_one_rank_stops_all(run):
    job = run.with_fault(2, "bad_data", 1, 2)
    assert "Rank 1 stopped the job: Row 7 cannot be read." in job.stderr
    assert run.saved_step() > 0


def test_an_error_of_all_ranks_is_told_once(run):
    job = run.on_ranks(2, "--train", run.out.with_name("absent.npz"))
    assert job.returncode != 0 and job.stderr.count("arctune:") == 1, job.stderr


def test_a_signal_to_one_rank_saves_all(run):
    job = run.with_fault(2, "terminated", 1, 3, "--checkpoint-seconds", 1000)
    assert job.stderr.count("Interrupted") == 1, job.stderr
    run.assert_resumes_alone(3)


def test_two_ranks_resume_what_one_wrote_and_a_slow_export_is_no_hang(run):
    run.with_fault(1, "terminated", 0, 7)
    fault = HERE / "faulty_rank.py", "slow_export", 0, 1
    job = run_ranks(2, *fault, *run.arguments, "--resume", "--rank-timeout", 4)
    assert (job.returncode, job.stderr, job.stdout.count("\n")) == (0, "", 1)
    run.assert_as_uninterrupted()


def copy_fixture(run):
    """That run on three ranks, stopped after step 12. It must never be written again."""
    shutil.copy(HERE / "checkpoint_format_2.safetensors", run.checkpoint)
    parts = HERE / "checkpoint_format_2.safetensors.parts"
    return shutil.copytree(parts, f"{run.checkpoint}.parts")


def test_format_2_still_resumes(run):
    copy_fixture(run)
    assert run.saved_step() == 12 and cli.main([*run.arguments, "--resume"]) == 0
    as_released = [0.7347, 0.8106, 0.6217, 0.2665, -0.0035, -0.4578]
    np.testing.assert_allclose(run.scores()[0], as_released, atol=1e-3)
    assert sorted(path.name for path in run.out.parent.iterdir()) == ["data.npz", "out.onnx"]


def test_a_lost_or_misplaced_part_is_found(run, capsys):
    first, second, _ = sorted(Path(copy_fixture(run)).glob("*/*"))
    shutil.copy(first, second)
    assert cli.main([*run.arguments, "--resume"]) == 1
    assert "rank was 0 and is now 1" in capsys.readouterr().err
    first.unlink()
    assert cli.main([*run.arguments, "--resume"]) == 1
    assert "lacks its part" in capsys.readouterr().err


def test_a_bad_timeout_is_refused():
    with pytest.raises(arctune.InputError, match="timeout"), arctune.sharded(timeout=0):
        pass
