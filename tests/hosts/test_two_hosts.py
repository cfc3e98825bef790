"""A sharded job over a network, and over one that fails."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import REPOSITORY, training
from support.hosts import two_hosts

FAULTY = REPOSITORY / "tests/sharding/faulty_rank.py"
TIMEOUT = 4


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as hosts:
        x, y = training.blobs(70, classes=7)
        for rank in "01":
            np.savez(tmp_path / rank / "data.npz", x=x, y=y)
        yield hosts


def test_the_hosts_reach_each_other_at_once(hosts):
    job = hosts.run("-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1), end='')")
    assert (job.returncode, job.stdout) == (0, "22"), hosts.errors(0)


def test_the_link_is_cut_in_mid_step_and_the_job_resumes(hosts, tmp_path):
    """Only the checkpoint's folder is shared."""
    out, checkpoint = tmp_path / "0/out.onnx", tmp_path / "run.checkpoint"
    arguments = "finetune --train data.npz --eval data.npz --out out.onnx --json --tune head"
    arguments += " --epochs 3 --batch-size 10 --validation 0 --checkpoint-seconds 0"
    arguments = [*arguments.split(), "--checkpoint", checkpoint]

    whole = hosts.run("-m", "arctune", *arguments)
    assert (whole.returncode, hosts.errors(0), hosts.errors(1)) == (0, "", ""), whole.stderr
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["data.npz"]
    model, report = out.read_bytes(), json.loads(whole.stdout)
    assert report["facts"]["ranks"] == 2
    out.unlink()
    checkpoint.unlink()
    shutil.rmtree(f"{checkpoint}.parts")

    with ThreadPoolExecutor(1) as pool:
        fault, cut = (FAULTY, "cut_off", 1, 9), tmp_path / "1/cut"
        job = pool.submit(hosts.run, *fault, *arguments, "--rank-timeout", TIMEOUT, seconds=90)
        while not (job.done() or (cut.exists() and not any(map(hosts.is_running, (0, 1))))):
            time.sleep(0.1)
        assert time.time() - cut.stat().st_mtime < TIMEOUT + 5
        assert not any(map(hosts.is_running, (0, 1)))
        hosts.connect()  # the launcher waits to hear from the other host
        assert job.result().returncode != 0 and not out.exists()
    for rank in (0, 1):
        assert f"{TIMEOUT} s in step 9: rank {1 - rank} does not answer" in hosts.errors(rank)

    resumed = hosts.run("-m", "arctune", *arguments, "--resume")
    assert (resumed.returncode, hosts.errors(0), hosts.errors(1)) == (0, "", ""), resumed.stderr
    assert out.read_bytes() == model
    assert json.loads(resumed.stdout)["accuracy"] == report["accuracy"]
